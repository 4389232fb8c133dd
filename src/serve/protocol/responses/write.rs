//! Writes a response, whole or as events.

use std::collections::HashMap;
use std::ops::Range;

use serde_json::{Value, json};

use super::tools::{Declared, unwrap_input};
use crate::chat::ToolCall;
use crate::serve::answer::{Answer, Block, Change, Choice, Reason};
use crate::serve::protocol::openai::logprob_entries;
use crate::serve::protocol::writer::{Events, Identity, Writer, merged};

pub struct ResponseWriter {
    identity: Identity,
    /// The fields of the request that a response repeats.
    settings: Value,
    declared: HashMap<String, Declared>,
    sequence_number: usize,
    /// How many tokens' log-probabilities lie before the next delta.
    scored_sent: usize,
}

impl ResponseWriter {
    pub fn new(identity: Identity, settings: Value, declared: HashMap<String, Declared>) -> Self {
        Self { identity, settings, declared, sequence_number: 0, scored_sent: 0 }
    }

    fn empty_response(&self, status: &str) -> Value {
        let response = json!({
            "id": self.identity.id("resp_"),
            "object": "response",
            "created_at": self.identity.created,
            "status": status,
            "model": self.identity.model,
            "output": [],
            "error": null,
            "incomplete_details": null,
            "usage": null,
            "store": false,
        });
        merged(response, self.settings.clone())
    }

    fn is_custom(&self, call: &ToolCall) -> bool {
        self.declared.get(&call.name).is_some_and(|tool| tool.is_custom)
    }

    fn item_id(&self, choice: &Choice, index: usize) -> String {
        let prefix = match &choice.blocks[index] {
            Block::Reasoning(_) => "rs_",
            Block::Text(_) => "msg_",
            Block::Call { call, .. } if self.is_custom(call) => "ctc_",
            Block::Call { .. } => "fc_",
        };
        format!("{}{index:02x}", self.identity.id(prefix))
    }

    fn logprobs(&self, choice: &Choice, tokens: Range<usize>) -> Value {
        logprob_entries(&choice.scored[tokens], &self.identity.tokenizer)
    }

    fn text_part(&self, choice: &Choice, index: usize, text: &str) -> Value {
        let logprobs = self.logprobs(choice, choice.scored_spans[index].clone());
        json!({ "type": "output_text", "text": text, "annotations": [], "logprobs": logprobs })
    }

    fn item(&self, choice: &Choice, index: usize) -> Value {
        let item = match &choice.blocks[index] {
            Block::Reasoning(text) => {
                json!({ "type": "reasoning", "summary": [], "content": [{ "type": "reasoning_text", "text": text }] })
            }
            Block::Text(text) => {
                json!({ "type": "message", "role": "assistant", "content": [self.text_part(choice, index, text)] })
            }
            Block::Call { call, .. } => self.call_item(call),
        };
        merged(json!({ "id": self.item_id(choice, index), "status": "completed" }), item)
    }

    fn call_item(&self, call: &ToolCall) -> Value {
        let mut item = match self.is_custom(call) {
            true => json!({ "type": "custom_tool_call", "call_id": call.id, "input": unwrap_input(&call.arguments) }),
            false => json!({ "type": "function_call", "call_id": call.id, "arguments": call.arguments }),
        };
        let declared = self.declared.get(&call.name);
        item["name"] = json!(declared.map_or(&call.name, |tool| &tool.name));
        if let Some(namespace) = declared.and_then(|tool| tool.namespace.as_ref()) {
            item["namespace"] = json!(namespace);
        }
        item
    }

    fn send(&mut self, kind: &str, fields: Value, events: &mut Events) {
        let head = json!({ "type": format!("response.{kind}"), "sequence_number": self.sequence_number });
        self.sequence_number += 1;
        events.named(&merged(head, fields));
    }

    /// Sends an event about the content of the last item.
    fn send_content(&mut self, kind: &str, fields: Value, choice: &Choice, events: &mut Events) {
        let index = choice.blocks.len() - 1;
        let mut place = json!({ "item_id": self.item_id(choice, index), "output_index": index });
        if !matches!(choice.blocks[index], Block::Call { .. }) {
            place["content_index"] = 0.into();
        }
        self.send(kind, merged(place, fields), events);
    }

    fn open(&mut self, choice: &Choice, events: &mut Events) {
        let index = choice.blocks.len() - 1;
        let mut item = merged(self.item(choice, index), json!({ "status": "in_progress" }));
        let part = item.get_mut("content").and_then(Value::as_array_mut).and_then(Vec::pop);
        self.send("output_item.added", json!({ "output_index": index, "item": item }), events);
        if let Block::Text(_) = choice.blocks[index] {
            self.send_content("content_part.added", json!({ "part": part }), choice, events);
        }
        self.scored_sent = choice.scored_spans[index].start;
    }

    fn delta(&mut self, text: &str, answer: &Answer, events: &mut Events) {
        let choice = answer.choice();
        let (kind, fields) = match answer.block() {
            Block::Reasoning(_) => ("reasoning_text.delta", json!({ "delta": text })),
            Block::Text(_) => {
                let unsent = std::mem::replace(&mut self.scored_sent, choice.scored.len())..choice.scored.len();
                ("output_text.delta", json!({ "delta": text, "logprobs": self.logprobs(choice, unsent) }))
            }
            // Its input is known only once the JSON around it is whole.
            Block::Call { call, .. } if self.is_custom(call) => return,
            Block::Call { .. } => ("function_call_arguments.delta", json!({ "delta": text })),
        };
        self.send_content(kind, fields, choice, events);
    }

    fn close(&mut self, choice: &Choice, events: &mut Events) {
        let index = choice.blocks.len() - 1;
        let item = self.item(choice, index);
        let part = &item["content"][0];
        let closing = match &choice.blocks[index] {
            Block::Reasoning(text) => vec![("reasoning_text.done", json!({ "text": text }))],
            Block::Text(text) => vec![
                ("output_text.done", json!({ "text": text, "logprobs": part["logprobs"] })),
                ("content_part.done", json!({ "part": part })),
            ],
            // Codex runs any call that is done, whatever its status.
            Block::Call { whole: false, .. } => return,
            Block::Call { call, .. } if self.is_custom(call) => vec![
                ("custom_tool_call_input.delta", json!({ "delta": item["input"] })),
                ("custom_tool_call_input.done", json!({ "input": item["input"] })),
            ],
            Block::Call { call, .. } => {
                vec![("function_call_arguments.done", json!({ "name": item["name"], "arguments": call.arguments }))]
            }
        };
        for (kind, fields) in closing {
            self.send_content(kind, fields, choice, events);
        }
        self.send("output_item.done", json!({ "output_index": index, "item": item }), events);
    }
}

fn status(answer: &Answer) -> &'static str {
    if answer.choice().ending.reason == Reason::Length { "incomplete" } else { "completed" }
}

impl Writer for ResponseWriter {
    fn whole(&self, answer: &Answer) -> Value {
        let (choice, usage, mut response) = (answer.choice(), answer.usage(), self.empty_response(status(answer)));
        let whole_items = (0..choice.blocks.len()).filter(|&index| !choice.blocks[index].is_cut());
        response["output"] = whole_items.map(|index| self.item(choice, index)).collect();
        if choice.ending.reason == Reason::Length {
            response["incomplete_details"] = json!({ "reason": "max_output_tokens" });
        }
        response["usage"] = json!({
            "input_tokens": usage.prompt,
            "input_tokens_details": { "cached_tokens": usage.cached, "cache_write_tokens": 0 },
            "output_tokens": usage.generated,
            "output_tokens_details": { "reasoning_tokens": usage.reasoning },
            "total_tokens": usage.prompt + usage.generated,
        });
        response["draftree"] = choice.ending.stats.clone();
        response
    }

    fn start(&mut self, events: &mut Events) {
        self.send("created", json!({ "response": self.empty_response("in_progress") }), events);
        self.heartbeat(events);
    }

    fn change(&mut self, change: Change<'_>, answer: &Answer, events: &mut Events) {
        match change {
            Change::Begin | Change::End => {}
            Change::Open => self.open(answer.choice(), events),
            Change::Delta(text) => self.delta(text, answer, events),
            Change::Close => self.close(answer.choice(), events),
            Change::Done => self.send(status(answer), json!({ "response": self.whole(answer) }), events),
            Change::Failed(error) => {
                let mut response = self.empty_response("failed");
                response["error"] = json!({ "code": error.code, "message": error.message });
                self.send("failed", json!({ "response": response }), events);
            }
        }
    }

    /// Codex does not count a comment as a sign of life.
    fn heartbeat(&mut self, events: &mut Events) {
        self.send("in_progress", json!({ "response": self.empty_response("in_progress") }), events);
    }
}
