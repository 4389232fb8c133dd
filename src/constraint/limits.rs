//! The most reasoning and the least answer. Each is a mask that follows from a node's own path, so a tree picks the
//! tokens that plain decoding picks.

use std::collections::HashMap;
use std::sync::Arc;

use crate::backend::Masks;
use crate::chat::Phase;
use crate::text::Tokenizer;
use crate::tree::Tree;

/// What ends the reasoning, outside a code fence and inside one. A tag that begins a line counts even in a quote. In a
/// fence it could be an example, so the answer would not be streamed.
const CLOSINGS: [&str; 2] = ["\n</think>", "\n```\n</think>"];

/// What the limits ask of the token after a node.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Demand {
    Nothing,
    NoStop,
    Only(u32),
}

#[derive(Clone, Copy)]
struct Progress {
    phase: Phase,
    tokens: usize,
    /// The tokens that were written inside the reasoning, those that close it included.
    reasoned: usize,
    /// Whether the budget ran out inside a code fence.
    is_fenced: bool,
}

pub struct Limits {
    tokenizer: Arc<Tokenizer>,
    /// The rows of the model's logits.
    vocabulary: usize,
    think_budget: usize,
    closings: [Vec<u32>; 2],
    min_tokens: usize,
    stop_tokens: Vec<u32>,
    /// After the committed text.
    root: Progress,
}

impl Limits {
    /// `phase` is where the prompt ends. There are no limits yet.
    pub fn new(tokenizer: &Arc<Tokenizer>, vocabulary: usize, phase: Phase) -> Self {
        Self {
            tokenizer: Arc::clone(tokenizer),
            vocabulary,
            think_budget: usize::MAX,
            closings: CLOSINGS.map(|text| tokenizer.encode_reply(text)),
            min_tokens: 0,
            stop_tokens: Vec::new(),
            root: Progress { phase, tokens: 0, reasoned: 0, is_fenced: false },
        }
    }

    pub fn closing_reasoning_after(self, think_budget: usize) -> Self {
        Self { think_budget, ..self }
    }

    pub fn without_stops_before(self, min_tokens: usize, stop_tokens: Vec<u32>) -> Self {
        Self { min_tokens, stop_tokens, ..self }
    }

    pub fn push(&mut self, token: u32) {
        self.root = self.after(self.root, token);
    }

    fn after(&self, before: Progress, token: u32) -> Progress {
        let phase = self.tokenizer.token_bytes(token).iter().copied().fold(before.phase, Phase::after);
        let reasoned = before.reasoned + usize::from(before.phase.is_reasoning());
        let is_fenced = match phase {
            Phase::Reasoning(prose) if reasoned == self.think_budget => prose.is_in_fence(),
            _ => before.is_fenced,
        };
        Progress { phase, tokens: before.tokens + 1, reasoned, is_fenced }
    }

    /// One for each node, unless nothing is asked of any.
    pub fn demands(&self, tree: &Tree) -> Option<Vec<Demand>> {
        let mut nodes = vec![self.root];
        for (node, &token) in tree.tokens().iter().enumerate().skip(1) {
            nodes.push(self.after(nodes[tree.parent(node).unwrap_or(0)], token));
        }
        let demand = |Progress { phase, tokens, reasoned, is_fenced }| {
            let overdue = reasoned.checked_sub(self.think_budget).filter(|_| phase.is_reasoning());
            match overdue.and_then(|overdue| self.closings[usize::from(is_fenced)].get(overdue)) {
                Some(&token) => Demand::Only(token),
                None if tokens < self.min_tokens => Demand::NoStop,
                None => Demand::Nothing,
            }
        };
        let demands = Vec::from_iter(nodes.into_iter().map(demand));
        demands.iter().any(|&demand| demand != Demand::Nothing).then_some(demands)
    }

    /// The masks that meet `demands` within those of a grammar. A grammar that allows only a stop has the last word.
    pub fn narrow(&self, demands: &[Demand], grammar: Option<&Masks>) -> Masks {
        let words = self.vocabulary.div_ceil(32);
        let everything = || (0..words).map(|word| u32::MAX >> (32 * (word + 1)).saturating_sub(self.vocabulary));
        let narrowed = |start: Option<u32>, demand: Demand| {
            let allowed = match grammar.zip(start) {
                Some((grammar, start)) => grammar.words[start as usize..][..words].to_vec(),
                None => everything().collect(),
            };
            let mut mask = allowed.clone();
            match demand {
                Demand::Nothing => {}
                Demand::NoStop => {
                    self.stop_tokens.iter().for_each(|&stop| mask[stop as usize / 32] &= !(1 << (stop % 32)))
                }
                Demand::Only(token) => {
                    mask.fill(0);
                    mask[token as usize / 32] = 1 << (token % 32);
                }
            }
            if mask.iter().all(|&word| word == 0) { allowed } else { mask }
        };
        let (mut masks, mut known) = (Masks::default(), HashMap::new());
        for (row, &demand) in demands.iter().enumerate() {
            let start = grammar.map(|grammar| grammar.starts[row]);
            let own = *known.entry((start, demand)).or_insert_with(|| masks.add(&narrowed(start, demand)));
            masks.starts.push(own);
        }
        masks
    }
}
