//! The flags that say how a model reasons, which every command that answers prompts has.

use anyhow::{Context, Result, bail};
use serde_json::{Map, Value};

use crate::chat::{Conversation, EFFORTS, RESERVED_VARIABLES};
use crate::support::refuse;

#[derive(clap::Args)]
pub struct ReasoningFlags {
    /// How hard the model reasons; any level but none turns reasoning on [default: the template's]
    #[arg(long, value_name = "LEVEL", value_parser = EFFORTS, help_heading = "Reasoning")]
    pub effort: Option<String>,
    /// Reason for at most N tokens, and then answer [default: no limit]
    #[arg(long, value_name = "N", help_heading = "Reasoning")]
    pub think_budget: Option<usize>,
    /// Variables for the chat template, such as '{"preserve_thinking": true}'
    #[arg(long, value_name = "JSON", value_parser = variables, help_heading = "Reasoning")]
    pub chat_template_kwargs: Option<Map<String, Value>>,
}

impl ReasoningFlags {
    /// A conversation with no messages, whose settings others can inherit.
    pub fn template_settings(&self) -> Conversation {
        let template_kwargs = self.chat_template_kwargs.clone().unwrap_or_default();
        Conversation { effort: self.effort.clone(), template_kwargs, ..Conversation::default() }
    }

    /// Each of these flags that turns reasoning on or off, with which of the two it does.
    pub fn wishes(&self) -> impl Iterator<Item = (&'static str, bool)> {
        let variable = |name| self.chat_template_kwargs.as_ref()?.get(name);
        let by_effort = variable("reasoning_effort").and_then(Value::as_str).map(|effort| effort != "none");
        let wishes = [
            ("--chat-template-kwargs", variable("enable_thinking").and_then(Value::as_bool).or(by_effort)),
            ("--effort", self.effort.as_ref().map(|effort| effort != "none")),
        ];
        wishes.into_iter().filter_map(|(flag, wish)| Some((flag, wish?)))
    }
}

/// Refuses flags of which one turns reasoning on and another turns it off.
pub fn check_wishes(wishes: impl Iterator<Item = (&'static str, bool)>) -> Result<()> {
    let (on, off): (Vec<_>, Vec<_>) = wishes.partition(|(_, wish)| *wish);
    match on.first().zip(off.first()) {
        Some(((on, _), (off, _))) => refuse!("{on} turns reasoning on, and {off} turns it off: give only one of them"),
        None => Ok(()),
    }
}

fn variables(text: &str) -> Result<Map<String, Value>> {
    let variables: Map<String, Value> =
        serde_json::from_str(text).ok().context(r#"expected a JSON object, such as '{"preserve_thinking": true}'"#)?;
    if let Some(name) = RESERVED_VARIABLES.iter().find(|&&name| variables.contains_key(name)) {
        bail!("{name} cannot be set, since draftree gives it to the template");
    }
    if variables.get("enable_thinking").is_some_and(|think| !think.is_boolean()) {
        bail!("enable_thinking must be true or false");
    }
    Ok(variables)
}
