//! Anthropic's messages.

mod read;
mod write;

pub use read::read;
pub use write::error;
