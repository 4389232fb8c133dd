//! What changes from one run of a program to the next, and what comes back.

use super::{Place, Steering};
use crate::tree::{Sampling, Tree};

/// The most tokens that a [`Choice`] can list.
pub const MAX_TOP: usize = 256;

/// One text's rows. In a *batch* of passes, the rows of each follow those of the one before in every buffer.
#[derive(Clone, Copy)]
pub struct Pass<'a> {
    pub place: Place<'a>,
    /// Node n of a tree takes entry `log_offset` + n in the recurrent layers' log, which all texts share.
    pub log_offset: usize,
    /// The committed length of the sequence, which is the position of the first row or of the root.
    pub start: usize,
    pub rows: Rows<'a>,
    /// Whether the rows are of a *short* prompt, which a card reads with the matmul of a step. That rounds differently, so all
    /// passes over one prompt must agree on this, and so must all passes of a batch.
    pub is_short_prompt: bool,
    /// For [`Op::Gather`](super::Op::Gather), each row's source among all the rows of the buffer; otherwise empty.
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
    /// A pass over the only text, with no sources and a greedy selection.
    pub fn new(start: usize, rows: Rows<'a>) -> Self {
        let (place, is_short_prompt, selection) = Default::default();
        Self { place, log_offset: 0, start, rows, is_short_prompt, sources: &[], selection, given: &[], steering: None }
    }

    /// The node in the first row. Consecutive rows count as the nodes of a chain.
    pub fn first_node(&self) -> usize {
        if let Rows::Nodes { first, .. } = self.rows { first } else { 0 }
    }

    /// A pass has at least one row.
    pub fn row_count(&self) -> usize {
        match self.rows {
            Rows::Consecutive(count) => count,
            Rows::Nodes { tree, first } => tree.size() - first,
        }
    }

    /// The tokens of a tree's rows. Consecutive rows have none.
    pub fn tokens(&self) -> &'a [u32] {
        if let Rows::Nodes { tree, first } = self.rows { &tree.tokens()[first..] } else { &[] }
    }

    pub fn position(&self, row: usize) -> usize {
        match self.rows {
            Rows::Consecutive(_) => self.start + row,
            Rows::Nodes { tree, first } => self.start + tree.depth(first + row),
        }
    }
}

/// The rows of all passes of a batch.
pub fn batch_rows(batch: &[Pass<'_>]) -> usize {
    batch.iter().map(Pass::row_count).sum()
}

/// Each pass of a batch, after its first row.
pub fn with_first_rows<'b, 'a>(batch: &'b [Pass<'a>]) -> impl Iterator<Item = (usize, &'b Pass<'a>)> {
    batch.iter().scan(0, |next, pass| Some((std::mem::replace(next, *next + pass.row_count()), pass)))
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

impl Rule {
    /// What the logits of the listed tokens have been divided by.
    pub fn divisor(&self) -> f32 {
        if let Self::SharedNoise(sampling) = self { sampling.temperature } else { 1.0 }
    }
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
