//! The variables by which a conversation tells its template whether to reason, and how hard.

use anyhow::Result;
use serde_json::Value;

use super::conversation::Conversation;
use super::traits::Traits;
use crate::format::quoted;
use crate::support::refuse;

/// The levels of reasoning effort, as clients name them.
pub const EFFORTS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];
/// Variables that a request cannot replace.
pub const RESERVED_VARIABLES: [&str; 5] = ["messages", "tools", "add_generation_prompt", "bos_token", "eos_token"];
const THINK: &str = "enable_thinking";
const EFFORT: &str = "reasoning_effort";

impl Conversation {
    /// Takes from `defaults` each setting of the template that this conversation leaves open.
    pub(crate) fn inherit(&mut self, defaults: &Self) {
        self.template_kwargs.retain(|_, value| !value.is_null());
        let has_effort = self.effort.is_some() || self.template_kwargs.contains_key(EFFORT);
        let think = self.template_kwargs.get(THINK).and_then(Value::as_bool).or(self.think);
        let has_think = has_effort || think.is_some();
        let takes_effort = |effort: &str| !has_effort && think.is_none_or(|think| think && effort != "none");
        // A variable overrules `think` and `effort`, so a default one must not go in where those have been chosen.
        let is_open = |name: &str, value: &Value| match name {
            THINK => !has_think,
            EFFORT => takes_effort(value.as_str().unwrap_or_default()),
            _ => true,
        };
        for (name, value) in defaults.template_kwargs.iter().filter(|(name, value)| is_open(name, value)) {
            self.template_kwargs.entry(name).or_insert_with(|| value.clone());
        }
        if defaults.effort.as_deref().is_some_and(takes_effort) {
            self.effort.clone_from(&defaults.effort);
        }
        if !has_think {
            self.think = defaults.think;
        }
    }

    /// Turns reasoning on or off, whatever the variables and the effort have said so far.
    pub(crate) fn set_thinking(&mut self, think: bool) {
        self.think = Some(think);
        self.effort.take_if(|effort| !think || effort == "none");
        self.template_kwargs.retain(|name, value| name != THINK && (name != EFFORT || think && value != "none"));
    }

    /// Sets the effort, whatever the variables have said so far. Any level but `none` turns reasoning on.
    pub(crate) fn set_effort(&mut self, effort: &str) {
        self.template_kwargs.shift_remove(EFFORT);
        self.effort = Some(effort.to_owned());
        self.set_thinking(effort != "none");
    }
}

/// The conversation's own variables, with thinking and effort in the template's words.
pub(super) fn variables(conversation: &Conversation, traits: &Traits) -> Result<Value> {
    let mut variables = conversation.template_kwargs.clone();
    variables.retain(|_, value| !value.is_null());
    if let Some(name) = RESERVED_VARIABLES.iter().find(|&&name| variables.contains_key(name)) {
        refuse!("chat_template_kwargs cannot set {name}");
    }
    let given = variables.get(EFFORT).and_then(Value::as_str).map(str::to_owned);
    let effort = given.as_deref().or(conversation.effort.as_deref());
    let level = match effort {
        None | Some("none") => None,
        Some("minimal" | "low") => Some("low"),
        Some("medium") => Some("medium"),
        Some("high" | "xhigh" | "max") => Some(if traits.knows_xhigh { "xhigh" } else { "high" }),
        // A variable that is given by name may be one of the template's own words.
        Some(other) if given.is_some() => Some(other),
        Some(other) => refuse!("the reasoning effort {} is not one of {}", quoted(other), EFFORTS.join(", ")),
    };
    variables.shift_remove(EFFORT);
    variables.extend(level.map(|level| (EFFORT.to_owned(), level.into())));
    if let Some(think) = conversation.think.or(effort.map(|effort| effort != "none")) {
        variables.entry(THINK).or_insert(think.into());
    }
    Ok(variables.into())
}
