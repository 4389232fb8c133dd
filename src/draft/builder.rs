//! Builds the tree whose nodes are the likeliest runs of tokens: the one with the most expected acceptances.

use std::cmp::Ordering;
use std::collections::BinaryHeap;

use super::expansion::{Expansion, Source, Sources};
use super::standing::Standing;
use super::{DraftNode, Ending, Lookup, Odds, Proposer};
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
    pub token: u32,
    /// That the target reaches it, and that lookup does not have the token after it.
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
    /// Of the whole run from the root. Their sum is the tokens that the tree should yield.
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

    /// Keeps the first `size` nodes, root included.
    pub fn truncate(&mut self, size: usize) {
        self.tree.truncate(size);
        self.probabilities.truncate(size);
        self.sources.truncate(size);
        self.expansions.truncate(size);
        self.frontier.nodes.retain(|leaf| leaf.node < size);
    }
}

/// A guess that may become a node.
struct Queued {
    /// The log-probability of the whole run.
    score: f32,
    parent: usize,
    token: u32,
    /// For a candidate of the model draft: where its next sibling stands, and what is added to the judge's scores.
    siblings: Option<(Standing, f32)>,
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

/// The best tree over what the sources know so far. Taking a node queues its offers, its first candidate and its next
/// sibling, since nothing else can be the next best.
pub fn grow(sources: &mut Sources<'_>, anchor: u32, shape: Shape, judge: &dyn Judge) -> Growth {
    let mut growth = Growth::root(anchor);
    growth.expansions.reserve(shape.budget);
    growth.expansions[0] = sources.root();
    let mut builder = Builder { sources, shape, judge, growth, queue: BinaryHeap::with_capacity(2 * shape.budget) };
    builder.expand(0, 0.0);
    while builder.growth.tree.size() <= shape.budget && builder.take_best() {}
    builder.growth.frontier.nodes.sort_by(|left, right| right.probability.total_cmp(&left.probability));
    builder.growth
}

struct Builder<'a, 'b> {
    sources: &'a mut Sources<'b>,
    shape: Shape,
    judge: &'a dyn Judge,
    growth: Growth,
    queue: BinaryHeap<Queued>,
}

impl Builder<'_, '_> {
    /// False if no guess is left that is worth a node.
    fn take_best(&mut self) -> bool {
        let Some(Queued { score, parent, token, siblings }) = self.queue.pop() else { return false };
        let (growth, probability) = (&mut self.growth, score.exp());
        if probability < self.judge.price(growth.tree.size() - 1) {
            return false;
        }
        let (expansion, source) = self.sources.child(&growth.expansions[parent], token, self.shape.mixed().siblings());
        let unexplored = growth.expansions[parent].draft_node.filter(|_| expansion.draft_node.is_none());
        let node = growth.tree.push(parent, token);
        growth.probabilities.push(probability);
        growth.sources.push(source);
        growth.expansions.push(expansion);
        if node == self.shape.budget {
            growth.frontier.threshold = probability;
            return false;
        }
        if let Some((standing, offset)) = siblings.filter(|_| !self.shape.chain) {
            self.queue.extend(self.candidate(parent, standing, offset));
        }
        self.expand(node, score);
        if let Some(parent) = unexplored {
            let probability = probability * (1.0 - self.growth.expansions[node].looked_up());
            self.growth.frontier.nodes.push(FrontierNode { node, parent, token, probability, run: Vec::new() });
        }
        true
    }

    /// Queues the guesses that may come first after a node, whose run has this log-probability.
    fn expand(&mut self, node: usize, score: f32) {
        let Growth { tree, expansions, .. } = &mut self.growth;
        if self.sources.are_mixed() {
            let listed = self.shape.mixed().siblings();
            let judge = |standing, score| self.judge.score(standing, score);
            self.sources.complete(&mut expansions[node], &tree.guesses(node), score.exp(), listed, &judge);
        }
        let expansion = &self.growth.expansions[node];
        let depth = self.growth.tree.depth(node) + 1;
        let first = self.candidate(node, Standing::first(depth), score + expansion.rescale);
        let offers = expansion.offers.iter().filter(|offer| self.sources.ending.continues_after(offer.token, depth));
        let offers = offers.map(|offer| Queued {
            score: score + offer.probability.ln(),
            parent: node,
            token: offer.token,
            siblings: None,
        });
        if self.shape.chain {
            self.queue.extend(offers.chain(first).max());
        } else {
            self.queue.extend(offers.chain(first));
        }
    }

    /// The model draft's next candidate from this standing on. One that is also an offer is queued as that.
    fn candidate(&self, parent: usize, mut standing: Standing, offset: f32) -> Option<Queued> {
        let expansion = &self.growth.expansions[parent];
        for &(token, claimed) in expansion.candidates(self.sources.proposer()).get(standing.rank..)? {
            let judged = self.judge.score(standing, claimed);
            standing = standing.next(claimed, judged);
            if !expansion.is_offered(token) && self.sources.ending.continues_after(token, standing.depth) {
                return Some(Queued { score: offset + judged, parent, token, siblings: Some((standing, offset)) });
            }
        }
        None
    }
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
            let tree = grow(&mut Sources::of(&table, DraftNode(0), &mut Default::default()), 9, shape, &Trusting).tree;
            let step = |node: &usize| table.0[tree.depth(*node) - 1][tree.tokens()[*node] as usize].1;
            let scores: Vec<f32> = (1..tree.size()).map(|node| tree.path(node)[1..].iter().map(step).sum()).collect();
            assert_eq!(scores, all);

            let chain = grow(
                &mut Sources::of(&table, DraftNode(0), &mut Default::default()),
                9,
                Shape { chain: true, ..shape },
                &Trusting,
            )
            .tree;
            assert_eq!(chain.tokens()[1..], vec![0; budget.min(table.0.len())]);
            assert_eq!(chain.depth(chain.size() - 1), chain.size() - 1);
        }
    }

    #[test]
    fn a_tree_has_every_guess_before_the_answers_end_and_none_from_there_on() {
        let mut rng = StdRng::seed_from_u64(4);
        for _ in 0..300 {
            let (table, stop, tokens_left) = (random_table(&mut rng), rng.random_range(0..5), rng.random_range(1..5));
            let (ending, rules) = (Ending { stop_tokens: &[stop], tokens_left }, &mut Default::default());
            let sources = &mut Sources { ending, ..Sources::of(&table, DraftNode(0), rules) };
            let tree = grow(sources, 9, Shape { budget: 255, chain: false }, &Trusting).tree;

            let widths = table.0.iter().take(tokens_left - 1).map(|row| row.iter().filter(|own| own.0 != stop).count());
            let nodes_below = widths.rev().fold(0, |below, width| width * (1 + below));
            assert_eq!(tree.size(), 1 + nodes_below);
            assert!(!tree.tokens().contains(&stop));
        }
    }
}
