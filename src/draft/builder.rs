//! Builds the tree whose nodes are the likeliest runs of tokens: the one with the most expected acceptances.

use std::cmp::Ordering;
use std::collections::BinaryHeap;

use super::{Place, Proposer};
use crate::tree::Tree;

/// Siblings beyond this rank almost never earn a node, and listing them costs time.
const MAX_SIBLINGS: usize = 32;

/// The trees that a step may use.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    /// The most nodes, root excluded.
    pub budget: usize,
    pub chain: bool,
    /// A node less likely than this is not worth its row in the target's pass. Zero fills the budget.
    pub min_probability: f32,
    /// What one more pass of a draft that explores adds to a step's time, as a share of a plain step.
    pub pass_cost: f32,
}

impl Shape {
    /// How many offers to ask for at each place.
    pub fn siblings(&self) -> usize {
        if self.chain { 1 } else { self.budget.min(MAX_SIBLINGS) }
    }
}

/// A node of the tree that the proposer has not looked beyond.
pub struct Opening {
    pub parent: Place,
    pub rank: usize,
    /// Of the whole run from the root.
    pub probability: f32,
}

#[derive(Default)]
pub struct Frontier {
    /// Likeliest first.
    pub openings: Vec<Opening>,
    /// The probability that a new node must beat to enter the tree.
    pub threshold: f32,
    /// The tokens that the tree should yield, by the proposer's own odds.
    pub expected_tokens: f32,
}

/// An offer that may become a node.
struct Candidate {
    /// The log-probability of the whole run, and of the run up to the parent.
    score: f32,
    parent_score: f32,
    parent: usize,
    place: Place,
    rank: usize,
}

impl Ord for Candidate {
    fn cmp(&self, other: &Self) -> Ordering {
        self.score.total_cmp(&other.score).then(other.parent.cmp(&self.parent))
    }
}

impl PartialOrd for Candidate {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Candidate {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Candidate {}

/// The best tree over what the proposer knows so far. Taking a node makes candidates of its next sibling and its
/// first child, since nothing else can be the next best.
pub fn grow(proposer: &dyn Proposer, anchor: u32, root: Place, shape: Shape) -> (Tree, Frontier) {
    let candidate = |parent, parent_score: f32, place, rank| {
        let &(_, score) = proposer.offers(place).get(rank)?;
        Some(Candidate { score: parent_score + score, parent_score, parent, place, rank })
    };
    let mut tree = Tree::new(anchor);
    let mut frontier = Frontier { expected_tokens: 1.0, threshold: shape.min_probability, openings: Vec::new() };
    let mut candidates: BinaryHeap<Candidate> = candidate(0, 0.0, root, 0).into_iter().collect();
    while tree.size() <= shape.budget {
        let Some(Candidate { score, parent_score, parent, place, rank }) = candidates.pop() else { break };
        let probability = score.exp();
        if probability < shape.min_probability {
            break;
        }
        let node = tree.push(parent, proposer.offers(place)[rank].0);
        frontier.expected_tokens += probability;
        if node == shape.budget {
            frontier.threshold = probability;
            break;
        }
        if !shape.chain {
            candidates.extend(candidate(parent, parent_score, place, rank + 1));
        }
        match proposer.follow(place, rank) {
            Some(next) => candidates.extend(candidate(node, score, next, 0)),
            None => frontier.openings.push(Opening { parent: place, rank, probability }),
        }
    }
    (tree, frontier)
}

#[cfg(test)]
mod tests {
    use anyhow::Result;
    use rand::{Rng, SeedableRng, rngs::StdRng};

    use super::*;
    use crate::draft::{Anchor, Offer};
    use crate::model::Devices;

    /// Offers that depend on the depth alone. A token is its rank.
    struct Table(Vec<Vec<Offer>>);

    impl Proposer for Table {
        fn reset(&mut self, _: &mut Devices) -> Result<()> {
            Ok(())
        }

        fn prefill(&mut self, _: &mut Devices, _: usize, _: &[u32]) -> Result<()> {
            Ok(())
        }

        fn begin(&mut self, _: &mut Devices, _: Anchor) -> Result<Place> {
            Ok(Place(0))
        }

        fn offers(&self, place: Place) -> &[Offer] {
            self.0.get(place.0).map_or(&[], Vec::as_slice)
        }

        fn follow(&self, place: Place, _: usize) -> Option<Place> {
            Some(Place(place.0 + 1))
        }

        fn commit(&mut self, _: &mut Devices, _: usize, _: &Tree, _: &[usize]) -> Result<()> {
            Ok(())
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
            for offers in &table.0 {
                level = level.iter().flat_map(|before| offers.iter().map(move |offer| before + offer.1)).collect();
                all.extend(&level);
            }
            all.sort_by(|left: &f32, right| right.total_cmp(left));
            all.truncate(budget);

            let shape = Shape { budget, chain: false, min_probability: 0.0, pass_cost: 0.0 };
            let (tree, _) = grow(&table, 9, Place(0), shape);
            let step = |node: &usize| table.0[tree.depth(*node) - 1][tree.tokens()[*node] as usize].1;
            let scores: Vec<f32> = (1..tree.size()).map(|node| tree.path(node)[1..].iter().map(step).sum()).collect();
            assert_eq!(scores, all);

            let (chain, _) = grow(&table, 9, Place(0), Shape { chain: true, ..shape });
            assert_eq!(chain.tokens()[1..], vec![0; budget.min(table.0.len())]);
            assert_eq!(chain.depth(chain.size() - 1), chain.size() - 1);
        }
    }
}
