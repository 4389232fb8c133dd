//! Turns the blocks of a history into text, in whichever protocol they come.
//!
//! A client sends its whole history again, so the refusal of one old block would end the conversation. Hence no block
//! is refused: the text that it holds reaches the prompt, and a note stands in for the rest.

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD_PAD_INDIFFERENT as BASE64;
use serde_json::{Map, Value};

use crate::support::plain_text;

/// Every note ends with these words.
pub const LEFT_OUT: &str = " left out: this model reads only text]";
/// A block whose type has one of these words in it is a picture or a sound.
const MEDIA: [&str; 4] = ["image", "audio", "video", "screenshot"];
/// These keys hold what the protocol needs, and nothing that a reader would miss.
const BOOKKEEPING: [&str; 12] = [
    "type",
    "id",
    "role",
    "status",
    "execution",
    "signature",
    "fingerprint",
    "media_type",
    "mimeType",
    "cache_control",
    "citations",
    "annotations",
];
const MAX_KIND_BYTES: usize = 64;

/// The text of a message's content, which is a string, a block, or an array of either. `gap` goes between two texts.
pub fn content_text(content: &Value, gap: &str) -> String {
    blocks_text(content.as_array().map_or(std::slice::from_ref(content), Vec::as_slice), gap)
}

/// As [`content_text`]. A block that is more than text always has lines of its own.
pub(super) fn blocks_text<'a>(blocks: impl IntoIterator<Item = &'a Value>, gap: &str) -> String {
    let (mut text, mut follows_text) = (String::new(), None);
    for block in blocks.into_iter().filter(|block| !block.is_null()) {
        let is_text = plain(block).is_some();
        text.extend(follows_text.replace(is_text).map(|follows_text| match follows_text && is_text {
            false if gap.is_empty() => "\n",
            _ => gap,
        }));
        text += &block_text(block);
    }
    text
}

/// Plain text comes as it is. Any other block comes under its type, with every text in it on a line of its own.
pub fn block_text(block: &Value) -> String {
    if let Some(text) = plain(block) {
        return text.to_owned();
    }
    let Value::Object(fields) = block else { return block.to_string() };
    let mut lines = Vec::new();
    gather_fields(fields, &mut lines);
    match &lines[..] {
        [] => note(kind(fields)),
        [only] if only.ends_with(LEFT_OUT) => note(kind(fields)),
        _ => format!("[{}]\n{}", kind(fields), lines.join("\n")),
    }
}

fn plain(block: &Value) -> Option<&str> {
    match block["type"].as_str() {
        None => block.as_str().or(block["text"].as_str()),
        Some("refusal") => block["refusal"].as_str(),
        Some(kind) if kind.ends_with("text") && block["text"].is_null() => block.get("data").is_none().then_some(""),
        Some(kind) => block["text"].as_str().filter(|_| kind.ends_with("text")),
    }
}

fn kind(fields: &Map<String, Value>) -> &str {
    let kind = fields.get("type").and_then(Value::as_str).unwrap_or("block");
    &kind[..kind.floor_char_boundary(MAX_KIND_BYTES)]
}

pub(super) fn note(kind: &str) -> String {
    format!("[{kind}{LEFT_OUT}")
}

fn gather(value: &Value, lines: &mut Vec<String>) {
    match value {
        Value::String(text) if text.is_empty() => {}
        Value::String(text) if text.starts_with("data:") && text.contains(";base64,") => lines.push(file_text(text)),
        Value::String(text) => lines.push(text.clone()),
        Value::Array(items) => items.iter().for_each(|item| gather(item, lines)),
        Value::Object(fields) => gather_fields(fields, lines),
        Value::Null | Value::Bool(_) | Value::Number(_) => {}
    }
}

fn gather_fields(fields: &Map<String, Value>, lines: &mut Vec<String>) {
    let kind = kind(fields);
    if MEDIA.iter().any(|word| kind.contains(word)) {
        lines.push(note(kind));
        return fields.get("transcript").into_iter().for_each(|transcript| gather(transcript, lines));
    }
    for (key, value) in fields {
        match (key.as_str(), value) {
            (_, Value::Null) => {}
            ("data" | "file_data" | "blob", Value::String(data)) if kind != "text" => lines.push(file_text(data)),
            // The server fetches nothing, so the model must not take a file's address for its content.
            ("file_id" | "file_url", _) => lines.push(note("file")),
            ("url", _) if kind == "url" => lines.push(note("file")),
            (key, _) if BOOKKEEPING.contains(&key) || key.ends_with("_id") || key.starts_with("encrypted_") => {}
            ("input" | "arguments" | "action", Value::Object(_)) => lines.push(value.to_string()),
            (_, Value::Number(_) | Value::Bool(true)) => lines.push(format!("{key}: {value}")),
            _ => gather(value, lines),
        }
    }
}

/// The text of a file in base64, which may be a `data:` address. A PDF is not text even if all its bytes are ASCII.
fn file_text(data: &str) -> String {
    let encoded = data.split_once(";base64,").map_or(data, |(_, encoded)| encoded);
    let bytes = BASE64.decode(encoded).ok().filter(|bytes| !bytes.starts_with(b"%PDF"));
    bytes.and_then(|bytes| plain_text::decode(&bytes).ok()).unwrap_or_else(|| note("file"))
}
