//! What the loop asks of a policy that chooses the size of each step's tree, and what it tells it in return.

use std::time::Duration;

use crate::draft::{Candidate, Judge};

/// What is known of a step before any model has run.
#[derive(Clone, Copy, Default)]
pub struct Outlook {
    pub position: usize,
    /// The probability that lookup has the next token.
    pub looked_up: f32,
    /// `None` without a model draft.
    pub draft: Option<DraftTraits>,
}

#[derive(Clone, Copy, Default)]
pub struct DraftTraits {
    pub pays_to_explore: bool,
    pub reads_runs: bool,
    /// The guesses in its usual block, if it can run a longer one.
    pub block_depth: Option<usize>,
}

/// What the model draft's part of a step took, and what it brought.
#[derive(Clone, Default)]
pub struct Effort {
    /// All but the further passes.
    pub first: Duration,
    pub further: Duration,
    /// The rows of each further pass.
    pub passes: Vec<usize>,
    /// The accepted nodes that the draft did not offer.
    pub undrafted: usize,
    /// The depths of the accepted nodes that only the draft offered.
    pub own_depths: Vec<usize>,
}

/// No choice made here can change the output.
pub trait Sizing {
    /// Starts a step. False if the model draft should not run in it.
    fn start_step(&mut self, outlook: Outlook) -> bool;

    /// Whether the draft should run its longer block in this step.
    fn wants_long_block(&self) -> bool;

    /// The budget for which the draft need list its candidates.
    fn breadth(&self) -> usize;

    /// What nodes and passes are worth in this step, for trees of at most `budget` nodes.
    fn judge(&self, budget: usize) -> Box<dyn Judge + '_>;

    /// In a step without the model draft, the target took that time for so many rows, and gave so many tokens.
    fn learn_undrafted(&mut self, target: (usize, Duration), tokens: usize);

    /// The same for a step with it. `walk` has, for each node of the accepted path, what the draft proposed there and
    /// what the target chose.
    fn learn(
        &mut self,
        target: (usize, Duration),
        effort: &Effort,
        walk: &mut dyn Iterator<Item = (&[Candidate], u32)>,
    );
}
