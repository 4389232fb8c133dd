//! `draftree report`: merge result files into the table that `bench` prints.

use std::fs;
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::terminal::output_width;
use super::{Terminal, print_json};
use crate::bench::merge::Merged;
use crate::bench::report::{Comparison, Report};
use crate::bench::results;
use crate::support::{Monitor, Refusal, Silent, disk, plain_text, refuse};

/// The endings of formats that a viewer would expect in place of SVG.
const OTHER_FORMATS: [&str; 21] = [
    "avif", "bmp", "csv", "emf", "eps", "gif", "gz", "heic", "ico", "jpeg", "jpg", "json", "jsonl", "jxl", "pdf",
    "png", "ps", "svgz", "tif", "tiff", "webp",
];

#[derive(clap::Args)]
pub struct Arguments {
    /// Files that `bench --out` wrote
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Take each file as one run, and show the runs side by side
    #[arg(long)]
    compare: bool,
    /// Print one JSON document in place of the table
    #[arg(long, conflicts_with = "markdown")]
    json: bool,
    /// Print Markdown, with one row for each set
    #[arg(long)]
    markdown: bool,
    /// With --markdown: every mode, the time of each phase and the histograms
    #[arg(long, requires = "markdown", conflicts_with = "compare")]
    full: bool,
    /// Also draw a chart into this SVG file
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
}

pub fn run(arguments: &Arguments, terminal: &Terminal) -> Result<()> {
    arguments.svg.as_deref().map_or(Ok(()), check_chart_path)?;
    if !arguments.compare {
        let rows = merge(&arguments.files, terminal)?;
        let report = Report::new(&rows);
        arguments.draw(|| report.svg())?;
        let markdown = || if arguments.full { report.full_markdown() } else { report.markdown() };
        let printed = arguments.print(&report, markdown, |width| report.table(width), terminal);
        return report.verdict().and(printed);
    }
    if arguments.files.len() < 2 {
        refuse!("--compare needs two files or more, each with one run");
    }
    let read = |path: &PathBuf| Ok((plain_text::name(path).into(), merge(std::slice::from_ref(path), terminal)?));
    let runs = arguments.files.iter().map(read).collect::<Result<Vec<_>>>()?;
    let comparison = Comparison::new(&runs);
    arguments.draw(|| comparison.svg())?;
    let printed = arguments.print(&comparison, || comparison.markdown(), |width| comparison.table(width), terminal);
    comparison.verdict().and(printed)
}

fn merge(files: &[PathBuf], monitor: &dyn Monitor) -> Result<Merged> {
    let mut rows = Merged::default();
    for path in files {
        let name = plain_text::name(path).into();
        if results::read(path, |row| rows.add(&name, row), monitor)? == 0 {
            monitor.notice(&format!("{name} has no rows"));
        }
    }
    if rows.sets.is_empty() {
        refuse!("there is nothing to report");
    }
    Ok(rows)
}

fn check_chart_path(path: &Path) -> Result<()> {
    let name = path.display();
    // As when `--svg *.jsonl` takes the first result file for its own.
    if path.is_file() && results::read(path, |_| Ok(()), &Silent).is_ok_and(|rows| rows > 0) {
        refuse!("--svg would overwrite the results in {name}");
    }
    if OTHER_FORMATS.iter().any(|format| path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case(format))) {
        refuse!("--svg draws only SVG, which {name} is not named for; write {}", path.with_extension("svg").display());
    }
    Ok(())
}

impl Arguments {
    /// The chart appears whole or not at all.
    fn draw(&self, chart: impl FnOnce() -> String) -> Result<()> {
        let Some(path) = &self.svg else { return Ok(()) };
        let written = match path.metadata() {
            // A device or a pipe cannot be replaced.
            Ok(about) if !about.is_file() => fs::write(path, chart()).map_err(Into::into),
            _ => disk::rewrite(path, |new| Ok(fs::write(new, chart())?)),
        };
        let is_wrong_path = |error: &io::Error| {
            use ErrorKind::{AlreadyExists, IsADirectory, NotADirectory, NotFound, PermissionDenied};
            matches!(error.kind(), AlreadyExists | IsADirectory | NotADirectory | NotFound | PermissionDenied)
        };
        let message = format!("cannot write {}", path.display());
        if written.as_ref().is_err_and(|error| error.downcast_ref().is_none_or(is_wrong_path)) {
            written.context(Refusal(message))
        } else {
            written.context(message)
        }
    }

    fn print(
        &self,
        document: &impl serde::Serialize,
        markdown: impl FnOnce() -> String,
        table: impl FnOnce(usize) -> String,
        terminal: &Terminal,
    ) -> Result<()> {
        terminal.promise_result();
        Ok(match (self.json, self.markdown) {
            (true, _) => print_json(document),
            (_, true) => writeln!(io::stdout(), "{}", markdown()),
            _ => writeln!(io::stdout(), "{}", table(output_width())),
        }?)
    }
}
