//! What the parts of a step were measured to cost, in milliseconds.

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

/// The rows, roots included, at which `auto` prices a pass. A size between two costs as much as the larger, as it does
/// on a GPU, whose graphs serve multiples of eight.
pub const LADDER: [usize; 18] = [1, 2, 3, 4, 5, 6, 8, 12, 16, 24, 32, 40, 48, 64, 96, 128, 192, 256];

/// From a nanosecond to a day.
const PLAUSIBLE_MS: std::ops::RangeInclusive<f64> = 1e-6..=1e8;

/// The time to verify and commit a tree, at some numbers of rows, in order and starting with one.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Curve(pub Vec<(usize, f64)>);

impl Curve {
    /// Between the points it is straight. Beyond them it keeps the slope of their upper half.
    pub fn at(&self, rows: usize) -> f64 {
        let (points, last) = (&self.0, self.0[self.0.len() - 1]);
        let (from, to) = match points.iter().position(|point| point.0 >= rows) {
            Some(0) => return points[0].1,
            Some(above) => (points[above - 1], points[above]),
            None => match points.iter().rfind(|point| 2 * point.0 <= last.0) {
                Some(&half) => (half, last),
                None => return last.1,
            },
        };
        let along = (rows - from.0) as f64 / (to.0 - from.0) as f64;
        (from.1 + along * (to.1 - from.1)).max(from.1.min(to.1))
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Costs {
    #[serde(rename = "step_ms")]
    pub step: Curve,
    /// The draft's first pass of a step, with its taking in of the last step's tokens.
    #[serde(rename = "first_pass_ms")]
    pub first_pass: f64,
    /// A later pass of one row, if the draft looks deeper pass by pass.
    #[serde(rename = "further_pass_ms")]
    pub further_pass: f64,
}

impl Costs {
    /// For when nothing could be measured. Only the ratios count, and the run corrects them.
    pub fn assumed(on_gpu: bool) -> Self {
        let widest = if on_gpu { 2.0 } else { 8.0 };
        Self { step: Curve(vec![(1, 10.0), (64, 10.0 * widest)]), first_pass: 1.5, further_pass: 1.5 }
    }

    /// Costs that come from a file must pass this.
    pub fn check(&self) -> Result<()> {
        let points = &self.step.0;
        ensure!(points.first().is_some_and(|first| first.0 == 1), "step_ms does not start with one row");
        ensure!(points.is_sorted_by(|left, right| left.0 < right.0), "the rows of step_ms are out of order");
        ensure!(points[points.len() - 1].0 <= crate::tree::MAX_NODES, "step_ms has more rows than a tree can");
        let passes = [self.first_pass, self.further_pass].into_iter().filter(|&time| time != 0.0);
        for time in points.iter().map(|point| point.1).chain(passes) {
            ensure!(PLAUSIBLE_MS.contains(&time), "nothing takes {time:?} ms");
        }
        Ok(())
    }
}
