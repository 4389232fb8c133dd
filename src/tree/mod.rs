//! The tree of guesses, and the rules about it that every layer shares. Plain data: no model and no device.

mod mask;
mod route;
mod sampling;

pub use mask::Mask;
pub use route::{Step, parallel_routes, route};
pub use sampling::{Noise, Sampling};

/// The most nodes in a tree, root included: a node's index fits a byte.
pub const MAX_NODES: usize = 256;

/// Tokens that may follow the committed text. Node 0 is the root (the anchor), and a parent precedes its children.
#[derive(Clone, Debug)]
pub struct Tree {
    tokens: Vec<u32>,
    parents: Vec<Option<usize>>,
    depths: Vec<usize>,
}

impl Tree {
    pub fn new(anchor: u32) -> Self {
        Self { tokens: vec![anchor], parents: vec![None], depths: vec![0] }
    }

    /// Adds a child and returns its index.
    pub fn push(&mut self, parent: usize, token: u32) -> usize {
        assert!(self.size() < MAX_NODES);
        self.tokens.push(token);
        self.parents.push(Some(parent));
        self.depths.push(self.depths[parent] + 1);
        self.size() - 1
    }

    /// Keeps the first `size` nodes, root included.
    pub fn truncate(&mut self, size: usize) {
        self.tokens.truncate(size);
        self.parents.truncate(size);
        self.depths.truncate(size);
    }

    /// The number of nodes, root included.
    pub fn size(&self) -> usize {
        self.tokens.len()
    }

    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    pub fn parent(&self, node: usize) -> Option<usize> {
        self.parents[node]
    }

    pub fn depth(&self, node: usize) -> usize {
        self.depths[node]
    }

    /// The child of `parent` that holds `token`.
    pub fn child(&self, parent: usize, token: u32) -> Option<usize> {
        (parent + 1..self.size()).find(|&node| self.parents[node] == Some(parent) && self.tokens[node] == token)
    }

    /// The nodes from the root down to `node`, both included.
    pub fn path(&self, node: usize) -> Vec<usize> {
        let mut path: Vec<usize> = std::iter::successors(Some(node), |&node| self.parents[node]).collect();
        path.reverse();
        path
    }

    /// The tokens that lead from the root, which is not one of them, down to `node`.
    pub fn guesses(&self, node: usize) -> Vec<u32> {
        let mut guesses = vec![0; self.depths[node]];
        let ancestors = std::iter::successors(Some(node), |&node| self.parents[node]);
        guesses.iter_mut().rev().zip(ancestors).for_each(|(guess, node)| *guess = self.tokens[node]);
        guesses
    }

    /// A tree of `size` nodes, in which a node's parent is one of the `reach` nodes before it.
    pub fn random(size: usize, reach: usize, rng: &mut impl rand::Rng) -> Self {
        let mut tree = Self::new(0);
        for node in 1..size {
            tree.push(rng.random_range(node.saturating_sub(reach)..node), node as u32);
        }
        tree
    }
}
