//! Conversations: messages and tools become a prompt through the model's chat template, and the model's text is split
//! into reasoning, content and tool calls.

mod conversation;
mod normalise;
mod parser;
mod prompt;
mod reply;
mod schema;
mod template;
#[cfg(test)]
mod tests;
mod traits;

pub use conversation::{Conversation, Message, Role, Tool, ToolCall};
pub use parser::Parser;
pub use prompt::{Chat, ChatPrompt, Reasoning};
pub use reply::{Event, Reply};
pub use schema::allows_string;
pub use template::MAX_TEMPLATE_BYTES;
pub use traits::CallFormat;
