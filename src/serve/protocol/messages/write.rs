//! Writes a message, whole or as events.

use serde_json::{Value, json};

use crate::serve::answer::{Answer, Block, Change, Reason};
use crate::serve::error::{ApiError, Overflow};
use crate::serve::protocol::writer::{Events, Identity, Writer, merged};

/// Clients send back only thinking that has a signature. We check none.
const SIGNATURE: &str = "unsigned";

pub fn error(error: &ApiError) -> Value {
    let kind = match error.status.as_u16() {
        401 => "authentication_error",
        403 => "permission_error",
        404 => "not_found_error",
        413 => "request_too_large",
        429 => "rate_limit_error",
        500.. => "api_error",
        _ => "invalid_request_error",
    };
    let message = error.overflow.map_or(error.message.clone(), |Overflow { tokens, lower_bound, context }| {
        // A prompt that fills the context exactly leaves no room for the answer's first token.
        let maximum = if tokens > context { context } else { context - 1 };
        let remark = if lower_bound { " (the count is a lower bound)" } else { "" };
        format!("prompt is too long: {tokens} tokens > {maximum} maximum{remark}")
    });
    json!({ "type": "error", "error": { "type": kind, "message": message } })
}

pub struct MessageWriter {
    pub identity: Identity,
}

impl MessageWriter {
    fn empty_message(&self, answer: &Answer) -> Value {
        json!({
            "id": self.identity.id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": self.identity.model,
            "content": [],
            "stop_reason": null,
            "stop_sequence": null,
            "usage": usage(answer),
        })
    }
}

impl Writer for MessageWriter {
    fn whole(&self, answer: &Answer) -> String {
        let mut message = merged(self.empty_message(answer), stop(answer));
        message["content"] = answer.choice().blocks.iter().filter(|block| !block.is_cut()).map(content_block).collect();
        message.to_string()
    }

    fn change(&mut self, change: Change<'_>, answer: &Answer, events: &mut Events) {
        let index = || answer.choice().blocks.len() - 1;
        let delta = |delta: Value| json!({ "type": "content_block_delta", "index": index(), "delta": delta });
        let event = match change {
            Change::Begin => json!({ "type": "message_start", "message": self.empty_message(answer) }),
            Change::Open => {
                let block = match answer.block() {
                    Block::Reasoning(_) => json!({ "type": "thinking", "thinking": "", "signature": "" }),
                    other => content_block(other),
                };
                json!({ "type": "content_block_start", "index": index(), "content_block": block })
            }
            Change::Delta(text) => delta(match answer.block() {
                Block::Reasoning(_) => json!({ "type": "thinking_delta", "thinking": text }),
                Block::Text(_) => json!({ "type": "text_delta", "text": text }),
                Block::Call { .. } => json!({ "type": "input_json_delta", "partial_json": text }),
            }),
            Change::Step(_) => return,
            Change::Close => {
                if let Block::Reasoning(_) = answer.block() {
                    events.named(delta(json!({ "type": "signature_delta", "signature": SIGNATURE })));
                }
                json!({ "type": "content_block_stop", "index": index() })
            }
            Change::End => json!({ "type": "message_delta", "delta": stop(answer), "usage": usage(answer) }),
            Change::Done => json!({ "type": "message_stop" }),
            Change::Failed(failure) => error(failure),
        };
        events.named(event);
    }

    fn heartbeat(&mut self, events: &mut Events) {
        events.named(json!({ "type": "ping" }));
    }
}

fn content_block(block: &Block) -> Value {
    match block {
        Block::Reasoning(text) => json!({ "type": "thinking", "thinking": text, "signature": SIGNATURE }),
        Block::Text(text) => json!({ "type": "text", "text": text }),
        Block::Call { call, .. } => {
            // A call that has just been opened has no arguments yet.
            let input = serde_json::from_str(&call.arguments).unwrap_or(json!({}));
            json!({ "type": "tool_use", "id": call.id, "name": call.name, "input": input })
        }
    }
}

fn stop(answer: &Answer) -> Value {
    let (reason, sequence) = match &answer.choice().ending.reason {
        Reason::EndOfTurn => ("end_turn", None),
        Reason::StopString(text) => ("stop_sequence", Some(text)),
        Reason::Length => ("max_tokens", None),
        Reason::Context => ("model_context_window_exceeded", None),
        Reason::ToolCalls => ("tool_use", None),
    };
    json!({ "stop_reason": reason, "stop_sequence": sequence })
}

fn usage(answer: &Answer) -> Value {
    let usage = answer.usage();
    json!({
        "input_tokens": usage.prompt - usage.cached,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": usage.cached,
        "output_tokens": usage.generated,
    })
}
