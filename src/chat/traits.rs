//! What a template does with each part of a conversation, found by rendering small ones.

use std::cell::Cell;

use anyhow::Result;
use minijinja::{Value, context};

use super::template::{Template, may_pass};

/// How a model writes a tool call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum CallFormat {
    /// `<tool_call>\n<function=NAME>\n<parameter=KEY>\nVALUE\n</parameter>\n</function>\n</tool_call>`: Qwen3.5 and later.
    Xml,
    /// `<tool_call>\n{"name": NAME, "arguments": {…}}\n</tool_call>`: Qwen3 and SmolLM3.
    #[default]
    Json,
    /// `<|tool_call|>[{"name": NAME, "arguments": {…}}, …]`: granite 3.
    JsonList,
    /// `{"name": NAME, "parameters": {…}}` as the whole answer: Llama 3.
    Bare,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Traits {
    /// The prompt is the same whatever the user says.
    pub drops_user: bool,
    pub drops_system: bool,
    pub rejects_system: bool,
    /// A system message after the first turn is rejected, dropped, or moved to the top.
    pub loses_late_system: bool,
    /// It rejects a conversation with no message of the user's.
    pub needs_user: bool,
    /// It rejects two messages of one role in a row.
    pub needs_turns: bool,
    pub drops_tools: bool,
    pub drops_calls: bool,
    pub drops_results: bool,
    pub ignores_think: bool,
    pub call_format: CallFormat,
    /// It writes calls in a form that the parser does not know.
    pub has_foreign_calls: bool,
    pub reads_reasoning: bool,
    /// It drops the reasoning before the user's latest message, unless a variable says otherwise.
    pub drops_old_reasoning: bool,
    pub reads_preserve_thinking: bool,
    pub reads_effort: bool,
    pub knows_xhigh: bool,
    pub mentions_think: bool,
}

impl Traits {
    /// `common` holds the variables that every rendering gets. It fails only for a cause that may pass, such as a lack
    /// of memory, which must not be taken for a trait.
    pub fn of(template: &Template, source: &str, common: &Value) -> Result<Self> {
        let mishap = Cell::new(None);
        let render = |messages: &[&Value], variables: Value| {
            let messages = Vec::from_iter(messages.iter().copied().cloned());
            let inputs = minijinja::value::merge_maps([common.clone(), variables, context! { messages }]);
            template.render(inputs).map_err(|cause| mishap.set(mishap.take().or(may_pass(&cause).then_some(cause))))
        };
        let traits = Self::probe(source, render);
        mishap.take().map_or(Ok(traits), Err)
    }

    fn probe(source: &str, render: impl Fn(&[&Value], Value) -> Result<String, ()>) -> Self {
        let from_source = Self {
            reads_reasoning: source.contains("reasoning_content"),
            reads_preserve_thinking: source.contains("preserve_thinking"),
            reads_effort: source.contains("reasoning_effort"),
            knows_xhigh: source.contains("xhigh"),
            mentions_think: source.contains("<think>"),
            ..Self::default()
        };
        let plain = |messages: &[&Value]| render(messages, context! {});
        let say = |role: &str, content: &str| context! { role, content };
        let (user, system) = (say("user", "Q1"), say("system", "S1x"));
        // A template that fails even on this needs variables of its own, and is given each conversation as it is.
        let Ok(shortest) = plain(&[&user]) else { return from_source };

        let shows = |prompt: &Result<String, ()>, text: &str| prompt.as_ref().is_ok_and(|prompt| prompt.contains(text));
        let with_system = plain(&[&system, &user]);
        let late = plain(&[&user, &say("assistant", "A1x"), &say("user", "Q2x"), &system]).unwrap_or_default();
        let reasoned = context! { role => "assistant", content => "A1x", reasoning_content => "T1x" };
        let [thinking, not_thinking] =
            [true, false].map(|enable_thinking| render(&[&user], context! { enable_thinking }).ok());

        let properties = context! { key => context! { type => "string", description => "text" } };
        let parameters = context! { type => "object", properties, required => vec!["key"] };
        let function = context! { name => "F1x", description => "text", parameters };
        let tools = context! { tools => vec![context! { type => "function", function }] };
        let (id, function) = ("call00001", context! { name => "F1x", arguments => context! { key => "V1x" } });
        let tool_calls = vec![context! { id, type => "function", function }];
        let (call, result) = (
            context! { role => "assistant", content => "", tool_calls },
            context! { role => "tool", content => "R1x", tool_call_id => id },
        );
        let round_trip = render(&[&user, &call, &result], tools.clone());
        let asks_for_bare_calls = shows(&round_trip, r#"{"name": "F1x", "parameters": {"#)
            || shows(&round_trip, r#"{"name": function name, "parameters":"#);
        let call_format = if shows(&round_trip, "<function=F1x>") && shows(&round_trip, "<parameter=key>") {
            CallFormat::Xml
        } else if source.contains("<|tool_call|>") {
            CallFormat::JsonList
        } else if asks_for_bare_calls && !source.contains("<tool_call>") {
            CallFormat::Bare
        } else {
            CallFormat::Json
        };
        let writes_known_calls = shows(&round_trip, "<tool_call>") && shows(&round_trip, "\"V1x\"");

        Self {
            drops_user: plain(&[&say("user", "Another question?")]).is_ok_and(|other| other == shortest),
            drops_system: with_system.as_ref().is_ok_and(|prompt| *prompt == shortest),
            rejects_system: with_system.is_err(),
            loses_late_system: !late.split_once("Q2x").is_some_and(|(_, after)| after.contains("S1x")),
            needs_user: plain(&[&system]).is_err(),
            needs_turns: plain(&[&user, &user]).is_err(),
            drops_old_reasoning: shows(&plain(&[&user, &reasoned]), "T1x")
                && !shows(&plain(&[&user, &reasoned, &user]), "T1x"),
            drops_tools: render(&[&user], tools).is_ok_and(|prompt| prompt == shortest),
            drops_calls: !shows(&round_trip, "V1x"),
            drops_results: !shows(&round_trip, "R1x"),
            ignores_think: thinking == not_thinking,
            call_format,
            has_foreign_calls: call_format == CallFormat::Json && shows(&round_trip, "V1x") && !writes_known_calls,
            ..from_source
        }
    }
}
