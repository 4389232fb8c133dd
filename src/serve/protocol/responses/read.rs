//! Reads a request for a response.

use serde_json::{Value, json};

use super::history::add_item;
use super::tools::{Toolbox, name_for_model};
use super::write::ResponseWriter;
use crate::chat::{Message, Role, content_text};
use crate::serve::error::Result;
use crate::serve::protocol::fields::Fields;
use crate::serve::protocol::options::{self, MAX_TOP_LOGPROBS};
use crate::serve::protocol::writer::{Identity, Writer};
use crate::serve::protocol::{openai, reasoning};
use crate::serve::query::{Input, Query, ToolUse};

pub fn read(fields: &Fields<'_>, identity: Identity) -> Result<(Query, Box<dyn Writer>)> {
    let (mut conversation, mut toolbox) = (reasoning::conversation(fields)?, Toolbox::default());
    fields.objects("tools")?.iter().flatten().try_for_each(|tool| toolbox.add(tool, None))?;
    let instructions = fields.get("instructions").map(|content| content_text(content, "\n"));
    conversation.messages.extend(instructions.map(|text| Message::new(Role::System, text)));
    match fields.required("input", Fields::any)? {
        Value::String(text) => conversation.messages.push(Message::new(Role::User, text)),
        Value::Array(items) => {
            for (item_fields, item) in fields.required("input", Fields::objects)?.iter().zip(items) {
                add_item(item_fields, item, &mut conversation, &mut toolbox)?;
            }
        }
        _ => return Err(fields.error("input", "must be a string or an array")),
    }
    conversation.tools = toolbox.tools;

    let tool_use = ToolUse { strict: toolbox.strict, ..openai::tool_use(fields, name_for_model)? };
    let top_logprobs = fields.count("top_logprobs", 0..=MAX_TOP_LOGPROBS)?.unwrap_or(0);
    let includes_logprobs =
        fields.list("include")?.into_iter().flatten().any(|of| of == "message.output_text.logprobs");
    let query = Query {
        ignored: options::skip_hosted_tools(fields, &toolbox.hosted, &conversation, &tool_use)?,
        tool_use,
        logprobs: (includes_logprobs || top_logprobs > 0).then_some(top_logprobs),
        ..options::query(fields, Input::Conversation(conversation), 1)?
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
