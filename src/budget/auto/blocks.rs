//! Chooses between a DFlash draft's own block and one twice as long.
//!
//! Tokens per step vary too much with the text to compare two means. But a step with the long block shows what that
//! added, namely the tokens beyond the short one, and every step shows whether the short block was used up.

/// The steps that each mean looks back over. Easy stretches of text are short, and the rest changes slowly.
const STRETCH: f64 = 12.0;
const HORIZON: f64 = 64.0;
/// What is expected at the start counts as so many steps.
const PRIOR_STEPS: f64 = 2.0;
/// A draft guesses a little worse with a block that it was not trained on. This share of a step's tokens stands for that
/// until a larger loss shows.
const HANDICAP: f64 = 0.015;

/// A mean in which older values weigh less.
#[derive(Clone, Copy)]
struct Mean {
    value: f64,
    weight: f64,
}

impl Mean {
    fn new(value: f64) -> Self {
        Self { value, weight: PRIOR_STEPS }
    }

    fn add(&mut self, value: f64, horizon: f64) {
        self.weight = (self.weight + 1.0).min(horizon);
        self.value += (value - self.value) / self.weight;
    }
}

/// What one drafted step showed.
pub struct BlockStep {
    pub is_long: bool,
    /// The nodes that were accepted, and how many of those beyond the short block only the draft had.
    pub accepted: usize,
    pub beyond: usize,
    /// The draft's first pass, in plain steps.
    pub cost: f64,
}

pub struct Blocks {
    /// The guesses in the short block.
    pub depth: usize,
    /// How often all of them were right, lately, and what the long block then added.
    used_up: Mean,
    beyond: Mean,
    /// For the short and the long block: the cost of the pass, and the accepted nodes within the short block's depth.
    costs: [Option<Mean>; 2],
    within: [Mean; 2],
}

impl Blocks {
    pub fn new(depth: usize) -> Self {
        let (used_up, beyond) = (Mean::new(0.0), Mean::new(depth as f64 / 2.0));
        Self { depth, used_up, beyond, costs: [None; 2], within: [Mean::new(depth as f64 / 2.0); 2] }
    }

    /// `rate` is the tokens that a plain step's time is worth. Until the long block is timed, it is taken to be free.
    pub fn prefers_long(&self, rate: f64) -> bool {
        let [short, long] = self.within;
        let extra_cost = self.costs[1].zip(self.costs[0]).map_or(0.0, |(long, short)| long.value - short.value);
        // The long block is used in the easier stretches, so a loss beyond two standard errors is its own doing.
        let error = 0.4 * self.depth as f64 * (short.weight.recip() + long.weight.recip()).sqrt();
        let loss = (short.value - long.value - 2.0 * error).max(HANDICAP * (1.0 + short.value));
        self.used_up.value * self.beyond.value > rate * extra_cost.max(0.0) + loss
    }

    pub fn learn(&mut self, BlockStep { is_long, accepted, beyond, cost }: BlockStep) {
        let (own, is_used_up) = (usize::from(is_long), accepted >= self.depth);
        self.used_up.add(f64::from(is_used_up), STRETCH);
        self.within[own].add(accepted.min(self.depth) as f64, HORIZON);
        // A stall must not throw the mean.
        let mean = self.costs[own].get_or_insert(Mean { value: cost, weight: 0.0 });
        mean.add(cost.min(1.5 * mean.value), STRETCH);
        if is_long && is_used_up {
            self.beyond.add(beyond as f64, STRETCH);
        } else if is_used_up {
            // What is known of the long block fades while it is not used, so that it gets another try.
            let fade = |mean: &mut Mean, towards: f64| mean.value += (towards - mean.value) / HORIZON;
            let ([short, long], [short_cost, long_cost]) = (&mut self.within, &mut self.costs);
            fade(&mut self.beyond, self.depth as f64 / 2.0);
            fade(long, short.value);
            long_cost.iter_mut().zip(short_cost).for_each(|(long, short)| fade(long, short.value));
        }
    }
}
