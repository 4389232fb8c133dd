//! `draftree run`: answer one prompt.

mod document;
mod input;
mod summary;

use std::ffi::OsString;
use std::io::{self, IsTerminal, Write};
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use clap::Parser;

use super::flags::{AnswerFlags, ModelFlags};
use super::terminal::printable;
use super::{Terminal, print_json};
use crate::decode::{Finish, Generation, Request, Run};
use crate::draft::Script;
use crate::engine::{Engine, Overrides, Pair};
use crate::support::{Monitor, Refusal, refuse};

#[derive(Parser)]
#[command(args_override_self = true, allow_negative_numbers = true)]
pub struct Arguments {
    /// What to ask. With neither this nor --file, piped input is read
    prompt: Option<String>,
    /// The same as PROMPT, as llama.cpp spells it
    #[arg(short = 'p', long = "prompt", value_name = "TEXT", conflicts_with = "prompt", allow_hyphen_values = true)]
    #[arg(help_heading = "Prompt")]
    prompt_flag: Option<String>,
    /// Read the prompt from a file, or from standard input with -. It follows PROMPT, after a blank line
    #[arg(short, long, help_heading = "Prompt")]
    file: Option<PathBuf>,
    #[command(flatten)]
    models: ModelFlags,
    #[command(flatten)]
    answer: AnswerFlags,
    /// End the text before this; may be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, help_heading = "Decoding")]
    stop: Vec<String>,
    /// Keep going past stop tokens
    #[arg(long, help_heading = "Decoding")]
    ignore_eos: bool,

    /// Print one JSON document in place of the text
    #[arg(long, help_heading = "Output")]
    json: bool,
    /// List the target's best K tokens for each new token, in the JSON
    #[arg(long, value_name = "K", help_heading = "Output")]
    logprobs: Option<usize>,
    /// Print the settings and the memory plan, and load no weights
    #[arg(long, help_heading = "Output")]
    dry_run: bool,
    /// Also print the models' shapes, the memory, the first logits' range and the time of each phase
    #[arg(short, long, conflicts_with = "quiet", help_heading = "Output")]
    verbose: bool,
    /// Print no summary
    #[arg(short, long, help_heading = "Output")]
    quiet: bool,

    /// Propose from cues such as 3/3,0/0,2/4x3,6/12x2+ in place of the draft, whose passes still run
    #[arg(long, value_name = "CUES", hide = true)]
    script: Option<Script>,
    /// Make the target's pass fail in this step
    #[arg(long, value_name = "STEP", hide = true)]
    fail_at_step: Option<usize>,
    /// Load once and run once per line of this file. A line is a JSON array of words to add to the command
    #[arg(long, value_name = "FILE", hide = true, requires = "json", conflicts_with = "dry_run")]
    batch: Option<PathBuf>,
}

/// One prompt and its checked settings.
struct Job {
    arguments: Arguments,
    text: String,
    request: Request,
}

pub fn run(arguments: Arguments, terminal: &Arc<Terminal>) -> Result<()> {
    let mut setup = arguments.models.setup(arguments.answer.budget, false);
    let (context, dry_run) = (arguments.models.ctx, arguments.dry_run);
    let commands = match &arguments.batch {
        Some(path) => read_batch(path, &arguments)?,
        None => vec![arguments],
    };
    let jobs = commands.into_iter().map(|arguments| Job::new(arguments, setup.declines_draft(), &**terminal));
    let mut jobs = jobs.collect::<Result<Vec<_>>>()?;
    setup.scripted = jobs.iter().any(|job| job.arguments.script.is_some());

    if dry_run && super::dry_run::report_downloads(&setup, jobs[0].arguments.json, &**terminal)? {
        return Ok(());
    }
    let mut pair = Pair::open(&setup, terminal.clone())?;
    jobs.iter_mut().try_for_each(|job| job.arguments.answer.complete(&mut job.request, &pair))?;
    if pair.models.draft.is_none() && !setup.scripted && jobs.iter().any(|job| job.request.chain) {
        terminal.notice("--chain has no effect without a draft");
    }
    let prompts = jobs.iter().map(|job| pair.encode(job.arguments.answer.prompt(&job.text)));
    let prompts = prompts.collect::<Result<Vec<_>>>()?;
    let needed = jobs.iter().zip(&prompts).map(|(job, prompt)| prompt.len().saturating_add(job.request.max_tokens));
    let context = context.unwrap_or(needed.max().unwrap_or_default().min(pair.models.target.context_limit));
    prompts.iter().try_for_each(|prompt| pair.check_prompt(prompt, context))?;
    let plan = if dry_run { pair.dry_plan(context) } else { pair.plan(context) }?;

    if jobs[0].arguments.verbose {
        terminal.say(&summary::shapes(&pair));
    }
    if dry_run {
        let document = document::Planned::new(&pair, &plan, &jobs[0], None);
        return Ok(match jobs[0].arguments.json {
            true => print_json(&document),
            false => writeln!(io::stdout(), "{}", printable(&summary::plan(&document, &pair, &plan))),
        }?);
    }
    let mut engine = Engine::upload(pair, plan)?;
    terminal.promise_result();
    for (job, prompt) in jobs.iter().zip(&prompts) {
        job.run(&mut engine, prompt, terminal)?;
        if terminal.interrupted() {
            break;
        }
    }
    Ok(())
}

/// The command's own words, followed by those of each line.
fn read_batch(path: &Path, common: &Arguments) -> Result<Vec<Arguments>> {
    let own: Vec<OsString> = std::env::args_os().skip(1).collect();
    let parse = |line: &str| {
        let words = serde_json::from_str::<Vec<String>>(line)?.into_iter().map(OsString::from);
        let arguments = Arguments::try_parse_from(own.iter().cloned().chain(words))?;
        anyhow::ensure!(arguments.models == common.models, "a line cannot change what is loaded");
        Ok(arguments)
    };
    let text = input::read_text(path)?;
    let refusal = |number, cause: anyhow::Error| Refusal(format!("{} line {number}: {cause}", path.display())).into();
    (1..).zip(text.lines()).map(|(number, line)| parse(line).map_err(|cause| refusal(number, cause))).collect()
}

impl Job {
    fn new(mut arguments: Arguments, declines_draft: bool, monitor: &dyn Monitor) -> Result<Self> {
        arguments.prompt = arguments.prompt.or(arguments.prompt_flag.take());
        let request = Request {
            stop: arguments.stop.clone(),
            ignore_eos: arguments.ignore_eos,
            logprobs: arguments.logprobs.unwrap_or(0),
            ..arguments.answer.request(monitor)?
        };
        request.check()?;
        if request.chain && declines_draft && arguments.script.is_none() {
            refuse!("--chain contradicts --draft none: a chain is the draft's best sequence");
        }
        if arguments.logprobs.is_some() && !arguments.json {
            monitor.notice("--logprobs has no effect without --json");
        }
        // A dry run can do without a prompt. It then plans for a prompt of one character.
        let text = match (&arguments.prompt, &arguments.file) {
            (None, None) if arguments.dry_run && !input::has_unread_input() => ".".to_owned(),
            (prompt, file) => input::read_prompt(prompt.as_deref(), file.as_deref(), monitor)?,
        };
        if text.trim().is_empty() && !arguments.answer.raw {
            refuse!("the prompt is empty but for white space");
        }
        Ok(Self { arguments, text, request })
    }

    fn run(&self, engine: &mut Engine, prompt: &[u32], terminal: &Terminal) -> Result<()> {
        let Arguments { json, verbose, quiet, .. } = self.arguments;
        let (script, fail_at_step) = (self.arguments.script.clone(), self.arguments.fail_at_step);
        let run = engine.start_with(prompt, &self.request, &Overrides { script, fail_at_step, reply: None })?;
        let (generation, printed) = if json {
            let generation = engine.complete(run, |_| ControlFlow::Continue(()));
            let printed = print_json(&document::Answered::new(engine, self, prompt, &generation));
            (generation, printed)
        } else {
            Self::stream(engine, run)
        };
        if verbose {
            terminal.say(&summary::diagnostics(engine, &generation));
        }
        if !quiet {
            terminal.say(&summary::summary(engine, &self.request, prompt.len(), &generation, printed.is_ok()));
        }
        match (generation.finish, printed) {
            (Finish::Error(error), _) => Err(error),
            (_, Err(error)) if error.kind() == io::ErrorKind::BrokenPipe => Err(error.into()),
            (_, printed) => printed.context("cannot write to standard output"),
        }
    }

    /// Piped output is exactly the text. A terminal gets no control characters, and a final newline.
    fn stream(engine: &mut Engine, run: Run) -> (Generation, io::Result<()>) {
        let (mut stdout, mut printed) = (io::stdout(), Ok(()));
        let on_terminal = stdout.is_terminal();
        let generation = engine.complete(run, |text| {
            let shown = if on_terminal { &printable(&text.replace('\r', "")) } else { text };
            printed = stdout.write_all(shown.as_bytes()).and_then(|()| stdout.flush());
            if printed.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        });
        if on_terminal && !generation.text.is_empty() && !generation.text.ends_with('\n') {
            printed = printed.and_then(|()| writeln!(stdout));
        }
        (generation, printed)
    }
}
