//! What a run does whoever answers it: it resumes its result file, makes the missing rows, and prints the report.

use std::io::{self, Write};
use std::path::Path;

use anyhow::Result;
use serde::Serialize;

use super::Arguments;
use super::progress::Progress;
use crate::bench::grade::{Key, Sandbox};
use crate::bench::merge::Merged;
use crate::bench::report::Report;
use crate::bench::results::Writer;
use crate::bench::resume::{Extent, Stored};
use crate::bench::runner::{Answerer, Case, Runner};
use crate::bench::sets::Set;
use crate::bench::settings::Settings;
use crate::cli::terminal::output_width;
use crate::cli::{Terminal, print_json};
use crate::decode::Request;
use crate::support::Monitor;

pub struct Session<'a> {
    arguments: &'a Arguments,
    terminal: &'a Terminal,
    sandbox: Option<Sandbox>,
    writer: Option<Writer>,
    stored: Stored<'a>,
}

impl<'a> Session<'a> {
    pub fn open(arguments: &'a Arguments, sets: &'a [Set], terminal: &'a Terminal) -> Result<Self> {
        let sandbox = open_sandbox(sets, arguments.run_code, terminal)?;
        let name = arguments.out.as_deref().map(Path::to_string_lossy).unwrap_or_default();
        let (limit, baseline_limit) = (arguments.sets.limit.map(Into::into), arguments.baseline_limit.map(Into::into));
        let mut stored = Stored::new(&name, sets, Extent { limit, samples: arguments.samples, baseline_limit });
        let open = |path| Writer::open(path, |row| stored.add(row), terminal);
        let writer = arguments.out.as_deref().map(open).transpose()?;
        if writer.is_none() && arguments.shard.is_some() {
            terminal.notice("without --out, this shard cannot be merged with the others");
        }
        Ok(Self { arguments, terminal, sandbox, writer, stored })
    }

    /// The settings of the run that this one resumes.
    pub fn earlier(&self) -> Option<&Settings> {
        self.stored.first_settings()
    }

    /// A run that drew its seed goes on with the same one.
    pub fn restore_seed(&self, request: &mut Request) {
        let stored = self.earlier().and_then(|earlier| earlier.get("seed").as_u64());
        if let (Some(sampling), Some(seed), None) = (&mut request.sampling, stored, self.arguments.answer.sampling.seed)
        {
            sampling.seed = seed;
        }
    }

    /// `load` is called only if there are rows to make.
    pub fn run<A: Answerer>(
        self,
        cases: &[Case<'_>],
        settings: &Settings,
        load: impl FnOnce() -> Result<A>,
    ) -> Result<()> {
        let Self { arguments, terminal, sandbox, writer, mut stored } = self;
        let (jobs, done) = stored.schedule(cases, settings)?;
        if stored.first_settings().is_some() {
            terminal.notice(&format!("resuming: {done} of {} rows are done", done + jobs.len()));
        }
        let mut outcome = Ok(());
        if !jobs.is_empty() {
            let mut answerer = load()?;
            terminal.promise_result();
            let progress = Progress::start(terminal, jobs.len(), arguments.output);
            outcome = answerer.warm_up(&jobs).and_then(|()| {
                progress.warmed_up();
                let runner = Runner { settings, sandbox: sandbox.as_ref(), monitor: terminal };
                runner.run(&mut answerer, &jobs, writer, |row| {
                    progress.advance(&row);
                    stored.rows.add(&stored.file, row)
                })
            });
        }
        conclude(&stored.rows, outcome, arguments.output.json, terminal)
    }
}

fn open_sandbox(sets: &[Set], run_code: bool, monitor: &dyn Monitor) -> Result<Option<Sandbox>> {
    let has_code = sets.iter().flat_map(|set| &set.problems).any(|problem| matches!(problem.key, Some(Key::Tests(_))));
    match (has_code, run_code) {
        (true, true) => return Sandbox::open(monitor).map(Some),
        (true, false) => monitor.notice("humaneval gets no score: its answers are run only with --run-code"),
        (false, true) => monitor.notice("--run-code has no effect without humaneval"),
        (false, false) => {}
    }
    Ok(None)
}

/// Prints the figures so far, whatever ended the run.
fn conclude(rows: &Merged, outcome: Result<()>, json: bool, terminal: &Terminal) -> Result<()> {
    #[derive(Serialize)]
    struct Document<'a> {
        #[serde(flatten)]
        report: &'a Report<'a>,
        #[serde(skip_serializing_if = "Option::is_none")]
        error: Option<String>,
    }
    let report = Report::new(rows);
    let outcome = outcome.and_then(|()| report.verdict());
    terminal.promise_result();
    let printed = match (json, &rows.sets[..]) {
        (true, _) => {
            print_json(&Document { report: &report, error: outcome.as_ref().err().map(|error| format!("{error:#}")) })
        }
        (false, []) => Ok(()),
        (false, _) => writeln!(io::stdout(), "{}", report.table(output_width())),
    };
    outcome.and(printed.map_err(Into::into))
}
