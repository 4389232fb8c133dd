//! Learns how a draft's probabilities predict acceptance.
//!
//! Siblings are judged in turn: given that the candidates before it were wrong, a candidate is right with odds that follow
//! from the draft's own odds, its rank and its depth by logistic regression. So siblings never add up to more than one.
//! Every node that the target reaches teaches about all of its candidates, whether they were in the tree or not.

use std::sync::LazyLock;

use crate::draft::{Candidate, SiblingRank};
use crate::support::KalmanFilter;

pub const FEATURES: usize = 6;
pub type Coefficients = [f64; FEATURES];

/// Takes the draft at its word.
pub const FACE_VALUE: Coefficients = [0.0, 1.0, 0.0, 0.0, 0.0, 0.0];
/// How far each weight may be off, as a standard deviation.
const DEVIATION: Coefficients = [1.0, 0.3, 0.3, 0.8, 0.4, 0.4];
/// The share of what was learnt that each drafted step forgets.
const FORGETTING: f64 = 1.0 / 1000.0;
/// Candidates beyond this rank teach too little for their time.
pub const RANKS_STUDIED: usize = 8;
const RECENT: usize = 16;

pub struct Calibration {
    prior: KalmanFilter<FEATURES>,
    filter: KalmanFilter<FEATURES>,
    /// The probabilities of the best two candidates at the latest draft nodes: a sample of what looking deeper may find.
    pub recent: [[f32; 2]; RECENT],
    oldest: usize,
}

impl Calibration {
    pub fn new(weights: Coefficients) -> Self {
        let prior = KalmanFilter::independent(weights, DEVIATION);
        // Evenly from 0.3 to 1, but shuffled, since they are replaced in order.
        let best = |index: usize| 1.0 - 0.7 * (index * 7 % RECENT) as f32 / RECENT as f32;
        let recent = std::array::from_fn(|index| [best(index), 0.3 * (1.0 - best(index))]);
        Self { filter: prior.clone(), prior, recent, oldest: 0 }
    }

    pub fn weights(&self) -> Coefficients {
        self.filter.mean
    }

    /// The log-probability that the target takes this candidate, once it has reached the parent.
    pub fn score(&self, sibling: SiblingRank, score: f32) -> f32 {
        unconditional(sibling, self.filter.chance(&features(sibling, score)))
    }

    pub fn age(&mut self) {
        self.filter.forget(&self.prior, FORGETTING);
    }

    /// The target chose `token` where these were proposed for that depth.
    pub fn observe(&mut self, depth: usize, candidates: &[Candidate], token: u32) {
        let (mut sibling, mut settled, mut best) = (SiblingRank::first(depth), false, [0.0; 2]);
        for &(proposed, score) in candidates.iter().take(RANKS_STUDIED) {
            let features = features(sibling, score);
            let chance = self.filter.chance(&features);
            if !settled {
                settled = proposed == token;
                self.filter.observe_outcome(&features, chance, settled);
            }
            let judged = unconditional(sibling, chance);
            match best.get_mut(sibling.rank) {
                Some(slot) => *slot = judged.exp(),
                None if settled => break,
                None => {}
            }
            sibling = sibling.next(score, judged);
        }
        if !candidates.is_empty() {
            self.recent[self.oldest] = best;
            self.oldest = (self.oldest + 1) % RECENT;
        }
    }
}

/// The logarithm of a count, or of one if that is larger. It is looked up, since a step of a small model on a GPU is short enough for this to show.
fn logarithm(count: usize) -> f32 {
    static TABLE: LazyLock<[f32; 64]> = LazyLock::new(|| std::array::from_fn(|count| (count.max(1) as f32).ln()));
    TABLE[count.min(63)]
}

fn unconditional(sibling: SiblingRank, chance: f64) -> f32 {
    (chance as f32 * (1.0 - sibling.judged)).max(f32::MIN_POSITIVE).ln()
}

fn features(SiblingRank { depth, rank, claimed, .. }: SiblingRank, score: f32) -> Coefficients {
    let own = score.exp();
    // Where the draft has next to nothing left to give, what it says of the rest is rounding.
    let odds = (own / (1.0 - claimed - own).max(1e-6)).ln().clamp(-9.0, 5.0);
    let later = f32::from(rank > 0);
    [1.0, odds, odds.max(0.0), later, logarithm(rank), logarithm(depth)].map(f64::from)
}
