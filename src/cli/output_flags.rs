//! The flags that say how much a command prints, and in which form.

/// A command says what each does for it with `mut_arg`.
#[derive(clap::Args, Clone, Copy)]
pub struct OutputFlags {
    /// Print one JSON document in place of the text
    #[arg(long, help_heading = "Output")]
    pub json: bool,
    /// Print more
    #[arg(short, long, conflicts_with = "quiet", help_heading = "Output")]
    pub verbose: bool,
    /// Show no progress
    #[arg(short, long, help_heading = "Output")]
    pub quiet: bool,
}
