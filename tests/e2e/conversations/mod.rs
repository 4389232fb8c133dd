//! Conversations: their prompts, the prefix cache, and `chat`.

mod cache;
mod chat;
mod files;
mod reasoning;
mod templates;
