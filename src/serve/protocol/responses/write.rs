//! Writes a response, whole or as events.

use std::cell::Cell;
use std::collections::HashMap;

use serde::Serialize;
use serde_json::{Value, json};

use super::tools::{Declared, unwrap_input};
use crate::chat::ToolCall;
use crate::serve::answer::{Answer, Block, Change, Choice};
use crate::serve::protocol::lazy::{Each, With, to_text};
use crate::serve::protocol::openai::logprob_entries;
use crate::serve::protocol::writer::{Events, Identity, Writer, merged};

pub struct ResponseWriter {
    identity: Identity,
    /// The fields of the request that a response repeats.
    settings: Value,
    declared: HashMap<String, Declared>,
    sequence_number: Cell<usize>,
    /// How many tokens' log-probabilities lie before the next delta.
    scored_sent: usize,
}

impl ResponseWriter {
    pub fn new(identity: Identity, settings: Value, declared: HashMap<String, Declared>) -> Self {
        Self { identity, settings, declared, sequence_number: Cell::new(0), scored_sent: 0 }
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

    /// The log-probabilities of a block of text.
    fn logprobs(&self, choice: &Choice, index: usize) -> Option<impl Serialize> {
        let scored = &choice.scored[choice.scored_spans[index].clone()];
        matches!(choice.blocks[index], Block::Text(_)).then(|| logprob_entries(scored, &self.identity.tokenizer))
    }

    /// The one part of an item's content. A call has none.
    fn part(&self, choice: &Choice, index: usize) -> Option<impl Serialize> {
        let part = match &choice.blocks[index] {
            Block::Reasoning(text) => json!({ "type": "reasoning_text", "text": text }),
            Block::Text(text) => json!({ "type": "output_text", "text": text, "annotations": [] }),
            Block::Call { .. } => return None,
        };
        Some(With(part, "logprobs", self.logprobs(choice, index)))
    }

    /// An item without its part.
    fn bare_item(&self, choice: &Choice, index: usize, status: &str) -> Value {
        let item = match &choice.blocks[index] {
            Block::Reasoning(_) => json!({ "type": "reasoning", "summary": [], "content": [] }),
            Block::Text(_) => json!({ "type": "message", "role": "assistant", "content": [] }),
            Block::Call { call, .. } => self.call_item(call),
        };
        merged(json!({ "id": self.item_id(choice, index), "status": status }), item)
    }

    fn item(&self, choice: &Choice, index: usize) -> impl Serialize {
        With(self.bare_item(choice, index, "completed"), "content", self.part(choice, index).map(|part| [part]))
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

    fn response(&self, answer: &Answer) -> impl Serialize {
        let (choice, usage, mut response) = (answer.choice(), answer.usage(), self.empty_response(status(answer)));
        if choice.ending.reason.is_cut() {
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
        let whole_items = (0..choice.blocks.len()).filter(|&index| !choice.blocks[index].is_cut());
        With(response, "output", Some(Each(whole_items.map(|index| self.item(choice, index)))))
    }

    /// The fields that every event has.
    fn event(&self, kind: &str) -> Value {
        let number = self.sequence_number.replace(self.sequence_number.get() + 1);
        json!({ "type": format!("response.{kind}"), "sequence_number": number })
    }

    /// The same for an event about the last item, with further `fields`.
    fn item_event(&self, kind: &str, fields: Value, choice: &Choice) -> Value {
        let (index, mut event) = (choice.blocks.len() - 1, self.event(kind));
        event["output_index"] = choice.blocks[..index].iter().filter(|block| !block.is_cut()).count().into();
        if !kind.starts_with("output_item") {
            event["item_id"] = self.item_id(choice, index).into();
            if !matches!(choice.blocks[index], Block::Call { .. }) {
                event["content_index"] = 0.into();
            }
        }
        merged(event, fields)
    }

    fn send_response(&self, kind: &str, response: impl Serialize, events: &mut Events) {
        events.named_with(&With(self.event(kind), "response", Some(response)));
    }

    fn open(&mut self, choice: &Choice, events: &mut Events) {
        let index = choice.blocks.len() - 1;
        // Codex runs any call that is done, and OpenAI's clients reject a completed response with one that is not. So a
        // call is announced only once it is whole.
        if matches!(choice.blocks[index], Block::Call { .. }) {
            return;
        }
        let item = json!({ "item": self.bare_item(choice, index, "in_progress") });
        events.named(self.item_event("output_item.added", item, choice));
        if let part @ Some(_) = self.part(choice, index) {
            events.named_with(&With(self.item_event("content_part.added", json!({}), choice), "part", part));
        }
        self.scored_sent = choice.scored_spans[index].start;
    }

    fn delta(&mut self, text: &str, answer: &Answer, events: &mut Events) {
        let choice = answer.choice();
        let unsent = &choice.scored[std::mem::replace(&mut self.scored_sent, choice.scored.len())..];
        let (kind, logprobs) = match answer.block() {
            Block::Reasoning(_) => ("reasoning_text.delta", None),
            Block::Text(_) => ("output_text.delta", Some(logprob_entries(unsent, &self.identity.tokenizer))),
            Block::Call { .. } => return,
        };
        events.named_with(&With(self.item_event(kind, json!({ "delta": text }), choice), "logprobs", logprobs));
    }

    /// The item of a whole call, as it was before its arguments.
    fn begun_call(&self, choice: &Choice, index: usize, key: &str) -> Value {
        let mut item = self.bare_item(choice, index, "in_progress");
        item[key] = "".into();
        json!({ "item": item })
    }

    fn close(&self, choice: &Choice, events: &mut Events) {
        let (index, event) = (choice.blocks.len() - 1, |kind, fields| self.item_event(kind, fields, choice));
        match &choice.blocks[index] {
            Block::Reasoning(text) => events.named(event("reasoning_text.done", json!({ "text": text }))),
            Block::Text(text) => {
                let done = event("output_text.done", json!({ "text": text }));
                events.named_with(&With(done, "logprobs", self.logprobs(choice, index)));
            }
            Block::Call { whole: false, .. } => return,
            Block::Call { call, .. } if self.is_custom(call) => {
                let input = unwrap_input(&call.arguments);
                events.named(event("output_item.added", self.begun_call(choice, index, "input")));
                events.named(event("custom_tool_call_input.delta", json!({ "delta": input })));
                events.named(event("custom_tool_call_input.done", json!({ "input": input })));
            }
            Block::Call { call, .. } => {
                events.named(event("output_item.added", self.begun_call(choice, index, "arguments")));
                events.named(event("function_call_arguments.delta", json!({ "delta": call.arguments })));
                let done = json!({ "name": self.call_item(call)["name"], "arguments": call.arguments });
                events.named(event("function_call_arguments.done", done));
            }
        }
        if let part @ Some(_) = self.part(choice, index) {
            events.named_with(&With(event("content_part.done", json!({})), "part", part));
        }
        events.named_with(&With(event("output_item.done", json!({})), "item", Some(self.item(choice, index))));
    }
}

fn status(answer: &Answer) -> &'static str {
    if answer.choice().ending.reason.is_cut() { "incomplete" } else { "completed" }
}

impl Writer for ResponseWriter {
    fn whole(&self, answer: &Answer) -> String {
        to_text(&self.response(answer))
    }

    fn start(&mut self, events: &mut Events) {
        self.send_response("created", self.empty_response("in_progress"), events);
        self.heartbeat(events);
    }

    fn change(&mut self, change: Change<'_>, answer: &Answer, events: &mut Events) {
        match change {
            Change::Begin | Change::Step(_) | Change::End => {}
            Change::Open => self.open(answer.choice(), events),
            Change::Delta(text) => self.delta(text, answer, events),
            Change::Close => self.close(answer.choice(), events),
            Change::Done => self.send_response(status(answer), self.response(answer), events),
            Change::Failed(error) => {
                let mut response = self.empty_response("failed");
                response["error"] = json!({ "code": error.code, "message": error.message });
                self.send_response("failed", response, events);
            }
        }
    }

    /// Codex does not count a comment as a sign of life.
    fn heartbeat(&mut self, events: &mut Events) {
        self.send_response("in_progress", self.empty_response("in_progress"), events);
    }
}
