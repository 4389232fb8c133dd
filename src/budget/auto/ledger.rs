//! What drafted steps have yielded and cost lately, and so whether to draft at all. Tokens are for each run, and costs
//! are in plain steps.

use serde::{Deserialize, Serialize};

/// The steps that a mean looks back over.
const HORIZON: f64 = 48.0;
/// What is expected at the start counts as so many steps.
const PRIOR_STEPS: f64 = 3.0;
/// The share of the time that may be lost on probes.
const ALLOWANCE: f64 = 0.008;
const LONGEST_BACK_OFF: f64 = 512.0;

/// The mean of a drafted step.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Yield {
    pub tokens: f64,
    pub plain_steps: f64,
}

impl Yield {
    pub const HOPED_FOR: Self = Self { tokens: 1.9, plain_steps: 1.4 };
}

/// Sums over the drafted steps, in which older ones weigh less.
pub struct Ledger {
    weight: f64,
    squared_weight: f64,
    tokens: f64,
    cost: f64,
    squared_gain: f64,
}

impl Ledger {
    pub fn new(Yield { tokens, plain_steps }: Yield) -> Self {
        let squared_gain = (tokens - plain_steps).powi(2) + 0.25;
        let [weight, tokens, cost, squared_gain] =
            [1.0, tokens, plain_steps, squared_gain].map(|mean| PRIOR_STEPS * mean);
        Self { weight, squared_weight: weight, tokens, cost, squared_gain }
    }

    /// `rested` plain steps came before this one.
    pub fn record(&mut self, tokens: f64, cost: f64, rested: usize) {
        // One probe must not outweigh all that came before it.
        let kept = (-((rested + 1) as f64) / HORIZON).exp().max(0.8);
        self.weight = kept * self.weight + 1.0;
        self.squared_weight = kept * kept * self.squared_weight + 1.0;
        self.tokens = kept * self.tokens + tokens;
        self.cost = kept * self.cost + cost;
        self.squared_gain = kept * self.squared_gain + (tokens - cost).powi(2);
    }

    /// The tokens that a plain step's time is worth.
    pub fn rate(&self) -> f64 {
        (self.tokens / self.cost).max(1.0)
    }

    /// The plain steps that may be spent on waking the draft after so many have been `rested`. Nobody knows how long the answers
    /// will go on, so that is what the rest has forgone by now. One step is always allowed, as a backlog only grows.
    pub fn credit(&self, rested: usize) -> f64 {
        1.0 + rested as f64 * (1.0 - self.rate().recip()).max(ALLOWANCE)
    }

    /// The plain steps to take before the next probe: none unless drafting loses by more than its standard error. A probe
    /// costs `overhead` beside its own step.
    pub fn back_off(&self, overhead: f64) -> usize {
        let gain = (self.tokens - self.cost) / self.weight;
        let variance = (self.squared_gain / self.weight - gain * gain).max(0.0);
        let loss = -gain - (variance * self.squared_weight).sqrt() / self.weight;
        if loss < ALLOWANCE { 0 } else { ((loss + overhead) / ALLOWANCE).min(LONGEST_BACK_OFF) as usize }
    }
}
