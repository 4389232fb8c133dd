//! Builds the forest whose nodes are the likeliest runs of tokens: the one with the most expected acceptances.

use std::cmp::Ordering;
use std::collections::BinaryHeap;

use super::expansion::Sources;
use super::forest::{Forest, FrontierNode, Growth, Shape};
use super::sibling_rank::SiblingRank;

/// Says what the guesses of a step are worth. Counts of nodes are of the whole forest, without its roots.
pub trait TreePolicy {
    /// The log-probability that the target takes a candidate of this score in a tree, once it has reached the parent.
    fn score(&self, tree: usize, rank: SiblingRank, score: f32) -> f32;

    /// The probability that a node needs, to join so many others.
    fn price(&self, nodes: usize) -> f32;

    /// How many of the nodes to verify.
    fn best_size(&self, forest: &Forest) -> usize {
        forest.order.len()
    }

    /// Leaves only the frontier nodes that are worth a pass of the draft.
    fn narrow_frontier(&self, _forest: &mut Forest) {}
}

/// Believes the draft, and fills each tree's budget.
pub struct FixedBudget;

impl TreePolicy for FixedBudget {
    fn score(&self, _: usize, _: SiblingRank, score: f32) -> f32 {
        score
    }

    fn price(&self, _: usize) -> f32 {
        0.0
    }
}

/// What one tree is grown from.
pub struct Seed<'a> {
    pub sources: Sources<'a>,
    pub anchor: u32,
    pub shape: Shape,
}

/// A guess that may become a node.
struct Queued {
    /// The log-probability of the whole run.
    score: f32,
    parent: usize,
    token: u32,
    /// For a candidate of the model draft: where its next sibling stands, and what is added to the policy's scores.
    siblings: Option<(SiblingRank, f32)>,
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

/// The best forest of at most `room` nodes over what the sources know so far. Taking a node queues its offers, its first
/// candidate and its next sibling, since nothing else can be its tree's next best.
pub fn grow(seeds: Vec<Seed<'_>>, room: usize, policy: &dyn TreePolicy) -> Forest {
    let mut builders =
        Vec::from_iter(seeds.into_iter().enumerate().map(|(tree, seed)| Builder::new(tree, seed, policy)));
    let (mut order, mut least) = (Vec::new(), 0.0f32);
    while order.len() < room {
        // Among equals the smaller tree goes first, so that sure guesses are shared out.
        let offers = builders.iter().filter_map(|builder| Some((builder.queue.peek()?.score, builder)));
        let best = offers.min_by(|left, right| right.0.total_cmp(&left.0).then(left.1.size().cmp(&right.1.size())));
        let Some((score, &Builder { tree, .. })) = best.filter(|best| best.0.exp() >= policy.price(order.len())) else {
            break;
        };
        order.push((tree, builders[tree].take_best()));
        least = if order.len() == room { score.exp() } else { 0.0 };
    }
    let mut trees = Vec::from_iter(builders.into_iter().map(|builder| builder.growth));
    for Growth { frontier, .. } in &mut trees {
        frontier.threshold = frontier.threshold.max(least);
        frontier.nodes.sort_by(|left, right| right.probability.total_cmp(&left.probability));
    }
    Forest { trees, order }
}

struct Builder<'a> {
    tree: usize,
    sources: Sources<'a>,
    shape: Shape,
    policy: &'a dyn TreePolicy,
    growth: Growth,
    /// The queue is empty once the tree has filled its own budget.
    queue: BinaryHeap<Queued>,
}

impl<'a> Builder<'a> {
    fn new(tree: usize, Seed { sources, anchor, shape }: Seed<'a>, policy: &'a dyn TreePolicy) -> Self {
        let mut growth = Growth::root(anchor);
        growth.expansions[0] = sources.root();
        let mut builder = Self { tree, sources, shape, policy, growth, queue: BinaryHeap::new() };
        if shape.budget > 0 {
            builder.expand(0, 0.0);
        }
        builder
    }

    fn size(&self) -> usize {
        self.growth.tree.size()
    }

    /// Makes a node of the best guess in the queue, and returns it.
    fn take_best(&mut self) -> usize {
        let Queued { score, parent, token, siblings } = self.queue.pop().expect("a tree is chosen by its best guess");
        let (growth, probability) = (&mut self.growth, score.exp());
        let (expansion, source) = self.sources.child(&growth.expansions[parent], token, self.shape.mixed().siblings());
        let unexplored = growth.expansions[parent].draft_node.filter(|&parent| {
            expansion.draft_node.is_none() && self.sources.draft.is_some_and(|draft| draft.can_explore(parent))
        });
        let node = growth.tree.push(parent, token);
        growth.probabilities.push(probability);
        growth.sources.push(source);
        growth.expansions.push(expansion);
        if node == self.shape.budget {
            growth.frontier.threshold = probability;
            self.queue.clear();
            return node;
        }
        if let Some((rank, offset)) = siblings.filter(|_| !self.shape.chain) {
            self.queue.extend(self.candidate(parent, rank, offset));
        }
        self.expand(node, score);
        if let Some(parent) = unexplored {
            let probability = probability * (1.0 - self.growth.expansions[node].looked_up());
            self.growth.frontier.nodes.push(FrontierNode { node, parent, token, probability, run: Vec::new() });
        }
        node
    }

    /// Queues the guesses that may come first after a node, whose run has this log-probability.
    fn expand(&mut self, node: usize, score: f32) {
        let Growth { tree, expansions, .. } = &mut self.growth;
        if self.sources.are_mixed() {
            let listed = self.shape.mixed().siblings();
            let scorer = |rank, score| self.policy.score(self.tree, rank, score);
            self.sources.complete(&mut expansions[node], &tree.guesses(node), score.exp(), listed, &scorer);
        }
        let expansion = &self.growth.expansions[node];
        let depth = self.growth.tree.depth(node) + 1;
        let first = self.candidate(node, SiblingRank::first(depth), score + expansion.rescale);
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

    /// The model draft's next candidate from this rank on. One that is also an offer is queued as that.
    fn candidate(&self, parent: usize, mut sibling: SiblingRank, offset: f32) -> Option<Queued> {
        let expansion = &self.growth.expansions[parent];
        for &(token, claimed) in expansion.candidates(self.sources.draft).get(sibling.rank..)? {
            let judged = self.policy.score(self.tree, sibling, claimed);
            sibling = sibling.next(claimed, judged);
            if !expansion.is_offered(token) && self.sources.ending.continues_after(token, sibling.depth) {
                return Some(Queued { score: offset + judged, parent, token, siblings: Some((sibling, offset)) });
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng, rngs::StdRng};

    use super::*;
    use crate::constraint::Rules;
    use crate::draft::{Candidate, Candidates, DraftNode, Ending};
    use crate::tree::Tree;

    /// Candidates that depend on the depth alone. A token is its rank.
    struct Table(Vec<Vec<Candidate>>);

    impl Candidates for Table {
        fn after(&self, draft_node: DraftNode) -> &[Candidate] {
            self.0.get(draft_node.0).map_or(&[], Vec::as_slice)
        }

        fn follow(&self, draft_node: DraftNode, _: u32, _: Option<usize>) -> Option<DraftNode> {
            Some(DraftNode(draft_node.0 + 1))
        }
    }

    fn trees(tables: &[Table], shape: Shape, room: usize, ending: Ending<'_>) -> Vec<Tree> {
        let mut rules = Vec::from_iter(tables.iter().map(|_| Rules::default()));
        let seeds = tables.iter().zip(&mut rules).map(|(table, rules)| Seed {
            sources: Sources { draft: Some(table), lookup: None, rules, ending, temperature: 1.0 },
            anchor: 9,
            shape,
        });
        grow(seeds.collect(), room, &FixedBudget).trees.into_iter().map(|growth| growth.tree).collect()
    }

    fn random_table(rng: &mut StdRng) -> Table {
        let row = |rng: &mut StdRng| {
            let mut scores: Vec<f32> = (0..rng.random_range(1..6)).map(|_| rng.random_range(-4.0..0.0)).collect();
            scores.sort_by(|left, right| right.total_cmp(left));
            (0..).zip(scores).collect()
        };
        Table((0..rng.random_range(1..5)).map(|_| row(rng)).collect())
    }

    /// The scores of the `budget` likeliest runs of a table, best first.
    fn likeliest(table: &Table, budget: usize) -> Vec<f32> {
        let (mut all, mut level) = (Vec::new(), vec![0.0f32]);
        for candidates in &table.0 {
            level = level.iter().flat_map(|before| candidates.iter().map(move |own| before + own.1)).collect();
            all.extend(&level);
        }
        best_of(all, budget)
    }

    fn best_of(mut scores: Vec<f32>, count: usize) -> Vec<f32> {
        scores.sort_by(|left, right| right.total_cmp(left));
        scores.truncate(count);
        scores
    }

    #[test]
    fn a_forest_holds_the_likeliest_runs_within_each_budget_and_a_chain_the_first_offers() {
        let mut rng = StdRng::seed_from_u64(3);
        for _ in 0..300 {
            let tables = Vec::from_iter((0..rng.random_range(1..5)).map(|_| random_table(&mut rng)));
            let (budget, room) = (rng.random_range(0..=255), rng.random_range(0..=255));
            let mut found = Vec::new();
            for (table, tree) in tables.iter().zip(trees(&tables, Shape { budget, chain: false }, room, Ending::NEVER))
            {
                let step = |node: &usize| table.0[tree.depth(*node) - 1][tree.tokens()[*node] as usize].1;
                let scores =
                    Vec::from_iter((1..tree.size()).map(|node| tree.path(node)[1..].iter().map(step).sum::<f32>()));
                assert_eq!(scores, likeliest(table, scores.len()));
                found.extend(scores);
            }
            let all = tables.iter().flat_map(|table| likeliest(table, budget)).collect();
            assert_eq!(best_of(found, usize::MAX), best_of(all, room));

            for (table, chain) in tables.iter().zip(trees(&tables, Shape { budget, chain: true }, 255, Ending::NEVER)) {
                assert_eq!(chain.tokens()[1..], vec![0; budget.min(table.0.len())]);
                assert_eq!(chain.depth(chain.size() - 1), chain.size() - 1);
            }
        }
    }

    #[test]
    fn a_tree_has_every_guess_before_the_answers_end_and_none_from_there_on() {
        let mut rng = StdRng::seed_from_u64(4);
        for _ in 0..300 {
            let (table, stop, tokens_left) = (random_table(&mut rng), rng.random_range(0..5), rng.random_range(1..5));
            let (ending, shape) = (Ending { stop_tokens: &[stop], tokens_left }, Shape { budget: 255, chain: false });
            let tree = trees(std::slice::from_ref(&table), shape, 255, ending).remove(0);

            let widths = table.0.iter().take(tokens_left - 1).map(|row| row.iter().filter(|own| own.0 != stop).count());
            let nodes_below = widths.rev().fold(0, |below, width| width * (1 + below));
            assert_eq!(tree.size(), 1 + nodes_below);
            assert!(!tree.tokens().contains(&stop));
        }
    }
}
