//! The one request that lies behind all protocols.

use serde_json::Value;

use crate::chat::Conversation;
use crate::hub::SamplingSettings;

pub struct Query {
    pub input: Input,
    pub tool_use: ToolUse,
    /// The answer, after any reasoning, is JSON that follows this.
    pub schema: Option<Value>,
    pub sampling: SamplingSettings,
    pub seed: Option<u64>,
    /// It is clamped to the room that the prompt leaves.
    pub max_tokens: Option<usize>,
    pub stop: Vec<String>,
    pub ignore_eos: bool,
    /// Report each token's log-probability, and so many of the best tokens beside it.
    pub logprobs: Option<usize>,
    /// The answer begins with the prompt.
    pub echo: bool,
    /// How many answers each prompt gets.
    pub choices: usize,
    pub stream: bool,
    /// What the request holds that has no effect, for the log.
    pub ignored: Vec<String>,
}

pub enum Input {
    Conversation(Conversation),
    /// Each is continued as it is.
    Raw(Vec<RawPrompt>),
}

pub enum RawPrompt {
    Text(String),
    Tokens(Vec<u32>),
}

#[derive(Default)]
pub struct ToolUse {
    pub choice: ToolChoice,
    /// The answer ends with its first call.
    pub single_call: bool,
    /// A tool has `strict`, so calls must follow their schemas even where the model is free to make none.
    pub strict: bool,
}

#[derive(Default, PartialEq)]
pub enum ToolChoice {
    #[default]
    Auto,
    None,
    Required,
    Named(String),
}
