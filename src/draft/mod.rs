//! Proposers guess what the target will say. A wrong guess costs time, and never changes the output.

mod builder;
mod dflash;
mod ending;
mod expansion;
mod exploration;
mod file;
mod lookup;
mod mtp;
mod script;
mod small;
mod standing;
mod taps;

use anyhow::Result;

pub use builder::{Frontier, FrontierNode, Growth, Judge, Shape, Trusting, grow};
pub use ending::Ending;
pub use expansion::{Source, Sources};
pub use file::{Draft, Room};
pub use lookup::{Lookup, Odds};
pub use script::{Script, Scripted};
pub use standing::Standing;

use crate::backend::{Blueprint, Choice, MatrixId, Rule};
use crate::model::{Devices, Holder, Linear, Model, Site, Staged};
use crate::tree::Tree;

/// A token that may come next, and its log-probability.
pub type Candidate = (u32, f32);

/// A proposer's own name for a run of guessed tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DraftNode(pub usize);

/// What a proposer is told at the start of a step.
#[derive(Clone, Copy)]
pub struct Anchor {
    pub token: u32,
    /// The committed length, which is the anchor's position.
    pub start: usize,
    pub rule: Rule,
    /// The trees to list candidates for. A larger one may be grown from them.
    pub shape: Shape,
    /// Whether to run a block beyond [`Proposer::block_depth`].
    pub long_block: bool,
}

/// One that keeps nothing of the text needs only [`begin`](Self::begin), [`candidates`](Self::candidates) and
/// [`follow`](Self::follow).
pub trait Proposer {
    /// Forgets the text, for the next prompt.
    fn reset(&mut self, _devices: &mut Devices) -> Result<()> {
        Ok(())
    }

    /// All that it keeps of the text after a chunk of a prompt, beside what [`reset`](Self::reset) sets up.
    fn holders(&self) -> Vec<Holder> {
        Vec::new()
    }

    /// Takes in committed tokens: a chunk of the prompt, whose taps the target still holds, or all those that were
    /// [set aside](Self::set_aside).
    fn prefill(&mut self, _devices: &mut Devices, _start: usize, _tokens: &[u32]) -> Result<()> {
        Ok(())
    }

    /// The target has kept this path in a step that was not begun here, and still holds the tree's taps.
    fn set_aside(&mut self, _devices: &mut Devices, _path: &[usize]) -> Result<()> {
        Ok(())
    }

    /// The proposer that this one wraps, if it is a wrapper.
    fn wrapped(&mut self) -> Option<&mut Option<Box<dyn Proposer>>> {
        None
    }

    /// Asked before each step. True makes it a plain one.
    fn sits_out(&mut self) -> bool {
        false
    }

    /// Starts a step, and returns the anchor's draft node. Until the target runs, the step may be started over.
    fn begin(&mut self, devices: &mut Devices, anchor: Anchor) -> Result<DraftNode>;

    /// What may follow a draft node: distinct tokens, best first, with finite scores.
    fn candidates(&self, draft_node: DraftNode) -> &[Candidate];

    /// Where the candidate of that rank leads, if the proposer has looked there.
    fn follow(&self, draft_node: DraftNode, rank: usize) -> Option<DraftNode>;

    /// Whether lookup's guesses may join its latest step.
    fn shares_tree(&self) -> bool {
        true
    }

    /// The guesses in its usual block, if it can run a longer one.
    fn block_depth(&self) -> Option<usize> {
        None
    }

    /// The same for a token that is not among the candidates, such as one from lookup.
    fn follow_unlisted(&self, _draft_node: DraftNode, _token: u32) -> Option<DraftNode> {
        None
    }

    /// Whether looking deeper takes a pass of a model.
    fn pays_to_explore(&self) -> bool {
        false
    }

    /// Whether one pass can also take the [`run`](FrontierNode::run) after a frontier node.
    fn reads_runs(&self) -> bool {
        false
    }

    /// Whether it came to this draft node in a run, and not by a guess of its own.
    fn was_led_to(&self, _draft_node: DraftNode) -> bool {
        false
    }

    /// Whether it is still able to look beyond a frontier node.
    fn can_explore(&self, _opening: &FrontierNode) -> bool {
        true
    }

    /// Looks beyond as much of the frontier as is worth a pass. False if that is none of it.
    fn explore(&mut self, _devices: &mut Devices, _frontier: &Frontier) -> Result<bool> {
        Ok(false)
    }

    /// The target has kept this path of the tree that it verified at `start`, and still holds the tree's taps.
    fn commit(&mut self, _devices: &mut Devices, _start: usize, _tree: &Tree, _path: &[usize]) -> Result<()> {
        Ok(())
    }
}

/// A draft's own output matrix, or else the target's: borrowed if that is on the same site, and otherwise copied.
fn install_output(own: Option<&Linear>, target: (&Model, &Staged), site: Site, blueprint: &mut Blueprint) -> MatrixId {
    match (own, target.1.output) {
        (None, (holder, borrowed)) if holder == site => borrowed,
        _ => own.unwrap_or(&target.0.output).install(blueprint),
    }
}

/// A row's candidates: none if its logits are not finite, and none beyond the target's vocabulary.
fn candidates_of(choice: Choice, vocabulary: usize) -> Vec<Candidate> {
    let mut candidates = choice.top;
    candidates.retain(|&(token, score)| choice.range.is_some() && score.is_finite() && (token as usize) < vocabulary);
    candidates
}
