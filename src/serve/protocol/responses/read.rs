//! Reads a request for a response.

use serde_json::{Value, json};

use super::tools::{Toolbox, name_for_model, wrap_input};
use super::write::ResponseWriter;
use crate::chat::{Message, Role, ToolCall};
use crate::serve::error::Result;
use crate::serve::protocol::fields::{Content, Fields};
use crate::serve::protocol::openai;
use crate::serve::protocol::options::{self, MAX_TOP_LOGPROBS, Media, append_paragraph, joined_text};
use crate::serve::protocol::writer::{Identity, Writer};
use crate::serve::query::{Input, Query, ToolUse};

pub fn read(fields: &Fields<'_>, identity: Identity) -> Result<(Query, Box<dyn Writer>)> {
    for key in ["previous_response_id", "conversation", "prompt", "background"] {
        fields.refuse(key, "this server stores nothing, so send the whole history as `input`")?;
    }
    let (mut conversation, mut toolbox) = (options::conversation(fields)?, Toolbox::default());
    let messages = &mut conversation.messages;
    messages.extend(fields.text("instructions")?.map(|text| Message::new(Role::System, text)));
    match fields.required("input", Fields::content)? {
        Content::Text(text) => messages.push(Message::new(Role::User, text)),
        Content::Parts(items) => items.iter().try_for_each(|item| add_item(item, messages))?,
    }
    fields.objects("tools")?.iter().flatten().try_for_each(|tool| toolbox.add(tool, None))?;
    conversation.tools = toolbox.tools;
    if let Some(reasoning) = fields.object("reasoning")? {
        conversation.effort = reasoning.text("effort")?.map(str::to_owned);
    }

    let format = fields.object("text")?.map(|text| text.object("format")).transpose()?.flatten();
    let top_logprobs = fields.count("top_logprobs", 0..=MAX_TOP_LOGPROBS)?.unwrap_or(0);
    let includes_logprobs =
        fields.list("include")?.into_iter().flatten().any(|of| of == "message.output_text.logprobs");
    let query = Query {
        tool_use: ToolUse {
            choice: openai::tool_choice(fields, name_for_model)?,
            single_call: fields.flag("parallel_tool_calls")? == Some(false),
            strict: toolbox.strict,
        },
        schema: format.as_ref().map_or(Ok(None), openai::format_schema)?,
        stop: options::stop_strings(fields, "stop")?,
        logprobs: (includes_logprobs || top_logprobs > 0).then_some(top_logprobs),
        ignored: toolbox.ignored,
        ..options::query(fields, Input::Conversation(conversation), &["max_output_tokens"])?
    };
    Ok((query, Box::new(ResponseWriter::new(identity, repeated_settings(fields), toolbox.declared))))
}

/// A response repeats these fields of its request, or their defaults.
fn repeated_settings(fields: &Fields<'_>) -> Value {
    let mut settings = json!({
        "instructions": null,
        "max_output_tokens": null,
        "metadata": {},
        "parallel_tool_calls": true,
        "reasoning": null,
        "temperature": null,
        "text": { "format": { "type": "text" } },
        "tool_choice": "auto",
        "tools": [],
        "top_p": null,
    });
    for (key, value) in settings.as_object_mut().into_iter().flatten() {
        if let Some(given) = fields.map.get(key).filter(|given| !given.is_null()) {
            value.clone_from(given);
        }
    }
    settings
}

fn add_item(item: &Fields<'_>, messages: &mut Vec<Message>) -> Result<()> {
    match item.text("type")?.unwrap_or("message") {
        "message" => {
            item.required("content", Fields::content)?;
            let text = joined_text(item, "content", Media::Refuse)?;
            match item.required("role", Fields::text)? {
                "assistant" => append_paragraph(&mut assistant_turn(messages).content, &text),
                "user" => messages.push(Message::new(Role::User, text)),
                "system" => messages.push(Message::new(Role::System, text)),
                "developer" => messages.push(Message::new(Role::Developer, text)),
                other => return Err(item.unsupported("role", other)),
            }
        }
        "reasoning" => {
            let text = joined_text(item, "content", Media::Refuse)?;
            if !text.is_empty() {
                append_paragraph(assistant_turn(messages).reasoning.get_or_insert_default(), &text);
            }
        }
        kind @ ("function_call" | "custom_tool_call") => {
            let arguments = match kind {
                "function_call" => item.required("arguments", Fields::text)?.to_owned(),
                _ => wrap_input(item.required("input", Fields::text)?),
            };
            let call = ToolCall::new(item.required("call_id", Fields::text)?, name_for_model(item)?, arguments);
            assistant_turn(messages).tool_calls.push(call);
        }
        "function_call_output" | "custom_tool_call_output" => {
            let mut message = Message::new(Role::Tool, joined_text(item, "output", Media::Stub)?);
            message.tool_call_id = Some(item.required("call_id", Fields::text)?.to_owned());
            messages.push(message);
        }
        // A history that began with another provider may tell of its searches, but holds none of their results.
        "web_search_call" => {}
        other => return Err(item.unsupported("type", other)),
    }
    Ok(())
}

/// The reasoning, text and calls of one turn are separate items here, and one message to a template.
fn assistant_turn(messages: &mut Vec<Message>) -> &mut Message {
    if messages.last().is_none_or(|last| last.role != Role::Assistant) {
        messages.push(Message::new(Role::Assistant, ""));
    }
    messages.last_mut().expect("there is a message now")
}
