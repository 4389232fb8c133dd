//! Times the parts of a step on made-up trees. That leaves nonsense in the caches, so a prompt must come next.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::Decoder;
use super::auto::{Costs, Curve, LADDER, milliseconds};
use crate::draft::{Anchor, Frontier, FrontierNode, Proposer};
use crate::model::Devices;
use crate::tree::Tree;

/// The first measurement starts no pass after this, once it has two sizes.
const PATIENCE: Duration = Duration::from_millis(1200);
/// The first measurement does not go beyond a size that costs so many plain steps: the curve is straight by then.
const STEEP: f64 = 2.2;
const DRAFT_ROUNDS: usize = 3;

/// Times by number of rows.
#[derive(Default)]
pub struct Samples(BTreeMap<usize, Vec<f64>>);

impl Samples {
    /// There must be a sample of one row.
    pub fn curve(&self) -> Curve {
        Curve(self.0.iter().map(|(&rows, times)| (rows, typical(times))).collect())
    }

    fn add(&mut self, rows: usize, time: f64) {
        self.0.entry(rows).or_default().push(time);
    }
}

/// The median, or the lower of the middle two: whatever disturbs a pass makes it slower.
fn typical(times: &[f64]) -> f64 {
    let mut times = times.to_vec();
    times.sort_by(f64::total_cmp);
    times.get(times.len().saturating_sub(1) / 2).copied().unwrap_or_default()
}

/// The sizes that `auto` prices, for trees of at most `budget` nodes.
pub fn ladder_up_to(budget: usize) -> Vec<usize> {
    LADDER.into_iter().filter(|&rows| rows <= budget).chain([budget + 1]).collect()
}

impl Decoder<'_> {
    /// A short measurement, for trees of the decoder's shape.
    pub fn measure(&mut self) -> Result<Costs> {
        let [first_pass, further_pass] = self.time_draft()?;
        // A first pass pays for page faults and for a card's low clocks.
        self.time_step(1, 1, false)?;
        let (coarse, fine): (Vec<_>, Vec<_>) =
            ladder_up_to(self.shape.budget).into_iter().partition(|rows| rows.is_power_of_two());
        let (began, mut samples, mut widest) = (Instant::now(), Samples::default(), usize::MAX);
        for &rows in [&coarse, &coarse, &fine, &coarse, &fine].into_iter().flatten() {
            if samples.0.len() >= 2 && began.elapsed() > PATIENCE {
                break;
            }
            if rows <= widest {
                let time = self.time_step(1, rows, false)?;
                samples.add(rows, time);
                if rows >= 8 && time > STEEP * typical(&samples.0[&1]) {
                    widest = rows;
                } else if rows == widest {
                    widest = usize::MAX;
                }
            }
        }
        Ok(Costs { step: samples.curve(), first_pass, further_pass })
    }

    /// Times each size once, at a position up to which the caches are filled.
    pub fn time_steps(&mut self, start: usize, sizes: &[usize], chain: bool, samples: &mut Samples) -> Result<()> {
        for &rows in sizes {
            samples.add(rows, self.time_step(start, rows, chain)?);
        }
        Ok(())
    }

    fn time_step(&mut self, start: usize, rows: usize, chain: bool) -> Result<f64> {
        self.monitor.check()?;
        let mut tree = Tree::new(0);
        for node in 1..rows {
            // As in a draft's trees, a spine has side branches, which hang more often near the root.
            let parent = if chain || node < 4 { node - 1 } else { [node - 3, node / 4, node / 2][node % 3] };
            tree.push(parent, node as u32);
        }
        let began = Instant::now();
        self.target.evaluate(self.devices, start, &tree, 0, self.selection())?;
        self.target.commit(self.devices, start, &[0])?;
        self.devices.synchronize()?;
        Ok(milliseconds(began.elapsed()))
    }

    /// The first pass and a further one, after a prompt of one token.
    fn time_draft(&mut self) -> Result<[f64; 2]> {
        self.prefill(&[0])?;
        let anchor = self.anchor(1, 0);
        let Some(drafter) = &mut self.drafter else { return Ok([0.0; 2]) };
        let (began, mut times) = (Instant::now(), [Vec::new(), Vec::new()]);
        while times[0].len() < DRAFT_ROUNDS && (times[0].is_empty() || began.elapsed() < PATIENCE / 4) {
            self.monitor.check()?;
            let passes = time_passes(drafter.proposer, self.devices, anchor)?;
            times.iter_mut().zip(passes).for_each(|(times, time)| times.push(milliseconds(time)));
        }
        Ok(times.map(|times| typical(&times)))
    }
}

fn time_passes(proposer: &mut dyn Proposer, devices: &mut Devices, anchor: Anchor) -> Result<[Duration; 2]> {
    proposer.reset(devices)?;
    proposer.prefill(devices, 0, &[0])?;
    devices.synchronize()?;
    let began = Instant::now();
    let root = proposer.begin(devices, anchor)?;
    let first = began.elapsed();
    if proposer.pays_to_explore() && !proposer.candidates(root).is_empty() {
        let leaf = FrontierNode { node: 1, parent: root, rank: 0, probability: 1.0 };
        proposer.explore(devices, &Frontier { nodes: vec![leaf], threshold: 0.0 })?;
    }
    let further = began.elapsed() - first;
    proposer.commit(devices, anchor.start, &Tree::new(anchor.token), &[0])?;
    devices.synchronize()?;
    Ok([began.elapsed() - further, further])
}
