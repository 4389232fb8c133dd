//! Anthropic's messages.

mod history;
mod read;
mod write;

pub use read::read;
pub use write::error;
