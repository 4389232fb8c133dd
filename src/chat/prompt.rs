//! A conversation becomes the tokens of a prompt.

use std::io;
use std::sync::{Arc, OnceLock};

use anyhow::Result;
use minijinja::value::merge_maps;
use minijinja::{Value, context};
use serde_json::json;

use super::begun::Begun;
use super::blocks::LEFT_OUT;
use super::conversation::{Conversation, Message, Role, Tool, ToolCall};
use super::normalise::normalise;
use super::parser::Prose;
use super::phase::Phase;
use super::preset::Preset;
use super::surrogates::mend_surrogates;
use super::template::{Template, from_json, may_pass, to_json};
use super::traits::{CallFormat, Traits};
use super::variables::variables;
use crate::format::Gguf;
use crate::support::setting::{CHAT_TEMPLATE, RAW, SYSTEM, THINK};
use crate::support::{Refusal, refuse};
use crate::text::{MARK, Tokenizer};

/// A model's chat template with its tokenizer. Any number of threads can use it at once.
pub struct Chat {
    tokenizer: Arc<Tokenizer>,
    /// The name of the model's file. A server's clients read messages that hold it, so it has no folders.
    name: String,
    source: Option<String>,
    /// Whether the user has replaced the file's template.
    replaced: bool,
    preset: Preset,
    /// Compiled at first use, so that raw prompts run whatever is wrong with it.
    compiled: OnceLock<Result<(Template, Traits), String>>,
}

/// A conversation as the model reads it.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ChatPrompt {
    pub tokens: Vec<u32>,
    /// What the template ignores or lacks, for the user.
    pub notices: Vec<String>,
    pub(crate) reasoning: Reasoning,
    /// Whether the model is expected to reason, which decides the defaults for sampling and length.
    pub(crate) thinks: bool,
    /// The answer that the model goes on with, without its reasoning.
    pub(crate) begun: String,
    /// Whether the template has just dropped the reasoning of a tool loop, which must then be read again.
    pub(crate) drops_reasoning: bool,
    /// Where later prompts are likely to fork: the end of the system text, and of the last user message.
    pub(crate) marks: Vec<usize>,
    /// The model's own stop strings, for a request that has none.
    pub(crate) stop: Vec<String>,
    /// Whether the model begins a message, and does not go on with one.
    pub(crate) opens_message: bool,
    /// The tools whose calls are looked for in the answer.
    pub(crate) tools: Vec<Tool>,
    pub(crate) call_format: CallFormat,
}

impl ChatPrompt {
    pub(crate) fn phase(&self) -> Phase {
        match self.reasoning {
            Reasoning::Open => Phase::Reasoning(Prose::default()),
            Reasoning::Possible => Phase::Undecided(0),
            Reasoning::Off => Phase::Answer,
        }
    }
}

/// Where the model stands when it begins to write.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Reasoning {
    /// The prompt has opened `<think>`.
    Open,
    /// The model may open it.
    Possible,
    #[default]
    Off,
}

impl Chat {
    /// `replacement` is the source of a template to use in place of the file's.
    pub fn new(gguf: &Gguf, tokenizer: Arc<Tokenizer>, replacement: Option<&str>) -> Result<Self> {
        let own = gguf.get::<&str>("tokenizer.chat_template")?.filter(|source| !source.trim().is_empty());
        let name = gguf.path().file_name().unwrap_or_default().display().to_string();
        let source = replacement.or(own).map(str::to_owned);
        let (preset, compiled) = Default::default();
        Ok(Self { tokenizer, name, source, replaced: replacement.is_some(), preset, compiled })
    }

    pub fn with_preset(self, preset: Preset) -> Self {
        Self { preset, ..self }
    }

    pub fn tokenizer(&self) -> &Arc<Tokenizer> {
        &self.tokenizer
    }

    /// Spellings of control tokens anywhere in the conversation stay text.
    pub fn prompt(&self, conversation: &Conversation) -> Result<ChatPrompt> {
        if conversation.messages.is_empty() {
            refuse!("there are no messages");
        }
        let conversation = &*self.preset.apply(conversation);
        let Some((template, traits)) = self.template()? else { return Ok(self.without_template(conversation)) };
        let mut messages = conversation.messages.clone();
        let begun = conversation.continue_last.then(|| Begun::take(&mut messages)).flatten();
        let (messages, mut variables) = (normalise(messages, traits), variables(conversation, traits)?);
        if matches!(begun, Some(Begun::Reasoning(_) | Begun::AfterReasoning(_))) {
            variables["enable_thinking"] = true.into();
        }

        let tools = listed_tools(conversation).into_iter().map(|tool| from_json(&tool.0, &self.tokenizer));
        let inputs = context! {
            messages => messages.iter().map(|message| self.message(message, traits)).collect::<Result<Vec<_>>>()?,
            tools => Some(Vec::from_iter(tools)).filter(|tools| !tools.is_empty()),
            add_generation_prompt => !matches!(begun, Some(Begun::Answer(_))),
        };
        let inputs = merge_maps([self.common_inputs(), from_json(&variables, &self.tokenizer), inputs]);
        let mut text = template.render(inputs).map_err(|cause| self.failure_by(cause))?;
        begun.iter().try_for_each(|begun| begun.end_prompt(&mut text, &self.tokenizer))?;

        let tokens = self.tokenizer.encode_shielded(&text);
        let reasoning = match (&begun, text.trim_end()) {
            (Some(Begun::Reasoning(_)), _) => Reasoning::Open,
            (Some(_), _) => Reasoning::Off,
            (None, end) if end.ends_with("<think>") => Reasoning::Open,
            (None, end) if end.ends_with("</think>") => Reasoning::Off,
            _ if traits.mentions_think || self.tokenizer.special_id("<think>").is_some() => Reasoning::Possible,
            _ => Reasoning::Off,
        };
        let is_asked = variables["enable_thinking"].as_bool().unwrap_or(traits.mentions_think);
        let has_preamble = !conversation.tools.is_empty() || conversation.messages[0].role.instructs();
        let preamble = tokens.iter().position(|&id| self.tokenizer.is_stop(id)).filter(|_| has_preamble);
        let mut marks =
            Vec::from_iter(preamble.into_iter().chain(self.end_of_last_question(&messages, &text, &tokens)));
        marks.sort_unstable();
        Ok(ChatPrompt {
            tokens,
            notices: notices(conversation, &variables, traits),
            reasoning,
            thinks: reasoning == Reasoning::Open || reasoning == Reasoning::Possible && is_asked,
            drops_reasoning: follows_tool_loop(&messages) && !keeps_reasoning(&variables, traits),
            marks,
            stop: self.preset.stop.clone(),
            opens_message: begun.is_none(),
            begun: if let Some(Begun::Answer(content)) = begun { content } else { String::new() },
            tools: conversation.tools.clone(),
            call_format: traits.call_format,
        })
    }

    /// Only a failure that lies in the template itself is remembered.
    fn template(&self) -> Result<Option<&(Template, Traits)>> {
        let Some(source) = &self.source else { return Ok(None) };
        let compile = || {
            let template = Template::compile(source)?;
            anyhow::Ok((Traits::of(&template, source, &self.common_inputs())?, template))
        };
        let compiled = match self.compiled.get() {
            Some(compiled) => compiled,
            None => {
                let compiled = match compile() {
                    Err(cause) if may_pass(&cause) => return Err(self.failure_by(cause)),
                    Err(cause) => Err(format!("failed: {cause}")),
                    Ok((traits, _)) if traits.drops_user => Err("never puts the user's message into the prompt".into()),
                    Ok((traits, template)) => Ok((template, traits)),
                };
                self.compiled.get_or_init(|| compiled)
            }
        };
        Ok(Some(compiled.as_ref().map_err(|cause| self.failure(cause))?))
    }

    /// A lack of memory is no fault of the request, and so no refusal.
    fn failure_by(&self, cause: anyhow::Error) -> anyhow::Error {
        if cause.is::<io::Error>() { cause } else { self.failure(&format!("failed: {cause}")).into() }
    }

    fn failure(&self, cause: &str) -> Refusal {
        Refusal(match self.replaced {
            true => format!("the template of {CHAT_TEMPLATE} {cause}"),
            false => format!(
                "{}: the chat template {cause}; {CHAT_TEMPLATE} replaces it, and {RAW} runs without it",
                self.name
            ),
        })
    }

    fn common_inputs(&self) -> Value {
        let [bos_token, eos_token] = self.tokenizer.bos_and_eos();
        context! { tools => (), documents => (), add_generation_prompt => true, bos_token, eos_token }
    }

    /// The message as transformers takes it: as OpenAI's, but with the arguments of calls parsed.
    fn message(&self, message: &Message, traits: &Traits) -> Result<Value> {
        let mut fields = serde_json::to_value(message)?;
        let mut content = match message.role {
            Role::Assistant => shield_answer(&message.content, &self.tokenizer),
            _ => self.tokenizer.shield(&message.content),
        };
        let spells_calls = traits.drops_calls && !message.tool_calls.is_empty();
        if spells_calls {
            let gap = if content.is_empty() { "" } else { "\n" };
            content.extend([gap, &self.spell_calls(&message.tool_calls, traits)?]);
        } else {
            for (index, call) in message.tool_calls.iter().enumerate() {
                fields["tool_calls"][index]["function"]["arguments"] = arguments(call);
            }
        }
        let kept = fields.as_object().into_iter().flatten().filter(|(key, _)| !spells_calls || *key != "tool_calls");
        Ok(Value::from_pairs(kept.map(|(key, value)| match (&**key, value.as_str()) {
            ("content", _) => (key.clone(), Value::from(&*content)),
            ("name", Some(name)) => (key.clone(), self.tokenizer.shield_name(name).into()),
            _ => (key.clone(), from_json(value, &self.tokenizer)),
        })))
    }

    /// Calls as the model itself writes them, for a template that drops them.
    fn spell_calls(&self, calls: &[ToolCall], traits: &Traits) -> Result<String> {
        let spell = |call: &ToolCall| {
            to_json(&from_json(&json!({ "name": call.name, "arguments": arguments(call) }), &self.tokenizer))
        };
        let calls = calls.iter().map(spell).collect::<Result<Vec<_>, _>>()?;
        Ok(match traits.call_format {
            CallFormat::JsonList => format!("<|tool_call|>[{}]", calls.join(", ")),
            _ => format!("<tool_call>\n{}\n</tool_call>", calls.join("\n</tool_call>\n<tool_call>\n")),
        })
    }

    /// Only the speed of later requests depends on this, so it may be a few tokens off.
    fn end_of_last_question(&self, messages: &[Message], text: &str, tokens: &[u32]) -> Option<usize> {
        let question =
            self.tokenizer.shield(messages.iter().rfind(|message| message.role == Role::User)?.content.trim());
        let mut rests = text.rmatch_indices(&question).map(|(start, _)| &text[start + question.len()..]);
        // A short question may also occur inside later text, but there no marker follows it.
        let mut after = rests.find(|rest| rest.trim_ascii_start().starts_with(['<', '[']))?.len();
        tokens.iter().rposition(|&id| {
            after = after.saturating_sub(self.tokenizer.spelling(id).len());
            after == 0
        })
    }

    fn without_template(&self, conversation: &Conversation) -> ChatPrompt {
        let texts = Vec::from_iter(conversation.messages.iter().map(|message| self.tokenizer.shield(&message.content)));
        let mut notices =
            vec![format!("{} has no chat template, so the model continues the prompt as plain text", self.name)];
        let think = format!("{THINK} has");
        let idle = [(&*think, conversation.think == Some(true)), ("tools have", !conversation.tools.is_empty())];
        notices.extend(
            idle.iter().filter(|idle| idle.1).map(|(what, _)| format!("{what} no effect without a chat template")),
        );
        let tokens = self.tokenizer.encode_shielded(&texts.join("\n\n"));
        ChatPrompt { tokens, notices, stop: self.preset.stop.clone(), ..ChatPrompt::default() }
    }
}

/// A broken call stays in an agent's history, so it must not make every later request fail.
fn arguments(call: &ToolCall) -> serde_json::Value {
    match serde_json::from_slice(&mend_surrogates(call.arguments.as_bytes())) {
        Ok(object @ serde_json::Value::Object(_)) => object,
        _ if call.arguments.trim().is_empty() => json!({}),
        _ => json!({ "arguments": call.arguments }),
    }
}

/// Templates take all that precedes `</think>` in an earlier answer for reasoning, and drop it. So they get to see only
/// a tag that closes reasoning at the very start.
pub(super) fn shield_answer(content: &str, tokenizer: &Tokenizer) -> String {
    const TAG: &str = "</think>";
    let content = tokenizer.shield(content);
    let closed = content.find(TAG).filter(|_| content.trim_start().starts_with("<think>"));
    let (reasoning, answer) = content.split_at(closed.map_or(0, |start| start + TAG.len()));
    reasoning.to_owned() + &answer.replace(TAG, &format!("<{MARK}/think>"))
}

/// The tools at the top of the prompt. With none there, a template would not say how a call is written.
fn listed_tools(Conversation { tools, defined_in_place, .. }: &Conversation) -> Vec<&Tool> {
    let listed = Vec::from_iter(tools.iter().filter(|tool| !defined_in_place.iter().any(|name| name == tool.name())));
    if listed.is_empty() { tools.iter().collect() } else { listed }
}

/// Whether the last message is the user's, and the turn before it ran tools.
fn follows_tool_loop(messages: &[Message]) -> bool {
    let mut roles = messages.iter().rev().map(|message| message.role).peekable();
    roles.peek() == Some(&Role::User)
        && roles
            .skip_while(|&role| role == Role::User)
            .take_while(|&role| role != Role::User)
            .any(|role| role == Role::Tool)
}

fn keeps_reasoning(variables: &serde_json::Value, traits: &Traits) -> bool {
    let asked = variables["preserve_thinking"].as_bool().filter(|_| traits.reads_preserve_thinking);
    asked.unwrap_or(!traits.drops_old_reasoning)
}

fn notices(conversation: &Conversation, variables: &serde_json::Value, traits: &Traits) -> Vec<String> {
    let (has_system, has_tools) = (conversation.messages[0].role.instructs(), !conversation.tools.is_empty());
    let (thinks, has_effort) = (variables["enable_thinking"] == true, variables["reasoning_effort"].is_string());
    let idle_think = format!("{THINK} has no effect: the model's chat template ignores it");
    let idle_system = format!("{SYSTEM} has no effect: the chat template gives the same without it");
    let has_notes = conversation.messages.iter().any(|message| message.content.contains(LEFT_OUT));
    let cases = [
        (has_notes, "the model reads only text, so it gets a note in place of each image or other such block"),
        (thinks && traits.ignores_think && !has_effort, &*idle_think),
        (has_effort && !traits.reads_effort, "the chat template has no levels of reasoning effort"),
        (has_system && traits.drops_system, &*idle_system),
        (
            has_system && traits.rejects_system,
            "the chat template takes no system message, so it is put before the user's",
        ),
        (has_tools && traits.drops_tools, "the chat template has no place for tools, so the model does not see them"),
        (
            has_tools && traits.has_foreign_calls,
            "this model's form of tool calls is not known, so they stay in the text",
        ),
    ];
    cases.into_iter().filter(|(applies, _)| *applies).map(|(_, notice)| notice.to_owned()).collect()
}
