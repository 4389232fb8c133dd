//! The fields that the protocols share.

use serde_json::Value;

use super::fields::{Content, Fields};
use crate::chat::Conversation;
use crate::format::quoted;
use crate::hub::SamplingSettings;
use crate::serve::error::Result;
use crate::serve::query::{Input, Query, ToolUse};

pub const MAX_CHOICES: usize = 128;
/// OpenAI's own limit.
pub const MAX_TOP_LOGPROBS: usize = 20;
const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;

/// A query with the sampling fields, the limit under the first of `limit_keys`, and defaults for the rest.
pub fn query(fields: &Fields<'_>, input: Input, limit_keys: &[&'static str]) -> Result<Query> {
    fields.pass_over(&["model", "user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"]);
    fields.refuse("logit_bias", "this server cannot bias tokens")?;
    fields.refuse("chat_template", "a template comes from the model's file, or from --chat-template")?;
    for key in ["grammar", "json_schema", "guided_json", "guided_regex", "guided_choice", "structured_outputs"] {
        fields.refuse(key, "give a JSON schema in the protocol's own field")?;
    }
    let mut max_tokens = None;
    for key in limit_keys.iter().filter(|key| !fields.is_minus_one(key)) {
        max_tokens =
            max_tokens.or(fields.count(key, usize::from(matches!(input, Input::Conversation(_)))..=usize::MAX)?);
    }
    let seed = |value: &Value| value.as_u64().or(value.as_i64().map(i64::cast_unsigned));
    Ok(Query {
        input,
        tool_use: ToolUse::default(),
        schema: None,
        sampling: sampling(fields)?,
        seed: fields.typed("seed", "a whole number of 64 bits", seed)?.filter(|_| !fields.is_minus_one("seed")),
        max_tokens,
        stop: Vec::new(),
        ignore_eos: fields.flag("ignore_eos")?.unwrap_or(false),
        logprobs: None,
        echo: false,
        choices: 1,
        stream: fields.flag("stream")?.unwrap_or(false),
        ignored: Vec::new(),
    })
}

fn sampling(fields: &Fields<'_>) -> Result<SamplingSettings> {
    let repeat_penalty = |key| fields.number(key, 0.01..=100.0);
    let count_or = |key, for_minus_one| match fields.is_minus_one(key) {
        true => Ok(Some(for_minus_one)),
        false => fields.count(key, 0..=u32::MAX as usize),
    };
    Ok(SamplingSettings {
        temperature: fields.number("temperature", 0.0..=100.0)?,
        top_k: count_or("top_k", 0)?,
        top_p: fields.number("top_p", 0.0..=1.0)?,
        min_p: fields.number("min_p", 0.0..=1.0)?,
        presence_penalty: fields.number("presence_penalty", -2.0..=2.0)?,
        frequency_penalty: fields.number("frequency_penalty", -2.0..=2.0)?,
        repeat_penalty: repeat_penalty("repeat_penalty")?.or(repeat_penalty("repetition_penalty")?),
        repeat_last_n: count_or("repeat_last_n", u32::MAX as usize)?,
    })
}

pub fn stop_strings(fields: &Fields<'_>, key: &'static str) -> Result<Vec<String>> {
    let strings = fields.typed(key, "a string or an array of strings", |value| {
        let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        items.iter().map(Value::as_str).collect::<Option<Vec<_>>>()
    })?;
    let strings = strings.unwrap_or_default();
    if strings.len() > MAX_STOPS || strings.iter().any(|text| text.len() > MAX_STOP_BYTES) {
        return Err(fields.error(key, format_args!("may have {MAX_STOPS} strings of {MAX_STOP_BYTES} bytes at most")));
    }
    Ok(strings.into_iter().filter(|text| !text.is_empty()).map(str::to_owned).collect())
}

/// A conversation with no messages yet, and with the switches that go to the template.
pub fn conversation(fields: &Fields<'_>) -> Result<Conversation> {
    let mut conversation = Conversation { think: fields.flag("enable_thinking")?, ..Conversation::default() };
    if let Some(kwargs) = fields.object("chat_template_kwargs")? {
        conversation.think = kwargs.flag("enable_thinking")?.or(conversation.think);
        conversation.template_kwargs = kwargs.map.clone();
    }
    Ok(conversation)
}

/// What becomes of an image or a file in a message.
#[derive(Clone, Copy, PartialEq)]
pub enum Media {
    /// The user means the model to see it, and it cannot.
    Refuse,
    /// A tool returned it. The agent cannot take it back, so the model is told that something was left out.
    Stub,
}

/// The text of a field that is a string or a list of parts.
pub fn joined_text(fields: &Fields<'_>, key: &'static str, media: Media) -> Result<String> {
    match fields.content(key)? {
        None => Ok(String::new()),
        Some(Content::Text(text)) => Ok(text.to_owned()),
        Some(Content::Parts(parts)) => {
            Ok(parts.iter().map(|part| part_text(part, media)).collect::<Result<Vec<_>>>()?.join("\n"))
        }
    }
}

pub fn part_text(part: &Fields<'_>, media: Media) -> Result<String> {
    match part.kind()? {
        "text" | "input_text" | "output_text" | "reasoning_text" | "summary_text" => {
            Ok(part.required("text", Fields::text)?.to_owned())
        }
        "refusal" => Ok(part.required("refusal", Fields::text)?.to_owned()),
        other if media == Media::Stub => Ok(format!("[{} left out: this model reads only text]", quoted(other))),
        other => Err(part.error("type", format_args!("is {}, but this server reads only text", quoted(other)))),
    }
}

pub fn append_paragraph(text: &mut String, more: &str) {
    if !text.is_empty() && !more.is_empty() {
        text.push_str("\n\n");
    }
    text.push_str(more);
}

/// Hosted tools, such as web search, run on the provider's machines. The model is not told of them.
pub fn skipped_tool(kind: &str) -> String {
    format!("a tool of type {}", quoted(kind))
}
