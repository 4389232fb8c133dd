//! One step's choices. Time is priced in the tokens that it yields on average, and a node or a pass of the draft is
//! bought if it should bring more than its price. That is what makes the most tokens a second over many steps; the best
//! ratio of each step alone would not.

use super::calibration::Calibration;
use super::costs::LADDER;
use super::timing::{RUNGS, rung};
use crate::draft::{Forest, SiblingRank, TreePolicy};

/// Even a free row is not worth the building of a node less likely than this, in trees of up to 64 rows.
const LEAST_PROBABILITY: f32 = 0.003;
/// What the draft's view of one of lookup's guesses is worth, as a share of the token.
const SECOND_OPINION: f32 = 0.15;
/// From this length of lookup's match on, the text is being copied.
const COPY_LENGTH: usize = 10;

/// What a node is worth, in tokens. One that is accepted tends to lie in an easy stretch, and more so if it was
/// likely, and the next step would cover that faster than the average too. The factors were fitted to real drafts.
fn worth(probability: f32) -> f32 {
    probability * (0.9 - 0.1 * probability)
}

pub struct Prices<'a> {
    /// By tree.
    pub(super) calibrations: Vec<&'a Calibration>,
    /// The price of the target's pass, and of a further pass of the draft, at each rung.
    pub(super) steps: [f32; RUNGS],
    pub(super) passes: [f32; RUNGS],
    /// What a token is worth where the text is being copied. A later step would gain it at the speed of copying.
    pub(super) copied_token_worth: f32,
    /// The rows that the pass has without any of these nodes, and the fewest and most nodes.
    pub(super) other_rows: usize,
    pub(super) least: usize,
    pub(super) most: usize,
}

impl Prices<'_> {
    /// Wider trees are for steps so slow that building a node costs next to nothing.
    fn least_probability(&self) -> f32 {
        LEAST_PROBABILITY * (64.0 / (self.most / self.calibrations.len() + 1) as f32).min(1.0).powi(2)
    }
}

impl TreePolicy for Prices<'_> {
    fn score(&self, tree: usize, rank: SiblingRank, score: f32) -> f32 {
        self.calibrations[tree].score(rank, score)
    }

    /// The lowest price of a row, on the way to any larger rung. Later nodes are no likelier than this one.
    fn price(&self, nodes: usize) -> f32 {
        if nodes < self.least {
            return 0.0;
        }
        if nodes >= self.most {
            return f32::INFINITY;
        }
        let (rows, most_rows) = (self.other_rows + nodes, self.other_rows + self.most);
        let own = rung(rows);
        if rows < LADDER[own] {
            return self.least_probability();
        }
        let larger = LADDER.iter().zip(self.steps).take(rung(most_rows) + 1).skip(own + 1);
        let each = larger.map(|(&end, price)| (price - self.steps[own]) / (end.min(most_rows) - rows) as f32);
        each.fold(f32::INFINITY, f32::min).max(self.least_probability())
    }

    /// The number of nodes whose tokens exceed their price by most. Cost is a staircase, so every number is tried.
    fn best_size(&self, forest: &Forest) -> usize {
        let (mut tokens, mut best) = (0.0, (0, -self.steps[rung(self.other_rows)]));
        for (nodes, &(tree, node)) in (1..).zip(&forest.order) {
            let (probability, expansion) =
                (forest.trees[tree].probabilities[node], &forest.trees[tree].expansions[node]);
            let is_copied = expansion.match_length() >= COPY_LENGTH;
            tokens += if is_copied { self.copied_token_worth * probability } else { worth(probability) };
            let profit = tokens - self.steps[rung(self.other_rows + nodes)];
            if profit > best.1 || nodes <= self.least {
                best = (nodes, profit);
            }
        }
        best.0
    }

    /// Deeper passes bring less than this one, so the choice need not look beyond it.
    fn narrow_frontier(&self, forest: &mut Forest) {
        let nodes = self.best_size(forest);
        // A new node takes a new row, or the place of the least likely.
        let least_likely =
            forest.order[..nodes].last().map_or(1.0, |&(tree, node)| forest.trees[tree].probabilities[node]);
        let price = self.price(nodes).min(least_likely);
        let frontiers = forest.trees.iter().enumerate();
        let mut leaves =
            Vec::from_iter(frontiers.flat_map(|(tree, own)| own.frontier.nodes.iter().map(move |leaf| (tree, leaf))));
        leaves.sort_by(|left, right| right.1.probability.total_cmp(&left.1.probability));
        let (mut tokens, mut rows, mut best) = (0.0, 0, (0, 0.0));
        for (count, &(tree, leaf)) in (1..).zip(&leaves) {
            rows += leaf.rows();
            if rows > self.most + forest.trees.len() {
                break;
            }
            let samples = &self.calibrations[tree].recent;
            tokens += SECOND_OPINION * leaf.run.iter().map(|(_, probability)| probability).sum::<f32>();
            let gains = samples.as_flattened().iter().map(|chance| (worth(leaf.probability * chance) - price).max(0.0));
            tokens += gains.sum::<f32>() / samples.len() as f32;
            let profit = tokens - self.passes[rung(rows)];
            if profit > best.1 {
                best = (count, profit);
            }
        }
        let mut counts = vec![0; forest.trees.len()];
        leaves[..best.0].iter().for_each(|&(tree, _)| counts[tree] += 1);
        for (growth, count) in forest.trees.iter_mut().zip(counts) {
            growth.frontier.nodes.truncate(count);
            growth.frontier.threshold = 0.0;
        }
    }
}
