//! The trees of one step, and what is known of each node.

use super::candidates::{Candidates, DraftNode};
use super::ending::Ending;
use super::expansion::{Expansion, Source};
use super::lookup::{Lookup, Odds};
use crate::tree::Tree;

/// Siblings beyond this rank almost never earn a node, and listing them costs time.
const MAX_SIBLINGS: usize = 32;
/// The fewest candidates from which to tell what a draft thinks of another source's token, or to find an allowed one.
const FEWEST_TO_MIX: usize = 8;
/// One more row costs a draft about this share of the pass that it may save.
const WORTH_A_DRAFT_ROW: f32 = 0.15;

/// The trees that a step may use.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    /// The most nodes, root excluded.
    pub budget: usize,
    pub chain: bool,
}

impl Shape {
    /// How many candidates to ask for at each draft node.
    pub fn siblings(&self) -> usize {
        if self.chain { 1 } else { self.budget.min(MAX_SIBLINGS) }
    }

    /// The shape for which a draft lists its candidates when lookup or a grammar has a say in the tree.
    pub fn mixed(&self) -> Self {
        Self { budget: self.siblings().max(FEWEST_TO_MIX), chain: false }
    }
}

/// A node of the tree that the draft has not looked beyond.
pub struct FrontierNode {
    pub node: usize,
    pub parent: DraftNode,
    pub token: u32,
    /// The probability that the target reaches it, and that lookup does not have the token after it.
    pub probability: f32,
    /// What lookup expects after it, with the probability that the target accepts each. A draft that takes these in the
    /// same pass tells where they go wrong, for a small part of what the target would spend on finding out.
    pub run: Vec<(u32, f32)>,
}

impl FrontierNode {
    /// What it adds to a pass of the draft.
    pub fn rows(&self) -> usize {
        1 + self.run.len()
    }
}

#[derive(Default)]
pub struct Frontier {
    /// Likeliest first.
    pub nodes: Vec<FrontierNode>,
    /// The probability that a new node must beat to enter the tree.
    pub threshold: f32,
}

/// A tree, likeliest node first, and what is known of each node.
pub struct Growth {
    pub tree: Tree,
    /// Each node's probability, of the whole run from the root. Their sum is the tokens that the tree should yield.
    pub probabilities: Vec<f32>,
    /// Who guessed each node. The root is the target's.
    pub sources: Vec<Source>,
    pub expansions: Vec<Expansion>,
    pub frontier: Frontier,
}

impl Growth {
    /// The tree of a plain step.
    pub fn root(anchor: u32) -> Self {
        Self {
            tree: Tree::new(anchor),
            probabilities: vec![1.0],
            sources: vec![Source::Target],
            expansions: vec![Expansion::default()],
            frontier: Frontier::default(),
        }
    }

    /// Gives each frontier node its run. The draft then looks beyond lookup's guesses, so those no longer count against it.
    pub fn add_runs(&mut self, lookup: &Lookup, odds: &Odds, budget: usize, ending: Ending<'_>) {
        for leaf in &mut self.frontier.nodes {
            leaf.probability = self.probabilities[leaf.node];
            let run = lookup.run(&self.expansions[leaf.node].matches, odds, leaf.probability);
            leaf.run = (self.tree.depth(leaf.node) + 1..=budget)
                .zip(run)
                .take_while(|&(depth, (token, chance))| {
                    chance >= WORTH_A_DRAFT_ROW && ending.continues_after(token, depth)
                })
                .map(|(_, guess)| guess)
                .collect();
        }
        self.frontier.nodes.sort_by(|left, right| right.probability.total_cmp(&left.probability));
    }

    /// Copies each node's candidates, so that they outlive the draft's step.
    pub fn keep_candidates(&mut self, draft: Option<&dyn Candidates>) {
        self.expansions.iter_mut().for_each(|expansion| expansion.keep_candidates(draft));
    }

    /// Keeps the first `size` nodes, root included.
    pub fn truncate(&mut self, size: usize) {
        self.tree.truncate(size);
        self.probabilities.truncate(size);
        self.sources.truncate(size);
        self.expansions.truncate(size);
        self.frontier.nodes.retain(|leaf| leaf.node < size);
    }
}

/// Trees that were grown together, the likeliest node of all first.
pub struct Forest {
    pub trees: Vec<Growth>,
    /// The tree and the index of each node but the roots, in the order in which they were added.
    pub order: Vec<(usize, usize)>,
}

impl Forest {
    /// Keeps the first `nodes`, beside the roots.
    pub fn truncate(&mut self, nodes: usize) {
        for (tree, node) in self.order.drain(nodes..).rev() {
            self.trees[tree].truncate(node);
        }
    }
}
