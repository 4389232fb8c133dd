//! Splits an answer into reasoning, content and tool calls while it streams.
//!
//! A call is an action, so markers count by their place (`prose`), and text that only quotes a call never gives one.
//! Nothing is decided until the text that decides it has come, so the result is the same however the text is cut.

mod arguments;
mod content;
mod json;
mod mend;
mod prose;
mod reasoning;
mod scan;
#[cfg(test)]
mod tests;
mod value;
mod xml;

use std::mem::take;

use super::conversation::Tool;
use super::prompt::{ChatPrompt, Reasoning};
use super::reply::Event;
use content::Content;
pub use prose::{FUNCTION, Marker, OPENERS, Prose};
use reasoning::Thoughts;
use scan::{Input, Miss};

enum Stage {
    /// Only here can `<think>` open the reasoning. The text so far may be its beginning.
    Start(String),
    Reasoning,
    Content,
}

/// Turns the pieces of an answer into [`Event`]s. [`ChatPrompt::parser`] makes one.
pub struct Parser {
    stage: Stage,
    thoughts: Thoughts,
    content: Content,
}

impl ChatPrompt {
    /// Splits the answer to this prompt while it streams.
    pub fn parser(&self) -> Parser {
        Parser::new(self, &self.tools, self.tools.iter().any(Tool::is_strict))
    }
}

impl Parser {
    /// Without `tools` no calls are looked for. Where the answer `has_grammar`, only what that grammar checks is a call.
    pub(crate) fn new(prompt: &ChatPrompt, tools: &[Tool], has_grammar: bool) -> Self {
        let is_open = prompt.reasoning == Reasoning::Open;
        let goes_on = is_open && !prompt.opens_message;
        let stage = match (goes_on, prompt.begun.is_empty()) {
            (true, _) => Stage::Reasoning,
            (false, true) => Stage::Start(String::new()),
            (false, false) => Stage::Content,
        };
        let thoughts = Thoughts::new(is_open, goes_on, !tools.is_empty(), has_grammar);
        Self { stage, thoughts, content: Content::new(prompt, tools, has_grammar) }
    }

    pub fn push(&mut self, text: &str) -> Vec<Event> {
        self.read(Input { text, is_last: false, ended_by_model: false })
    }

    /// Gives what was held back. `ended_by_model` is false if a limit, a stop string or an interruption cut the answer.
    pub fn finish(&mut self, ended_by_model: bool) -> Vec<Event> {
        self.read(Input { text: "", is_last: true, ended_by_model })
    }

    fn read(&mut self, input: Input<'_>) -> Vec<Event> {
        match &mut self.stage {
            Stage::Start(so_far) => {
                let text = take(so_far) + input.text;
                let mut rest = Input { text: &text, ..input };
                self.stage = match rest.word(&[prose::THINK]) {
                    Err(Miss::Wait) => {
                        self.stage = Stage::Start(text);
                        return Vec::new();
                    }
                    Err(Miss::No) if !self.thoughts.was_opened => Stage::Content,
                    _ => Stage::Reasoning,
                };
                self.read(rest)
            }
            Stage::Reasoning => {
                let (reasoning, answer) = self.thoughts.read(input, |text| self.content.closing_calls(text));
                let mut events = Vec::from_iter((!reasoning.is_empty()).then_some(Event::Reasoning(reasoning)));
                if let Some(text) = &answer {
                    self.stage = Stage::Content;
                    self.content.follow_marker();
                    events.extend(self.content.read(Input { text, ..input }));
                }
                events
            }
            Stage::Content => self.content.read(input),
        }
    }
}
