//! Reads a request for a message, or for a count of its tokens.

use std::collections::HashMap;

use super::history::History;
use super::write::MessageWriter;
use crate::chat::{Message, Role, Tool};
use crate::serve::error::Result;
use crate::serve::protocol::fields::Fields;
use crate::serve::protocol::writer::{Identity, Writer};
use crate::serve::protocol::{options, reasoning};
use crate::serve::query::{Input, Query, ToolChoice, ToolUse};

pub fn read(fields: &Fields<'_>, identity: Identity) -> Result<(Query, Box<dyn Writer>)> {
    let (mut conversation, mut tool_use) = (reasoning::conversation(fields)?, tool_use(fields)?);
    // Here the model thinks only when asked to, since clients take the first block for the text. Their own effort
    // is about the whole answer, and asks for no thinking.
    if conversation.think.is_none() && (conversation.effort.is_none() || fields.get("output_config.effort").is_some()) {
        (conversation.think, conversation.effort) = (Some(false), None);
    }

    let (mut tools, mut hosted) = (Vec::new(), Vec::new());
    for tool in fields.objects("tools")?.unwrap_or_default() {
        if let Some(kind) = tool.text("type")?.filter(|&kind| kind != "custom") {
            hosted.push(kind);
            continue;
        }
        let name = tool.required("name", Fields::text)?;
        tool_use.strict.extend((tool.flag("strict")? == Some(true)).then(|| name.to_owned()));
        let is_deferred = tool.flag("defer_loading")? == Some(true);
        tools.push((name, Tool::new(name, tool.text("description")?, tool.schema("input_schema")?), is_deferred));
    }
    // A deferred tool can wait only if the client has a tool that finds it. Anthropic's own search does not run here.
    let can_wait = tools.iter().any(|tool| !tool.2) && !hosted.iter().any(|kind| kind.starts_with("tool_search"));
    let mut history = History { conversation: &mut conversation, deferred: HashMap::new() };
    for (name, tool, is_deferred) in tools {
        if is_deferred && can_wait && !matches!(&tool_use.choice, ToolChoice::Named(chosen) if chosen == name) {
            history.deferred.insert(name, tool);
        } else {
            history.conversation.tools.push(tool);
        }
    }
    history.add_system(fields);
    fields.required("messages", Fields::objects)?.iter().try_for_each(|message| history.add_message(message))?;
    let is_prefill = |last: &Message| last.role == Role::Assistant && last.tool_calls.is_empty();
    conversation.continue_last = conversation.messages.last().is_some_and(is_prefill);

    let ignored = options::skip_hosted_tools(fields, &hosted, &conversation, &tool_use)?;
    // A limit of zero reads the prompt into the cache, and no more.
    let query = Query { tool_use, ignored, ..options::query(fields, Input::Conversation(conversation), 0)? };
    Ok((query, Box::new(MessageWriter { identity })))
}

fn tool_use(fields: &Fields<'_>) -> Result<ToolUse> {
    let single_call = fields.flag("parallel_tool_calls")? == Some(false);
    let Some(wish) = fields.object("tool_choice")? else { return Ok(ToolUse { single_call, ..ToolUse::default() }) };
    let choice = match wish.kind()? {
        "auto" => ToolChoice::Auto,
        "none" => ToolChoice::None,
        "any" => ToolChoice::Required,
        "tool" => ToolChoice::Named(wish.required("name", Fields::text)?.to_owned()),
        other => return Err(wish.unsupported("type", other)),
    };
    let single_call = wish.flag("disable_parallel_tool_use")?.unwrap_or(single_call);
    Ok(ToolUse { choice, single_call, ..ToolUse::default() })
}
