//! One step's choices. Time is priced in the tokens that it yields on average, and a node or a pass of the draft is
//! bought if it should bring more than its price. That is what makes the most tokens a second over many steps; the best
//! ratio of each step alone would not.

use super::calibration::Calibration;
use super::costs::LADDER;
use super::timing::{RUNGS, rung};
use crate::draft::{Growth, Judge, Proposer, Standing};

/// Even a free row is not worth the building of a node less likely than this.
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
    pub(super) calibration: &'a Calibration,
    /// Of the target's pass, and of a further pass of the draft, at each rung.
    pub(super) steps: [f32; RUNGS],
    pub(super) passes: [f32; RUNGS],
    /// What a token is worth where the text is being copied. A later step would gain it at the speed of copying.
    pub(super) copied_token_worth: f32,
    /// The fewest and most nodes, root excluded.
    pub(super) least: usize,
    pub(super) most: usize,
}

impl Judge for Prices<'_> {
    fn score(&self, standing: Standing, score: f32) -> f32 {
        self.calibration.score(standing, score)
    }

    /// The lowest price of a row, on the way to any larger rung. Later nodes are no likelier than this one.
    fn price(&self, nodes: usize) -> f32 {
        if nodes < self.least {
            return 0.0;
        }
        if nodes >= self.most {
            return f32::INFINITY;
        }
        let (rows, own) = (nodes + 1, rung(nodes + 1));
        if rows < LADDER[own] {
            return LEAST_PROBABILITY;
        }
        let larger = LADDER.iter().zip(self.steps).take(rung(self.most + 1) + 1).skip(own + 1);
        let each = larger.map(|(&end, price)| (price - self.steps[own]) / (end.min(self.most + 1) - rows) as f32);
        each.fold(f32::INFINITY, f32::min).max(LEAST_PROBABILITY)
    }

    /// The number of nodes, root included, whose tokens exceed their price by most.
    fn best_size(&self, growth: &Growth) -> usize {
        let (mut tokens, mut best) = (0.0, (1, f32::MIN));
        for (size, (&probability, node)) in (1..).zip(growth.probabilities.iter().zip(&growth.expansions)) {
            let is_copied = node.match_length() >= COPY_LENGTH;
            tokens += if is_copied { self.copied_token_worth * probability } else { worth(probability) };
            let profit = tokens - self.steps[rung(size)];
            if profit > best.1 || size <= self.least + 1 {
                best = (size, profit);
            }
        }
        best.0
    }

    /// Leaves only the frontier nodes that are worth a pass of the draft. Deeper passes bring less than this one, so it need
    /// not look beyond it.
    fn narrow_frontier(&self, growth: &mut Growth, proposer: &dyn Proposer) {
        let nodes = self.best_size(growth) - 1;
        // A new node takes a new row, or the slot of the least likely.
        let price = self.price(nodes).min(growth.probabilities[nodes]);
        let (frontier, samples) = (&mut growth.frontier, &self.calibration.recent);
        frontier.threshold = 0.0;
        frontier.nodes.retain(|leaf| proposer.can_explore(leaf));
        let (mut tokens, mut best) = (0.0, (0, 0.0));
        let mut rows = 0;
        for (count, leaf) in (1..).zip(&frontier.nodes) {
            rows += leaf.rows();
            if rows > self.most + 1 {
                break;
            }
            tokens += SECOND_OPINION * leaf.run.iter().map(|(_, probability)| probability).sum::<f32>();
            let gains = samples.as_flattened().iter().map(|chance| (worth(leaf.probability * chance) - price).max(0.0));
            tokens += gains.sum::<f32>() / samples.len() as f32;
            let profit = tokens - self.passes[rung(rows)];
            if profit > best.1 {
                best = (count, profit);
            }
        }
        frontier.nodes.truncate(best.0);
    }
}
