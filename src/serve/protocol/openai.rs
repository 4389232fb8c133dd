//! What OpenAI's three endpoints share.

use std::cell::RefCell;

use serde::Serialize;
use serde_json::{Value, json};

use super::fields::Fields;
use super::lazy::{Each, With, to_text};
use super::speculation::Speculation;
use super::writer::{Events, Identity, merged};
use crate::decode::StepTrace;
use crate::serve::answer::{Answer, Change, Scored};
use crate::serve::error::{ApiError, Result};
use crate::serve::query::{ToolChoice, ToolUse};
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

/// `tool_choice` and `parallel_tool_calls`. `name_of` reads the form that names a tool, which differs between endpoints.
pub fn tool_use(fields: &Fields<'_>, name_of: fn(&Fields<'_>) -> Result<String>) -> Result<ToolUse> {
    let mode = |fields: &Fields<'_>, key| match fields.text(key)? {
        None | Some("auto") => Ok(ToolChoice::Auto),
        Some("none") => Ok(ToolChoice::None),
        Some("required" | "any") => Ok(ToolChoice::Required),
        Some(other) => Err(fields.unsupported(key, other)),
    };
    let (choice, allowed) = if fields.get("tool_choice").is_none_or(Value::is_string) {
        (mode(fields, "tool_choice")?, None)
    } else {
        let wish = fields.required("tool_choice", Fields::object)?;
        match wish.text("type")? {
            Some("allowed_tools") => {
                let list = wish.object("allowed_tools")?.unwrap_or(wish);
                let mut names = Vec::new();
                for tool in list.required("tools", Fields::objects)? {
                    if matches!(tool.text("type")?, None | Some("function" | "custom")) {
                        names.push(name_of(&tool)?);
                    }
                }
                (mode(&list, "mode")?, Some(names))
            }
            None | Some("function" | "custom") => (ToolChoice::Named(name_of(&wish)?), None),
            Some(other) => return Err(wish.unsupported("type", other)),
        }
    };
    Ok(ToolUse { choice, allowed, single_call: fields.flag("parallel_tool_calls")? == Some(false), strict: Vec::new() })
}

/// JSON has no infinity, so OpenAI writes this for a token that cannot be.
pub fn finite(logprob: f32) -> f32 {
    logprob.max(-9999.0)
}

/// Log-probabilities as chat completions and responses list them.
pub fn logprob_entries(scored: &[Scored], tokenizer: &Tokenizer) -> impl Serialize {
    let entry = move |token: u32, logprob: Option<f32>| {
        let bytes = tokenizer.token_bytes(token);
        json!({ "token": String::from_utf8_lossy(bytes), "logprob": logprob.map(finite), "bytes": bytes })
    };
    Each(scored.iter().map(move |Scored { token, logprob, top }| {
        let top = top.iter().map(move |&(token, logprob)| entry(token, Some(logprob)));
        With(entry(*token, *logprob), "top_logprobs", Some(Each(top)))
    }))
}

/// The object around the choices of a chat completion or a completion, and the end of their streams.
pub struct Envelope {
    pub identity: Identity,
    id: String,
    /// The `object` of a whole answer, and of a chunk.
    kinds: [&'static str; 2],
    include_usage: bool,
    /// The steps that go out with the next chunk, if the request asks for steps.
    steps: Option<RefCell<Vec<Value>>>,
}

impl Envelope {
    pub fn new(fields: &Fields<'_>, identity: Identity, id_prefix: &str, kinds: [&'static str; 2]) -> Result<Self> {
        let include_usage = match fields.object("stream_options")? {
            Some(options) => options.flag("include_usage")?.unwrap_or(false),
            None => false,
        };
        let steps = Speculation::read(fields)?.steps.then(RefCell::default);
        Ok(Self { id: identity.id(id_prefix), identity, kinds, include_usage, steps })
    }

    pub fn add_step(&self, step: &StepTrace) {
        self.steps.iter().for_each(|steps| steps.borrow_mut().push(json!(step)));
    }

    fn with_steps(&self, mut chunk: Value) -> Value {
        if let Some(steps) = &self.steps {
            chunk["draftree"]["steps"] = steps.take().into();
        }
        chunk
    }

    fn head(&self, kind: &str) -> Value {
        let Identity { created, model, .. } = &self.identity;
        json!({ "id": self.id, "object": kind, "created": created, "model": model, "choices": [] })
    }

    pub fn whole(&self, choices: impl Serialize, answer: &Answer) -> String {
        to_text(&With(merged(self.head(self.kinds[0]), totals(answer)), "choices", Some(choices)))
    }

    /// Sends a chunk of the last choice. `content` is its `delta` or `text`, with its `logprobs`.
    pub fn chunk(&self, mut content: With<impl Serialize>, change: Change<'_>, answer: &Answer, events: &mut Events) {
        let ending = matches!(change, Change::End).then(|| &answer.choice().ending);
        let choice = json!({ "index": answer.choices.len() - 1, "finish_reason": ending.map(|end| end.reason.name()) });
        content.0 = merged(choice, content.0);
        let mut chunk = self.head(self.kinds[1]);
        if let Some(ending) = ending.filter(|_| !self.include_usage) {
            chunk["draftree"] = ending.stats.clone();
        }
        events.data(&With(self.with_steps(chunk), "choices", Some([content])));
    }

    pub fn done(&self, answer: &Answer, events: &mut Events) {
        if self.include_usage {
            events.data(&self.with_steps(merged(self.head(self.kinds[1]), totals(answer))));
        }
        events.0.push_str("data: [DONE]\n\n");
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
