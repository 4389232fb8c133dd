//! Learns how often lookup's guesses are right, by logistic regression on the length of the match and on what the
//! model draft thinks of the same token. Where the draft has not looked, the weights are separate ones.

use crate::draft::DraftTraits;
use crate::support::KalmanFilter;

const FEATURES: usize = 8;
pub type Features = [f64; FEATURES];

/// The weights to start from, and how far each may be off, in the order of [`features`].
const PRIOR: Features = [-1.3, 1.3, -0.3, 0.9, 0.8, -0.15, 1.0, -0.3];
const DEVIATION: Features = [0.7, 0.4, 0.7, 0.4, 0.25, 0.1, 0.3, 0.5];
/// The same beside a small language model. Unlike a block draft, it has read the guesses before the token, so its doubt
/// outweighs even a long match. These were fitted to SmolLM2's answers to other prompts than the built-in ones.
const PRIOR_BESIDE_SMALL_MODEL: Features = [-0.4, 1.0, 0.9, 0.1, 1.05, -0.06, 1.7, -2.0];
const DEVIATION_BESIDE_SMALL_MODEL: Features = [0.35, 0.2, 0.35, 0.2, 0.125, 0.05, 0.15, 0.25];
/// The share of what was learnt that each step forgets, since an answer copies in some stretches and not in others.
const FORGETTING: f64 = 1.0 / 200.0;

#[derive(Clone, Copy)]
pub struct Guess {
    pub token: u32,
    /// Of the longest match that it follows.
    pub length: usize,
    /// Its part of the votes that the guesses before it have left.
    pub share: f32,
}

/// `draft` is the model draft's probability of the token, given that lookup's earlier guesses here are wrong.
pub fn features(guess: &Guess, rank: usize, draft: Option<f32>) -> Features {
    let length = (guess.length as f32).ln();
    let (share, is_later) = (guess.share.ln(), f32::from(rank > 0));
    match draft.map(|chance| (chance / (1.0 - chance).max(1e-6)).ln().clamp(-6.0, 5.0)) {
        None => [1.0, length, 0.0, 0.0, 0.0, 0.0, share, is_later],
        Some(odds) => [0.0, 0.0, 1.0, length, odds, odds * length, 0.5 * share, 0.5 * is_later],
    }
    .map(f64::from)
}

pub struct Odds {
    prior: KalmanFilter<FEATURES>,
    filter: KalmanFilter<FEATURES>,
}

impl Default for Odds {
    fn default() -> Self {
        Self::beside(None)
    }
}

impl Odds {
    /// For lookup in one tree with this model draft.
    pub fn beside(draft: Option<DraftTraits>) -> Self {
        let prior = match draft.is_some_and(|draft| draft.reads_runs) {
            true => KalmanFilter::independent(PRIOR_BESIDE_SMALL_MODEL, DEVIATION_BESIDE_SMALL_MODEL),
            false => KalmanFilter::independent(PRIOR, DEVIATION),
        };
        Self { filter: prior.clone(), prior }
    }

    /// The probability that a guess is right, given that those before it are wrong. It is never quite one.
    pub fn chance(&self, features: &Features) -> f32 {
        self.filter.chance(features).min(0.998) as f32
    }

    pub fn observe(&mut self, features: &Features, is_right: bool) {
        self.filter.observe_outcome(features, self.filter.chance(features), is_right);
    }

    pub fn age(&mut self) {
        self.filter.forget(&self.prior, FORGETTING);
    }
}
