//! The tree that a draft which guesses one token at a time runs for itself, one frontier per pass.

use super::{Anchor, Candidate, DraftNode, Frontier, candidates_of};
use crate::backend::{Choice, Selection};
use crate::tree::{MAX_NODES, Tree};

/// The probability that we expect of a draft node's best candidate, before looking.
const LIKELY_BEST: f32 = 0.8;

pub struct Exploration {
    /// The most nodes in the tree.
    pub capacity: usize,
    /// The most nodes in one pass.
    pass_rows: usize,
    target_vocabulary: usize,
    /// Tokens that the target has committed and the draft has not. They open the next tree.
    pub pending: Vec<u32>,
    /// A draft node is a node of it. Those from [`evaluated`](Self::evaluated) on have yet to be run.
    pub tree: Tree,
    candidates: Vec<Vec<Candidate>>,
    /// The nodes that came from lookup's runs.
    pub in_runs: Vec<usize>,
    /// The position of the tree's root, and its node for the anchor.
    pub start: usize,
    pub anchor_node: usize,
    pub selection: Selection,
}

impl Exploration {
    pub fn new(budget: usize, target_vocabulary: usize) -> Self {
        Self {
            // Some explored nodes are later pushed out of the target's tree by better ones.
            capacity: (2 * budget + 2).min(MAX_NODES),
            pass_rows: budget + 1,
            target_vocabulary,
            pending: Vec::new(),
            tree: Tree::new(0),
            candidates: Vec::new(),
            in_runs: Vec::new(),
            start: 0,
            anchor_node: 0,
            selection: Selection::default(),
        }
    }

    /// Starts a tree that is a chain of the pending tokens and the anchor.
    pub fn begin(&mut self, anchor: Anchor) -> DraftNode {
        self.start = anchor.start - self.pending.len();
        self.anchor_node = self.pending.len();
        let mut tokens = self.pending.iter().copied().chain([anchor.token]);
        self.tree = Tree::new(tokens.next().expect("there is the anchor"));
        for (parent, token) in tokens.enumerate() {
            self.tree.push(parent, token);
        }
        self.candidates.clear();
        self.in_runs.clear();
        self.selection = Selection { rule: anchor.rule, top: anchor.shape.siblings(), lead: 1 };
        DraftNode(self.anchor_node)
    }

    pub fn evaluated(&self) -> usize {
        self.candidates.len()
    }

    /// Takes the result of a pass over the new nodes.
    pub fn learn(&mut self, choices: Vec<Choice>) {
        self.candidates.extend(choices.into_iter().map(|choice| candidates_of(choice, self.target_vocabulary)));
    }

    pub fn candidates(&self, draft_node: DraftNode) -> &[Candidate] {
        &self.candidates[draft_node.0]
    }

    pub fn follow(&self, draft_node: DraftNode, rank: usize) -> Option<DraftNode> {
        self.follow_token(draft_node, self.candidates[draft_node.0][rank].0)
    }

    pub fn follow_token(&self, draft_node: DraftNode, token: u32) -> Option<DraftNode> {
        self.tree.child(draft_node.0, token).map(DraftNode)
    }

    /// Adds the promising frontier nodes below the nodes from `first_parent` on. False if there are none.
    pub fn extend(&mut self, frontier: &Frontier, first_parent: usize) -> bool {
        let before = self.tree.size();
        let nodes = frontier.nodes.iter();
        let nodes = nodes.take_while(|leaf| leaf.probability * LIKELY_BEST >= frontier.threshold);
        let end = self.capacity.min(before + self.pass_rows);
        for leaf in nodes.filter(|leaf| leaf.parent.0 >= first_parent) {
            let tokens = [leaf.token].into_iter().chain(leaf.run.iter().map(|&(token, _)| token));
            let first = self.tree.size();
            tokens.take(end - first).fold(leaf.parent.0, |parent, token| self.tree.push(parent, token));
            self.in_runs.extend(first + 1..self.tree.size());
        }
        self.tree.size() > before
    }
}
