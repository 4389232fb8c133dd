//! DFlash2's selector, which scores each row's best tokens anew, given the token before:
//!
//! ```text
//! score(token) = logit(token) + Σ predecessor[parent] ⊙ (projection · the row's hidden state) ⊙ successor[token]
//! ```
//!
//! It runs on the host, from the file's codebooks, and only for the parents that enter the tree.

use std::cell::OnceCell;
use std::rc::Rc;

use anyhow::Result;

use crate::backend::MAX_TOP;
use crate::draft::{Candidate, Candidates, DraftNode};
use crate::format::Tensor;
use crate::model::{Linear, Source};

pub const MAX_RANK: usize = 4096;
const PROJECTION: [&str; 2] = ["selector_hidden.weight", "dflash.selector.hproj.weight"];

#[derive(Clone)]
pub struct Selector {
    pub projection: Linear,
    predecessors: Tensor,
    successors: Tensor,
    /// How many of each row's best tokens are scored.
    pub top: usize,
    /// The hidden states come multiplied by this, which is meant only for the logits.
    pub hidden_scale: f32,
}

impl Selector {
    pub fn read(source: &Source<'_>, width: usize, vocabulary: usize) -> Result<Option<Self>> {
        let projection = source.spelling(&PROJECTION);
        if !source.has(projection) {
            return Ok(None);
        }
        let rank = source.count("selector_rank", Some(source.tensor(projection)?.rows), 1..=MAX_RANK)?;
        let rank = source.whole_units("selector_rank", rank)?;
        let codebook = |names| source.matrix(source.spelling(names), rank, vocabulary);
        Ok(Some(Self {
            projection: Linear { parts: vec![source.matrix(projection, width, rank)?], bias: None },
            predecessors: codebook(&["selector_predecessor.weight", "dflash.selector.pred_cb"])?,
            successors: codebook(&["selector_successor.weight", "dflash.selector.succ_cb"])?,
            top: source.count("selector_top_k", Some(16), 1..=MAX_TOP)?,
            hidden_scale: 1.0,
        }))
    }

    pub fn rank(&self) -> usize {
        self.predecessors.columns
    }
}

/// One row of a block that predicts.
struct Row {
    top_tokens: Vec<Candidate>,
    /// The projected hidden state, divided by the temperature as the logits are.
    hidden: Vec<f32>,
    /// For each candidate, its successor code times that.
    codes: OnceCell<Vec<f32>>,
    /// For each possible parent, the candidates, and each one's index among the top tokens.
    candidates: Vec<OnceCell<(Vec<Candidate>, Vec<usize>)>>,
}

/// One step's scores. A draft node is a depth and one of that depth's tokens, since nothing earlier matters.
pub struct Lattice {
    selector: Rc<Selector>,
    anchor: u32,
    rows: Vec<Row>,
}

/// The selector scores only what follows a listed token.
impl Candidates for Lattice {
    fn after(&self, draft_node: DraftNode) -> &[Candidate] {
        self.ranking(draft_node).map_or(&[], |(candidates, _)| candidates)
    }

    fn follow(&self, draft_node: DraftNode, _: u32, rank: Option<usize>) -> Option<DraftNode> {
        let (top, rank) = (self.selector.top, rank?);
        Some(DraftNode((draft_node.0 / top + 1) * top + self.ranking(draft_node)?.1[rank]))
    }
}

impl Lattice {
    /// `hidden` has one row for each list of top tokens.
    pub fn new(
        selector: &Rc<Selector>,
        anchor: u32,
        top_tokens: Vec<Vec<Candidate>>,
        hidden: &[f32],
        temperature: f32,
    ) -> Self {
        let rows = top_tokens.into_iter().zip(hidden.chunks_exact(selector.rank())).map(|(top_tokens, hidden)| Row {
            top_tokens,
            hidden: hidden.iter().map(|value| value / selector.hidden_scale / temperature).collect(),
            codes: OnceCell::new(),
            candidates: vec![OnceCell::new(); selector.top],
        });
        Self { selector: Rc::clone(selector), anchor, rows: rows.collect() }
    }

    fn ranking(&self, draft_node: DraftNode) -> Option<&(Vec<Candidate>, Vec<usize>)> {
        let (depth, index) = (draft_node.0 / self.selector.top, draft_node.0 % self.selector.top);
        let row = self.rows.get(depth)?;
        let parent = depth.checked_sub(1).map_or(self.anchor, |above| self.rows[above].top_tokens[index].0);
        Some(row.candidates[index].get_or_init(|| self.score(row, parent)))
    }

    /// The log-softmax of the top tokens' scores, best first.
    fn score(&self, row: &Row, parent: u32) -> (Vec<Candidate>, Vec<usize>) {
        let (Selector { predecessors, successors, .. }, rank) = (&*self.selector, self.selector.rank());
        let codes = row.codes.get_or_init(|| {
            let mut codes = vec![0.0; row.top_tokens.len() * rank];
            for (code, &(token, _)) in codes.chunks_exact_mut(rank).zip(&row.top_tokens) {
                successors.decode_row(token as usize, code);
                code.iter_mut().zip(&row.hidden).for_each(|(value, factor)| *value *= factor);
            }
            codes
        });
        let mut before = vec![0.0; rank];
        predecessors.decode_row(parent as usize, &mut before);
        let scores =
            codes.chunks_exact(rank).zip(&row.top_tokens).map(|(code, candidate)| candidate.1 + dot(code, &before));
        let mut scores: Vec<(usize, f32)> = scores.enumerate().collect();
        log_softmax(&mut scores);
        scores.iter().map(|&(index, score)| ((row.top_tokens[index].0, score), index)).unzip()
    }
}

/// Turns scores into log-probabilities, best first. Those that are not finite are dropped.
pub fn log_softmax<T>(scores: &mut Vec<(T, f32)>) {
    scores.retain(|(_, score)| score.is_finite());
    scores.sort_by(|left, right| right.1.total_cmp(&left.1));
    let best = scores.first().map_or(0.0, |first| first.1);
    let log_sum = scores.iter().map(|(_, score)| (score - best).exp()).sum::<f32>().ln();
    scores.iter_mut().for_each(|(_, score)| *score = *score - best - log_sum);
}

/// Four sums side by side, which the compiler can keep in one register. A rank is a multiple of four.
pub fn dot(left: &[f32], right: &[f32]) -> f32 {
    let mut sums = [0.0; 4];
    for (left, right) in left.as_chunks::<4>().0.iter().zip(right.as_chunks::<4>().0) {
        sums = std::array::from_fn(|lane| sums[lane] + left[lane] * right[lane]);
    }
    sums.iter().sum()
}
