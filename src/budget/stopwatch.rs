//! Times the parts of a step on made-up trees. That leaves nonsense in the caches, so a prompt must come next.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::auto::{Costs, Curve, LADDER, milliseconds};
use crate::decode::{Decoder, Request};
use crate::draft::{Anchor, Frontier, FrontierNode, Proposer, Shape};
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

    pub fn add(&mut self, rows: usize, time: f64) {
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

/// A short measurement, for trees of that shape.
pub fn measure(decoder: &mut Decoder<'_>, shape: Shape, request: &Request) -> Result<Costs> {
    let [first_pass, further_pass] = time_draft(decoder, shape, request)?;
    // A first pass pays for page faults and for a card's low clocks.
    time_step(decoder, request, 1, 1, false)?;
    let (coarse, fine): (Vec<_>, Vec<_>) =
        ladder_up_to(shape.budget).into_iter().partition(|rows| rows.is_power_of_two());
    let (began, mut samples, mut widest) = (Instant::now(), Samples::default(), usize::MAX);
    for &rows in [&coarse, &coarse, &fine, &coarse, &fine].into_iter().flatten() {
        if samples.0.len() >= 2 && began.elapsed() > PATIENCE {
            break;
        }
        if rows <= widest {
            let time = time_step(decoder, request, 1, rows, false)?;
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

/// Verifies and commits a tree of so many rows, at a position up to which the caches are filled.
pub fn time_step(decoder: &mut Decoder<'_>, request: &Request, start: usize, rows: usize, chain: bool) -> Result<f64> {
    decoder.monitor.check()?;
    // Other tokens each time go to other experts, so the time includes those that a node adds, and their uploads.
    let vocabulary = decoder.target.vocabulary();
    let mut tokens =
        rand::seq::index::sample(&mut rand::rng(), vocabulary.max(rows), rows).into_iter().map(|token| token as u32);
    let mut tree = Tree::new(tokens.next().expect("there is a root"));
    for node in 1..rows {
        // As in a draft's trees, a spine has side branches, which hang more often near the root.
        let parent = if chain || node < 4 { node - 1 } else { [node - 3, node / 4, node / 2][node % 3] };
        tree.push(parent, tokens.next().expect("the sample has a token for each node"));
    }
    let began = Instant::now();
    decoder.target.evaluate(decoder.devices, start, &tree, 0, request.selection(), None)?;
    decoder.target.commit(decoder.devices, start, &[0])?;
    decoder.devices.synchronize()?;
    Ok(milliseconds(began.elapsed()))
}

/// The first pass and a further one, after a prompt of one token.
fn time_draft(decoder: &mut Decoder<'_>, shape: Shape, request: &Request) -> Result<[f64; 2]> {
    decoder.reset()?;
    decoder.target.prefill(decoder.devices, 0, &[0])?;
    let anchor = Anchor { token: 0, start: 1, rule: request.draft_rule(), shape, long_block: false };
    let Some(proposer) = decoder.proposer.as_deref_mut() else { return Ok([0.0; 2]) };
    let (began, mut times) = (Instant::now(), [Vec::new(), Vec::new()]);
    while times[0].len() < DRAFT_ROUNDS && (times[0].is_empty() || began.elapsed() < PATIENCE / 4) {
        decoder.monitor.check()?;
        let passes = time_passes(proposer, decoder.devices, anchor)?;
        times.iter_mut().zip(passes).for_each(|(times, time)| times.push(milliseconds(time)));
    }
    Ok(times.map(|times| typical(&times)))
}

fn time_passes(proposer: &mut dyn Proposer, devices: &mut Devices, anchor: Anchor) -> Result<[Duration; 2]> {
    proposer.reset(devices)?;
    proposer.prefill(devices, 0, &[0])?;
    devices.synchronize()?;
    let began = Instant::now();
    let root = proposer.begin(devices, anchor)?;
    let first = began.elapsed();
    if let Some(&(token, _)) = proposer.candidates(root).first().filter(|_| proposer.pays_to_explore()) {
        let leaf = FrontierNode { node: 1, parent: root, token, probability: 1.0, run: Vec::new() };
        proposer.explore(devices, &Frontier { nodes: vec![leaf], threshold: 0.0 })?;
    }
    let further = began.elapsed() - first;
    proposer.commit(devices, anchor.start, &Tree::new(anchor.token), &[0])?;
    devices.synchronize()?;
    Ok([began.elapsed() - further, further])
}
