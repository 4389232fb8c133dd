//! What the engine's thread reports of a request, and the answer that builds up from it.
//!
//! Whole and streamed answers are both written from [`Answer`], so they cannot disagree.

use std::ops::Range;
use std::sync::Arc;

use serde_json::Value;

use super::error::ApiError;
use crate::chat::{Event, ToolCall};
use crate::decode::StepTrace;

/// A request's choices are told one after another, each from `Begin` to `End`. The last update is `Done` or `Failed`.
pub enum Update {
    Begin(Prompted),
    Step(Arc<StepTrace>),
    Scored(Scored),
    Parsed(Event),
    End(Ending),
    Done,
    Failed(ApiError),
}

impl Update {
    /// About how much it adds to an answer's JSON.
    pub fn bytes(&self) -> usize {
        const PER_LOGPROB: usize = 80;
        match self {
            Self::Scored(scored) => PER_LOGPROB * (1 + scored.top.len()),
            Self::Parsed(Event::Reasoning(text) | Event::Content(text) | Event::CallArguments(text)) => text.len(),
            _ => 0,
        }
    }
}

#[derive(Clone, Copy, Default)]
pub struct Prompted {
    pub tokens: usize,
    pub cached: usize,
}

/// A token with its log-probability, which the first token of a prompt lacks.
pub struct Scored {
    pub token: u32,
    pub logprob: Option<f32>,
    pub top: Vec<(u32, f32)>,
}

#[derive(Clone, Default)]
pub struct Ending {
    pub reason: Reason,
    pub generated: usize,
    /// Those of the generated tokens that were reasoning.
    pub reasoning_tokens: usize,
    /// As in `run --json`.
    pub stats: Value,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Reason {
    #[default]
    EndOfTurn,
    StopString(String),
    /// The answer is not whole.
    Length,
    /// The answer is not whole, since the context is full.
    Context,
    ToolCalls,
}

impl Reason {
    pub fn is_cut(&self) -> bool {
        matches!(self, Self::Length | Self::Context)
    }

    /// OpenAI's `finish_reason`.
    pub fn name(&self) -> &'static str {
        match self {
            Self::EndOfTurn | Self::StopString(_) => "stop",
            Self::Length | Self::Context => "length",
            Self::ToolCalls => "tool_calls",
        }
    }
}

/// A run of one kind of output: an item to the Responses API, a content block to Anthropic's.
#[derive(Debug, PartialEq)]
pub enum Block {
    Reasoning(String),
    Text(String),
    Call { call: ToolCall, whole: bool },
}

#[derive(Default)]
pub struct Choice {
    pub prompt: Prompted,
    pub blocks: Vec<Block>,
    pub scored: Vec<Scored>,
    /// For each block, the part of `scored` that gave its text.
    pub scored_spans: Vec<Range<usize>>,
    pub ending: Ending,
}

/// What has just happened to the last choice, or to its last block.
#[derive(Clone, Copy)]
pub enum Change<'a> {
    Begin,
    Step(&'a StepTrace),
    Open,
    Delta(&'a str),
    Close,
    End,
    Done,
    Failed(&'a ApiError),
}

#[derive(Default)]
pub struct Answer {
    pub choices: Vec<Choice>,
    /// How many choices in a row share a prompt, whose tokens count once.
    choices_per_prompt: usize,
    block_is_open: bool,
}

#[derive(Default)]
pub struct Usage {
    pub prompt: usize,
    pub cached: usize,
    pub generated: usize,
    pub reasoning: usize,
}

pub type Listener<'a> = dyn FnMut(Change<'_>, &Answer) + 'a;

impl Answer {
    pub fn new(choices_per_prompt: usize) -> Self {
        Self { choices_per_prompt, ..Self::default() }
    }

    pub fn apply(&mut self, update: Update, listener: &mut Listener<'_>) {
        match update {
            Update::Begin(prompt) => {
                // Only the last choice's figures are reported.
                self.choices.last_mut().into_iter().for_each(|last| last.ending.stats = Value::Null);
                self.choices.push(Choice { prompt, ..Choice::default() });
                listener(Change::Begin, self);
            }
            Update::Step(step) => listener(Change::Step(&step), self),
            Update::Scored(scored) => self.choice_mut().scored.push(scored),
            Update::Parsed(event) => self.take(event, listener),
            Update::End(ending) => {
                self.close(listener);
                self.choice_mut().ending = ending;
                listener(Change::End, self);
            }
            Update::Done => listener(Change::Done, self),
            Update::Failed(error) => listener(Change::Failed(&error), self),
        }
    }

    fn take(&mut self, event: Event, listener: &mut Listener<'_>) {
        let open = self.block_is_open.then(|| self.block());
        match (event, open) {
            (Event::Reasoning(text) | Event::Content(text) | Event::CallArguments(text), _) if text.is_empty() => {}
            (Event::Reasoning(text), Some(Block::Reasoning(_)))
            | (Event::Content(text), Some(Block::Text(_)))
            | (Event::CallArguments(text), _) => self.extend(&text, listener),
            (Event::Reasoning(text), _) => {
                self.open(Block::Reasoning(String::new()), listener);
                self.extend(&text, listener);
            }
            (Event::Content(text), _) => {
                self.open(Block::Text(String::new()), listener);
                self.extend(&text, listener);
            }
            (Event::CallStart { id, name }, _) => {
                self.open(Block::Call { call: ToolCall::new(id, name, String::new()), whole: false }, listener);
            }
            (Event::CallEnd, _) => {
                if let Block::Call { whole, .. } = self.block_mut() {
                    *whole = true;
                }
                self.close(listener);
            }
            (Event::CallCut, _) => self.close(listener),
        }
    }

    fn open(&mut self, block: Block, listener: &mut Listener<'_>) {
        self.close(listener);
        let choice = self.choice_mut();
        let latest = choice.scored.len().saturating_sub(1);
        choice.blocks.push(block);
        choice.scored_spans.push(latest..latest);
        self.block_is_open = true;
        listener(Change::Open, self);
    }

    fn extend(&mut self, piece: &str, listener: &mut Listener<'_>) {
        match self.block_mut() {
            Block::Reasoning(text) | Block::Text(text) => text.push_str(piece),
            Block::Call { call, .. } => call.arguments.push_str(piece),
        }
        let Choice { scored, scored_spans, .. } = self.choice_mut();
        scored_spans.last_mut().expect("each block has a span").end = scored.len();
        listener(Change::Delta(piece), self);
    }

    fn close(&mut self, listener: &mut Listener<'_>) {
        if std::mem::take(&mut self.block_is_open) {
            listener(Change::Close, self);
        }
    }

    /// The choice that is being written.
    pub fn choice(&self) -> &Choice {
        self.choices.last().expect("a choice has begun")
    }

    fn choice_mut(&mut self) -> &mut Choice {
        self.choices.last_mut().expect("a choice has begun")
    }

    /// The block that is being written.
    pub fn block(&self) -> &Block {
        self.choice().blocks.last().expect("a block has been opened")
    }

    fn block_mut(&mut self) -> &mut Block {
        self.choice_mut().blocks.last_mut().expect("a block has been opened")
    }

    /// Frees the text of the last choice, which a stream has sent.
    pub fn forget_text(&mut self) {
        let Choice { blocks, scored, scored_spans, .. } = self.choice_mut();
        (*blocks, *scored, *scored_spans) = Default::default();
    }

    pub fn usage(&self) -> Usage {
        let prompts = || self.choices.iter().step_by(self.choices_per_prompt).map(|choice| choice.prompt);
        Usage {
            prompt: prompts().map(|prompt| prompt.tokens).sum(),
            cached: prompts().map(|prompt| prompt.cached).sum(),
            generated: self.choices.iter().map(|choice| choice.ending.generated).sum(),
            reasoning: self.choices.iter().map(|choice| choice.ending.reasoning_tokens).sum(),
        }
    }
}

impl Block {
    pub fn is_cut(&self) -> bool {
        matches!(self, Self::Call { whole: false, .. })
    }
}

impl Choice {
    pub fn text(&self) -> String {
        self.blocks
            .iter()
            .filter_map(|block| if let Block::Text(text) = block { Some(&**text) } else { None })
            .collect()
    }
}
