//! The fields that every endpoint obeys.

use serde_json::{Value, json};

use super::fields::Fields;
use super::reasoning;
use super::speculation::Speculation;
use super::table::{FORMAT, MAX_TOKENS, MIN_TOKENS, REPEAT_PENALTY, SEED, STOP};
use crate::chat::Conversation;
use crate::format::quoted;
use crate::hub::SamplingSettings;
use crate::serve::error::Result;
use crate::serve::query::{Input, Query, ToolChoice, ToolUse};

pub const MAX_CHOICES: usize = 128;
/// OpenAI's own limit.
pub const MAX_TOP_LOGPROBS: usize = 20;
const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;

/// A query with those fields, and defaults for the rest. Its limit of new tokens may be as low as `least_limit`.
pub fn query(fields: &Fields<'_>, input: Input, least_limit: usize) -> Result<Query> {
    let (limit, least, seed) = (fields.spelling(MAX_TOKENS), fields.spelling(MIN_TOKENS), fields.spelling(SEED));
    // To llama.cpp and Ollama -1 is no limit, and -2 the room that the prompt leaves.
    let max_tokens = match fields.get(limit).and_then(Value::as_i64) {
        Some(-2..=-1) => None,
        _ => fields.count(limit, least_limit..=usize::MAX)?,
    };
    let any_64_bits = |value: &Value| value.as_u64().or(value.as_i64().map(i64::cast_unsigned));
    Ok(Query {
        input,
        tool_use: ToolUse::default(),
        schema: fields.object(fields.spelling(FORMAT))?.as_ref().map_or(Ok(None), schema)?,
        sampling: sampling(fields)?,
        seed: fields.typed(seed, "a whole number of 64 bits", any_64_bits)?.filter(|_| !fields.is_minus_one(seed)),
        max_tokens,
        min_tokens: fields.count(least, 0..=max_tokens.unwrap_or(usize::MAX))?.unwrap_or(0),
        think_budget: reasoning::budget(fields)?,
        hides_reasoning: reasoning::is_hidden(fields)?,
        stop: stop_strings(fields)?,
        stop_tokens: stop_tokens(fields)?,
        ignore_eos: fields.flag("ignore_eos")?.unwrap_or(false),
        logprobs: None,
        echo: false,
        choices: 1,
        stream: fields.flag("stream")?.unwrap_or(false),
        speculation: Speculation::read(fields)?,
        ignored: Vec::new(),
    })
}

fn schema(format: &Fields<'_>) -> Result<Option<Value>> {
    match format.text("type")?.unwrap_or("json_schema") {
        "text" => Ok(None),
        "json_object" => Ok(Some(format.schema("schema")?.unwrap_or(json!({ "type": "object" })))),
        "json_schema" => {
            let inner = format.object("json_schema")?;
            inner.as_ref().unwrap_or(format).required("schema", Fields::schema).map(Some)
        }
        other => Err(format.unsupported("type", other)),
    }
}

fn sampling(fields: &Fields<'_>) -> Result<SamplingSettings> {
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
        repeat_penalty: fields.number(fields.spelling(REPEAT_PENALTY), 0.01..=100.0)?,
        repeat_last_n: count_or("repeat_last_n", u32::MAX as usize)?,
    })
}

fn stop_strings(fields: &Fields<'_>) -> Result<Vec<String>> {
    let key = fields.spelling(STOP);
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

fn stop_tokens(fields: &Fields<'_>) -> Result<Vec<u32>> {
    let tokens = fields.typed("stop_token_ids", format_args!("an array of at most {MAX_STOPS} token ids"), |value| {
        value.as_array().filter(|ids| ids.len() <= MAX_STOPS)?.iter().map(token_id).collect()
    });
    Ok(tokens?.unwrap_or_default())
}

pub fn token_id(id: &Value) -> Option<u32> {
    u32::try_from(id.as_u64()?).ok()
}

/// A string of an old block, which is empty if the block lacks it: a history is never refused for a block.
pub fn text_at<'a>(block: &'a Value, key: &str) -> &'a str {
    block[key].as_str().unwrap_or_default()
}

pub fn append_paragraph(text: &mut String, more: &str) {
    if !text.is_empty() && !more.is_empty() {
        text.push_str("\n\n");
    }
    text.push_str(more);
}

/// Hosted tools, such as web search, run on the provider's machines. Beside functions they are skipped, and this names
/// them for the log. Alone they are the point of the request, and a client would take the model's words for their work.
pub fn skip_hosted_tools(
    fields: &Fields<'_>,
    kinds: &[&str],
    conversation: &Conversation,
    tool_use: &ToolUse,
) -> Result<Vec<String>> {
    match kinds.first().filter(|_| conversation.tools.is_empty() && tool_use.choice != ToolChoice::None) {
        Some(kind) => {
            let problem = format!("has only a tool of type {}, which this server cannot run", quoted(kind));
            Err(fields.error("tools", problem))
        }
        None => Ok(kinds.iter().map(|kind| format!("a tool of type {}", quoted(kind))).collect()),
    }
}
