//! A conversation on disk: what `/save` writes, and what `/load` and `run --messages` read.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::chat::{Conversation, mend_surrogates};
use crate::support::{Monitor, Refusal, disk, plain_text, refuse};

const FORMAT: u64 = 1;
const MAX_BYTES: u64 = 64 << 20;
/// The fields of a request that a conversation has, or that change nothing in its answer.
const KNOWN_FIELDS: [&str; 9] = [
    "format",
    "messages",
    "tools",
    "reasoning_effort",
    "enable_thinking",
    "chat_template_kwargs",
    "continue_final_message",
    "model",
    "stream",
];

/// A file without a `format` is a request of OpenAI's, or just its messages.
pub fn read(path: &Path, monitor: &dyn Monitor) -> Result<Conversation> {
    let (document, conversation) = read_document(path)?;
    let fields = document.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
    let others = Vec::from_iter(fields.map(|(name, _)| name.as_str()).filter(|name| !KNOWN_FIELDS.contains(name)));
    if !others.is_empty() {
        let (name, others) = (plain_text::name(path), others.join(", "));
        monitor.notice(&format!("only the conversation is read from {name}, and not {others}: flags set the rest"));
    }
    Ok(conversation)
}

fn read_document(path: &Path) -> Result<(Value, Conversation)> {
    let (text, name) = (plain_text::read(path, MAX_BYTES)?, plain_text::name(path));
    let document: Value = serde_json::from_slice(&mend_surrogates(text.as_bytes()))
        .map_err(|cause| Refusal(format!("{name} is not JSON: {cause}")))?;
    if let Some(format) = document["format"].as_u64().filter(|&format| format > FORMAT) {
        refuse!("{name} has format {format}, and this release reads up to {FORMAT}: upgrade draftree");
    }
    let conversation = Conversation::from_json(&document).map_err(|cause| Refusal(format!("{name}: {cause}")))?;
    Ok((if document.is_array() { json!({ "messages": document }) } else { document }, conversation))
}

/// Writes over nothing but a conversation, whose other fields stay. If that has turns or tools that this one lacks, it
/// is first kept under another name, which is returned.
pub fn write(path: &Path, conversation: &Conversation) -> Result<Option<PathBuf>> {
    let (mut document, earlier) = match path.metadata() {
        Ok(about) if about.len() > 0 || !about.is_file() => match about.is_file().then(|| read_document(path)) {
            Some(Ok(found)) => found,
            _ => refuse!("{} exists and is not a conversation, so it is left as it is", path.display()),
        },
        _ => (json!({ "format": FORMAT, "messages": [] }), Conversation::default()),
    };
    // The messages that have not changed stay as they were written, with any images and fields that we do not read.
    let same = earlier.messages.iter().zip(&conversation.messages).take_while(|(old, new)| old == new).count();
    let unchanged = document["messages"].as_array().into_iter().flatten().take(same).cloned();
    document["messages"] =
        unchanged.chain(conversation.messages[same..].iter().map(|message| json!(message))).collect();
    if document["format"].is_null() {
        document["format"] = FORMAT.into();
    }
    let has_new_tools = !conversation.tools.is_empty() && conversation.tools != earlier.tools;
    if has_new_tools {
        document["tools"] = json!(conversation.tools);
    }

    let mut copy = None;
    let written = disk::rewrite(path, |replacement| {
        fs::write(replacement, format!("{document:#}\n"))?;
        if same < earlier.messages.len() || has_new_tools && !earlier.tools.is_empty() {
            copy = Some(keep_copy(&path.canonicalize()?)?);
        }
        Ok(())
    });
    written.map(|()| copy).with_context(|| format!("cannot write {}", path.display()))
}

/// The name is that of GNU's numbered backups. A second link to the file keeps its owner and its mode.
fn keep_copy(path: &Path) -> Result<PathBuf> {
    let mut names = (1..).map(|number| path.with_added_extension(format!("~{number}~")));
    let copy = names.find(|name| name.symlink_metadata().is_err()).expect("the numbers do not end");
    fs::hard_link(path, &copy).or_else(|_| fs::copy(path, &copy).map(drop))?;
    Ok(copy)
}
