//! The items of a response's input, as the messages of a chat template.

use serde_json::Value;

use super::tools::{Toolbox, flat_name, wrap_input};
use crate::chat::{Conversation, Message, Role, Tool, ToolCall, block_text, content_text};
use crate::serve::error::Result;
use crate::serve::protocol::fields::Fields;
use crate::serve::protocol::options::{append_paragraph, text_at};

pub fn add_item<'a>(
    fields: &Fields<'a>,
    item: &Value,
    conversation: &mut Conversation,
    toolbox: &mut Toolbox<'a>,
) -> Result<()> {
    let (messages, content) = (&mut conversation.messages, || content_text(&item["content"], "\n"));
    let call = |name: String, arguments: String| ToolCall::new(text_at(item, "call_id"), name, arguments);
    let name = || flat_name(item["namespace"].as_str(), text_at(item, "name"));
    let is_reference = item.get("role").is_none() && item.get("id").is_some();
    match item["type"].as_str().unwrap_or(if is_reference { "item_reference" } else { "message" }) {
        "message" => {
            fields.required("content", Fields::any)?;
            match fields.required("role", Fields::text)? {
                "assistant" => append_paragraph(&mut assistant_turn(messages).content, &content()),
                "user" => messages.push(Message::new(Role::User, content())),
                "system" => messages.push(Message::new(Role::System, content())),
                "developer" => messages.push(Message::new(Role::Developer, content())),
                other => return Err(fields.unsupported("role", other)),
            }
        }
        "agent_message" => {
            let author = item["author"].as_str().map(|author| format!("[from {author}]\n"));
            messages.push(Message::new(Role::User, author.unwrap_or_default() + &content()));
        }
        // Other providers give only a summary of their reasoning.
        "reasoning" => {
            let text = Some(content()).filter(|text| !text.is_empty());
            let text = text.unwrap_or_else(|| content_text(&item["summary"], "\n\n"));
            if !text.is_empty() {
                append_paragraph(assistant_turn(messages).reasoning.get_or_insert_default(), &text);
            }
        }
        "function_call" => assistant_turn(messages).tool_calls.push(call(name(), spelled(&item["arguments"]))),
        "custom_tool_call" => {
            assistant_turn(messages).tool_calls.push(call(name(), wrap_input(text_at(item, "input"))));
        }
        "tool_search_call" => {
            assistant_turn(messages).tool_calls.push(call("tool_search".to_owned(), spelled(&item["arguments"])));
        }
        "function_call_output" | "custom_tool_call_output" => {
            messages.push(result(item, content_text(&item["output"], "\n")));
        }
        kind @ ("additional_tools" | "tool_search_output") => {
            let added = toolbox.add_new(fields)?;
            // Until the model has spoken, no conversation is cached that a longer list at the top could void.
            if messages.iter().any(|message| message.role == Role::Assistant) {
                conversation.defined_in_place.extend(added.iter().map(|tool| tool.name().to_owned()));
                let text = Vec::from_iter(added.iter().map(Tool::definition)).join("\n\n");
                messages.extend(match kind {
                    "additional_tools" => (!text.is_empty()).then(|| Message::new(Role::Developer, text)),
                    _ => Some(result(item, text)),
                });
            }
        }
        // What another provider's own tools did is told as the assistant's words, and what came of it as a result.
        kind if kind.ends_with("_call") => append_paragraph(&mut assistant_turn(messages).content, &block_text(item)),
        kind if kind.ends_with("_output") => messages.push(result(item, block_text(item))),
        _ => messages.push(Message::new(Role::User, block_text(item))),
    }
    Ok(())
}

/// Arguments are JSON in a string, or in some items the JSON itself.
fn spelled(arguments: &Value) -> String {
    match arguments {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}

fn result(item: &Value, text: String) -> Message {
    let mut message = Message::new(Role::Tool, text);
    message.tool_call_id = Some(text_at(item, "call_id").to_owned());
    message
}

/// The reasoning, text and calls of one turn are separate items here, and one message to a template.
fn assistant_turn(messages: &mut Vec<Message>) -> &mut Message {
    if messages.last().is_none_or(|last| last.role != Role::Assistant) {
        messages.push(Message::new(Role::Assistant, ""));
    }
    messages.last_mut().expect("there is a message now")
}
