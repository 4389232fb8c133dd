//! `draftree report`: merge result files into the table that `bench` prints.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};

use super::{Terminal, print_json};
use crate::bench::report::Report;
use crate::bench::results;
use crate::support::{Monitor, Refusal, refuse};

#[derive(clap::Args)]
pub struct Arguments {
    /// Files that `bench --out` wrote
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Print one JSON document in place of the table
    #[arg(long, conflicts_with = "markdown")]
    json: bool,
    /// Print Markdown
    #[arg(long)]
    markdown: bool,
    /// Also draw a chart into this file
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
}

pub fn run(arguments: &Arguments, terminal: &Terminal) -> Result<()> {
    let mut rows = Vec::new();
    for path in &arguments.files {
        let own = results::read(path, terminal)?;
        if own.is_empty() {
            terminal.notice(&format!("{} has no rows", path.display()));
        }
        rows.extend(own);
    }
    if rows.is_empty() {
        refuse!("there is nothing to report");
    }
    let report = Report::new(&rows)?;
    if let Some(path) = &arguments.svg {
        // As when `--svg *.jsonl` takes the first result file for its own.
        if path.is_file() && results::read(path, &crate::Silent).is_ok_and(|rows| !rows.is_empty()) {
            refuse!("--svg would overwrite the results in {}", path.display());
        }
        std::fs::write(path, report.svg()).with_context(|| Refusal(format!("cannot write {}", path.display())))?;
    }
    terminal.promise_result();
    let printed = match (arguments.json, arguments.markdown) {
        (true, _) => print_json(&report),
        (_, true) => writeln!(io::stdout(), "{}", report.markdown()),
        _ => writeln!(io::stdout(), "{}", report.table()),
    };
    report.verdict()?;
    Ok(printed?)
}
