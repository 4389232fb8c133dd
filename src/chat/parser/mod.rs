//! Splits an answer into reasoning, content and tool calls while it streams.
//!
//! Nothing is decided until the text that decides it has come, so the result is the same however the text is cut.

mod json;
mod scan;
#[cfg(test)]
mod tests;
mod xml;

use std::mem::take;

use sha2::{Digest, Sha256};

use super::conversation::Tool;
use super::prompt::{ChatPrompt, Reasoning};
use super::reply::{Event, Reply};
use crate::decode::{Finish, Generation};
use json::JsonCall;
use scan::{Found, Input, Miss, Outcome};
use xml::XmlCall;

const CALL_MARKERS: [&str; 2] = ["<tool_call>", "<|tool_call|>"];

enum State {
    /// Only here can `<think>` open the reasoning.
    Start,
    Text,
    Xml(XmlCall),
    Json(JsonCall),
    /// A closing tag may follow, or in a list the next call.
    AfterCall,
}

/// Turns the pieces of an answer into [`Event`]s. [`ChatPrompt::parser`] makes one.
pub struct Parser {
    tools: Vec<Tool>,
    id_prefix: String,
    pending: String,
    state: State,
    in_reasoning: bool,
    /// White space that is passed on only if more text follows it.
    gap: String,
    /// Whether the reasoning, or the content after it, has any text yet.
    has_text: bool,
    /// Whether a marker came after the last text.
    follows_marker: bool,
    calls: usize,
    /// Whether the current call has been announced and not ended.
    call_is_open: bool,
    /// The text of the current call, which goes back as text if it turns out to be none.
    call_text: String,
    in_list: bool,
    events: Vec<Event>,
}

impl ChatPrompt {
    /// Splits the answer to this prompt while it streams.
    pub fn parser(&self) -> Parser {
        Parser::new(self, &self.tools)
    }

    /// Splits the whole answer.
    pub fn reply(&self, answer: &Generation) -> Reply {
        let (mut parser, mut reply) = (self.parser(), Reply::default());
        let events = [parser.push(&answer.text), parser.finish(matches!(answer.finish, Finish::Eos))];
        events.iter().flatten().for_each(|event| reply.add(event));
        reply
    }
}

impl Parser {
    /// Without tools no calls are looked for.
    pub(crate) fn new(prompt: &ChatPrompt, tools: &[Tool]) -> Self {
        let digest = Sha256::digest(bytemuck::cast_slice(&prompt.tokens));
        Self {
            tools: tools.to_vec(),
            id_prefix: format!("call_{digest:.16x}"),
            pending: String::new(),
            state: State::Start,
            in_reasoning: prompt.reasoning == Reasoning::Open,
            gap: String::new(),
            has_text: false,
            follows_marker: false,
            calls: 0,
            call_is_open: false,
            call_text: String::new(),
            in_list: false,
            events: Vec::new(),
        }
    }

    pub fn push(&mut self, text: &str) -> Vec<Event> {
        self.pending += text;
        self.read(false, false);
        take(&mut self.events)
    }

    /// Gives what was held back. `ended_by_model` is false if a limit, a stop string or an interruption cut the answer.
    pub fn finish(&mut self, ended_by_model: bool) -> Vec<Event> {
        self.read(true, ended_by_model);
        if !self.in_reasoning && !self.follows_marker && !self.gap.is_empty() {
            self.events.push(Event::Content(take(&mut self.gap)));
        }
        take(&mut self.events)
    }

    fn read(&mut self, is_last: bool, ended_by_model: bool) {
        let pending = take(&mut self.pending);
        let mut input = Input { text: &pending, is_last };
        while let Some(next) = match self.state {
            State::Start => self.start(&mut input),
            State::Text => self.text(&mut input),
            State::Xml(_) | State::Json(_) => self.call(&mut input, ended_by_model),
            State::AfterCall => self.after_call(&mut input),
        } {
            self.state = next;
        }
        self.pending = input.text.to_owned();
    }

    fn start(&mut self, input: &mut Input<'_>) -> Option<State> {
        match input.word(&["<think>"]) {
            Ok(_) => self.in_reasoning = true,
            Err(Miss::Wait) => return None,
            Err(Miss::No) => {}
        }
        Some(State::Text)
    }

    fn text(&mut self, input: &mut Input<'_>) -> Option<State> {
        loop {
            let before_marker = input.take(input.text.find('<').unwrap_or(input.text.len()));
            self.emit(before_marker);
            if input.text.is_empty() {
                return None;
            }
            match self.marker(input) {
                Ok(next) => return Some(next),
                Err(Miss::Wait) => return None,
                Err(Miss::No) => self.emit(input.take(1)),
            }
        }
    }

    /// Models also call tools without ending their reasoning, so calls are looked for in both.
    fn marker(&mut self, input: &mut Input<'_>) -> Result<State, Miss> {
        match if self.in_reasoning { input.exactly(&["</think>"]) } else { Err(Miss::No) } {
            Ok(_) => {
                (self.in_reasoning, self.has_text, self.follows_marker) = (false, false, true);
                self.gap.clear();
                return Ok(State::Text);
            }
            Err(Miss::No) if !self.tools.is_empty() => {}
            Err(miss) => return Err(miss),
        }
        let mut ahead = *input;
        ahead.exactly(&CALL_MARKERS)?;
        let in_list = ahead.word(&["["]).is_ok();
        let state = match { ahead }.word(if in_list { &["{"] } else { &["{", "<function="] })? {
            "{" => {
                ahead.text = ahead.text.trim_start();
                State::Json(JsonCall::default())
            }
            tag => {
                ahead.word(&[tag])?;
                let name = ahead.name()?;
                self.announce(Found::Name(name.to_owned()));
                State::Xml(XmlCall::new(self.tools.iter().find(|tool| tool.name() == name).cloned()))
            }
        };
        (self.in_list, self.call_text) = (in_list, input.take(input.text.len() - ahead.text.len()).to_owned());
        Ok(state)
    }

    fn call(&mut self, input: &mut Input<'_>, ended_by_model: bool) -> Option<State> {
        let (before, mut found) = (input.text, Vec::new());
        let outcome = match &mut self.state {
            State::Xml(call) => call.read(input, ended_by_model, &mut found),
            State::Json(call) => call.read(input, &mut found),
            _ => unreachable!("only a call is read here"),
        };
        self.call_text += &before[..before.len() - input.text.len()];
        found.into_iter().for_each(|found| self.announce(found));
        match outcome {
            Outcome::Waiting => None,
            Outcome::Done => Some(State::AfterCall),
            Outcome::Broken => {
                let (text, was_open) = (take(&mut self.call_text), take(&mut self.call_is_open));
                self.events.extend(was_open.then_some(Event::CallCut));
                // A call that a limit cut is dropped. One that the model got wrong is shown, so that the user sees why.
                if was_open && input.is_last && !ended_by_model {
                    input.text = "";
                } else {
                    self.emit(&text);
                }
                Some(State::Text)
            }
        }
    }

    fn after_call(&mut self, input: &mut Input<'_>) -> Option<State> {
        let (mut ahead, expected): (_, &[&str]) = (*input, if self.in_list { &[",", "]"] } else { &["</tool_call>"] });
        let next = ahead.word(expected).and_then(|word| match word {
            "," => { ahead }.word(&["{"]).map(|_| State::Json(JsonCall::default())),
            "]" => Ok(State::AfterCall),
            _ => Ok(State::Text),
        });
        match next {
            Ok(next) => {
                self.in_list = matches!(next, State::Json(_));
                input.text = if self.in_list { ahead.text.trim_start() } else { ahead.text };
                self.call_text.clear();
                Some(next)
            }
            Err(Miss::Wait) => None,
            Err(Miss::No) => {
                // A limit may have cut the closing tag, and its beginning is no content.
                if input.is_last && expected.iter().any(|word| word.starts_with(input.text.trim())) {
                    input.text = "";
                }
                Some(State::Text)
            }
        }
    }

    fn announce(&mut self, found: Found) {
        self.events.push(match found {
            Found::Name(name) => {
                (self.calls, self.call_is_open, self.follows_marker) = (self.calls + 1, true, true);
                self.gap.clear();
                Event::CallStart { id: format!("{}{}", self.id_prefix, self.calls), name }
            }
            Found::Arguments(json) if json.is_empty() => return,
            Found::Arguments(json) => Event::CallArguments(json),
            Found::End => {
                self.call_is_open = false;
                Event::CallEnd
            }
        });
    }

    /// The white space around a marker belongs to the marker, but the indent of the content's first line is kept.
    fn emit(&mut self, text: &str) {
        let (words, space) = text.split_at(text.trim_end().len());
        if !words.is_empty() {
            let mut text = take(&mut self.gap) + words;
            let blank = &text[..text.len() - text.trim_start().len()];
            let dropped = match (self.has_text, self.in_reasoning, self.follows_marker) {
                (false, true, _) => blank.len(),
                (false, false, true) => blank.rfind('\n').map_or(0, |newline| newline + 1),
                _ => 0,
            };
            text.drain(..dropped);
            (self.has_text, self.follows_marker) = (true, false);
            match (self.events.last_mut(), self.in_reasoning) {
                (Some(Event::Reasoning(last)), true) | (Some(Event::Content(last)), false) => *last += &text,
                (_, true) => self.events.push(Event::Reasoning(text)),
                (_, false) => self.events.push(Event::Content(text)),
            }
        }
        self.gap += space;
    }
}
