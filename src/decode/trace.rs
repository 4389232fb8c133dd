//! The record of one step, for a client that wants to see the speculation. Scripts rely on these names.

use std::time::Duration;

use serde::Serialize;

use super::output::Token;
use crate::draft::{Growth, Source};
use crate::text::Tokenizer;

#[derive(Debug, Serialize)]
pub struct StepTrace {
    nodes: Vec<Node>,
    /// The accepted nodes, from the root on.
    path: Vec<usize>,
    /// What the step added to the answer.
    tokens: Vec<Guess>,
    ms: f64,
}

#[derive(Debug, Serialize)]
struct Guess {
    token: u32,
    text: String,
    source: &'static str,
}

#[derive(Debug, Serialize)]
struct Node {
    #[serde(flatten)]
    guess: Guess,
    parent: Option<usize>,
    /// The estimated chance of the whole path to this node.
    probability: f32,
}

impl Guess {
    fn new(token: u32, text: String, source: Source) -> Self {
        let source = match source {
            Source::Target => "target",
            Source::Draft => "draft",
            Source::Lookup => "lookup",
            Source::Grammar => "grammar",
        };
        Self { token, text, source }
    }
}

impl StepTrace {
    /// `kept` may end before the path does, if the answer has ended.
    pub(super) fn new(growth: &Growth, path: &[usize], kept: &[Token], time: Duration, tokenizer: &Tokenizer) -> Self {
        let node = |(node, &token): (usize, &u32)| Node {
            guess: Guess::new(token, String::from_utf8_lossy(tokenizer.spelling(token)).into(), growth.sources[node]),
            parent: growth.tree.parent(node),
            probability: growth.probabilities[node],
        };
        Self {
            nodes: growth.tree.tokens().iter().enumerate().map(node).collect(),
            path: path.iter().take(kept.len() + 1).copied().collect(),
            tokens: kept.iter().map(|token| Guess::new(token.id, token.text.clone(), token.source)).collect(),
            ms: time.as_secs_f64() * 1e3,
        }
    }
}
