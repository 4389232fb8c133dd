//! Reads the reasoning, and finds its end.
//!
//! Models weigh calls in their reasoning and then reject them. They also make calls without closing it. Only the end
//! of the turn tells which it was, so the text from a call on is held back until then, or until the reasoning closes.

use std::mem::take;

use super::prose::{END_OF_THINK, FUNCTION, Marker, Prose};
use super::scan::Input;
use crate::chat::CallFormat;

#[derive(Default)]
pub struct Thoughts {
    /// Whether the prompt has opened the reasoning.
    pub was_opened: bool,
    looks_for_calls: bool,
    /// A grammar begins at the first `</think>` that may close the reasoning, so that one does.
    has_grammar: bool,
    prose: Prose,
    /// The text that has been read and not passed on. The two places below lie in it.
    held: String,
    first_call: Option<usize>,
    /// A quoted `</think>` at the end of a line. It was the real one if no other comes.
    doubtful_end: Option<usize>,
    has_text: bool,
    /// White space that is passed on only if more reasoning follows it.
    gap: String,
}

impl Thoughts {
    pub fn new(was_opened: bool, has_text: bool, looks_for_calls: bool, has_grammar: bool) -> Self {
        Self { was_opened, has_text, looks_for_calls, has_grammar, ..Self::default() }
    }

    /// Gives the reasoning that is certain now and, once that has ended, the text after it. `closing_calls` finds where
    /// the calls begin with which a text ends.
    pub fn read(
        &mut self,
        input: Input<'_>,
        closing_calls: impl FnOnce(&str) -> Option<usize>,
    ) -> (String, Option<String>) {
        let start = self.held.len();
        self.held += input.text;
        for (end, byte) in (start + 1..).zip(input.text.bytes()) {
            let tag = match self.prose.read(byte) {
                Some(marker) if self.closes(marker) => return self.split(end - END_OF_THINK.len(), end),
                Some(Marker::Opener(opener)) => opener,
                Some(Marker::Call(CallFormat::Xml)) => FUNCTION,
                _ if byte == b'\n' && !self.has_grammar && self.held[..end - 1].ends_with(END_OF_THINK) => {
                    self.doubtful_end.get_or_insert(end - 1 - END_OF_THINK.len());
                    continue;
                }
                _ => continue,
            };
            self.first_call = self.first_call.or(self.looks_for_calls.then(|| end - tag.len()));
        }
        if !input.is_last {
            return (self.release(), None);
        }
        if let Some(end) = self.doubtful_end.filter(|&end| self.is_real_end(end, input.ended_by_model)) {
            return self.split(end, end + END_OF_THINK.len());
        }
        let first_call = self.first_call.filter(|_| input.ended_by_model);
        match first_call.and_then(|first| Some(first + closing_calls(&self.held[first..])?)) {
            Some(calls) => self.split(calls, calls),
            None => (self.pass_on(self.held.len()), None),
        }
    }

    fn closes(&self, marker: Marker) -> bool {
        if self.has_grammar { marker.ends_reasoning() } else { marker == Marker::EndOfThink { is_fenced: false } }
    }

    /// An example is followed by the end of its fence, and an answer by whole fences. Text that was cut shows neither,
    /// and is then trusted with no call.
    fn is_real_end(&self, end: usize, ended_by_model: bool) -> bool {
        let mut prose = Prose::default();
        let markers = self.held[end + END_OF_THINK.len()..].bytes().filter_map(|byte| prose.read(byte));
        let calls = markers.filter(|marker| matches!(marker, Marker::Call(format) if *format != CallFormat::Bare));
        (calls.count() == 0 || ended_by_model) && !prose.is_in_fence()
    }

    fn split(&mut self, end_of_reasoning: usize, start_of_answer: usize) -> (String, Option<String>) {
        let answer = self.held.split_off(start_of_answer);
        (self.pass_on(end_of_reasoning), Some(answer))
    }

    /// Passes on all that nothing later can change.
    fn release(&mut self) -> String {
        let tag = if self.held.ends_with(END_OF_THINK) { END_OF_THINK.len() } else { self.prose.begun_tag() };
        let length = self.first_call.into_iter().chain(self.doubtful_end).fold(self.held.len() - tag, usize::min);
        self.first_call.iter_mut().chain(&mut self.doubtful_end).for_each(|place| *place -= length);
        self.pass_on(length)
    }

    /// The white space at both ends of the reasoning belongs to its markers.
    fn pass_on(&mut self, length: usize) -> String {
        let text = String::from_iter(self.held.drain(..length));
        let text = if self.has_text { &text } else { text.trim_start() };
        let (words, space) = text.split_at(text.trim_end().len());
        self.has_text |= !words.is_empty();
        let passed = if words.is_empty() { String::new() } else { take(&mut self.gap) + words };
        self.gap += space;
        passed
    }
}
