//! Conversations: messages and tools become a prompt through the model's chat template, and the model's text is split
//! into reasoning, content and tool calls.

mod begun;
mod blocks;
mod conversation;
mod normalise;
mod parser;
mod phase;
mod preset;
mod prompt;
mod reply;
mod schema;
mod surrogates;
mod template;
#[cfg(test)]
mod tests;
mod traits;
mod variables;

pub use blocks::{block_text, content_text};
pub use conversation::{Conversation, Message, Role, Tool, ToolCall};
pub use parser::{FUNCTION, Marker, OPENERS, Parser, Prose};
pub use phase::Phase;
pub use preset::Preset;
pub use prompt::{Chat, ChatPrompt, Reasoning};
pub use reply::{Event, Reply};
pub use schema::{Branch, Kinds, MAX_DEPTH as MAX_SCHEMA_DEPTH, Schema, format_pattern};
pub use surrogates::mend_surrogates;
pub use template::{MAX_TEMPLATE_BYTES, STACK_BYTES as TEMPLATE_STACK_BYTES};
pub use traits::CallFormat;
pub use variables::{EFFORTS, RESERVED_VARIABLES};
