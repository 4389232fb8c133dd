//! `draftree bench`: time plain, chain and tree decoding on sets of prompts.

mod progress;
mod set_flags;
mod settings;

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use serde::Serialize;

use super::flags::{AnswerFlags, ModelFlags};
use super::notices::EachNoticeOnce;
use super::output_flags::OutputFlags;
use super::terminal::output_width;
use super::{Terminal, print_json};
use crate::bench::grade::{Key, Sandbox};
use crate::bench::merge::Merged;
use crate::bench::report::Report;
use crate::bench::results::Writer;
use crate::bench::resume::Stored;
use crate::bench::row::Mode;
use crate::bench::runner::{Case, Runner};
use crate::bench::sets::{Set, Shard};
use crate::decode::{Budget, Request};
use crate::engine::{Engine, Pair};
use crate::support::{Monitor, refuse};
use progress::Progress;
pub use set_flags::SetFlags;

#[derive(clap::Args)]
#[command(args_override_self = true, allow_negative_numbers = true)]
#[command(mut_arg("verbose", |flag| flag.help("Also print a line as each row ends")))]
pub struct Arguments {
    #[command(flatten)]
    sets: SetFlags,
    /// Run only part I of N of what --limit leaves, counted from 1
    #[arg(long, value_name = "I/N", help_heading = "Sets")]
    shard: Option<Shard>,
    /// Grade humaneval by running the answers, in a sandbox
    #[arg(long, help_heading = "Sets")]
    run_code: bool,

    #[command(flatten)]
    models: ModelFlags,
    #[command(flatten)]
    answer: AnswerFlags,
    /// The ways to decode [default: all; with --chain, plain and chain]
    #[arg(long, value_name = "A,B", value_delimiter = ',', ignore_case = true, conflicts_with = "chain")]
    #[arg(help_heading = "Decoding")]
    modes: Vec<Mode>,

    /// Append one line for each prompt and mode, and skip those that the file has
    #[arg(long, value_name = "FILE.jsonl", help_heading = "Output")]
    out: Option<PathBuf>,
    #[command(flatten)]
    output: OutputFlags,
}

pub fn run(arguments: &Arguments, terminal: &Arc<Terminal>) -> Result<()> {
    let mut setup = arguments.models.setup(arguments.answer.budget, false);
    let mut request = arguments.request(setup.declines_draft())?;
    let sets = arguments.sets.load(&**terminal)?;
    let sandbox = arguments.sandbox(&sets, &**terminal)?;
    let (mut writer, mut stored) = arguments.open_results(&sets, &**terminal)?;
    if let Some(earlier) = stored.first_settings() {
        settings::restore(earlier, &mut setup, &mut request, arguments.answer.sampling.seed.is_some());
    }

    let mut pair = Pair::open(&setup, Arc::new(EachNoticeOnce::new(terminal)))?;
    arguments.answer.complete(&mut request, &pair)?;
    arguments.check_seed(&request)?;
    let stored_seed = stored.first_settings().and_then(|earlier| earlier.get("seed").as_u64());
    if let (Some(sampling), Some(seed)) = (&mut request.sampling, arguments.answer.sampling.seed.or(stored_seed)) {
        sampling.seed = seed;
    }
    let cases = arguments.cases(&sets, &pair)?;
    let context =
        arguments.models.ctx.map_or_else(|| context_for(&cases, &arguments.answer, &request, &mut pair), Ok)?;
    let plan = pair.plan(context)?;
    let modes = arguments.modes(&request, plan.budget > 0)?;
    let settings = settings::describe(arguments, &request, &modes, &pair, &plan)?;
    let work = stored.schedule(&cases, &modes, &settings)?;
    if stored.first_settings().is_some() {
        let all = cases.len() * modes.len();
        terminal.notice(&format!("resuming: {} of {all} rows are done", all - work.len()));
    }

    let mut outcome = Ok(());
    if !work.is_empty() {
        let (engine, sandbox) = (Engine::upload(pair, plan)?, sandbox.as_ref());
        let mut runner = Runner { engine, request: &request, settings: &settings, sandbox };
        terminal.promise_result();
        let progress = Progress::start(terminal, work.len(), arguments.output);
        runner.warm_up(&cases, &modes);
        progress.warmed_up();
        outcome = work.into_iter().try_for_each(|(case, mode)| {
            let row = runner.measure(case, mode)?;
            let written = writer.as_mut().map_or(Ok(()), |writer| writer.append(&row));
            progress.advance(&row);
            stored.rows.add(&stored.file, row).and(written)
        });
    }
    conclude(&stored.rows, outcome, arguments.output.json, terminal)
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

/// Room for the longest prompt that the model can take at all, and for its answer.
pub fn context_for(cases: &[Case<'_>], flags: &AnswerFlags, request: &Request, pair: &mut Pair) -> Result<usize> {
    let lengths = cases.iter().filter_map(|case| case.tokens.as_ref().ok()).map(Vec::len);
    let longest = lengths.filter(|&length| length < pair.models.target.context_limit).max().unwrap_or(1);
    flags.context_for(longest, request.max_tokens, pair)
}

impl Arguments {
    fn request(&self, declines_draft: bool) -> Result<Request> {
        let request = self.answer.request()?;
        request.check()?;
        self.modes(&request, !declines_draft && self.answer.budget != Budget::Nodes(0))?;
        self.check_seed(&request).map(|()| request)
    }

    fn check_seed(&self, request: &Request) -> Result<()> {
        if request.sampling.is_some()
            && self.answer.sampling.seed.is_none()
            && self.shard.is_some_and(|shard| shard.count > 1)
        {
            refuse!("--shard with sampling needs --seed, or each shard would draw its own");
        }
        Ok(())
    }

    fn modes(&self, request: &Request, has_draft: bool) -> Result<Vec<Mode>> {
        let asked = if request.chain { &[Mode::Plain, Mode::Chain] } else { &self.modes[..] };
        if let Some(mode) = asked.iter().find(|&&mode| mode != Mode::Plain && !has_draft) {
            refuse!("the mode {mode} needs a draft, and a budget above 0");
        }
        let wanted = |mode: &Mode| asked.contains(mode) || asked.is_empty() && (has_draft || *mode == Mode::Plain);
        Ok(Mode::ALL.into_iter().filter(wanted).collect())
    }

    fn sandbox(&self, sets: &[Set], monitor: &dyn Monitor) -> Result<Option<Sandbox>> {
        let has_code =
            sets.iter().flat_map(|set| &set.problems).any(|problem| matches!(problem.key, Some(Key::Tests(_))));
        match (has_code, self.run_code) {
            (true, true) => return Sandbox::open(monitor).map(Some),
            (true, false) => monitor.notice("humaneval gets no score: its answers are run only with --run-code"),
            (false, true) => monitor.notice("--run-code has no effect without humaneval"),
            (false, false) => {}
        }
        Ok(None)
    }

    fn open_results<'a>(&self, sets: &'a [Set], monitor: &dyn Monitor) -> Result<(Option<Writer>, Stored<'a>)> {
        let name = self.out.as_deref().map(Path::to_string_lossy).unwrap_or_default();
        let mut stored = Stored::new(&name, sets, self.sets.limit.map(Into::into));
        let Some(path) = &self.out else {
            if self.shard.is_some() {
                monitor.notice("without --out, this shard cannot be merged with the others");
            }
            return Ok((None, stored));
        };
        let writer = Writer::open(path, |row| stored.add(row), monitor)?;
        Ok((Some(writer), stored))
    }

    fn cases<'a>(&'a self, sets: &'a [Set], pair: &Pair) -> Result<Vec<Case<'a>>> {
        let shard = self.shard.unwrap_or(Shard::WHOLE);
        let cases =
            Case::encode_all(sets, |index| shard.holds(index), |text| self.answer.encode(pair, text), &*pair.monitor)?;
        if cases.is_empty() {
            pair.monitor.notice(&format!("shard {shard} is empty: there are fewer prompts than shards"));
        }
        Ok(cases)
    }
}
