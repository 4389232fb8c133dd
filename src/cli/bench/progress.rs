//! What standard error shows while a benchmark runs.

use indicatif::{HumanDuration, ProgressBar, ProgressStyle};

use crate::bench::row::Row;
use crate::cli::Terminal;
use crate::cli::output_flags::OutputFlags;

pub struct Progress<'a> {
    terminal: &'a Terminal,
    bar: ProgressBar,
    verbose: bool,
    total: usize,
}

impl<'a> Progress<'a> {
    pub fn start(terminal: &'a Terminal, total: usize, output: OutputFlags) -> Self {
        let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} rows, {msg}").expect("the template is valid");
        let bar = ProgressBar::hidden().with_style(style);
        bar.set_length(total as u64);
        let bar = if output.quiet { bar } else { terminal.show(bar) };
        bar.set_message("warming up");
        Self { terminal, bar, verbose: output.verbose, total }
    }

    pub fn warmed_up(&self) {
        self.bar.reset_elapsed();
        self.bar.set_message("timing the first");
    }

    pub fn advance(&self, row: &Row) {
        self.bar.inc(1);
        // Rows differ too much for the bar's own estimate, which favours the last few seconds.
        let (done, total) = (self.bar.position(), self.total as u64);
        let left =
            format!("about {} left", HumanDuration(self.bar.elapsed().mul_f64((total - done) as f64 / done as f64)));
        if self.verbose {
            let outcome = match (&row.error, row.stats.tokens_per_second) {
                (Some(error), _) => format!("failed: {error}"),
                (None, Some(speed)) => format!("{} tokens at {speed:.1} tokens/s", row.stats.generated),
                (None, None) => "too short to time".to_owned(),
            };
            let sample = if row.settings.samples() > 1 { format!(", sample {}", row.sample) } else { String::new() };
            self.terminal.say(&format!("[{done}/{total}, {left}] {}, {}{sample}: {outcome}", row.problem(), row.mode));
        }
        self.bar.set_message(left);
    }
}

impl Drop for Progress<'_> {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}
