//! What the loop asks of a policy that chooses the size of each step's trees, and what it tells it in return.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::request::Request;
use crate::draft::{Candidate, DraftTraits, TreePolicy};

/// Requests for which a draft's probabilities mean about the same.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Mode {
    /// The temperature in quarters, rounded up.
    warmth: u8,
    chain: bool,
}

impl Mode {
    pub fn of(request: &Request) -> Self {
        let temperature = request.sampling.map_or(0.0, |sampling| sampling.temperature);
        Self { warmth: (4.0 * temperature).ceil() as u8, chain: request.chain }
    }
}

/// Runs with the same profile share what the policy learns about the draft.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Profile {
    pub mode: Mode,
    pub lookup: bool,
    /// A number that sets a run apart from all others, or else zero.
    pub apart: u64,
}

/// What is known of a step before any model has run.
#[derive(Clone, Default)]
pub struct StepContext {
    /// The runs in the step, and the profile of each of those that the policy sizes. There is at least one of these.
    pub runs: usize,
    pub profiles: Vec<Profile>,
    /// The mean position of the runs.
    pub position: usize,
    /// The lowest probability, among the sized runs, that lookup has the next token.
    pub looked_up: f32,
    /// The tokens of the sized runs that the model draft would have to take in first.
    pub backlog: usize,
    /// `None` without a model draft.
    pub draft: Option<DraftTraits>,
}

/// The time of the model draft's part of a step.
#[derive(Clone, Default)]
pub struct DraftCost {
    /// The time to take in the steps that the draft had sat out.
    pub catching_up: Duration,
    /// The time of all else but the further passes.
    pub first: Duration,
    pub further: Duration,
    /// The rows of each further pass.
    pub passes: Vec<usize>,
}

/// What the target made of one sized run's tree.
#[derive(Default)]
pub struct Walk<'a> {
    /// The tree's nodes, root excluded.
    pub nodes: usize,
    /// For each node of the accepted path, what the draft proposed there and what the target chose.
    pub choices: Vec<(&'a [Candidate], u32)>,
    /// The accepted nodes that the draft did not offer.
    pub undrafted: usize,
    /// The depths of the accepted nodes that only the draft offered.
    pub own_depths: Vec<usize>,
}

/// No choice made here can change the output.
pub trait Sizing {
    /// Whether the model draft is known to lose in steps of so many runs, of which the oldest sized one has that profile.
    fn is_draft_losing(&self, profile: Profile, runs: usize) -> bool;

    /// Starts a step. False if the model draft should not run for the sized runs in it.
    fn start_step(&mut self, context: StepContext) -> bool;

    /// Whether the draft should run its longer block in this step.
    fn wants_long_block(&self) -> bool;

    /// The budget for which the draft need list its candidates.
    fn breadth(&self) -> usize;

    /// What nodes and passes are worth in this step, for a forest of at most so many `nodes` in a pass that has `other_rows`
    /// without them.
    fn tree_policy(&self, other_rows: usize, nodes: usize) -> Box<dyn TreePolicy + '_>;

    /// The target took that time for so many rows, and made these walks. The cost is `None` if the model draft did not run.
    fn learn(&mut self, target: (usize, Duration), cost: Option<&DraftCost>, walks: &[Walk<'_>]);
}
