//! DSpark's Markov head, which corrects each row's logits for the token before:
//!
//! ```text
//! score(token) = logit(token) + predecessor[parent] · successor[token]
//! ```
//!
//! The reference scores the whole vocabulary, which would read all the successors for each parent. We score each row's
//! best tokens, on the host, and only for the parents that enter the tree.

use std::cell::{OnceCell, RefCell};
use std::rc::Rc;

use anyhow::Result;

use super::selector::{MAX_RANK, dot, log_softmax};
use crate::backend::MAX_TOP;
use crate::draft::{Candidate, Candidates, DraftNode};
use crate::format::Tensor;
use crate::model::Source;
use crate::tree::MAX_NODES;

pub const PREDECESSORS: &str = "markov_w1.weight";
/// The logits are trained only with the correction added, so the best token can lie far down a row.
const USUAL_TOP: usize = 128;
/// This stands for all the tokens that a row does not list.
const REST: u32 = u32::MAX;
/// A step may grow several trees from one block.
const MOST_DRAFT_NODES: usize = 4 * MAX_NODES;

#[derive(Clone)]
pub struct MarkovHead {
    /// One row for each of the target's tokens.
    predecessors: Tensor,
    /// One row for each row of the draft's output matrix.
    successors: Tensor,
    /// How many of each row's best tokens are scored.
    pub top: usize,
}

impl MarkovHead {
    pub fn read(source: &Source<'_>, vocabulary: usize, output_rows: usize) -> Result<Option<Self>> {
        if !source.has(PREDECESSORS) {
            return Ok(None);
        }
        let rank = source.count("markov_rank", Some(source.tensor(PREDECESSORS)?.columns), 1..=MAX_RANK)?;
        let rank = source.whole_units("markov_rank", rank)?;
        Ok(Some(Self {
            predecessors: source.matrix(PREDECESSORS, rank, vocabulary)?,
            successors: source.matrix("markov_w2.weight", rank, output_rows)?,
            top: source.count("markov_top_k", Some(USUAL_TOP), 1..=MAX_TOP)?,
        }))
    }
}

/// The best tokens of one row of a block.
struct Row {
    /// The rows of the output matrix that they came from.
    output_rows: Vec<u32>,
    top_tokens: Vec<Candidate>,
    /// The log-probability that the uncorrected logits give to all other tokens together.
    rest: f32,
    successors: OnceCell<Vec<f32>>,
}

/// One step's scores. They exist after any token, so the draft also guesses beyond a node that came from lookup.
pub struct Bigrams {
    head: Rc<MarkovHead>,
    /// What the logits have been divided by.
    temperature: f32,
    rows: Vec<Row>,
    /// For each draft node so far, its depth and its token. Nothing earlier in a path matters.
    draft_nodes: RefCell<Vec<(usize, u32)>>,
    candidates: Vec<OnceCell<Vec<Candidate>>>,
}

impl Bigrams {
    /// `top_rows` name rows of the output matrix. `tokens` maps those to tokens, if the two differ.
    pub fn new(
        head: &Rc<MarkovHead>,
        anchor: u32,
        top_rows: Vec<Vec<Candidate>>,
        tokens: Option<&[u32]>,
        temperature: f32,
    ) -> Self {
        let token = |&(row, score): &Candidate| (tokens.map_or(row, |tokens| tokens[row as usize]), score);
        let rows = top_rows.iter().map(|top| Row {
            output_rows: top.iter().map(|&(row, _)| row).collect(),
            top_tokens: top.iter().map(token).collect(),
            rest: (1.0 - top.iter().map(|(_, score)| score.exp()).sum::<f32>()).ln(),
            successors: OnceCell::new(),
        });
        Self {
            head: Rc::clone(head),
            temperature,
            rows: rows.collect(),
            draft_nodes: RefCell::new(vec![(0, anchor)]),
            candidates: vec![OnceCell::new(); MOST_DRAFT_NODES],
        }
    }

    /// The log-probabilities of the top tokens, best first.
    fn score(&self, row: &Row, parent: u32) -> Vec<Candidate> {
        let (MarkovHead { predecessors, successors, .. }, rank) = (&*self.head, self.head.predecessors.columns);
        let codes = row.successors.get_or_init(|| {
            let mut codes = vec![0.0; row.output_rows.len() * rank];
            for (code, &output_row) in codes.chunks_exact_mut(rank).zip(&row.output_rows) {
                successors.decode_row(output_row as usize, code);
            }
            codes
        });
        let mut before = vec![0.0; rank];
        predecessors.decode_row(parent as usize, &mut before);
        let corrected = |(code, &(token, logit))| (token, logit + dot(code, &before) / self.temperature);
        let mut scores: Vec<Candidate> = codes.chunks_exact(rank).zip(&row.top_tokens).map(corrected).collect();
        // The other tokens keep their share, with the mean correction of the listed ones that are most like them.
        let lower = scores.iter().zip(&row.top_tokens).skip(scores.len() / 2);
        let mean = lower.clone().map(|(after, before)| after.1 - before.1).sum::<f32>() / lower.count() as f32;
        scores.push((REST, row.rest + mean));
        log_softmax(&mut scores);
        scores.retain(|&(token, _)| token != REST);
        scores
    }
}

impl Candidates for Bigrams {
    fn after(&self, DraftNode(node): DraftNode) -> &[Candidate] {
        let (depth, parent) = self.draft_nodes.borrow()[node];
        self.rows.get(depth).map_or(&[], |row| self.candidates[node].get_or_init(|| self.score(row, parent)))
    }

    fn follow(&self, DraftNode(node): DraftNode, token: u32, _: Option<usize>) -> Option<DraftNode> {
        let mut known = self.draft_nodes.borrow_mut();
        let next = (known[node].0 + 1, token);
        if !known.contains(&next) && known.len() < MOST_DRAFT_NODES {
            known.push(next);
        }
        known.iter().position(|&own| own == next).map(DraftNode)
    }
}
