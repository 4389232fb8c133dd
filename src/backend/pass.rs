//! What changes from one run of a program to the next, and what comes back.

use super::Steering;
use crate::tree::{Sampling, Tree};

/// The most tokens that a [`Choice`] can list.
pub const MAX_TOP: usize = 256;

#[derive(Clone, Copy)]
pub struct Pass<'a> {
    /// The committed length of the sequence, which is the position of the first row or of the root.
    pub start: usize,
    pub rows: Rows<'a>,
    /// One per row for [`Op::Gather`](super::Op::Gather); otherwise empty.
    pub sources: &'a [usize],
    /// For [`Op::Select`](super::Op::Select).
    pub selection: Selection,
    /// Empty, or for each row a token that is its [`Choice`] whatever the rule, to learn that token's log-probability.
    pub given: &'a [u32],
    /// Penalties and masks. They change which token is picked, and nothing else in a [`Choice`].
    pub steering: Option<Steering<'a>>,
}

#[derive(Clone, Copy)]
pub enum Rows<'a> {
    /// So many tokens, one after the other.
    Consecutive(usize),
    /// Row r is node `first` + r. The nodes before `first` were evaluated by earlier passes since the last commit.
    Nodes { tree: &'a Tree, first: usize },
}

impl<'a> Pass<'a> {
    /// A pass with no sources and a greedy selection.
    pub fn new(start: usize, rows: Rows<'a>) -> Self {
        Self { start, rows, sources: &[], selection: Selection::default(), given: &[], steering: None }
    }

    /// At least one.
    pub fn row_count(&self) -> usize {
        match self.rows {
            Rows::Consecutive(count) => count,
            Rows::Nodes { tree, first } => tree.size() - first,
        }
    }

    pub fn position(&self, row: usize) -> usize {
        match self.rows {
            Rows::Consecutive(_) => self.start + row,
            Rows::Nodes { tree, first } => self.start + tree.depth(first + row),
        }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Selection {
    pub rule: Rule,
    /// How many of the best tokens to list, up to [`MAX_TOP`]. A smaller vocabulary is listed whole.
    pub top: usize,
    /// A row predicts the token at its own position plus this, and takes that position's noise.
    pub lead: usize,
}

#[derive(Clone, Copy, Debug, Default)]
pub enum Rule {
    /// The best token.
    #[default]
    Greedy,
    /// A sample, as [`Sampling`] defines it. The listed tokens still come from the plain logits.
    Sample(Sampling),
    /// A draft's guess at that sample: the logits are replaced by logit / temperature + noise, and then it is
    /// [`Greedy`](Self::Greedy). The filters are not applied.
    SharedNoise(Sampling),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Choice {
    pub token: u32,
    /// That token's log-probability, on the same terms as the listed ones. It means nothing unless some are listed.
    pub logprob: f32,
    /// Tokens and their log-probabilities, best first, the lower id first among equals.
    pub top: Vec<(u32, f32)>,
    /// The lowest and highest logit. `None` if any logit is not finite; the other fields then mean nothing.
    pub range: Option<(f32, f32)>,
}
