//! What may change from one prompt to the next.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use anyhow::Result;

use crate::backend::{MAX_TOP, Rule, Selection};
use crate::chat::Phase;
use crate::constraint::{Constraint, Limits, Penalties, check_penalties};
use crate::prefix::Miss;
use crate::support::refuse;
use crate::support::setting::{BUDGET, CHAIN, LOGPROBS, MAX_TOKENS, MIN_P, STOP, TEMPERATURE, TOP_P};
use crate::text::Tokenizer;
use crate::tree::Sampling;

const MAX_STOP_BYTES: usize = 1024;

/// The draft's nodes per step, root excluded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Budget {
    /// In each step, the number that should give the most tokens a second, from costs measured at first use.
    #[default]
    Auto,
    /// So many, if the draft proposes as many. Zero is plain decoding.
    Nodes(u8),
}

impl FromStr for Budget {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text == "auto" {
            Ok(Self::Auto)
        } else {
            text.parse().map(Self::Nodes).or(Err("expected auto, or 0 to 255"))
        }
    }
}

impl fmt::Display for Budget {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => formatter.write_str("auto"),
            Self::Nodes(nodes) => nodes.fmt(formatter),
        }
    }
}

/// How one prompt is answered. Start from [`Request::default`], which is greedy.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Request {
    /// New tokens at most.
    pub max_tokens: usize,
    /// Neither a stop token nor a stop string ends the answer within so many tokens.
    pub min_tokens: usize,
    /// After so many tokens the reasoning is closed, and the answer follows. The request must come from
    /// [`ChatPrompt::request`](crate::ChatPrompt::request), which knows whether there is any reasoning.
    pub think_budget: Option<usize>,
    pub sampling: Option<Sampling>,
    /// They apply to greedy decoding too.
    pub penalties: Penalties,
    /// The form of the answer, after any reasoning. [`Engine::json_schema`](crate::Engine::json_schema) makes one.
    pub constraint: Option<Constraint>,
    /// The text ends before the first of these that follows the reasoning.
    pub stop: Vec<String>,
    /// These tokens end the answer as the model's own stop tokens do.
    pub stop_tokens: Vec<u32>,
    /// The model's own stop tokens are kept, and do not stop.
    pub ignore_eos: bool,
    /// How many of the target's best tokens to list for each new token.
    pub logprobs: usize,
    /// At most the budget that the engine was loaded with, which is the default.
    pub budget: Option<Budget>,
    /// No siblings: the draft's own best sequence.
    pub chain: bool,
    /// Whether n-gram guesses join a model draft's. By default they do, except in a chain.
    pub lookup: Option<bool>,
    /// Lengths of the prompt that later prompts are likely to share, beside those that the prefix cache finds itself.
    pub(crate) checkpoints: Vec<usize>,
    /// Whether the answer is a text of its own, and does not go on from the prompt's last word.
    pub(crate) opens_text: bool,
    /// Whether the prompt ends in reasoning or may be followed by it. Raw text is all answer.
    pub(crate) phase: Phase,
    /// Whether the template has changed the last tool loop, which explains a miss of the prefix cache.
    pub(crate) drops_reasoning: bool,
    /// Also score the prompt's own tokens, which rules out resuming it.
    pub(crate) prompt_logprobs: bool,
    /// Whether the first token of each step carries a record of that step.
    pub(crate) traces_steps: bool,
}

impl Default for Request {
    fn default() -> Self {
        Self {
            max_tokens: 2048,
            min_tokens: 0,
            think_budget: None,
            sampling: None,
            penalties: Penalties::default(),
            constraint: None,
            stop: Vec::new(),
            stop_tokens: Vec::new(),
            ignore_eos: false,
            logprobs: 0,
            budget: None,
            chain: false,
            lookup: None,
            checkpoints: Vec::new(),
            opens_text: false,
            phase: Phase::Answer,
            drops_reasoning: false,
            prompt_logprobs: false,
            traces_steps: false,
        }
    }
}

impl Request {
    /// How the target chooses each token.
    pub(crate) fn selection(&self) -> Selection {
        Selection { rule: self.sampling.map_or(Rule::Greedy, Rule::Sample), top: self.logprobs, lead: 1 }
    }

    /// How a draft guesses at that choice.
    pub(crate) fn draft_rule(&self) -> Rule {
        self.sampling.map_or(Rule::Greedy, Rule::SharedNoise)
    }

    /// Whether a chain or a tree takes guesses from lookup. Without a model draft, lookup is the draft.
    pub(crate) fn uses_lookup(&self, chain: bool, has_model_draft: bool) -> bool {
        !has_model_draft || self.lookup.unwrap_or(!chain)
    }

    /// Every token that ends the answer.
    pub(crate) fn all_stop_tokens(&self, tokenizer: &Tokenizer) -> Vec<u32> {
        let own = tokenizer.stop_tokens().iter().filter(|_| !self.ignore_eos);
        own.chain(&self.stop_tokens).copied().collect()
    }

    /// The limits that need masks, for a model with so many rows of logits.
    pub(crate) fn limits(&self, tokenizer: &Arc<Tokenizer>, vocabulary: usize) -> Result<Option<Limits>> {
        if let Some(token) = self.stop_tokens.iter().find(|&&token| token as usize >= vocabulary) {
            refuse!("the stop token {token} is not one of the model's {vocabulary} tokens");
        }
        let limits = || {
            Limits::new(tokenizer, vocabulary, self.phase)
                .closing_reasoning_after(self.think_budget.unwrap_or(usize::MAX))
                .without_stops_before(self.min_tokens, self.all_stop_tokens(tokenizer))
        };
        Ok((self.min_tokens > 0 || self.think_budget.is_some()).then(limits))
    }

    /// The prefix cache sees only tokens, so it cannot know that a template has rewritten the conversation.
    pub(crate) fn explain(&self, miss: Option<Miss>) -> Option<Miss> {
        match miss {
            None | Some(Miss::Forked { .. }) if self.drops_reasoning => Some(Miss::DroppedReasoning),
            miss => miss,
        }
    }

    pub(crate) fn check(&self) -> Result<()> {
        if self.max_tokens == 0 {
            refuse!("{MAX_TOKENS} must be at least 1");
        }
        if self.logprobs > MAX_TOP {
            refuse!("{LOGPROBS} {} is above the limit of {MAX_TOP}", self.logprobs);
        }
        if let Some(stop) = self.stop.iter().find(|stop| !(1..=MAX_STOP_BYTES).contains(&stop.len())) {
            refuse!("a {STOP} text must have 1 to {MAX_STOP_BYTES} bytes, not {}", stop.len());
        }
        if self.chain && self.budget == Some(Budget::Nodes(0)) {
            refuse!("{CHAIN} contradicts {BUDGET} 0, which is plain decoding");
        }
        check_penalties(&self.penalties)?;
        self.sampling.as_ref().map_or(Ok(()), Self::check_sampling)
    }

    pub(crate) fn check_sampling(&Sampling { temperature, top_p, min_p, .. }: &Sampling) -> Result<()> {
        // Within these bounds a logit divided by the temperature stays finite.
        if !(1e-20..=1e20).contains(&temperature) {
            refuse!("{TEMPERATURE} {temperature:?} is out of range: use 0 for greedy decoding, or 1e-20 to 1e20");
        }
        if !(top_p > 0.0 && top_p <= 1.0) {
            refuse!("{TOP_P} {top_p} is out of range: it must be above 0, and at most 1");
        }
        if !(0.0..=1.0).contains(&min_p) {
            refuse!("{MIN_P} {min_p} is out of range: it must be 0 to 1");
        }
        Ok(())
    }
}
