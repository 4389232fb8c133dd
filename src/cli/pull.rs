//! `draftree pull`: gets a model and its draft ready, and prints their paths.

use std::io::{self, Write};

use anyhow::Result;

use super::Terminal;
use crate::format::Gguf;
use crate::hub;

#[derive(clap::Args)]
pub struct Arguments {
    /// A name that `draftree models` lists, hf:owner/repo:Q4_K_M, hf:owner/repo/file.gguf, or a checkpoint's folder or hf:owner/repo
    #[arg(value_name = "NAME")]
    model: String,

    /// Another draft than the model's partner, or `none`
    #[arg(short, long, value_name = "NAME")]
    draft: Option<String>,
}

pub fn run(arguments: &Arguments, terminal: &Terminal) -> Result<()> {
    let model = hub::look_up(&arguments.model)?;
    let draft = arguments.draft.as_deref().or(model.partner.as_deref());
    let draft = draft.filter(|draft| !hub::is_built_in_draft(draft));
    let draft = draft.map(hub::look_up_draft).transpose()?;
    let mut paths = String::new();
    for entry in [Some(model), draft].into_iter().flatten() {
        let path = hub::import_if_checkpoint(entry.verify_and_obtain(terminal)?, terminal)?;
        if path.is_file()
            && let Err(error) = Gguf::open(&path)
        {
            terminal.say(&format!("warning: {} cannot be loaded: {error:#}", entry.name));
        }
        paths += &format!("{}\n", path.display());
    }
    // Printed last, so that a closed pipe cannot pass for a finished download.
    Ok(io::stdout().write_all(paths.as_bytes())?)
}
