//! `draftree run`: answer one prompt.

mod input;

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use clap::Parser;

use super::answer::{DisplayFlags, Layout, Question, document, summary};
use super::answer_flags::default_limit;
use super::flags::{AnswerFlags, ModelFlags};
use super::model_defaults::ModelDefaults;
use super::terminal::printable;
use super::{Terminal, conversation_file, print_json};
use crate::chat::{ChatPrompt, Conversation, Message, Reasoning, Role};
use crate::decode::{Finish, Request};
use crate::draft::Script;
use crate::engine::{Engine, Overrides, Pair};
use crate::hub::Catalog;
use crate::support::{Monitor, Refusal, refuse};

#[derive(Parser)]
#[command(args_override_self = true, allow_negative_numbers = true)]
#[command(mut_arg("max_tokens", |flag| flag.help("New tokens at most [default: as many as the prompt has and 2048 more, or with reasoning 32768 more, as far as they fit]")))]
pub struct Arguments {
    /// What to ask. Piped input follows it, after a blank line
    prompt: Option<String>,
    /// The same as PROMPT, as llama.cpp spells it
    #[arg(short = 'p', long = "prompt", value_name = "TEXT", conflicts_with = "prompt", allow_hyphen_values = true)]
    #[arg(help_heading = "Prompt")]
    prompt_flag: Option<String>,
    /// Read the prompt from a file, or from standard input with -. Each follows PROMPT, after a blank line
    #[arg(short, long, help_heading = "Prompt")]
    file: Vec<PathBuf>,
    /// Answer a conversation: a JSON array of OpenAI's chat messages, or an object with messages and tools
    #[arg(long, value_name = "FILE", conflicts_with_all = ["prompt", "prompt_flag", "file", "raw"], help_heading = "Prompt")]
    messages: Option<PathBuf>,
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

    #[command(flatten)]
    display: DisplayFlags,
    /// List the target's best K tokens for each new token, in the JSON
    #[arg(long, value_name = "K", help_heading = "Output")]
    logprobs: Option<usize>,
    /// Print the settings and the memory plan, and load no weights
    #[arg(long, help_heading = "Output")]
    dry_run: bool,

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
    input: Input,
    request: Request,
    overrides: Overrides,
}

enum Input {
    Text(String),
    Messages(Conversation),
    /// A dry run can do without a prompt. Its context is then that of one character, and its passes suit any length.
    Absent,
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

    if dry_run && super::dry_run::report_downloads(&setup, jobs[0].arguments.display.output.json, &**terminal)? {
        return Ok(());
    }
    let mut pair = Pair::open(&setup, terminal.clone())?;
    let defaults = ModelDefaults::of(&pair)?;
    let context = context.or(defaults.context);
    let prompts = jobs.iter_mut().map(|job| job.prepare(&pair, &defaults)).collect::<Result<Vec<_>>>()?;
    if pair.models.draft.is_none() && !setup.scripted && jobs.iter().any(|job| job.request.chain) {
        terminal.notice("--chain has no effect without a draft");
    }
    if !matches!(jobs[0].input, Input::Absent) {
        pair.setup.longest_prompt = prompts.iter().map(|prompt| prompt.tokens.len()).max();
    }
    let mut needed = jobs
        .iter()
        .zip(&prompts)
        .map(|(job, prompt)| job.arguments.answer.context_for(prompt.tokens.len(), job.request.max_tokens, &mut pair));
    let context = context.map_or_else(|| needed.try_fold(0, |most, needed| anyhow::Ok(needed?.max(most))), Ok)?;
    let plan = if dry_run { pair.dry_plan(context) } else { pair.plan(context) }?;

    if jobs[0].arguments.display.output.verbose {
        terminal.say(&summary::shapes(&pair));
    }
    if dry_run {
        let document = document::Planned::new(&pair, &plan, &jobs[0].question(&prompts[0]), None);
        return Ok(match jobs[0].arguments.display.output.json {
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
            ..arguments.answer.request()?
        };
        request.check()?;
        if request.chain && declines_draft && arguments.script.is_none() {
            refuse!("--chain contradicts --draft none: a chain is the draft's best sequence");
        }
        if arguments.logprobs.is_some() && !arguments.display.output.json {
            monitor.notice("--logprobs has no effect without --json");
        }
        arguments.display.report_idle(monitor);
        let overrides = Overrides {
            script: arguments.script.clone(),
            fail_at_step: arguments.fail_at_step,
            ..Overrides::default()
        };
        Ok(Self { input: arguments.read_input(monitor)?, arguments, request, overrides })
    }

    /// Makes the prompt, and settles the defaults that depend on it or on the model.
    fn prepare(&mut self, pair: &Pair, defaults: &ModelDefaults) -> Result<ChatPrompt> {
        let flags = &self.arguments.answer;
        flags.fit_to_pair(&mut self.request, pair)?;
        let prompt = match &self.input {
            Input::Text(text) => flags.prompt(pair, text)?,
            Input::Messages(conversation) => pair.encode_chat(conversation)?,
            Input::Absent => flags.prompt(pair, ".")?,
        };
        let context = self.arguments.models.ctx.or(defaults.context);
        pair.check_prompt(&prompt.tokens, context.unwrap_or(pair.models.target.context_limit))?;
        flags.choose_sampling(&mut self.request, pair, defaults, &prompt);
        // An edit prints the whole file again, so there must be room to repeat the prompt.
        self.request.max_tokens =
            flags.max_tokens.or(defaults.max_tokens).unwrap_or(prompt.tokens.len() + default_limit(prompt.thinks));
        Ok(prompt)
    }

    fn question<'a>(&'a self, prompt: &'a ChatPrompt) -> Question<'a> {
        let (flags, Self { request, overrides, .. }) = (&self.arguments.answer, self);
        Question { flags, request, overrides, prompt, thinks: flags.thinks() || prompt.thinks }
    }

    fn run(&self, engine: &mut Engine, prompt: &ChatPrompt, terminal: &Terminal) -> Result<()> {
        // Whoever asks for JSON will parse the output, so reasoning must not come before it.
        let is_split = self.request.constraint.is_some() && prompt.reasoning != Reasoning::Off;
        let layout = if is_split { Layout::Split } else { Layout::AsWritten };
        let answer = self.question(prompt).answer(engine, &self.arguments.display, layout, terminal)?;
        if !self.arguments.display.output.quiet {
            let printed = answer.printed.is_ok();
            terminal.say(&summary::summary(engine, &self.request, prompt.tokens.len(), &answer.generation, printed));
        } else if let Some(limit) = self.unasked_limit(&answer.generation.finish, engine.context()) {
            terminal.notice(&format!("the answer is not whole: it was cut by {limit}"));
        }
        answer.into_reply().map(drop)
    }

    /// The limit that ended the answer, if the user has not set it.
    fn unasked_limit(&self, finish: &Finish, context: usize) -> Option<String> {
        match finish {
            Finish::Length if self.arguments.answer.max_tokens.is_none() => {
                Some(format!("the default limit of {} tokens, which --max-tokens raises", self.request.max_tokens))
            }
            Finish::Context if self.arguments.models.ctx.is_none() => {
                Some(format!("the context of {context} tokens, which is the most that fits"))
            }
            _ => None,
        }
    }
}

impl Arguments {
    fn read_input(&self, monitor: &dyn Monitor) -> Result<Input> {
        if let Some(path) = &self.messages {
            let mut conversation = conversation_file::read(path, monitor)?;
            self.answer.apply(&mut conversation);
            let reads_pipe = self.batch.is_none() && !input::names_standard_input(path);
            let piped = if reads_pipe { input::read_piped(monitor)? } else { None };
            conversation.messages.extend(piped.map(|text| Message::new(Role::User, text)));
            return Ok(Input::Messages(conversation));
        }
        let is_only_source = self.prompt.is_none() && self.file.is_empty() && !self.dry_run;
        let is_taken = self.batch.is_some() || self.file.iter().any(|file| input::names_standard_input(file));
        let piped = if is_only_source || is_taken { None } else { input::read_piped(monitor)? };
        let text = match (&self.prompt, &self.file[..], piped) {
            (None, [], None) if self.dry_run => return Ok(Input::Absent),
            (prompt, files, piped) => input::read_prompt(prompt.as_deref(), files, piped)?,
        };
        if text.trim().is_empty() && !self.answer.raw {
            refuse!("the prompt is empty but for white space");
        }
        if let Some(word) = self.prompt.as_ref().filter(|word| names_a_model(word)) {
            monitor.notice(&format!("{word} is taken as the prompt; to choose that model, write -m {word}"));
        }
        Ok(Input::Text(text))
    }
}

/// Other programs take the model as the first word after `run`.
fn names_a_model(word: &str) -> bool {
    !word.contains(char::is_whitespace)
        && (word.ends_with(".gguf")
            || word.starts_with("hf:")
            || Catalog::load().is_ok_and(|own| own.get(word).is_some()))
}
