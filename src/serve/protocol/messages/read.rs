//! Reads a request for a message, or for a count of its tokens.

use serde_json::Value;

use super::write::MessageWriter;
use crate::chat::{Conversation, Message, Role, Tool, ToolCall};
use crate::serve::error::Result;
use crate::serve::protocol::fields::{Content, Fields};
use crate::serve::protocol::options::{self, Media, append_paragraph, joined_text, part_text};
use crate::serve::protocol::writer::{Identity, Writer};
use crate::serve::query::{Input, Query, ToolChoice, ToolUse};

/// Claude Code puts a block that begins so before its system text. It varies, and would defeat the cache.
const BILLING_HEADER: &str = "x-anthropic-billing-header:";

pub fn read(fields: &Fields<'_>, identity: Identity) -> Result<(Query, Box<dyn Writer>)> {
    fields.pass_over(&["cache_control"]);
    let (mut conversation, mut tool_use, mut ignored) = (options::conversation(fields)?, tool_use(fields)?, Vec::new());
    conversation.messages.extend(system(fields)?);
    for message in fields.required("messages", Fields::objects)? {
        add_message(&message, &mut conversation.messages)?;
    }
    let is_prefill = |last: &Message| last.role == Role::Assistant && last.tool_calls.is_empty();
    conversation.continue_last = conversation.messages.last().is_some_and(is_prefill);

    for tool in fields.objects("tools")?.unwrap_or_default() {
        if let Some(kind) = tool.text("type")?.filter(|&kind| kind != "custom") {
            ignored.push(options::skipped_tool(kind));
            continue;
        }
        let name = tool.required("name", Fields::text)?;
        conversation.tools.push(Tool::new(name, tool.text("description")?, tool.schema("input_schema")?));
        tool_use.strict |= tool.flag("strict")? == Some(true);
    }

    let mut format = fields.object("output_format")?;
    if let Some(config) = fields.object("output_config")? {
        conversation.effort = config.text("effort")?.map(str::to_owned);
        format = config.object("format")?.or(format);
    }
    read_thinking(fields, &mut conversation, &mut ignored)?;
    let query = Query {
        tool_use,
        schema: format.map(|format| format.required("schema", Fields::schema)).transpose()?,
        stop: options::stop_strings(fields, "stop_sequences")?,
        ignored,
        ..options::query(fields, Input::Conversation(conversation), &["max_tokens"])?
    };
    Ok((query, Box::new(MessageWriter { identity })))
}

/// In this protocol the model thinks only when asked to: its clients take the first block for the text.
fn read_thinking(fields: &Fields<'_>, conversation: &mut Conversation, ignored: &mut Vec<String>) -> Result<()> {
    let thinking = fields.object("thinking")?;
    let asked = thinking.as_ref().map(Fields::kind).transpose()?.is_some_and(|kind| kind != "disabled");
    if thinking.is_some_and(|thinking| thinking.get("budget_tokens").is_some()) {
        ignored.push("the field \"thinking.budget_tokens\"".to_owned());
    }
    if !*conversation.think.get_or_insert(asked) {
        conversation.effort = None;
    }
    Ok(())
}

fn tool_use(fields: &Fields<'_>) -> Result<ToolUse> {
    let Some(wish) = fields.object("tool_choice")? else { return Ok(ToolUse::default()) };
    let choice = match wish.kind()? {
        "auto" => ToolChoice::Auto,
        "none" => ToolChoice::None,
        "any" => ToolChoice::Required,
        "tool" => ToolChoice::Named(wish.required("name", Fields::text)?.to_owned()),
        other => return Err(wish.unsupported("type", other)),
    };
    Ok(ToolUse { choice, single_call: wish.flag("disable_parallel_tool_use")? == Some(true), strict: false })
}

fn system(fields: &Fields<'_>) -> Result<Option<Message>> {
    let blocks = match fields.content("system")? {
        None => Vec::new(),
        Some(Content::Text(text)) => vec![text.to_owned()],
        Some(Content::Parts(parts)) => {
            parts.iter().map(|part| part_text(part, Media::Refuse)).collect::<Result<_>>()?
        }
    };
    let mut text = String::new();
    for block in &blocks {
        let after_header = || block.split_once('\n').map_or("", |(_, rest)| rest);
        append_paragraph(&mut text, if block.starts_with(BILLING_HEADER) { after_header() } else { block });
    }
    Ok((!text.is_empty()).then(|| Message::new(Role::System, text)))
}

/// Tool results are blocks of a user's message here, and messages of their own to a template.
fn add_message(fields: &Fields<'_>, messages: &mut Vec<Message>) -> Result<()> {
    let role = match fields.required("role", Fields::text)? {
        "user" => Role::User,
        "assistant" => Role::Assistant,
        "system" => Role::System,
        other => return Err(fields.unsupported("role", other)),
    };
    let (mut message, before) = (Message::new(role, ""), messages.len());
    match fields.required("content", Fields::content)? {
        Content::Text(text) => message.content = text.to_owned(),
        Content::Parts(blocks) => {
            for block in &blocks {
                match (block.kind()?, role) {
                    ("thinking", Role::Assistant) => {
                        let reasoning = message.reasoning.get_or_insert_default();
                        append_paragraph(reasoning, block.required("thinking", Fields::text)?);
                    }
                    ("redacted_thinking", _) => {}
                    ("tool_use", Role::Assistant) => message.tool_calls.push(call(block)?),
                    ("tool_result", Role::User) => messages.push(result(block)?),
                    (kind @ ("thinking" | "tool_use" | "tool_result"), _) => {
                        return Err(block.error("type", format_args!("cannot be {kind} in a message of this role")));
                    }
                    _ => append_paragraph(&mut message.content, &part_text(block, Media::Refuse)?),
                }
            }
        }
    }
    if messages.len() == before || !message.content.is_empty() {
        messages.push(message);
    }
    Ok(())
}

fn call(block: &Fields<'_>) -> Result<ToolCall> {
    let input = block.typed("input", "an object", |input| input.is_object().then_some(input))?;
    let arguments = input.map_or_else(|| "{}".to_owned(), Value::to_string);
    Ok(ToolCall::new(block.required("id", Fields::text)?, block.required("name", Fields::text)?, arguments))
}

fn result(block: &Fields<'_>) -> Result<Message> {
    let mut message = Message::new(Role::Tool, joined_text(block, "content", Media::Stub)?);
    message.tool_call_id = Some(block.required("tool_use_id", Fields::text)?.to_owned());
    Ok(message)
}
