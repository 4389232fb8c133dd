//! The one request that lies behind all protocols.

use serde_json::Value;

use super::protocol::Speculation;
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
    /// Nothing ends the answer before it has so many tokens.
    pub min_tokens: usize,
    /// The most tokens of reasoning.
    pub think_budget: Option<usize>,
    /// The model may reason, but the client is not to get that text.
    pub hides_reasoning: bool,
    pub stop: Vec<String>,
    /// They end the answer as the model's own stop tokens do.
    pub stop_tokens: Vec<u32>,
    pub ignore_eos: bool,
    /// Report each token's log-probability, and so many of the best tokens beside it.
    pub logprobs: Option<usize>,
    /// The answer begins with the prompt.
    pub echo: bool,
    /// How many answers each prompt gets.
    pub choices: usize,
    pub stream: bool,
    pub speculation: Speculation,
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
    /// The names of the tools whose calls must follow their schemas even where the model is free to make none.
    pub strict: Vec<String>,
    /// If only some of the tools may be called, their names. The prompt still lists all, so the cache still serves.
    pub allowed: Option<Vec<String>>,
}

#[derive(Default, PartialEq)]
pub enum ToolChoice {
    #[default]
    Auto,
    None,
    Required,
    Named(String),
}
