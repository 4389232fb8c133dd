//! `draftree chat`: a conversation in the terminal, or one turn for each line of a pipe.

mod commands;
mod history;
mod lines;

use std::io::{self, IsTerminal};
use std::sync::Arc;

use anyhow::Result;
use clap::Parser;

use self::commands::{Command, State};
use self::lines::{LineEditor, piped_lines};
use super::Terminal;
use super::answer::{DisplayFlags, Layout, Question, summary};
use super::flags::{AnswerFlags, CacheFlags, ModelFlags};
use super::model_defaults::ModelDefaults;
use super::notices::EachNoticeOnce;
use super::sampling_flags::with_models_own_default;
use crate::chat::{Conversation, Message, Role};
use crate::decode::{Finish, Request};
use crate::engine::{Engine, Overrides, Pair};
use crate::hub::{SamplingSettings, draw_seed};
use crate::support::{Monitor, Refusal, refuse};

#[derive(Parser)]
#[command(args_override_self = true, allow_negative_numbers = true)]
#[command(mut_arg("ctx", |flag| flag.help("The conversation's tokens at most [default: the most that fits]")))]
#[command(mut_arg("json", |flag| flag.help("Print each answer as one line of JSON, as run does")))]
#[command(mut_arg("raw", |flag| flag.hide(true)))]
#[command(mut_arg("max_tokens", |flag| flag.help("New tokens of each answer at most [default: the room that is left]")))]
#[command(mut_args(with_models_own_default))]
pub struct Arguments {
    /// The model, as --model names it
    #[arg(conflicts_with = "model")]
    name: Option<String>,
    #[command(flatten)]
    models: ModelFlags,
    #[command(flatten)]
    cache: CacheFlags,
    #[command(flatten)]
    answer: AnswerFlags,
    #[command(flatten)]
    display: DisplayFlags,
    /// Neither read nor write the file of typed lines
    #[arg(long, help_heading = "Output")]
    no_history: bool,
}

struct Session<'a> {
    arguments: &'a Arguments,
    terminal: &'a Terminal,
    engine: Engine,
    request: Request,
    defaults: ModelDefaults,
    /// Each retry takes the next one.
    seed: u64,
    state: State,
    /// What to do about a full context.
    way_on: &'static str,
}

pub fn run(arguments: &Arguments, terminal: &Arc<Terminal>) -> Result<()> {
    let (answer, is_typed) = (&arguments.answer, io::stdin().is_terminal());
    if answer.raw {
        refuse!("--raw is for run: a chat needs the model's chat template");
    }
    let mut request = answer.request()?;
    request.check()?;
    arguments.display.report_idle(&**terminal);
    let mut setup = arguments.models.setup(answer.budget, false);
    setup.model = arguments.name.clone().unwrap_or(setup.model);
    let mut pair = Pair::open(&setup, Arc::new(EachNoticeOnce::new(terminal).showing_prompts()))?;
    answer.fit_to_pair(&mut request, &pair)?;
    let defaults = ModelDefaults::of(&pair)?;
    let context = arguments.models.ctx.or(defaults.context).map_or_else(|| pair.largest_context(), Ok)?;
    let plan = pair.plan(context)?;
    if arguments.display.output.verbose {
        terminal.say(&summary::shapes(&pair));
    }
    let mut engine = Engine::upload(pair, plan)?;
    arguments.cache.apply(&mut engine);

    request.max_tokens = answer.max_tokens.or(defaults.max_tokens).unwrap_or(engine.context());
    let mut state = State { conversation: Conversation::default(), think_budget: request.think_budget };
    answer.apply(&mut state.conversation);
    state.conversation.set_thinking(answer.thinks());
    let seed = answer.sampling.seed.or(defaults.seed).unwrap_or_else(draw_seed);
    let way_on = match is_typed {
        true => "/trim forgets the older half, /undo the last turn, and /clear all; or /save, and raise --ctx",
        false => "raise --ctx, or send fewer turns",
    };
    let mut session = Session { arguments, terminal, engine, request, defaults, seed, state, way_on };
    if is_typed { session.converse() } else { session.read_pipe() }
}

impl Session<'_> {
    /// Every line is a turn, so that no text is taken for a command.
    fn read_pipe(&mut self) -> Result<()> {
        for line in piped_lines() {
            self.ask(&line?)?;
            (self.terminal as &dyn Monitor).check()?;
        }
        Ok(())
    }

    fn converse(&mut self) -> Result<()> {
        let mut editor = LineEditor::new(!self.arguments.no_history, self.terminal)?;
        let (model, context) = (&self.engine.setup().model, self.engine.context());
        let sampling = self.sampling(self.arguments.answer.thinks());
        let seed = sampling.sampling(Some(self.seed)).map(|_| format!(", seed {}", self.seed)).unwrap_or_default();
        self.terminal.say(&format!("{model}, with a context of {context} tokens; {sampling}{seed}"));
        self.terminal.say("/help lists the commands.");
        while let Some(line) = editor.read(self.terminal)? {
            let outcome = match Command::parse(&line) {
                Command::Quit => break,
                Command::Say(text) => self.terminal.with_ctrl_c_spared(|| self.ask(text)),
                Command::Retry => self.terminal.with_ctrl_c_spared(|| self.retry()),
                Command::Named(name, argument) => (self.state.apply(name, argument, self.terminal))
                    .map(|report| self.terminal.say(&report))
                    .map_err(|error| Refusal(format!("{error:#}")).into()),
            };
            match outcome {
                Err(error) if error.is::<Refusal>() => self.terminal.say(&format!("error: {error:#}")),
                outcome => outcome?,
            }
            if self.terminal.signal_exit_code().is_some() {
                break;
            }
        }
        Ok(())
    }

    fn sampling(&self, thinks: bool) -> SamplingSettings {
        self.arguments.answer.sampling.given().or(self.defaults.sampling.when(thinks))
    }

    fn ask(&mut self, text: &str) -> Result<()> {
        let mut conversation = self.state.conversation.clone();
        conversation.messages.push(Message::new(Role::User, text));
        self.answer(conversation)
    }

    fn retry(&mut self) -> Result<()> {
        let conversation = self.state.before_last_answer()?;
        self.seed = self.seed.wrapping_add(1);
        self.terminal.say_dimmed(&match self.sampling(conversation.think == Some(true)).sampling(Some(self.seed)) {
            Some(sampling) => format!("seed {}", sampling.seed),
            None => "decoding is greedy, so the answer changes only with /think or --temperature".to_owned(),
        });
        self.answer(conversation)
    }

    /// Goes on with `conversation`, unless its last question gets no answer at all.
    fn answer(&mut self, mut conversation: Conversation) -> Result<()> {
        let (prompt, context) = (self.engine.encode_chat(&conversation)?, self.engine.context());
        let length = prompt.tokens.len();
        if length >= context {
            refuse!("this turn makes {length} tokens, too many for the context of {context}: {}", self.way_on);
        }
        let Arguments { answer: flags, display, .. } = self.arguments;
        let mut request = Request { think_budget: self.state.think_budget, ..self.request.clone() };
        flags.settle(&mut request, self.defaults.sampling.when(prompt.thinks), Some(self.seed), self.engine.monitor());
        let (overrides, thinks) = (&Overrides::default(), conversation.think == Some(true));
        let question = Question { flags, request: &request, overrides, prompt: &prompt, thinks };
        let answer = question.answer(&mut self.engine, display, Layout::Chat, self.terminal)?;
        if !display.output.quiet {
            self.terminal.say_dimmed(&summary::brief(&request, length, &answer.generation));
        }
        if matches!(answer.generation.finish, Finish::Context) {
            self.terminal.notice(&format!("the context of {context} tokens is full: {}", self.way_on));
        }
        let was_answered = !answer.generation.tokens.is_empty();
        conversation.messages.push(answer.into_reply()?.into_message());
        if was_answered {
            self.state.conversation = conversation;
        }
        Ok(())
    }
}
