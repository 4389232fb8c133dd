//! Builds the tree whose nodes are the likeliest runs of tokens: the one with the most expected acceptances.

use std::cmp::Ordering;
use std::collections::BinaryHeap;

use super::{DraftNode, Proposer};
use crate::tree::Tree;

/// Siblings beyond this rank almost never earn a node, and listing them costs time.
const MAX_SIBLINGS: usize = 32;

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
}

/// Where a candidate stands among its siblings.
#[derive(Clone, Copy)]
pub struct Standing {
    /// One for the root's children.
    pub depth: usize,
    pub rank: usize,
    /// The probability of the candidates before it: as the draft has it, and as it was judged.
    pub claimed: f32,
    pub judged: f32,
}

impl Standing {
    pub fn first(depth: usize) -> Self {
        Self { depth, rank: 0, claimed: 0.0, judged: 0.0 }
    }

    /// That of the next sibling, given this one's log-probabilities.
    pub fn next(self, claimed: f32, judged: f32) -> Self {
        Self { rank: self.rank + 1, claimed: self.claimed + claimed.exp(), judged: self.judged + judged.exp(), ..self }
    }
}

/// Says what the draft's guesses are worth.
pub trait Judge {
    /// The log-probability that the target takes a candidate of this score, once it has reached the parent.
    fn score(&self, standing: Standing, score: f32) -> f32;

    /// The probability that a node needs, to join a tree that has so many besides its root.
    fn price(&self, nodes: usize) -> f32;

    /// How many of a tree's nodes to verify, root included.
    fn best_size(&self, growth: &Growth) -> usize {
        growth.tree.size()
    }

    /// Leaves only the frontier nodes that are worth a pass of the draft.
    fn narrow_frontier(&self, _growth: &mut Growth, _proposer: &dyn Proposer) {}
}

/// Believes the draft, and fills the budget.
pub struct Trusting;

impl Judge for Trusting {
    fn score(&self, _: Standing, score: f32) -> f32 {
        score
    }

    fn price(&self, _: usize) -> f32 {
        0.0
    }
}

/// A node of the tree that the proposer has not looked beyond.
pub struct FrontierNode {
    pub node: usize,
    pub parent: DraftNode,
    pub rank: usize,
    /// Of the whole run from the root.
    pub probability: f32,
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
    /// Of the whole run from the root. Their sum is the tokens that the tree should yield.
    pub probabilities: Vec<f32>,
    /// Where the node leads, if the proposer has looked there.
    pub draft_nodes: Vec<Option<DraftNode>>,
    pub frontier: Frontier,
}

impl Growth {
    /// The tree of a plain step.
    pub fn root(anchor: u32, draft_node: Option<DraftNode>) -> Self {
        Self {
            tree: Tree::new(anchor),
            probabilities: vec![1.0],
            draft_nodes: vec![draft_node],
            frontier: Frontier::default(),
        }
    }

    /// Keeps the first `size` nodes, root included.
    pub fn truncate(&mut self, size: usize) {
        self.tree.truncate(size);
        self.probabilities.truncate(size);
        self.draft_nodes.truncate(size);
        self.frontier.nodes.retain(|leaf| leaf.node < size);
    }
}

/// A candidate that may become a node.
struct Queued {
    /// The log-probability of the whole run, and of the run up to the parent.
    score: f32,
    parent_score: f32,
    parent: usize,
    draft_node: DraftNode,
    standing: Standing,
}

impl Ord for Queued {
    fn cmp(&self, other: &Self) -> Ordering {
        self.score.total_cmp(&other.score).then(other.parent.cmp(&self.parent))
    }
}

impl PartialOrd for Queued {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Queued {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Queued {}

/// The best tree over what the proposer knows so far. Taking a node makes candidates of its next sibling and its
/// first child, since nothing else can be the next best.
pub fn grow(proposer: &dyn Proposer, anchor: u32, root: DraftNode, shape: Shape, judge: &dyn Judge) -> Growth {
    let queued = |parent, parent_score: f32, draft_node, standing: Standing| {
        let &(_, score) = proposer.candidates(draft_node).get(standing.rank)?;
        Some(Queued { score: parent_score + judge.score(standing, score), parent_score, parent, draft_node, standing })
    };
    let mut growth = Growth::root(anchor, Some(root));
    let Growth { tree, probabilities, draft_nodes, frontier } = &mut growth;
    let mut queue = BinaryHeap::with_capacity(shape.budget + 1);
    probabilities.reserve(shape.budget);
    draft_nodes.reserve(shape.budget);
    queue.extend(queued(0, 0.0, root, Standing::first(1)));
    while tree.size() <= shape.budget {
        let Some(Queued { score, parent_score, parent, draft_node, standing }) = queue.pop() else { break };
        let (probability, rank) = (score.exp(), standing.rank);
        if probability < judge.price(tree.size() - 1) {
            break;
        }
        let (token, claimed) = proposer.candidates(draft_node)[rank];
        let (node, next) = (tree.push(parent, token), proposer.follow(draft_node, rank));
        probabilities.push(probability);
        draft_nodes.push(next);
        if node == shape.budget {
            frontier.threshold = probability;
            break;
        }
        if !shape.chain {
            queue.extend(queued(parent, parent_score, draft_node, standing.next(claimed, score - parent_score)));
        }
        match next {
            Some(next) => queue.extend(queued(node, score, next, Standing::first(standing.depth + 1))),
            None => frontier.nodes.push(FrontierNode { node, parent: draft_node, rank, probability }),
        }
    }
    growth
}

#[cfg(test)]
mod tests {
    use anyhow::Result;
    use rand::{Rng, SeedableRng, rngs::StdRng};

    use super::*;
    use crate::draft::{Anchor, Candidate};
    use crate::model::Devices;

    /// Candidates that depend on the depth alone. A token is its rank.
    struct Table(Vec<Vec<Candidate>>);

    impl Proposer for Table {
        fn begin(&mut self, _: &mut Devices, _: Anchor) -> Result<DraftNode> {
            Ok(DraftNode(0))
        }

        fn candidates(&self, draft_node: DraftNode) -> &[Candidate] {
            self.0.get(draft_node.0).map_or(&[], Vec::as_slice)
        }

        fn follow(&self, draft_node: DraftNode, _: usize) -> Option<DraftNode> {
            Some(DraftNode(draft_node.0 + 1))
        }
    }

    fn random_table(rng: &mut StdRng) -> Table {
        let row = |rng: &mut StdRng| {
            let mut scores: Vec<f32> = (0..rng.random_range(1..6)).map(|_| rng.random_range(-4.0..0.0)).collect();
            scores.sort_by(|left, right| right.total_cmp(left));
            (0..).zip(scores).collect()
        };
        Table((0..rng.random_range(1..5)).map(|_| row(rng)).collect())
    }

    #[test]
    fn a_tree_holds_the_likeliest_runs_and_a_chain_the_first_offers() {
        let mut rng = StdRng::seed_from_u64(3);
        for _ in 0..300 {
            let (table, budget) = (random_table(&mut rng), rng.random_range(0..=255));
            let (mut all, mut level) = (Vec::new(), vec![0.0f32]);
            for candidates in &table.0 {
                level = level
                    .iter()
                    .flat_map(|before| candidates.iter().map(move |candidate| before + candidate.1))
                    .collect();
                all.extend(&level);
            }
            all.sort_by(|left: &f32, right| right.total_cmp(left));
            all.truncate(budget);

            let shape = Shape { budget, chain: false };
            let tree = grow(&table, 9, DraftNode(0), shape, &Trusting).tree;
            let step = |node: &usize| table.0[tree.depth(*node) - 1][tree.tokens()[*node] as usize].1;
            let scores: Vec<f32> = (1..tree.size()).map(|node| tree.path(node)[1..].iter().map(step).sum()).collect();
            assert_eq!(scores, all);

            let chain = grow(&table, 9, DraftNode(0), Shape { chain: true, ..shape }, &Trusting).tree;
            assert_eq!(chain.tokens()[1..], vec![0; budget.min(table.0.len())]);
            assert_eq!(chain.depth(chain.size() - 1), chain.size() - 1);
        }
    }
}
