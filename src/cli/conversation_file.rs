//! A conversation on disk: what `/save` writes, and what `/load` and `run --messages` read.

use std::path::Path;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::chat::Conversation;
use crate::support::{Refusal, disk, plain_text, refuse};

const FORMAT: u64 = 1;
const MAX_BYTES: u64 = 64 << 20;

/// A file without a `format` is a request of OpenAI's, or just its messages.
pub fn read(path: &Path) -> Result<Conversation> {
    let (text, name) = (plain_text::read(path, MAX_BYTES)?, plain_text::name(path));
    let document: Value =
        serde_json::from_str(&text).map_err(|cause| Refusal(format!("{name} is not JSON: {cause}")))?;
    if let Some(format) = document["format"].as_u64().filter(|&format| format > FORMAT) {
        refuse!("{name} has format {format}, and this release reads up to {FORMAT}: upgrade draftree");
    }
    Ok(Conversation::from_json(&document).map_err(|cause| Refusal(format!("{name}: {cause}")))?)
}

/// It replaces only an earlier conversation.
pub fn write(path: &Path, conversation: &Conversation) -> Result<()> {
    if path.metadata().is_ok_and(|about| about.len() > 0 || !about.is_file()) && !(path.is_file() && read(path).is_ok())
    {
        refuse!("{} exists and is not a conversation, so it is left as it is", path.display());
    }
    let mut document = json!({ "format": FORMAT, "messages": conversation.messages });
    if !conversation.tools.is_empty() {
        document["tools"] = json!(conversation.tools);
    }
    let written = disk::write_atomically(path, format!("{document:#}\n").as_bytes());
    written.with_context(|| format!("cannot write {}", path.display()))
}
