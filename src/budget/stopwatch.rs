//! Times the parts of a step on made-up trees. That leaves nonsense in the first slot and pages, so nothing may hold those.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::auto::{Costs, Curve, LADDER, milliseconds};
use crate::backend::{Commit, Pass, Place, Rows};
use crate::decode::{Decoder, Request};
use crate::draft::{Anchor, DraftModel, DraftState, Frontier, FrontierNode, Kept, Shape};
use crate::model::{Chunk, Devices};
use crate::tree::Tree;

/// The first measurement starts no pass after this, once it has two sizes.
const PATIENCE: Duration = Duration::from_millis(1200);
/// Larger budgets are for streamed weights, where any step is slow. Their measurement may take so many plain steps.
const USUAL_BUDGET: usize = 63;
const PATIENCE_IN_STEPS: u32 = 12;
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
pub fn measure(decoder: &mut Decoder, shape: Shape, request: &Request) -> Result<Costs> {
    let [first_pass, further_pass] = time_draft(decoder, shape, request)?;
    // A first pass pays for page faults and for a card's low clocks.
    let plain = Duration::from_secs_f64(time_step(decoder, request, 1, 1, false)? / 1e3);
    let patience = if shape.budget > USUAL_BUDGET { PATIENCE.max(PATIENCE_IN_STEPS * plain) } else { PATIENCE };
    let (coarse, fine): (Vec<_>, Vec<_>) =
        ladder_up_to(shape.budget).into_iter().partition(|rows| rows.is_power_of_two());
    let (began, mut samples, mut widest) = (Instant::now(), Samples::default(), usize::MAX);
    for &rows in [&coarse, &coarse, &fine, &coarse, &fine].into_iter().flatten() {
        if samples.0.len() >= 2 && began.elapsed() > patience {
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
pub fn time_step(decoder: &mut Decoder, request: &Request, start: usize, rows: usize, chain: bool) -> Result<f64> {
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
    let pass = Pass { selection: request.selection(), ..Pass::new(start, Rows::Nodes { tree: &tree, first: 0 }) };
    decoder.target.evaluate(&mut decoder.devices, &[pass])?;
    decoder.target.commit(&mut decoder.devices, &[Commit { place: pass.place, start, log_offset: 0, path: &[0] }])?;
    decoder.devices.synchronize()?;
    Ok(milliseconds(began.elapsed()))
}

/// The first pass and a further one, after a prompt of one token.
fn time_draft(decoder: &mut Decoder, shape: Shape, request: &Request) -> Result<[f64; 2]> {
    let prompt = Chunk { place: Place::default(), start: 0, tokens: &[0], is_short_prompt: true };
    decoder.holders().reset(&mut decoder.devices, 0)?;
    decoder.target.prefill(&mut decoder.devices, &[prompt])?;
    let anchor = Anchor { place: prompt.place, token: 0, start: 1, rule: request.draft_rule(), shape };
    let Some(draft) = decoder.draft.as_deref_mut() else { return Ok([0.0; 2]) };
    let (began, mut times) = (Instant::now(), [Vec::new(), Vec::new()]);
    while times[0].len() < DRAFT_ROUNDS && (times[0].is_empty() || began.elapsed() < PATIENCE / 4) {
        decoder.monitor.check()?;
        let passes = time_passes(draft, &mut decoder.devices, prompt, anchor)?;
        times.iter_mut().zip(passes).for_each(|(times, time)| times.push(milliseconds(time)));
    }
    Ok(times.map(|times| typical(&times)))
}

fn time_passes(
    draft: &mut dyn DraftModel,
    devices: &mut Devices,
    prompt: Chunk<'_>,
    anchor: Anchor<'_>,
) -> Result<[Duration; 2]> {
    let state = &mut DraftState::empty(draft.traits());
    draft.feed().map_or(Ok(()), |feed| feed.fetch_chunks(devices, 1))?;
    draft.prefill(devices, &mut [(prompt, state)])?;
    devices.synchronize()?;
    let began = Instant::now();
    draft.begin(devices, &[(anchor, state)], false)?;
    let (first, root) = (began.elapsed(), draft.candidates(0).root());
    if let Some(&(token, _)) = draft.candidates(0).after(root).first() {
        let leaf = FrontierNode { node: 1, parent: root, token, probability: 1.0, run: Vec::new() };
        draft.explore(devices, &[(anchor.place, &Frontier { nodes: vec![leaf], threshold: 0.0 })])?;
    }
    let (further, tree) = (began.elapsed() - first, &Tree::new(anchor.token));
    let kept = Kept { member: 0, place: anchor.place, start: anchor.start, tree, path: &[0], first_row: 0, state };
    draft.commit(devices, &mut [kept])?;
    devices.synchronize()?;
    Ok([began.elapsed() - further, further])
}
