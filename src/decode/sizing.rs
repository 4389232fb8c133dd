//! What the loop asks of a policy that chooses the size of each step's tree, and what it tells it in return.

use std::time::Duration;

use crate::draft::{Candidate, Judge};

/// What the draft's part of a step took.
#[derive(Clone, Default)]
pub struct Effort {
    /// All but the further passes.
    pub first: Duration,
    pub further: Duration,
    /// The rows of each further pass.
    pub passes: Vec<usize>,
}

/// No choice made here can change the output.
pub trait Sizing {
    /// Starts the step at this position. False if it should be a plain one.
    fn start_step(&mut self, position: usize) -> bool;

    /// The budget for which the draft need list its candidates.
    fn breadth(&self) -> usize;

    /// What nodes and passes are worth in this step, for trees of at most `budget` nodes.
    fn judge(&self, budget: usize) -> Box<dyn Judge + '_>;

    /// `time` is what the target took to verify and commit one row.
    fn learn_plain(&mut self, time: Duration);

    /// The target took that time for so many rows. `walk` has, for each node of the accepted path, what the draft
    /// proposed there and what the target chose.
    fn learn(
        &mut self,
        target: (usize, Duration),
        effort: &Effort,
        walk: &mut dyn Iterator<Item = (&[Candidate], u32)>,
    );
}
