//! The parts of an answer: as they stream, and gathered.

use super::conversation::{Message, Role, ToolCall};

/// A piece of an answer. Calls never overlap, and each ends with `CallEnd` or `CallCut`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    Reasoning(String),
    Content(String),
    /// The id follows from the prompt and the call's number, so it differs from turn to turn.
    CallStart {
        id: String,
        name: String,
    },
    /// A piece of the JSON text of the arguments.
    CallArguments(String),
    CallEnd,
    /// The call that was started is not whole, and must not be run.
    CallCut,
}

/// An answer, split into its parts.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Reply {
    pub reasoning: String,
    pub content: String,
    /// Only those that the model completed.
    pub tool_calls: Vec<ToolCall>,
    open_call: Option<ToolCall>,
}

impl Reply {
    pub(crate) fn of_text(content: &str) -> Self {
        Self { content: content.to_owned(), ..Self::default() }
    }

    pub(crate) fn add(&mut self, event: &Event) {
        match event {
            Event::Reasoning(text) => self.reasoning += text,
            Event::Content(text) => self.content += text,
            Event::CallStart { id, name } => self.open_call = Some(ToolCall::new(id, name, "")),
            Event::CallArguments(text) => self.open_call.iter_mut().for_each(|call| call.arguments += text),
            Event::CallEnd => self.tool_calls.extend(self.open_call.take()),
            Event::CallCut => self.open_call = None,
        }
    }

    /// The assistant's message, for the next turn of the conversation.
    pub fn into_message(self) -> Message {
        let reasoning = Some(self.reasoning).filter(|reasoning| !reasoning.is_empty());
        Message { reasoning, tool_calls: self.tool_calls, ..Message::new(Role::Assistant, self.content) }
    }
}
