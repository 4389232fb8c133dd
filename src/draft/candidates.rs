//! What a draft has guessed for one request in one step.

use crate::backend::Choice;

/// A token that may come next, and its log-probability.
pub type Candidate = (u32, f32);

/// A draft's own name for a run of guessed tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DraftNode(pub usize);

pub trait Candidates {
    /// The draft node of the anchor.
    fn root(&self) -> DraftNode {
        DraftNode(0)
    }

    /// What may follow a draft node: distinct tokens, best first, with finite scores.
    fn after(&self, draft_node: DraftNode) -> &[Candidate];

    /// Where a token leads, if the draft has looked there. A token from lookup may have no rank among the candidates.
    fn follow(&self, draft_node: DraftNode, token: u32, rank: Option<usize>) -> Option<DraftNode>;

    /// Whether a further pass could look beyond the children of this draft node.
    fn can_explore(&self, _parent: DraftNode) -> bool {
        false
    }

    /// Whether the draft came to this draft node in a run of lookup's, and not by a guess of its own.
    fn was_led_to(&self, _draft_node: DraftNode) -> bool {
        false
    }
}

/// A row's candidates: none if its logits are not finite, and none beyond the target's vocabulary.
pub(super) fn candidates_of(choice: Choice, vocabulary: usize) -> Vec<Candidate> {
    let mut candidates = choice.top;
    candidates.retain(|&(token, score)| choice.range.is_some() && score.is_finite() && (token as usize) < vocabulary);
    candidates
}
