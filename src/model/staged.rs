//! A model as a list of stages: ranges of layers, each on a device.

use std::ops::Range;

use anyhow::Result;
use rayon::prelude::*;

use super::{Devices, Holder, Installed, Model, Route, Site};
use crate::backend::{
    Backend, Blueprint, Buffer, BufferId, Choice, MAX_ROWS, MatrixId, Op, Pass, Program, ProgramId, ProgramKind, Rows,
    Selection, Sequence, SequenceId, Steering,
};
use crate::format::Tensor;
use crate::tree::Tree;

/// Where a model goes, and what it must have room for.
pub struct StagePlan<'a> {
    /// Each stage's site and number of layers.
    pub stages: &'a [(Site, usize)],
    pub sequence: Sequence,
    /// The most rows in a pass over a tree.
    pub rows: usize,
    /// The most rows in a pass over a prompt: at least as many, and a multiple of [`PREFILL_GRID`](crate::backend::PREFILL_GRID).
    pub prefill_rows: usize,
    /// The layers whose outgoing stream a draft wants, in the order in which it joins them.
    pub taps: &'a [usize],
}

/// Neighbouring taps that one stage keeps, side by side, for each row of its latest pass.
#[derive(Clone)]
pub struct Taps {
    pub site: Site,
    pub buffer: BufferId,
    /// Their places in [`StagePlan::taps`].
    pub places: Range<usize>,
}

/// Stands between a model and its last back end, in each pass that chooses a token of the answer. Only checks use it.
pub trait PassWrapper {
    fn run(&mut self, backend: &mut dyn Backend, program: ProgramId, pass: &Pass<'_>) -> Result<Vec<Choice>>;
}

struct Stage {
    site: Site,
    stream: BufferId,
    sequence: SequenceId,
    prefill: ProgramId,
    verify: ProgramId,
}

pub struct Staged {
    stages: Vec<Stage>,
    pub taps: Vec<Taps>,
    /// The most tokens that [`prefill`](Self::prefill) takes at once.
    pub prefill_rows: usize,
    /// The output matrix, on the last stage's site.
    pub output: (Site, MatrixId),
    pub wrapper: Option<Box<dyn PassWrapper>>,
    /// Gives the logits of up to `head_rows` rows of a prompt chunk.
    head: ProgramId,
    head_rows: usize,
    /// The position of the latest chunk's first row.
    chunk_start: usize,
    embedding: Tensor,
    embedding_scale: f32,
    /// A tree repeats tokens, so each is decoded and sent once, to here, and gathered into the stream.
    distinct_rows: BufferId,
    distinct_tokens: Vec<u32>,
    sources: Vec<usize>,
    decoded: Vec<f32>,
}

impl Staged {
    /// Writes `model` into the blueprints, of which there is one per site.
    pub fn install(model: &Model, plan: &StagePlan<'_>, blueprints: &mut [Blueprint]) -> Self {
        let (mut stages, mut taps, mut first_layer) = (Vec::new(), Vec::new(), 0);
        for &(site, layers) in plan.stages {
            let range = first_layer..first_layer + layers;
            let (stage, kept) = Stage::install(model, plan, range, site, &mut blueprints[site.0]);
            stages.push(stage);
            taps.extend(kept);
            first_layer += layers;
        }
        let (first, last) = (&stages[0], &stages[stages.len() - 1]);

        let blueprint = &mut blueprints[first.site.0];
        let distinct_rows = blueprint.add_buffer(Buffer { rows: plan.rows, width: model.width });
        blueprint.programs[first.verify.0].ops.insert(0, Op::Gather { from: distinct_rows, to: first.stream });

        let blueprint = &mut blueprints[last.site.0];
        let (norm, matrix) = (model.output_norm.install(blueprint), model.output.install(blueprint));
        let predict = |from| [Op::Normalize { from, norm }, Op::Project { matrix }, Op::Select];
        blueprint.programs[last.verify.0].ops.extend(predict(last.stream));
        let row = blueprint.add_buffer(Buffer { rows: plan.rows, width: model.width });
        let ops = [Op::Gather { from: last.stream, to: row }].into_iter().chain(predict(row)).collect();
        let head = blueprint.add_program(Program { kind: ProgramKind::Block, rows: plan.rows, ops });

        let (output, embedding) = ((last.site, matrix), model.embedding.clone());
        let (wrapper, chunk_start, distinct_tokens, sources, decoded) = Default::default();
        let embedding_scale = model.embedding_scale;
        Self {
            stages,
            taps,
            prefill_rows: plan.prefill_rows,
            output,
            wrapper,
            head,
            head_rows: plan.rows,
            chunk_start,
            embedding,
            embedding_scale,
            distinct_rows,
            distinct_tokens,
            sources,
            decoded,
        }
    }

    /// What travels: the stream from each stage to the next, and the taps to a draft at `draft_site`.
    pub fn routes(&self, draft_site: Site) -> Vec<Route> {
        let route =
            |ends, widths: usize| Route { ends, bytes: 4 * self.prefill_rows * widths * self.embedding.columns };
        let streams = self.stages.windows(2).map(|pair| route([pair[0].site, pair[1].site], 1));
        let far_taps = self.taps.iter().filter(|taps| taps.site != draft_site);
        streams.chain(far_taps.map(|taps| route([taps.site, draft_site], taps.places.len()))).collect()
    }

    pub fn vocabulary(&self) -> usize {
        self.embedding.rows
    }

    pub fn holders(&self) -> Vec<Holder> {
        self.stages.iter().map(|stage| Holder::Sequence(stage.site, stage.sequence)).collect()
    }

    pub fn reset(&self, devices: &mut Devices) -> Result<()> {
        self.stages.iter().try_for_each(|stage| devices[stage.site].reset(stage.sequence))
    }

    /// Runs and commits one chunk of a prompt.
    pub fn prefill(&mut self, devices: &mut Devices, start: usize, tokens: &[u32]) -> Result<()> {
        let first = &self.stages[0];
        let rows = embed(&self.embedding, tokens, &mut self.decoded);
        devices[first.site].write(first.stream, scaled(rows, self.embedding_scale))?;
        let pass = Pass::new(start, Rows::Consecutive(tokens.len()));
        let (last, pass) = forward(&self.stages, devices, |stage| stage.prefill, pass)?;
        devices[last.site].run(last.prefill, &pass)?;
        self.chunk_start = start;
        Ok(())
    }

    /// What follows a prompt of `length` tokens, whose last chunk has just run.
    pub fn predict(
        &mut self,
        devices: &mut Devices,
        length: usize,
        selection: Selection,
        steering: Option<Steering<'_>>,
    ) -> Result<Choice> {
        let (start, rows) = (length - 1, Rows::Consecutive(1));
        let pass = Pass { sources: &[start - self.chunk_start], selection, steering, ..Pass::new(start, rows) };
        Ok(choose(&mut self.wrapper, &mut devices[self.output.0], self.head, &pass)?.remove(0))
    }

    /// For each of the first rows of the chunk that has just run, what it makes of the token that follows it in `next`.
    pub fn score(&self, devices: &mut Devices, next: &[u32], top: usize) -> Result<Vec<Choice>> {
        let (mut choices, selection) = (Vec::new(), Selection { top, ..Selection::default() });
        for given in next.chunks(self.head_rows) {
            let sources = &Vec::from_iter((choices.len()..).take(given.len()));
            let pass = Pass::new(self.chunk_start + choices.len(), Rows::Consecutive(given.len()));
            choices.extend(devices[self.output.0].run(self.head, &Pass { sources, selection, given, ..pass })?);
        }
        Ok(choices)
    }

    /// What follows each node from `first` on, for a tree whose root is at `start`.
    pub fn evaluate(
        &mut self,
        devices: &mut Devices,
        start: usize,
        tree: &Tree,
        first: usize,
        selection: Selection,
        steering: Option<Steering<'_>>,
    ) -> Result<Vec<Choice>> {
        self.distinct_tokens.clear();
        self.sources.clear();
        for token in &tree.tokens()[first..] {
            let known = self.distinct_tokens.iter().position(|earlier| earlier == token);
            self.sources.push(known.unwrap_or(self.distinct_tokens.len()));
            self.distinct_tokens.extend(known.is_none().then_some(token));
        }
        let rows = embed(&self.embedding, &self.distinct_tokens, &mut self.decoded);
        devices[self.stages[0].site].write(self.distinct_rows, scaled(rows, self.embedding_scale))?;
        let pass =
            Pass { sources: &self.sources, selection, steering, ..Pass::new(start, Rows::Nodes { tree, first }) };
        let (last, pass) = forward(&self.stages, devices, |stage| stage.verify, pass)?;
        choose(&mut self.wrapper, &mut devices[last.site], last.verify, &pass)
    }

    pub fn commit(&self, devices: &mut Devices, start: usize, path: &[usize]) -> Result<()> {
        self.stages.iter().try_for_each(|stage| devices[stage.site].commit(stage.sequence, start, path))
    }
}

/// Runs each stage but the last, carrying the stream from one to the next. Returns the last stage and its pass.
fn forward<'s, 'p>(
    stages: &'s [Stage],
    devices: &mut Devices,
    program: fn(&Stage) -> ProgramId,
    mut pass: Pass<'p>,
) -> Result<(&'s Stage, Pass<'p>)> {
    for (stage, next) in stages.iter().zip(&stages[1..]) {
        devices[stage.site].run(program(stage), &pass)?;
        devices.carry((stage.site, stage.stream), (next.site, next.stream), pass.row_count())?;
        pass.sources = &[];
    }
    Ok((&stages[stages.len() - 1], pass))
}

fn choose(
    wrapper: &mut Option<Box<dyn PassWrapper>>,
    backend: &mut dyn Backend,
    program: ProgramId,
    pass: &Pass<'_>,
) -> Result<Vec<Choice>> {
    match wrapper {
        Some(wrapper) => wrapper.run(backend, program, pass),
        None => backend.run(program, pass),
    }
}

impl Stage {
    fn install(
        model: &Model,
        plan: &StagePlan<'_>,
        layers: Range<usize>,
        site: Site,
        blueprint: &mut Blueprint,
    ) -> (Self, Vec<Taps>) {
        let stream = blueprint.add_buffer(Buffer { rows: plan.prefill_rows, width: model.width });
        let sequence = blueprint.add_sequence(plan.sequence);
        let shared = Installed { stream, sequence, rope: model.rotation.install(blueprint) };
        let places: Vec<usize> = (0..plan.taps.len()).filter(|&place| layers.contains(&plan.taps[place])).collect();
        let taps = Vec::from_iter(places.chunk_by(|&place, &next| place + 1 == next).map(|run| {
            let buffer = blueprint.add_buffer(Buffer { rows: plan.prefill_rows, width: run.len() * model.width });
            Taps { site, buffer, places: run[0]..run[0] + run.len() }
        }));

        let mut ops = Vec::new();
        for layer in layers {
            ops.extend(model.layers[layer].install(blueprint, shared));
            for Taps { buffer, places, .. } in &taps {
                let slots = (0..places.len()).filter(|&slot| plan.taps[places.start + slot] == layer);
                ops.extend(slots.map(|slot| Op::Copy { from: stream, to: *buffer, column: slot * model.width }));
            }
        }
        let prefill = Program { kind: ProgramKind::Prefill, rows: plan.prefill_rows, ops: ops.clone() };
        let prefill = blueprint.add_program(prefill);
        let verify = blueprint.add_program(Program { kind: ProgramKind::Tree, rows: plan.rows, ops });
        (Self { site, stream, sequence, prefill, verify }, taps)
    }
}

fn scaled(rows: &mut [f32], scale: f32) -> &[f32] {
    if scale != 1.0 {
        rows.iter_mut().for_each(|value| *value *= scale);
    }
    rows
}

/// Decodes the tokens' rows into `room`, which only ever grows.
pub fn embed<'a>(embedding: &Tensor, tokens: &[u32], room: &'a mut Vec<f32>) -> &'a mut [f32] {
    let values = tokens.len() * embedding.columns;
    room.resize(room.len().max(values), 0.0);
    // A draft may lack the padding rows at the end of its target's vocabulary; any row will do for those.
    let decode =
        |(&token, row): (&u32, &mut [f32])| embedding.decode_row((token as usize).min(embedding.rows - 1), row);
    // Only a GPU's pass is this long, and the card waits meanwhile.
    if tokens.len() > MAX_ROWS {
        tokens.par_iter().zip(room.par_chunks_exact_mut(embedding.columns)).for_each(decode);
    } else {
        tokens.iter().zip(room.chunks_exact_mut(embedding.columns)).for_each(decode);
    }
    &mut room[..values]
}
