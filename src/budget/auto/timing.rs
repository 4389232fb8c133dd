//! Follows the costs as they change with the context, the clocks and the machine's other work.
//!
//! The logarithms of the ladder's costs are estimated by one Kalman filter. Their common level moves freely and their shape slowly, so a
//! slow spell is not blamed on the size that was in use.

use std::array::from_fn;
use std::time::Duration;

use super::costs::{Costs, LADDER};
use crate::decode::DraftCost;
use crate::support::KalmanFilter;

pub const RUNGS: usize = LADDER.len();

/// The share of what was learnt about the shape that each step forgets.
const FORGETTING: f64 = 1.0 / 2000.0;
/// At this context, attention has changed the shape as much as it ever will.
const LONG_CONTEXT: f64 = 8192.0;
/// A size that is seldom used is taken to be cheaper by so many standard deviations, so that it gets tried.
const OPTIMISM: f64 = 0.35;
/// How far the level wanders in a step, as a share of the noise.
const DRIFT: f64 = 0.04;
/// Bounds on the variance of one step's logarithm.
const NOISE: (f64, f64) = (0.01 * 0.01, 0.3 * 0.3);

pub fn rung(rows: usize) -> usize {
    LADDER.partition_point(|&rung| rung < rows).min(RUNGS - 1)
}

/// The costs of steps that have about one number of runs. Each run brings costs of its own, whatever its tree.
pub struct Timing {
    /// The rung of a plain step, which has one row for each run.
    plain: usize,
    prior: KalmanFilter<RUNGS>,
    filter: KalmanFilter<RUNGS>,
    /// The context that the prior is for.
    context: usize,
    noise: f64,
    /// The rung last observed, and whether each one's last step was far too slow.
    latest: usize,
    was_slow: [bool; RUNGS],
    /// The draft's passes, in plain steps.
    first_pass: Follower,
    further_pass: Follower,
}

impl Timing {
    pub fn new(costs: &Costs, runs: usize) -> Self {
        let prior = prior(plausible(costs).map(f64::ln), 0);
        let alone = prior.mean[0].exp();
        let [first_pass, further_pass] = [costs.first_pass, costs.further_pass].map(|time| Follower::new(time / alone));
        Self {
            plain: rung(runs),
            filter: prior.clone(),
            prior,
            context: 0,
            noise: 0.1 * 0.1,
            latest: rung(runs),
            was_slow: [false; RUNGS],
            first_pass,
            further_pass,
        }
    }

    /// The next step is at this position.
    pub fn move_to(&mut self, context: usize) {
        let distance = context.abs_diff(self.context);
        if distance >= 256 {
            (self.prior, self.context) = (prior(self.prior.mean, context), context);
            self.filter.forget(&self.prior, (distance as f64 / LONG_CONTEXT.max(context as f64)).min(1.0));
        }
    }

    /// The cost of a pass of so many rows, in plain steps.
    pub fn expected(&self, rows: usize) -> f64 {
        (self.filter.mean[rung(rows)] - self.filter.mean[self.plain]).exp()
    }

    /// The cost of each rung, with the benefit of the doubt. No size costs more than a larger one.
    pub fn optimistic_costs(&self) -> [f32; RUNGS] {
        let mean = &self.filter.mean;
        rising(from_fn(|rung| mean[rung] - mean[self.plain] - OPTIMISM * self.deviation(rung)))
            .map(|cost| (cost as f32).exp())
    }

    /// How unsure the cost of a plain step is, as a standard deviation of its logarithm.
    pub fn plain_deviation(&self) -> f64 {
        self.deviation(self.plain)
    }

    /// The standard deviation of the logarithm of a rung's cost over that of the latest.
    fn deviation(&self, rung: usize) -> f64 {
        let (covariance, latest) = (&self.filter.covariance, self.latest);
        (covariance[rung][rung] + covariance[latest][latest] - 2.0 * covariance[rung][latest]).max(0.0).sqrt()
    }

    /// Learns from a step in which the target took that time for so many rows. Returns what such a step costs, in plain steps.
    pub fn observe(&mut self, rows: usize, time: Duration, draft: Option<&DraftCost>) -> f64 {
        self.observe_target(rows, time);
        let Some(DraftCost { first, further, passes, .. }) = draft else { return self.expected(rows) };
        self.first_pass.add(self.in_plain_steps(*first));
        let passes: f64 = passes.iter().map(|&rows| self.expected(rows)).sum();
        if passes > 0.0 {
            self.further_pass.add(self.in_plain_steps(*further) / passes);
        }
        let [first_pass, further_pass] = self.passes();
        self.expected(rows) + first_pass + passes * further_pass
    }

    fn observe_target(&mut self, rows: usize, time: Duration) {
        let rung = rung(rows);
        self.filter.forget(&self.prior, FORGETTING);
        let error = milliseconds(time).ln() - self.filter.mean[rung];
        let (squared, usual) = (error * error, self.filter.covariance[rung][rung] + self.noise);
        let is_outlier = squared > 9.0 * usual;
        let was_slow = std::mem::replace(&mut self.was_slow[rung], is_outlier && error > 0.0);
        self.noise = (self.noise + 0.05 * ((0.7 * squared).min(9.0 * self.noise) - self.noise)).clamp(NOISE.0, NOISE.1);
        // A single slow step is taken for a stall of the machine, and ignored.
        if self.was_slow[rung] && !was_slow {
            return;
        }
        // Any other outlier says that the machine has changed its pace, and little about this size.
        let drift = DRIFT * self.noise + if is_outlier { 0.5 * squared } else { 0.0 };
        self.filter.covariance.as_flattened_mut().iter_mut().for_each(|cell| *cell += drift);
        let precision = self.noise.recip();
        self.filter.observe(&from_fn(|other| f64::from(other == rung)), error * precision, precision, precision);
        self.latest = rung;
    }

    /// The draft's first pass and a further one, in plain steps. The first does all that the other does, and is always
    /// timed. Without that bound, a further pass that once seemed too dear would never be made, and so never timed.
    pub fn passes(&self) -> [f64; 2] {
        [self.first_pass.mean, self.further_pass.mean.min(self.first_pass.mean)]
    }

    /// What the draft takes for a backlog of so many tokens, in plain steps.
    pub fn catching_up(&self, tokens: usize) -> f64 {
        let rows = LADDER[RUNGS - 1];
        self.first_pass.mean * self.expected(rows) * tokens as f64 / rows as f64
    }

    pub fn in_plain_steps(&self, time: Duration) -> f64 {
        milliseconds(time) / self.filter.mean[self.plain].exp()
    }
}

/// The measured costs, without what can only have been a stall: a size that costs more than a larger one, or much more
/// for each row than a smaller one. It would never be tried, and so never corrected.
fn plausible(costs: &Costs) -> [f64; RUNGS] {
    let mut costs = LADDER.map(|rows| costs.step.at(rows));
    for rung in 1..RUNGS {
        costs[rung] = costs[rung].min(1.1 * costs[rung - 1] * LADDER[rung] as f64 / LADDER[rung - 1] as f64);
    }
    rising(costs)
}

fn rising(mut costs: [f64; RUNGS]) -> [f64; RUNGS] {
    for rung in (1..RUNGS).rev() {
        costs[rung - 1] = costs[rung - 1].min(costs[rung]);
    }
    costs
}

/// The result is never zero, so that it has a logarithm.
pub fn milliseconds(time: Duration) -> f64 {
    time.as_nanos().max(1) as f64 / 1e6
}

/// A running mean that soon leaves its start behind, and that one stall cannot throw.
struct Follower {
    mean: f64,
    weight: f64,
}

impl Follower {
    fn new(mean: f64) -> Self {
        Self { mean, weight: 1.0 }
    }

    fn add(&mut self, sample: f64) {
        self.weight = (self.weight + 1.0).min(8.0);
        self.mean += (sample.min(2.0 * self.mean + 0.01) - self.mean) / self.weight;
    }
}

/// A measurement may be off in its level, its slope, from any size on, and at one size.
fn prior(mean: [f64; RUNGS], context: usize) -> KalmanFilter<RUNGS> {
    let slope = 0.08 + 0.2 * (context as f64 / LONG_CONTEXT).min(1.0);
    let sizes = LADDER.map(|rows| (rows as f64).ln());
    KalmanFilter::new(mean, |row, column| {
        let (left, right) = (sizes[row], sizes[column]);
        0.5 * 0.5 + slope * slope * (left * right + left.min(right)) + 0.02 * 0.02 * f64::from(row == column)
    })
}
