//! What the loop asks of a draft that has weights, and what each request keeps for it.

use anyhow::Result;

use super::candidates::Candidates;
use super::forest::{Frontier, Shape};
use super::taps::TapFeed;
use crate::backend::{CacheType, Place, Rule};
use crate::model::{Chunk, Devices, Holder, Site};
use crate::tree::Tree;

/// Where a draft goes, and what it must have room for.
#[derive(Clone, Copy)]
pub struct Room {
    pub site: Site,
    pub context: usize,
    /// The most nodes in one tree, root excluded.
    pub budget: usize,
    /// The most requests in a step, and the most nodes of all their trees, roots included.
    pub slots: usize,
    pub rows: usize,
    pub kv_type: CacheType,
    /// The most rows in one of the target's passes over a prompt.
    pub prefill_rows: usize,
    /// Whether the site is a card that holds everything, and may take more to make the draft quicker.
    pub has_spare_memory: bool,
}

#[derive(Clone, Copy, Default)]
pub struct DraftTraits {
    /// Whether looking deeper takes a pass of the model.
    pub pays_to_explore: bool,
    /// Whether such a pass can also take the [`run`](super::FrontierNode::run) after a frontier node.
    pub reads_runs: bool,
    /// The guesses in the usual block, if the draft can run a longer one.
    pub block_depth: Option<usize>,
    /// The values in one of [`DraftState::states`].
    pub state_width: usize,
}

/// All that the host keeps of one request for the draft model.
#[derive(Clone, Default)]
pub struct DraftState {
    /// The accepted tokens that the draft did not commit in its last step. They open its next tree.
    pub pending: Vec<u32>,
    /// For an MTP head, the target's state before each pending token and before the token after them.
    pub states: Vec<f32>,
    /// The later tokens, of the steps that the draft sat out, and their taps. The draft takes them in together, as it
    /// does a prompt, which costs far less than a pass for each.
    pub backlog: Vec<u32>,
    pub backlog_taps: Vec<f32>,
}

impl DraftState {
    /// The state of a text that has no token yet.
    pub fn empty(traits: DraftTraits) -> Self {
        Self { states: vec![0.0; traits.state_width], ..Self::default() }
    }
}

/// What a draft is told of one request at the start of a step.
#[derive(Clone, Copy)]
pub struct Anchor<'a> {
    pub place: Place<'a>,
    pub token: u32,
    /// The committed length, which is the anchor's position.
    pub start: usize,
    pub rule: Rule,
    /// The trees to list candidates for. A larger one may be grown from them.
    pub shape: Shape,
}

/// The path that the target has kept of one request's tree.
pub struct Kept<'a> {
    /// The request's index among the step's anchors.
    pub member: usize,
    pub place: Place<'a>,
    pub start: usize,
    pub tree: &'a Tree,
    pub path: &'a [usize],
    /// The row of the tree's root in the target's pass, and so in its taps.
    pub first_row: usize,
    pub state: &'a mut DraftState,
}

impl Kept<'_> {
    pub fn tokens(&self) -> impl Iterator<Item = u32> {
        self.path.iter().map(|&node| self.tree.tokens()[node])
    }

    pub fn rows(&self) -> impl Iterator<Item = usize> {
        self.path.iter().map(|node| self.first_row + node)
    }
}

/// A draft model keeps nothing of a request but in its pages, its slot and its [`DraftState`]. The *members* of a step are
/// numbered in the order of their anchors.
pub trait DraftModel {
    fn traits(&self) -> DraftTraits;

    fn holders(&self) -> Vec<Holder>;

    /// The way by which the target's hidden states reach the draft, if it needs any.
    fn feed(&self) -> Option<&TapFeed>;

    /// Takes in committed tokens, whose taps are the first rows of the feed's buffer, one chunk after another.
    fn prefill(&mut self, devices: &mut Devices, chunks: &mut [(Chunk<'_>, &mut DraftState)]) -> Result<()>;

    /// Runs the first pass of a step. The anchors and the pending tokens together must fit [`Room::rows`]. Until the target
    /// runs, the step may be started over.
    fn begin(&mut self, devices: &mut Devices, anchors: &[(Anchor<'_>, &DraftState)], long_block: bool) -> Result<()>;

    fn candidates(&self, member: usize) -> &dyn Candidates;

    /// Looks beyond as much of each member's frontier as is worth a pass. False if that is none of any.
    fn explore(&mut self, _devices: &mut Devices, _frontiers: &[(Place<'_>, &Frontier)]) -> Result<bool> {
        Ok(false)
    }

    /// Ends the step for the members that go on. The target still holds the taps of their trees. A draft that does not
    /// explore is also given runs that were no members.
    fn commit(&mut self, devices: &mut Devices, kept: &mut [Kept<'_>]) -> Result<()>;
}
