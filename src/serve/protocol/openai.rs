//! What OpenAI's three endpoints share.

use serde_json::{Value, json};

use super::fields::Fields;
use super::writer::{Events, Identity, merged};
use crate::serve::answer::{Answer, Change, Scored};
use crate::serve::error::{ApiError, Result};
use crate::serve::query::ToolChoice;
use crate::text::Tokenizer;

pub fn error(error: &ApiError) -> Value {
    let kind = match error.status.as_u16() {
        401 => "authentication_error",
        403 => "permission_error",
        429 => "rate_limit_error",
        500.. => "server_error",
        _ => "invalid_request_error",
    };
    json!({ "error": { "message": error.message, "type": kind, "param": error.param, "code": error.code } })
}

/// `name_of` reads the form that names a tool, which differs between endpoints.
pub fn tool_choice(fields: &Fields<'_>, name_of: fn(&Fields<'_>) -> Result<String>) -> Result<ToolChoice> {
    Ok(match fields.get("tool_choice").map(Value::as_str) {
        None | Some(Some("auto")) => ToolChoice::Auto,
        Some(Some("none")) => ToolChoice::None,
        Some(Some("required" | "any")) => ToolChoice::Required,
        Some(Some(other)) => return Err(fields.unsupported("tool_choice", other)),
        Some(None) => ToolChoice::Named(name_of(&fields.required("tool_choice", Fields::object)?)?),
    })
}

/// The schema that a `response_format` or a `text.format` asks for.
pub fn format_schema(format: &Fields<'_>) -> Result<Option<Value>> {
    match format.kind()? {
        "text" => Ok(None),
        "json_object" => Ok(Some(format.schema("schema")?.unwrap_or(json!({ "type": "object" })))),
        "json_schema" => {
            let inner = format.object("json_schema")?;
            inner.as_ref().unwrap_or(format).required("schema", Fields::schema).map(Some)
        }
        other => Err(format.unsupported("type", other)),
    }
}

/// JSON has no infinity, so OpenAI writes this for a token that cannot be.
pub fn finite(logprob: f32) -> f32 {
    logprob.max(-9999.0)
}

/// Log-probabilities as chat completions and responses list them.
pub fn logprob_entries(scored: &[Scored], tokenizer: &Tokenizer) -> Value {
    let entry = |token: u32, logprob: Option<f32>| {
        let bytes = tokenizer.token_bytes(token);
        json!({ "token": String::from_utf8_lossy(bytes), "logprob": logprob.map(finite), "bytes": bytes })
    };
    let with_top = |Scored { token, logprob, top }: &Scored| {
        let top: Value = top.iter().map(|&(token, logprob)| entry(token, Some(logprob))).collect();
        merged(entry(*token, *logprob), json!({ "top_logprobs": top }))
    };
    scored.iter().map(with_top).collect()
}

/// The object around the choices of a chat completion or a completion, and the end of their streams.
pub struct Envelope {
    pub identity: Identity,
    id: String,
    /// The `object` of a whole answer, and of a chunk.
    kinds: [&'static str; 2],
    include_usage: bool,
}

impl Envelope {
    pub fn new(fields: &Fields<'_>, identity: Identity, id_prefix: &str, kinds: [&'static str; 2]) -> Result<Self> {
        let include_usage = match fields.object("stream_options")? {
            Some(options) => options.flag("include_usage")?.unwrap_or(false),
            None => false,
        };
        Ok(Self { id: identity.id(id_prefix), identity, kinds, include_usage })
    }

    fn around(&self, kind: &str, choices: Vec<Value>) -> Value {
        let Identity { created, model, .. } = &self.identity;
        let mut envelope = json!({ "id": self.id, "object": kind, "created": created, "model": model });
        envelope["choices"] = choices.into();
        envelope
    }

    pub fn whole(&self, choices: Vec<Value>, answer: &Answer) -> Value {
        merged(self.around(self.kinds[0], choices), totals(answer))
    }

    /// Sends a chunk of the last choice. `content` is its `delta` or `text`, and its `logprobs`.
    pub fn chunk(&self, content: Value, change: Change<'_>, answer: &Answer, events: &mut Events) {
        let ending = matches!(change, Change::End).then(|| &answer.choice().ending);
        let choice = json!({ "index": answer.choices.len() - 1, "finish_reason": ending.map(|end| end.reason.name()) });
        let mut chunk = self.around(self.kinds[1], vec![merged(choice, content)]);
        if let Some(ending) = ending.filter(|_| !self.include_usage) {
            chunk["draftree"] = ending.stats.clone();
        }
        events.data(&chunk);
    }

    pub fn done(&self, answer: &Answer, events: &mut Events) {
        if self.include_usage {
            events.data(&merged(self.around(self.kinds[1], Vec::new()), totals(answer)));
        }
        events.data(&"[DONE]");
    }
}

fn totals(answer: &Answer) -> Value {
    let usage = answer.usage();
    json!({
        "usage": {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.generated,
            "total_tokens": usage.prompt + usage.generated,
            "prompt_tokens_details": { "cached_tokens": usage.cached },
            "completion_tokens_details": { "reasoning_tokens": usage.reasoning },
        },
        "draftree": answer.choice().ending.stats,
    })
}
