//! A model as a list of stages: ranges of layers, each on a device.

use std::ops::Range;

use anyhow::Result;

use super::{Devices, Holder, Installed, Model, Route, Site};
use crate::backend::{
    Blueprint, Buffer, BufferId, Choice, Commit, Embedded, MatrixId, Op, Pass, Place, Program, ProgramId, ProgramKind,
    Rows, Selection, Sequence, SequenceId, batch_rows, with_first_rows,
};
use crate::format::Tensor;

/// Where a model goes, and what it must have room for.
pub struct StagePlan<'a> {
    /// Each stage's site and number of layers.
    pub stages: &'a [(Site, usize)],
    pub sequence: Sequence,
    /// The most rows in a pass over the trees of all texts.
    pub rows: usize,
    /// The most rows in a pass over a prompt: at least as many, and a multiple of [`PREFILL_GRID`](crate::backend::PREFILL_GRID).
    pub prefill_rows: usize,
    /// The most tokens of a [short](Pass::is_short_prompt) prompt.
    pub short_prompt_tokens: usize,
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

/// Tokens that follow a text's committed ones, and are committed as they are read.
#[derive(Clone, Copy)]
pub struct Chunk<'a> {
    pub place: Place<'a>,
    pub start: usize,
    pub tokens: &'a [u32],
    pub is_short_prompt: bool,
}

impl<'a> Chunk<'a> {
    pub fn pass(&self) -> Pass<'a> {
        let Self { place, start, tokens, is_short_prompt } = *self;
        Pass { place, is_short_prompt, ..Pass::new(start, Rows::Consecutive(tokens.len())) }
    }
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
    short_prompt_tokens: usize,
    /// The output matrix, on the last stage's site.
    pub output: (Site, MatrixId),
    /// The most rows that [`evaluate`](Self::evaluate) and [`predict`](Self::predict) take at once.
    pub rows: usize,
    /// The program that gives the logits of some rows of the latest chunks.
    head: ProgramId,
    embedding: Tensor,
    embedding_scale: f32,
    /// A tree repeats tokens, so each is decoded and sent once, to here, and gathered into the stream.
    distinct_rows: BufferId,
    distinct_tokens: Vec<u32>,
    sources: Vec<usize>,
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
        let (distinct_tokens, sources) = Default::default();
        let embedding_scale = model.embedding_scale;
        Self {
            stages,
            taps,
            prefill_rows: plan.prefill_rows,
            short_prompt_tokens: plan.short_prompt_tokens,
            output,
            head,
            rows: plan.rows,
            embedding,
            embedding_scale,
            distinct_rows,
            distinct_tokens,
            sources,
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

    /// Only the length of the whole prompt decides this, so that its bits depend neither on its passes nor on the cache.
    pub fn is_short(&self, prompt: &[u32]) -> bool {
        prompt.len() <= self.short_prompt_tokens
    }

    /// The most rows of a pass that reads this prompt.
    pub fn pass_rows(&self, prompt: &[u32]) -> usize {
        if self.is_short(prompt) { self.prefill_rows.min(self.short_prompt_tokens) } else { self.prefill_rows }
    }

    pub fn holders(&self) -> Vec<Holder> {
        self.stages.iter().map(|&Stage { site, sequence, .. }| Holder { site, sequence }).collect()
    }

    fn embedded<'a>(&'a self, tokens: &'a [u32]) -> Embedded<'a> {
        Embedded { table: &self.embedding, tokens, scale: self.embedding_scale }
    }

    /// Runs and commits the chunks of different texts in one pass.
    pub fn prefill(&mut self, devices: &mut Devices, chunks: &[Chunk<'_>]) -> Result<()> {
        let (first, tokens) = (&self.stages[0], Vec::from_iter(chunks.iter().flat_map(|chunk| chunk.tokens).copied()));
        devices[first.site].embed(first.stream, self.embedded(&tokens))?;
        forward(&self.stages, devices, |stage| stage.prefill, chunks.iter().map(Chunk::pass).collect()).map(drop)
    }

    /// What follows the rows of the latest chunks that the passes name as their sources.
    pub fn predict(&self, devices: &mut Devices, batch: &[Pass<'_>]) -> Result<Vec<Choice>> {
        devices[self.output.0].run_batch(self.head, batch)
    }

    /// For each row of the latest chunks from `first_row` on, what it makes of the token that follows it in `next`.
    pub fn score(&self, devices: &mut Devices, first_row: usize, next: &[u32], top: usize) -> Result<Vec<Choice>> {
        let (mut choices, selection) = (Vec::new(), Selection { top, ..Selection::default() });
        for given in next.chunks(self.rows) {
            let sources = &Vec::from_iter((first_row + choices.len()..).take(given.len()));
            let pass = Pass { sources, selection, given, ..Pass::new(0, Rows::Consecutive(given.len())) };
            choices.extend(self.predict(devices, &[pass])?);
        }
        Ok(choices)
    }

    /// What follows each node of the passes, which are over trees and need no sources.
    pub fn evaluate(&mut self, devices: &mut Devices, batch: &[Pass<'_>]) -> Result<Vec<Choice>> {
        self.distinct_tokens.clear();
        self.sources.clear();
        for token in batch.iter().flat_map(Pass::tokens) {
            let known = self.distinct_tokens.iter().position(|earlier| earlier == token);
            self.sources.push(known.unwrap_or(self.distinct_tokens.len()));
            self.distinct_tokens.extend(known.is_none().then_some(token));
        }
        devices[self.stages[0].site].embed(self.distinct_rows, self.embedded(&self.distinct_tokens))?;
        let sourced = with_first_rows(batch)
            .map(|(row, pass)| Pass { sources: &self.sources[row..][..pass.row_count()], ..*pass });
        forward(&self.stages, devices, |stage| stage.verify, sourced.collect())
    }

    pub fn commit(&self, devices: &mut Devices, commits: &[Commit<'_>]) -> Result<()> {
        self.stages.iter().try_for_each(|stage| devices[stage.site].commit_batch(stage.sequence, commits))
    }
}

/// Runs each stage, carrying the stream from one to the next.
fn forward(
    stages: &[Stage],
    devices: &mut Devices,
    program: fn(&Stage) -> ProgramId,
    mut batch: Vec<Pass<'_>>,
) -> Result<Vec<Choice>> {
    for (stage, next) in stages.iter().zip(&stages[1..]) {
        devices[stage.site].run_batch(program(stage), &batch)?;
        devices.carry((stage.site, stage.stream), (next.site, next.stream), batch_rows(&batch))?;
        batch.iter_mut().for_each(|pass| pass.sources = &[]);
    }
    let last = &stages[stages.len() - 1];
    devices[last.site].run_batch(program(last), &batch)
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
