//! `draftree run`: answer one prompt.

mod input;

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use clap::Parser;

use super::answer::{DisplayFlags, Question, document, summary};
use super::flags::{AnswerFlags, ModelFlags};
use super::terminal::printable;
use super::{Terminal, conversation_file, print_json};
use crate::chat::{ChatPrompt, Conversation, Message, Role};
use crate::decode::Request;
use crate::draft::Script;
use crate::engine::{Engine, Overrides, Pair, Prompt};
use crate::hub::Catalog;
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
    Raw(String),
    Chat(Conversation),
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
    jobs.iter_mut().try_for_each(|job| job.arguments.answer.complete(&mut job.request, &pair))?;
    if pair.models.draft.is_none() && !setup.scripted && jobs.iter().any(|job| job.request.chain) {
        terminal.notice("--chain has no effect without a draft");
    }
    let prompts = jobs.iter().map(|job| job.encode(&pair)).collect::<Result<Vec<_>>>()?;
    let needed =
        jobs.iter().zip(&prompts).map(|(job, prompt)| prompt.tokens.len().saturating_add(job.request.max_tokens));
    let context = context.unwrap_or(needed.max().unwrap_or_default().min(pair.models.target.context_limit));
    prompts.iter().try_for_each(|prompt| pair.check_prompt(&prompt.tokens, context))?;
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
            ..arguments.answer.request(monitor)?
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

    fn encode(&self, pair: &Pair) -> Result<ChatPrompt> {
        match &self.input {
            Input::Raw(text) => Ok(ChatPrompt { tokens: pair.encode(Prompt::Raw(text))?, ..ChatPrompt::default() }),
            Input::Chat(conversation) => pair.encode_chat(conversation),
        }
    }

    fn question<'a>(&'a self, prompt: &'a ChatPrompt) -> Question<'a> {
        Question { flags: &self.arguments.answer, request: &self.request, overrides: &self.overrides, prompt }
    }

    fn run(&self, engine: &mut Engine, prompt: &ChatPrompt, terminal: &Terminal) -> Result<()> {
        let answer = self.question(prompt).answer(engine, &self.arguments.display, false, terminal)?;
        if !self.arguments.display.output.quiet {
            let printed = answer.printed.is_ok();
            terminal.say(&summary::summary(engine, &self.request, prompt.tokens.len(), &answer.generation, printed));
        }
        answer.into_reply().map(drop)
    }
}

impl Arguments {
    fn read_input(&self, monitor: &dyn Monitor) -> Result<Input> {
        let AnswerFlags { raw, system, think, .. } = &self.answer;
        if let Some(path) = &self.messages {
            let mut conversation = conversation_file::read(path)?;
            conversation.messages.splice(..0, system.iter().map(|text| Message::new(Role::System, text)));
            if *think || conversation.effort.is_none() {
                conversation.think = Some(*think || conversation.think == Some(true));
            }
            return Ok(Input::Chat(conversation));
        }
        // A dry run can do without a prompt. It then plans for a prompt of one character.
        let text = match (&self.prompt, &self.file[..]) {
            (None, []) if self.dry_run && !input::has_unread_input() => ".".to_owned(),
            (prompt, files) => input::read_prompt(prompt.as_deref(), files, monitor)?,
        };
        if text.trim().is_empty() && !raw {
            refuse!("the prompt is empty but for white space");
        }
        if let Some(word) = self.prompt.as_ref().filter(|word| names_a_model(word)) {
            monitor.notice(&format!("{word} is taken as the prompt; to choose that model, write -m {word}"));
        }
        Ok(if *raw {
            Input::Raw(text)
        } else {
            Input::Chat(Conversation::of_one_turn(&text, system.as_deref(), *think))
        })
    }
}

/// Other programs take the model as the first word after `run`.
fn names_a_model(word: &str) -> bool {
    !word.contains(char::is_whitespace)
        && (word.ends_with(".gguf")
            || word.starts_with("hf:")
            || Catalog::load().is_ok_and(|own| own.get(word).is_some()))
}
