//! `draftree chat`: a conversation in the terminal, or one turn for each line of a pipe.

mod commands;
mod lines;

use std::io::{self, IsTerminal};
use std::sync::Arc;

use anyhow::Result;
use clap::Parser;

use self::commands::Command;
use self::lines::{LineEditor, piped_lines};
use super::Terminal;
use super::answer::{DisplayFlags, Question, summary};
use super::flags::{AnswerFlags, CacheFlags, ModelFlags};
use super::notices::EachNoticeOnce;
use crate::chat::{Conversation, Message, Role};
use crate::decode::{Finish, Request};
use crate::engine::{Engine, Overrides, Pair};
use crate::support::{Monitor, Refusal, refuse};

#[derive(Parser)]
#[command(args_override_self = true, allow_negative_numbers = true)]
#[command(mut_arg("ctx", |flag| flag.help("The conversation's tokens at most [default: the most that fits]")))]
#[command(mut_arg("json", |flag| flag.help("Print each answer as one line of JSON, as run does")))]
#[command(mut_arg("raw", |flag| flag.hide(true)))]
pub struct Arguments {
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
    conversation: Conversation,
    /// What to do about a full context.
    way_on: &'static str,
}

pub fn run(arguments: &Arguments, terminal: &Arc<Terminal>) -> Result<()> {
    let (answer, is_typed) = (&arguments.answer, io::stdin().is_terminal());
    if answer.raw {
        refuse!("--raw is for run: a chat needs the model's chat template");
    }
    let mut request = answer.request(&**terminal)?;
    request.check()?;
    arguments.display.report_idle(&**terminal);
    let mut pair = Pair::open(
        &arguments.models.setup(answer.budget, false),
        Arc::new(EachNoticeOnce::new(terminal).showing_prompts()),
    )?;
    answer.complete(&mut request, &pair)?;
    let plan = match arguments.models.ctx {
        Some(context) => pair.plan(context)?,
        None => pair.plan_largest()?,
    };
    if arguments.display.output.verbose {
        terminal.say(&summary::shapes(&pair));
    }
    let mut engine = Engine::upload(pair, plan)?;
    arguments.cache.apply(&mut engine);

    let messages = Vec::from_iter(answer.system.iter().map(|text| Message::new(Role::System, text)));
    let conversation = Conversation { messages, think: Some(answer.think), ..Conversation::default() };
    let way_on = match is_typed {
        true => "/trim forgets the older half, /undo the last turn, and /clear all; or /save, and raise --ctx",
        false => "raise --ctx, or send fewer turns",
    };
    let mut session = Session { arguments, terminal, engine, request, conversation, way_on };
    if is_typed { session.converse() } else { session.read_pipe() }
}

impl Session<'_> {
    /// Every line is a turn, so that no text is taken for a command.
    fn read_pipe(&mut self) -> Result<()> {
        for line in piped_lines() {
            self.turn(line?)?;
            (self.terminal as &dyn Monitor).check()?;
        }
        Ok(())
    }

    fn converse(&mut self) -> Result<()> {
        let mut editor = LineEditor::new(!self.arguments.no_history, self.terminal)?;
        let (model, context) = (&self.engine.setup().model, self.engine.context());
        let seed = self.request.sampling.map(|sampling| format!(", seed {}", sampling.seed)).unwrap_or_default();
        self.terminal.say(&format!("{model}, with a context of {context} tokens{seed}\n/help lists the commands."));
        while let Some(line) = editor.read(self.terminal)? {
            let outcome = match Command::parse(&line) {
                Command::Quit => break,
                Command::Say(text) => self.terminal.with_ctrl_c_spared(|| self.turn(text.to_owned())),
                command => (command.apply(&mut self.conversation).map(|report| self.terminal.say(&report)))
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

    /// A question that gets no answer at all is left out of the conversation.
    fn turn(&mut self, text: String) -> Result<()> {
        let mut conversation = self.conversation.clone();
        conversation.messages.push(Message::new(Role::User, text));
        let (prompt, context) = (self.engine.encode_chat(&conversation)?, self.engine.context());
        let length = prompt.tokens.len();
        if length >= context {
            refuse!("this turn makes {length} tokens, too many for the context of {context}: {}", self.way_on);
        }
        let Arguments { answer: flags, display, .. } = self.arguments;
        let question = Question { flags, request: &self.request, overrides: &Overrides::default(), prompt: &prompt };
        let answer = question.answer(&mut self.engine, display, true, self.terminal)?;
        if !display.output.quiet {
            self.terminal.say_dimmed(&summary::brief(&self.request, length, &answer.generation));
        }
        if matches!(answer.generation.finish, Finish::Context) {
            self.terminal.notice(&format!("the context of {context} tokens is full: {}", self.way_on));
        }
        let was_answered = !answer.generation.tokens.is_empty();
        conversation.messages.push(answer.into_reply()?.into_message());
        if was_answered {
            self.conversation = conversation;
        }
        Ok(())
    }
}
