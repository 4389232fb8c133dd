//! Whether the model reasons and how hard, in the words of any client and on any endpoint.

use serde_json::Value;

use super::fields::Fields;
use super::table::{EFFORT, THINK, THINK_BUDGET};
use crate::chat::{Conversation, EFFORTS};
use crate::serve::error::Result;

/// A conversation with no messages yet, and with the settings that go to the template.
pub fn conversation(fields: &Fields<'_>) -> Result<Conversation> {
    let (think, level) = switch(fields)?;
    let effort = fields.text(fields.spelling(EFFORT))?.filter(|effort| !matches!(*effort, "" | "auto" | "default"));
    let effort = effort.or(level).map(str::to_owned);
    // To give a budget is to ask for reasoning, unless the request says otherwise.
    let has_budget = budget(fields)?.is_some_and(|tokens| tokens > 0) && effort.is_none();
    let mut conversation = Conversation {
        think: think.or(has_budget.then_some(true)),
        effort,
        continue_last: fields.flag("continue_final_message")?.unwrap_or(false),
        ..Conversation::default()
    };
    if conversation.continue_last {
        fields.pass_over(&["add_generation_prompt"]);
    }
    if let Some(kwargs) = fields.object("chat_template_kwargs")? {
        conversation.think = kwargs.flag("enable_thinking")?.or(conversation.think);
        conversation.template_kwargs = kwargs.map.clone();
    }
    if conversation.think == Some(false) {
        conversation.effort = None;
    }
    Ok(conversation)
}

/// Whether to reason, or else the effort that Ollama's clients put in the same field.
fn switch<'a>(fields: &Fields<'a>) -> Result<(Option<bool>, Option<&'a str>)> {
    let name = fields.spelling(THINK);
    let read = |value: &'a Value| match value.as_str() {
        None => Some((Some(value.as_bool()?), None)),
        Some("disabled" | "off") => Some((Some(false), None)),
        Some("enabled" | "adaptive" | "auto" | "on") => Some((Some(true), None)),
        Some(level) if EFFORTS.contains(&level) => Some((None, Some(level))),
        // Anthropic adds kinds of thinking from time to time, and each of them is a wish to think.
        Some(_) => (name == "thinking.type").then_some((Some(true), None)),
    };
    Ok(fields.typed(name, "true, false, or a level of effort", read)?.unwrap_or_default())
}

/// The most tokens of reasoning.
pub fn budget(fields: &Fields<'_>) -> Result<Option<usize>> {
    let name = fields.spelling(THINK_BUDGET);
    if fields.is_minus_one(name) { Ok(Some(usize::MAX)) } else { fields.count(name, 0..=usize::MAX) }
}

/// Whether the answer is to come without its reasoning, as OpenRouter's clients can ask.
pub fn is_hidden(fields: &Fields<'_>) -> Result<bool> {
    let (excluded, included) = (fields.flag("reasoning.exclude")?, fields.flag("include_reasoning")?);
    Ok(excluded == Some(true) || included == Some(false))
}
