//! Anthropic's system text and messages, as the messages of a chat template.

use std::collections::HashMap;

use serde_json::Value;

use crate::chat::{Conversation, Message, Role, Tool, ToolCall, block_text, content_text};
use crate::serve::error::Result;
use crate::serve::protocol::fields::Fields;
use crate::serve::protocol::options::{append_paragraph, text_at};

/// Claude Code puts a block that begins so before its system text. It varies, and would defeat the cache.
const BILLING_HEADER: &str = "x-anthropic-billing-header:";

pub struct History<'a> {
    pub conversation: &'a mut Conversation,
    /// By name, the tools that the model is not to know until a `tool_reference` names them.
    pub deferred: HashMap<&'a str, Tool>,
}

impl History<'_> {
    pub fn add_system(&mut self, fields: &Fields<'_>) {
        let mut text = String::new();
        for block in blocks(fields.get("system").unwrap_or(&Value::Null)).map(block_text) {
            let after_header = || block.split_once('\n').map_or("", |(_, rest)| rest);
            append_paragraph(&mut text, if block.starts_with(BILLING_HEADER) { after_header() } else { &block });
        }
        self.conversation.messages.extend((!text.is_empty()).then(|| Message::new(Role::System, text)));
    }

    /// Tool results are blocks of a user's message here, and messages of their own to a template.
    pub fn add_message(&mut self, fields: &Fields<'_>) -> Result<()> {
        let role = match fields.required("role", Fields::text)? {
            "user" => Role::User,
            "assistant" => Role::Assistant,
            "system" => Role::System,
            other => return Err(fields.unsupported("role", other)),
        };
        let (mut message, before) = (Message::new(role, ""), self.conversation.messages.len());
        for block in blocks(fields.required("content", Fields::any)?) {
            match (text_at(block, "type"), role) {
                ("thinking", Role::Assistant) => {
                    append_paragraph(message.reasoning.get_or_insert_default(), text_at(block, "thinking"));
                }
                // It is encrypted, and a note among the model's own thoughts would teach it to write such notes.
                ("redacted_thinking", _) => {}
                ("tool_use", Role::Assistant) => {
                    let arguments = block.get("input").filter(|input| !input.is_null());
                    let arguments = arguments.map_or_else(|| "{}".to_owned(), Value::to_string);
                    message.tool_calls.push(ToolCall::new(text_at(block, "id"), text_at(block, "name"), arguments));
                }
                ("tool_result", Role::User) => {
                    let mut result = Message::new(Role::Tool, content_text(&block["content"], "\n"));
                    result.tool_call_id = Some(text_at(block, "tool_use_id").to_owned());
                    self.define_tools(block, &mut result.content);
                    self.conversation.messages.push(result);
                }
                _ => {
                    append_paragraph(&mut message.content, &block_text(block));
                    self.define_tools(block, &mut message.content);
                }
            }
        }
        if self.conversation.messages.len() == before || !message.content.is_empty() {
            self.conversation.messages.push(message);
        }
        Ok(())
    }

    /// Adds to `text` each deferred tool that is named here for the first time.
    fn define_tools(&mut self, within: &Value, text: &mut String) {
        match within {
            Value::Object(_) if within["type"] == "tool_reference" => {
                let name = within["tool_name"].as_str().unwrap_or(text_at(within, "name"));
                if let Some(tool) = self.deferred.remove(name) {
                    append_paragraph(text, &tool.definition());
                    self.conversation.defined_in_place.push(name.to_owned());
                    self.conversation.tools.push(tool);
                }
            }
            Value::Object(fields) => fields.values().for_each(|inner| self.define_tools(inner, text)),
            Value::Array(items) => items.iter().for_each(|inner| self.define_tools(inner, text)),
            _ => {}
        }
    }
}

fn blocks(content: &Value) -> impl Iterator<Item = &Value> {
    content.as_array().map_or(std::slice::from_ref(content), Vec::as_slice).iter().filter(|block| !block.is_null())
}
