//! Turns the tokens of one choice into updates. It takes them one by one, so their grouping into steps changes nothing.

use std::sync::Arc;

use serde_json::Value;

use super::answer::{Ending, Reason, Scored, Update};
use super::prepare::{Prompt, Work};
use crate::chat::{Event, Parser};
use crate::decode::{Finish, Generation, Token};

pub struct Narration {
    work: Arc<Work>,
    /// The index of the choice's prompt.
    prompt: usize,
    /// Raw text is passed on as it is.
    parser: Option<Parser>,
    updates: Vec<Update>,
    pub generated: usize,
    reasoning_tokens: usize,
    has_whole_call: bool,
    has_cut_call: bool,
}

impl Narration {
    pub fn new(work: Arc<Work>, prompt: usize) -> Self {
        let (parser, echo) = match &work.prompts[prompt] {
            Prompt::Chat(prompt) => (Some(Parser::new(prompt, &work.tools, work.request.constraint.is_some())), None),
            Prompt::Raw { echo, .. } => (None, echo.clone()),
        };
        let updates = Vec::from_iter(echo.map(|text| Update::Parsed(Event::Content(text))));
        let (generated, reasoning_tokens, has_whole_call, has_cut_call) = Default::default();
        Self { work, prompt, parser, updates, generated, reasoning_tokens, has_whole_call, has_cut_call }
    }

    /// Whether the one call that was allowed has been made.
    pub fn is_complete(&self) -> bool {
        self.work.single_call && self.has_whole_call
    }

    pub fn push(&mut self, token: Token) {
        if self.is_complete() || self.work.prompt_only {
            return;
        }
        self.generated += 1;
        self.updates.extend(token.step.map(Update::Step));
        self.updates.extend(self.scored(token.id, token.logprob, &token.top));
        let events = match &mut self.parser {
            Some(parser) => parser.push(&token.text),
            None => vec![Event::Content(token.text)],
        };
        self.note(events);
    }

    fn scored(&self, token: u32, logprob: Option<f32>, top: &[(u32, f32)]) -> Option<Update> {
        let top = top.iter().take(self.work.logprobs?).copied().collect();
        Some(Update::Scored(Scored { token, logprob, top }))
    }

    fn note(&mut self, events: Vec<Event>) {
        for event in events {
            if self.is_complete() {
                break;
            }
            match event {
                Event::Reasoning(_) => self.reasoning_tokens = self.generated,
                Event::CallEnd => self.has_whole_call = true,
                Event::CallCut => self.has_cut_call = true,
                _ => {}
            }
            self.updates.push(Update::Parsed(event));
        }
    }

    /// The updates that can go out now. A prompt's log-probabilities come first, and are known only at the end.
    pub fn take(&mut self) -> Vec<Update> {
        if self.work.request.prompt_logprobs { Vec::new() } else { std::mem::take(&mut self.updates) }
    }

    /// The last updates, and how the choice ended.
    pub fn finish(mut self, generation: &Generation, stats: Value) -> (Vec<Update>, Ending) {
        let ended_by_model = matches!(generation.finish, Finish::Eos);
        let held_back = self.parser.as_mut().map(|parser| parser.finish(ended_by_model));
        self.note(held_back.unwrap_or_default());
        let reason = match &generation.stop {
            _ if self.work.prompt_only => Reason::Length,
            _ if matches!(generation.finish, Finish::Context) && !self.is_complete() => Reason::Context,
            _ if self.has_cut_call && !ended_by_model => Reason::Length,
            _ if self.is_complete() => Reason::ToolCalls,
            None if !ended_by_model => Reason::Length,
            _ if self.has_whole_call => Reason::ToolCalls,
            Some(text) => Reason::StopString(text.clone()),
            None => Reason::EndOfTurn,
        };
        let mut updates = Vec::new();
        if self.work.request.prompt_logprobs {
            let tokens = self.work.prompts[self.prompt].tokens();
            let later = tokens[1..].iter().zip(&generation.prompt_logprobs);
            updates.extend(self.scored(tokens[0], None, &[]));
            updates.extend(
                later.filter_map(|(&token, logprobs)| self.scored(token, Some(logprobs.logprob), &logprobs.top)),
            );
        }
        updates.append(&mut self.updates);
        (updates, Ending { reason, generated: self.generated, reasoning_tokens: self.reasoning_tokens, stats })
    }
}
