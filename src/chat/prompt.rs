//! A conversation becomes the tokens of a prompt.

use std::sync::{Arc, OnceLock};

use anyhow::Result;
use minijinja::value::merge_maps;
use minijinja::{Value, context};
use serde_json::json;

use super::conversation::{Conversation, Message, Role, Tool, ToolCall};
use super::normalise::normalise;
use super::template::{Template, from_json, to_json};
use super::traits::{CallFormat, Traits};
use crate::decode::Request;
use crate::format::{Gguf, quoted};
use crate::support::setting::{CHAT_TEMPLATE, RAW, SYSTEM, THINK};
use crate::support::{Refusal, refuse};
use crate::text::Tokenizer;

/// Variables that a request cannot replace.
const RESERVED: [&str; 5] = ["messages", "tools", "add_generation_prompt", "bos_token", "eos_token"];

/// A model's chat template with its tokenizer. Any number of threads can use it at once.
pub struct Chat {
    tokenizer: Arc<Tokenizer>,
    /// The model's file, for messages to the user.
    path: String,
    source: Option<String>,
    /// Whether the user has replaced the file's template.
    replaced: bool,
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
    /// Where later prompts are likely to fork: the end of the system text, and of the last user message.
    pub(crate) marks: Vec<usize>,
    /// Whether the model begins a message, and does not go on with one.
    pub(crate) opens_message: bool,
    /// The tools whose calls are looked for in the answer.
    pub(crate) tools: Vec<Tool>,
}

impl ChatPrompt {
    /// `settings`, with what the engine should know of this prompt, such as where to keep checkpoints.
    pub fn request(&self, settings: &Request) -> Request {
        Request { checkpoints: self.marks.clone(), opens_text: self.opens_message, ..settings.clone() }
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
        let (path, source) = (gguf.path().display().to_string(), replacement.or(own).map(str::to_owned));
        Ok(Self { tokenizer, path, source, replaced: replacement.is_some(), compiled: OnceLock::new() })
    }

    pub fn tokenizer(&self) -> &Arc<Tokenizer> {
        &self.tokenizer
    }

    pub fn call_format(&self) -> CallFormat {
        self.template().ok().flatten().map_or_else(CallFormat::default, |(_, traits)| traits.call_format)
    }

    /// Spellings of control tokens anywhere in the conversation stay text.
    pub fn prompt(&self, conversation: &Conversation) -> Result<ChatPrompt> {
        if conversation.messages.is_empty() {
            refuse!("there are no messages");
        }
        let Some((template, traits)) = self.template()? else { return Ok(self.without_template(conversation)) };
        let mut messages = normalise(&conversation.messages, traits);
        let begun = messages.last().filter(|last| conversation.continue_last && last.role == Role::Assistant);
        let begun = begun.map(|last| self.tokenizer.shield(&last.content));
        let begun = begun.filter(|content| !content.trim().is_empty() || messages.pop().is_none());

        let tools = conversation.tools.iter().map(|tool| from_json(&tool.0, &self.tokenizer));
        let inputs = context! {
            messages => messages.iter().map(|message| self.message(message, traits)).collect::<Result<Vec<_>>>()?,
            tools => Some(Vec::from_iter(tools)).filter(|tools| !tools.is_empty()),
            add_generation_prompt => begun.is_none(),
        };
        let variables = variables(conversation, traits)?;
        let inputs = merge_maps([self.common_inputs(), from_json(&variables, &self.tokenizer), inputs]);
        let mut text = template.render(inputs).map_err(|cause| self.failure(&format!("failed: {cause}")))?;
        if let Some(content) = &begun {
            cut_after(&mut text, content)?;
        }

        let tokens = self.tokenizer.encode_shielded(&text);
        let reasoning = match text.trim_end() {
            end if end.ends_with("<think>") => Reasoning::Open,
            end if end.ends_with("</think>") || begun.is_some() => Reasoning::Off,
            _ if traits.mentions_think || self.tokenizer.special_id("<think>").is_some() => Reasoning::Possible,
            _ => Reasoning::Off,
        };
        let has_preamble = !conversation.tools.is_empty() || conversation.messages[0].role.instructs();
        let preamble = tokens.iter().position(|&id| self.tokenizer.is_stop(id)).filter(|_| has_preamble);
        let mut marks =
            Vec::from_iter(preamble.into_iter().chain(self.end_of_last_question(&messages, &text, &tokens)));
        marks.sort_unstable();
        let (notices, tools) = (notices(conversation, &variables, traits), conversation.tools.clone());
        Ok(ChatPrompt { tokens, notices, reasoning, marks, opens_message: begun.is_none(), tools })
    }

    fn template(&self) -> Result<Option<&(Template, Traits)>> {
        let Some(source) = &self.source else { return Ok(None) };
        let compiled = self.compiled.get_or_init(|| {
            let template = Template::compile(source).map_err(|cause| format!("failed: {cause}"))?;
            match Traits::of(&template, source, &self.common_inputs()) {
                Traits { drops_user: true, .. } => Err("never puts the user's message into the prompt".to_owned()),
                traits => Ok((template, traits)),
            }
        });
        Ok(Some(compiled.as_ref().map_err(|cause| self.failure(cause))?))
    }

    fn failure(&self, cause: &str) -> Refusal {
        Refusal(match self.replaced {
            true => format!("the template of {CHAT_TEMPLATE} {cause}"),
            false => format!(
                "{}: the chat template {cause}; {CHAT_TEMPLATE} replaces it, and {RAW} runs without it",
                self.path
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
        if !traits.drops_calls || message.tool_calls.is_empty() {
            for (index, call) in message.tool_calls.iter().enumerate() {
                fields["tool_calls"][index]["function"]["arguments"] = arguments(call);
            }
            return Ok(from_json(&fields, &self.tokenizer));
        }
        // The calls go into the content, as the model itself wrote them.
        let spell = |call: &ToolCall| {
            to_json(&from_json(&json!({ "name": call.name, "arguments": arguments(call) }), &self.tokenizer))
        };
        let calls = message.tool_calls.iter().map(spell).collect::<Result<Vec<_>, _>>()?;
        let calls = match traits.call_format {
            CallFormat::JsonList => format!("<|tool_call|>[{}]", calls.join(", ")),
            _ => format!("<tool_call>\n{}\n</tool_call>", calls.join("\n</tool_call>\n<tool_call>\n")),
        };
        let gap = if message.content.is_empty() { "" } else { "\n" };
        let content = [&self.tokenizer.shield(&message.content), gap, &calls].concat();
        let others = fields.as_object().into_iter().flatten().filter(|(key, _)| *key != "tool_calls");
        Ok(Value::from_pairs(others.map(|(key, value)| match &**key {
            "content" => (key.clone(), Value::from(&*content)),
            _ => (key.clone(), from_json(value, &self.tokenizer)),
        })))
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
            vec![format!("{} has no chat template, so the model continues the prompt as plain text", self.path)];
        let think = format!("{THINK} has");
        let idle = [(&*think, conversation.think == Some(true)), ("tools have", !conversation.tools.is_empty())];
        notices.extend(
            idle.iter().filter(|idle| idle.1).map(|(what, _)| format!("{what} no effect without a chat template")),
        );
        ChatPrompt { tokens: self.tokenizer.encode_shielded(&texts.join("\n\n")), notices, ..ChatPrompt::default() }
    }
}

/// A broken call stays in an agent's history, so it must not make every later request fail.
fn arguments(call: &ToolCall) -> serde_json::Value {
    match serde_json::from_str(&call.arguments) {
        Ok(object @ serde_json::Value::Object(_)) => object,
        _ if call.arguments.trim().is_empty() => json!({}),
        _ => json!({ "arguments": call.arguments }),
    }
}

/// The request's own variables, with thinking and effort in the template's words.
fn variables(conversation: &Conversation, traits: &Traits) -> Result<serde_json::Value> {
    let mut variables = conversation.template_kwargs.clone();
    variables.retain(|_, value| !value.is_null());
    if let Some(name) = RESERVED.iter().find(|&&name| variables.contains_key(name)) {
        refuse!("chat_template_kwargs cannot set {name}");
    }
    let given = variables.get("reasoning_effort").and_then(|effort| effort.as_str()).map(str::to_owned);
    let effort = given.as_deref().or(conversation.effort.as_deref());
    let level = match effort {
        None | Some("none") => None,
        Some("minimal" | "low") => Some("low"),
        Some("medium") => Some("medium"),
        Some("high" | "xhigh" | "max") => Some(if traits.knows_xhigh { "xhigh" } else { "high" }),
        // A variable that is given by name may be one of the template's own words.
        Some(other) if given.is_some() => Some(other),
        Some(other) => {
            refuse!("the reasoning effort {} is not one of none, minimal, low, medium, high, xhigh, max", quoted(other))
        }
    };
    variables.shift_remove("reasoning_effort");
    variables.extend(level.map(|level| ("reasoning_effort".to_owned(), level.into())));
    if let Some(think) = conversation.think.or(effort.map(|effort| effort != "none")) {
        variables.entry("enable_thinking").or_insert(think.into());
    }
    Ok(variables.into())
}

/// Ends the prompt where the assistant's unfinished `content` ends. The template may have trimmed it.
fn cut_after(text: &mut String, content: &str) -> Result<()> {
    let found = [content.trim_start(), content.trim()].into_iter().find_map(|part| {
        let start = text.rfind(content.trim())?;
        text[start..].starts_with(part).then_some(start + part.len())
    });
    let Some(end) = found else { refuse!("the chat template changes the last message, so it cannot be continued") };
    text.truncate(end);
    Ok(())
}

fn notices(conversation: &Conversation, variables: &serde_json::Value, traits: &Traits) -> Vec<String> {
    let (has_system, has_tools) = (conversation.messages[0].role.instructs(), !conversation.tools.is_empty());
    let (thinks, has_effort) = (variables["enable_thinking"] == true, variables["reasoning_effort"].is_string());
    let idle_think = format!("{THINK} has no effect: the model's chat template ignores it");
    let idle_system = format!("{SYSTEM} has no effect: the chat template gives the same without it");
    let cases = [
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
