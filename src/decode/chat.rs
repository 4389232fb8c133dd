//! How a conversation's prompt becomes a request, and a run's result becomes its reply.

use super::{Finish, Generation, Request};
use crate::chat::{ChatPrompt, Reply};

impl ChatPrompt {
    /// `settings`, with what the engine should know of this prompt, such as where to keep checkpoints.
    pub fn request(&self, settings: &Request) -> Request {
        Request {
            constraint: settings.constraint.as_ref().map(|constraint| constraint.going_on_from(&self.begun)),
            checkpoints: self.marks.clone(),
            stop: if settings.stop.is_empty() { &self.stop } else { &settings.stop }.clone(),
            opens_text: self.opens_message,
            phase: self.phase(),
            drops_reasoning: self.drops_reasoning,
            ..settings.clone()
        }
    }

    /// Splits the whole answer.
    pub fn reply(&self, answer: &Generation) -> Reply {
        let (mut parser, mut reply) = (self.parser(), Reply::default());
        let events = [parser.push(&answer.text), parser.finish(matches!(answer.finish, Finish::Eos))];
        events.iter().flatten().for_each(|event| reply.add(event));
        reply
    }
}
