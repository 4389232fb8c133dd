//! Messages and tools, and their form in OpenAI's JSON.

use anyhow::{Context, Result};
use serde::{Serialize, Serializer};
use serde_json::{Map, Value, json};

use super::blocks::{block_text, blocks_text, content_text, note};
use crate::format::quoted;
use crate::support::{Refusal, refuse};

/// Who speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Role {
    System,
    /// OpenAI's newer name for `System`, and treated alike.
    Developer,
    User,
    Assistant,
    /// The result of a tool call.
    Tool,
}

impl Role {
    const ALL: [Self; 5] = [Self::System, Self::Developer, Self::User, Self::Assistant, Self::Tool];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::System => "system",
            Self::Developer => "developer",
            Self::User => "user",
            Self::Assistant => "assistant",
            Self::Tool => "tool",
        }
    }

    pub(crate) fn instructs(self) -> bool {
        matches!(self, Self::System | Self::Developer)
    }
}

/// One turn of a conversation. It serialises in OpenAI's form.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Message {
    pub role: Role,
    pub content: String,
    /// What an assistant thought before it answered.
    pub reasoning: Option<String>,
    pub tool_calls: Vec<ToolCall>,
    /// The call that a tool's result answers.
    pub tool_call_id: Option<String>,
    pub name: Option<String>,
}

/// An assistant's wish to have a tool run. It serialises in OpenAI's form.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ToolCall {
    pub id: String,
    pub name: String,
    /// A JSON object, as text.
    pub arguments: String,
}

/// A function that the model may call.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Tool(pub(super) Value);

/// All that a chat template is given. Start from [`Conversation::default`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Conversation {
    pub messages: Vec<Message>,
    pub tools: Vec<Tool>,
    /// Whether the model reasons before it answers. `None` leaves that to the effort, or else to the template.
    pub think: Option<bool>,
    /// `none`, `minimal`, `low`, `medium`, `high`, `xhigh` or `max`.
    pub effort: Option<String>,
    /// Further variables for the template. They overrule `think` and `effort`.
    pub template_kwargs: Map<String, Value>,
    /// If the last message is the assistant's, go on inside it instead of opening a new one.
    pub continue_last: bool,
    /// The names of the tools that a message defines. They stay out of the list at the top of the prompt, where each
    /// new one would void the whole cached conversation.
    pub(crate) defined_in_place: Vec<String>,
}

impl Message {
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        Self { role, content: content.into(), reasoning: None, tool_calls: Vec::new(), tool_call_id: None, name: None }
    }

    /// Reads a message of OpenAI's chat completions. A part that holds no text, such as an image, becomes a note.
    pub fn from_json(message: &Value) -> Result<Self> {
        let name = required(message, "role")?;
        // Before there were tools, the result of a call had the role `function`.
        let role =
            Role::ALL.into_iter().find(|role| role.name() == name).or((name == "function").then_some(Role::Tool));
        let Some(role) = role else {
            refuse!("the role {} is not one of {}", quoted(name), Role::ALL.map(Role::name).join(", "))
        };
        let content = &message["content"];
        if message.get("content").is_none() && !matches!(role, Role::Assistant | Role::Tool) {
            refuse!("content is missing");
        }
        let is_thought =
            |part: &&Value| role == Role::Assistant && matches!(part["type"].as_str(), Some("thinking" | "reasoning"));
        let (thoughts, parts): (Vec<_>, Vec<_>) =
            content.as_array().map_or(std::slice::from_ref(content), Vec::as_slice).iter().partition(is_thought);
        let texts = [Some(blocks_text(parts, ""))].into_iter().chain(attachments(message)).flatten();
        let mut tool_calls = list(message, "tool_calls", ToolCall::from_json)?;
        if message["function_call"].is_object() {
            tool_calls.push(ToolCall::from_json(&message["function_call"])?);
        }
        let owned = |key| anyhow::Ok(text(message, key)?.map(str::to_owned));
        Ok(Self {
            role,
            content: Vec::from_iter(texts.filter(|text| !text.is_empty())).join("\n"),
            reasoning: owned("reasoning_content")?.or_else(|| other_reasoning(message, thoughts)),
            tool_calls,
            tool_call_id: owned("tool_call_id")?,
            name: owned("name")?,
        })
    }
}

/// What a message holds beside its content: OpenAI's refusal and spoken answer, and Ollama's images.
fn attachments(message: &Value) -> [Option<String>; 3] {
    let audio = &message["audio"];
    let spoken = || audio["transcript"].as_str().map_or_else(|| note("audio"), str::to_owned);
    [
        message.get("refusal").filter(|refusal| refusal.is_string()).map(block_text),
        audio.is_object().then(spoken),
        message["images"].get(0).map(|_| note("image")),
    ]
}

/// Reasoning as vLLM, Ollama, OpenRouter and LiteLLM spell it, or as parts of the content.
fn other_reasoning(message: &Value, parts: Vec<&Value>) -> Option<String> {
    let listed = ["reasoning_details", "thinking_blocks"].into_iter().filter_map(|key| message[key].as_array());
    let texts = parts.into_iter().chain(listed.flatten()).filter_map(|part| {
        ["thinking", "text", "summary"].into_iter().find_map(|key| part.get(key)).map(|text| content_text(text, ""))
    });
    let whole = ["reasoning", "thinking"].into_iter().find_map(|key| message[key].as_str());
    whole.map(str::to_owned).or_else(|| texts.reduce(|all, next| all + "\n\n" + &next))
}

impl Serialize for Message {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let fields = [
            ("role", json!(self.role.name())),
            ("content", json!(self.content)),
            ("reasoning_content", json!(self.reasoning)),
            ("tool_calls", json!(Some(&self.tool_calls).filter(|calls| !calls.is_empty()))),
            ("tool_call_id", json!(self.tool_call_id)),
            ("name", json!(self.name)),
        ];
        serializer.collect_map(fields.into_iter().filter(|(_, value)| !value.is_null()))
    }
}

impl ToolCall {
    pub fn new(id: impl Into<String>, name: impl Into<String>, arguments: impl Into<String>) -> Self {
        Self { id: id.into(), name: name.into(), arguments: arguments.into() }
    }

    fn from_json(call: &Value) -> Result<Self> {
        let function = call.get("custom").unwrap_or(function_of(call));
        let arguments = match &function["arguments"] {
            Value::Null if function["input"].is_string() => json!({ "input": function["input"] }).to_string(),
            Value::Null => "{}".to_owned(),
            Value::String(text) => text.clone(),
            other => other.to_string(),
        };
        // A stream that broke off leaves a call without a name in the client's history.
        Ok(Self::new(text(call, "id")?.unwrap_or_default(), text(function, "name")?.unwrap_or_default(), arguments))
    }
}

impl Serialize for ToolCall {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let function = json!({ "name": self.name, "arguments": self.arguments });
        json!({ "id": self.id, "type": "function", "function": function }).serialize(serializer)
    }
}

impl Tool {
    /// `parameters` is the JSON schema of the arguments.
    pub fn new(name: &str, description: Option<&str>, parameters: Option<Value>) -> Self {
        let fields =
            [("name", Some(name.into())), ("description", description.map(Value::from)), ("parameters", parameters)];
        let function = Map::from_iter(fields.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?))));
        Self(json!({ "type": "function", "function": function }))
    }

    /// Reads a tool of OpenAI's chat completions. The template gets it as it is, with all its keys in their order.
    pub fn from_json(tool: &Value) -> Result<Self> {
        if let Some(kind) = text(tool, "type")?.filter(|&kind| kind != "function") {
            refuse!("a tool of type {} is not supported: only functions are", quoted(kind));
        }
        let function = function_of(tool);
        if required(function, "name")?.is_empty() {
            refuse!("name is empty");
        }
        if !matches!(function["parameters"], Value::Null | Value::Object(_)) {
            refuse!("parameters must be an object: a JSON schema");
        }
        Ok(Self(tool.clone()))
    }

    pub fn name(&self) -> &str {
        function_of(&self.0)["name"].as_str().unwrap_or_default()
    }

    /// Whether its own JSON asks that calls follow its schema.
    pub(crate) fn is_strict(&self) -> bool {
        function_of(&self.0)["strict"] == true
    }

    /// The words that make the tool known in the middle of a conversation.
    pub(crate) fn definition(&self) -> String {
        format!("You can now also call this function:\n<tools>\n{}\n</tools>", self.0)
    }

    pub fn parameters(&self) -> Option<&Value> {
        function_of(&self.0).get("parameters").filter(|schema| !schema.is_null())
    }
}

impl Conversation {
    #[cfg(test)]
    pub(crate) fn of_one_turn(user: &str, system: Option<&str>, think: bool) -> Self {
        let system = system.map(|system| Message::new(Role::System, system));
        let messages = system.into_iter().chain([Message::new(Role::User, user)]).collect();
        Self { messages, think: Some(think), ..Self::default() }
    }

    /// Reads an array of messages, or an object with `messages`. That may also have `tools`, `reasoning_effort`,
    /// `enable_thinking`, `chat_template_kwargs` and `continue_final_message`. Its other fields are ignored.
    pub fn from_json(document: &Value) -> Result<Self> {
        if document.is_array() {
            return Self::from_json(&json!({ "messages": document }));
        }
        if !document["messages"].is_array() {
            refuse!("messages must be an array of messages, each with a role and its content");
        }
        let think = match document["enable_thinking"] {
            Value::Null => None,
            Value::Bool(think) => Some(think),
            _ => refuse!("enable_thinking must be true or false"),
        };
        let template_kwargs = match &document["chat_template_kwargs"] {
            Value::Null => Map::new(),
            Value::Object(variables) => variables.clone(),
            _ => refuse!("chat_template_kwargs must be an object"),
        };
        Ok(Self {
            messages: list(document, "messages", Message::from_json)?,
            tools: list(document, "tools", Tool::from_json)?,
            think,
            effort: text(document, "reasoning_effort")?.map(str::to_owned),
            template_kwargs,
            continue_last: document["continue_final_message"] == true,
            ..Self::default()
        })
    }
}

/// OpenAI nests the name of a tool or a call under `function`. Templates also take it flat.
fn function_of(value: &Value) -> &Value {
    value.get("function").unwrap_or(value)
}

/// Null counts as absent.
fn text<'a>(object: &'a Value, key: &str) -> Result<Option<&'a str>> {
    match &object[key] {
        Value::Null => Ok(None),
        Value::String(text) => Ok(Some(text)),
        _ => refuse!("{key} must be a string"),
    }
}

fn required<'a>(object: &'a Value, key: &str) -> Result<&'a str> {
    text(object, key)?.context(Refusal(format!("{key} is missing")))
}

/// A refusal says which item it is about.
fn list<T>(object: &Value, key: &str, read: impl Fn(&Value) -> Result<T>) -> Result<Vec<T>> {
    let located = |(index, item)| read(item).map_err(|cause| Refusal(format!("{key}[{index}]: {cause}")).into());
    match &object[key] {
        Value::Null => Ok(Vec::new()),
        Value::Array(items) => items.iter().enumerate().map(located).collect(),
        _ => refuse!("{key} must be an array"),
    }
}
