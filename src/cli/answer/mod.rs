//! One answer, as `run` and `chat` give it: streamed or as JSON, and then summed up.

mod display;
pub mod document;
pub mod summary;
mod wrap;

use std::io;

use anyhow::{Context, Result};

use self::display::Display;
pub use self::display::Layout;
use super::flags::AnswerFlags;
use super::output_flags::OutputFlags;
use super::{Terminal, print_json};
use crate::chat::{ChatPrompt, Reply};
use crate::decode::{Finish, Generation, Request};
use crate::engine::{Engine, Overrides};
use crate::support::Monitor;

#[derive(clap::Args)]
#[command(mut_arg("verbose", |flag| flag.help("Also print the models' shapes, the memory, the first logits' range and the time of each phase")))]
#[command(mut_arg("quiet", |flag| flag.help("Print no summary")))]
pub struct DisplayFlags {
    #[command(flatten)]
    pub output: OutputFlags,
    /// Colour each token by who guessed it: green the draft, magenta lookup, cyan a schema
    #[arg(long, help_heading = "Output")]
    show_steps: bool,
}

impl DisplayFlags {
    pub fn report_idle(&self, monitor: &dyn Monitor) {
        if self.show_steps && (self.output.json || !console::colors_enabled()) {
            monitor.notice("--show-steps has no effect: it needs text on a terminal with colours");
        }
    }
}

/// A prompt and all that it is answered with.
pub struct Question<'a> {
    pub flags: &'a AnswerFlags,
    pub request: &'a Request,
    pub overrides: &'a Overrides,
    /// A raw prompt has only its tokens.
    pub prompt: &'a ChatPrompt,
    /// Whether the user has asked for reasoning.
    pub thinks: bool,
}

pub struct Answer {
    pub generation: Generation,
    pub reply: Reply,
    pub printed: io::Result<()>,
}

impl Question<'_> {
    pub fn answer(
        &self,
        engine: &mut Engine,
        flags: &DisplayFlags,
        layout: Layout,
        terminal: &Terminal,
    ) -> Result<Answer> {
        let mut request = self.prompt.request(self.request);
        if request.constraint.is_none() {
            request.constraint = engine.models().grammars.strict_tools(self.prompt)?;
        }
        let mut run = engine.start_with(&self.prompt.tokens, &request, self.overrides)?;
        let (mut display, mut printed) =
            ((!flags.output.json).then(|| Display::new(self.prompt, layout, flags.show_steps)), Ok(()));
        while run.finish().is_none() && printed.is_ok() {
            let step = engine.step(&mut run);
            printed = display.as_mut().map_or(Ok(()), |display| display.show(&step));
        }
        let generation = engine.finish(run);
        let reply = if self.flags.raw { Reply::of_text(&generation.text) } else { self.prompt.reply(&generation) };
        let printed = printed.and_then(|()| match display {
            Some(display) => display.finish(&generation),
            None => print_json(&document::Answered::new(engine, self, &generation, &reply)),
        });
        if flags.output.verbose {
            terminal.say(&summary::diagnostics(engine, &generation));
        }
        Ok(Answer { generation, reply, printed })
    }
}

impl Answer {
    /// Fails if the run did, or if it could not be printed.
    pub fn into_reply(self) -> Result<Reply> {
        match (self.generation.finish, self.printed) {
            (Finish::Error(error), _) => Err(error),
            (_, Err(error)) if error.kind() == io::ErrorKind::BrokenPipe => Err(error.into()),
            (_, printed) => printed.map(|()| self.reply).context("cannot write to standard output"),
        }
    }
}
