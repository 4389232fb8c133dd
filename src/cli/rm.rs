//! `draftree rm`: removes models from the caches, and says what that freed.

use std::io::{self, Write};

use anyhow::Result;
use indicatif::DecimalBytes;

use super::terminal::printable;
use super::{Terminal, print_json};
use crate::hub::{self, Kept, Removal};
use crate::support::Monitor;

#[derive(clap::Args)]
pub struct Arguments {
    /// A name, address or path that `draftree models --cached` lists
    #[arg(required = true, value_name = "NAME")]
    names: Vec<String>,
    /// List the files that would be removed, and remove nothing
    #[arg(long)]
    dry_run: bool,
    /// Print one JSON document
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: &Arguments, terminal: &Terminal) -> Result<()> {
    let Arguments { names, dry_run, json } = arguments;
    let removal = Removal::plan(names, terminal)?;
    if !dry_run {
        removal.carry_out()?;
    }
    for Kept { path, reason } in &removal.kept {
        terminal.notice(&format!("{} is kept, since {reason}", path.display()));
    }
    let partners = names.iter().filter_map(|name| hub::look_up(name).ok()?.partner);
    for draft in partners.filter(|draft| !names.contains(draft)) {
        if hub::look_up_draft(&draft).is_ok_and(|entry| !entry.cached_files().is_empty()) {
            terminal.notice(&format!("the draft {draft} is kept, since other models may use it"));
        }
    }
    if *json {
        return Ok(print_json(&removal)?);
    }
    let (names, freed) = (names.join(", "), DecimalBytes(removal.freed_bytes));
    let text = if *dry_run {
        let files: String = removal.removed.iter().map(|file| format!("{}\n", file.display())).collect();
        format!("{files}Removing {names} would free {freed}")
    } else {
        format!("Removed {names}, which freed {freed}")
    };
    Ok(writeln!(io::stdout(), "{}", printable(&text))?)
}
