//! A Kalman filter: a Gaussian estimate of a few numbers, updated from weighted sums of them.

use std::array::from_fn;

#[derive(Clone)]
pub struct KalmanFilter<const N: usize> {
    pub mean: [f64; N],
    pub covariance: [[f64; N]; N],
}

impl<const N: usize> KalmanFilter<N> {
    pub fn new(mean: [f64; N], covariance: impl Fn(usize, usize) -> f64) -> Self {
        Self { mean, covariance: from_fn(|row| from_fn(|column| covariance(row, column))) }
    }

    /// Numbers that are unrelated, each with its standard deviation.
    pub fn independent(mean: [f64; N], deviations: [f64; N]) -> Self {
        Self::new(mean, |row, column| if row == column { deviations[row].powi(2) } else { 0.0 })
    }

    pub fn predict(&self, weights: &[f64; N]) -> f64 {
        dot(&self.mean, weights)
    }

    /// Takes in an observation of one weighted sum. `slope` is that of its log-likelihood at the prediction, and
    /// `precision` the curvature there. The step of the mean is taken as if the curvature were `damping`.
    pub fn observe(&mut self, weights: &[f64; N], slope: f64, precision: f64, damping: f64) {
        // The covariance is symmetric, and a sum of its rows vectorises where a dot product with each does not.
        let mut spread = [0.0; N];
        for (row, weight) in self.covariance.iter().zip(weights) {
            spread.iter_mut().zip(row).for_each(|(sum, cell)| *sum += weight * cell);
        }
        let variance = dot(&spread, weights);
        let (step, narrowing) = (slope / (1.0 + damping * variance), precision / (1.0 + precision * variance));
        for ((mean, row), own) in self.mean.iter_mut().zip(&mut self.covariance).zip(spread) {
            *mean += step * own;
            row.iter_mut().zip(spread).for_each(|(cell, other)| *cell -= narrowing * (own * other));
        }
    }

    /// Takes the numbers as the weights of a logistic regression, and gives the probability of an event.
    pub fn chance(&self, features: &[f64; N]) -> f64 {
        (1.0 + (-self.predict(features) as f32).exp()).recip().into()
    }

    /// Takes in whether an event happened, which had that [`chance`](Self::chance).
    pub fn observe_outcome(&mut self, features: &[f64; N], chance: f64, happened: bool) {
        let (error, precision) = (f64::from(happened) - chance, chance * (1.0 - chance));
        // Far out on the logistic curve it is flat, and Newton's step from there would overshoot.
        self.observe(features, error, precision, precision.max(0.25 * error.abs()));
    }

    /// Moves by `share` towards a prior, since what was learnt goes stale.
    pub fn forget(&mut self, prior: &Self, share: f64) {
        blend(&mut self.mean, &prior.mean, 1.0 - share);
        blend(self.covariance.as_flattened_mut(), prior.covariance.as_flattened(), (1.0 - share).powi(2));
    }
}

fn blend(own: &mut [f64], prior: &[f64], kept: f64) {
    own.iter_mut().zip(prior).for_each(|(own, prior)| *own = prior + kept * (*own - prior));
}

fn dot(left: &[f64], right: &[f64]) -> f64 {
    left.iter().zip(right).map(|(left, right)| left * right).sum()
}
