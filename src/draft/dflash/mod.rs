//! DFlash: one pass over the anchor and a block of mask tokens guesses the whole block.
//!
//! Its layers attend to a *context*, whose keys and values come straight from the target's hidden states. A block's
//! own keys are written beyond the context, where the next update overwrites them. Row d predicts depth d whatever
//! came before, so a place is just a depth.

mod weights;

use anyhow::Result;

pub use weights::Weights;

use super::taps::TapFeed;
use super::{Anchor, Offer, Place, Proposer, Room, offers_of};
use crate::backend::{
    Blueprint, Buffer, BufferId, Op, Pass, Program, ProgramId, ProgramKind, Rows, Selection, Sequence, SequenceId,
};
use crate::format::Tensor;
use crate::model::{Devices, Installed, Mixer, Model, PREFILL_CHUNK, Site, Staged, embed};
use crate::tree::Tree;

pub struct DFlash {
    site: Site,
    sequence: SequenceId,
    feed: TapFeed,
    /// Extend the context by a prompt chunk, and by accepted nodes.
    remember_chunk: ProgramId,
    remember_nodes: ProgramId,
    block: ProgramId,
    /// Two rows: the anchor's embedding, and the mask token's, which is sent once.
    inputs: BufferId,
    /// For each row of a block, its row of `inputs`.
    block_sources: Vec<usize>,
    embedding: Tensor,
    embedding_scale: f32,
    mask_token: u32,
    decoded: Vec<f32>,
    offers: Vec<Vec<Offer>>,
}

impl DFlash {
    pub fn install(weights: &Weights, target: (&Model, &Staged), room: Room, blueprints: &mut [Blueprint]) -> Self {
        let ((model, staged), site, rows) = (target, room.site, weights.block_size);
        let width = model.width;
        let feed = TapFeed::install(&staged.taps, width, rows, site, blueprints);
        let blueprint = &mut blueprints[site.0];
        let sequence = Sequence { context: room.context + rows, tree_nodes: 1, kv_type: room.kv_type };
        let sequence = blueprint.add_sequence(sequence);
        let inputs = blueprint.add_buffer(Buffer { rows: 2, width });
        let stream = blueprint.add_buffer(Buffer { rows, width });
        let shared = Installed { stream, sequence, rope: weights.rotation.install(blueprint) };

        let mut ops = vec![Op::Gather { from: inputs, to: stream }];
        ops.extend(weights.layers.iter().flat_map(|layer| layer.install(blueprint, shared)));
        let remember = install_context(weights, &ops, blueprint);
        let matrix = match (&weights.own_output, staged.output) {
            (None, (holder, borrowed)) if holder == site => borrowed,
            (own, _) => own.as_ref().unwrap_or(&model.output).install(blueprint),
        };
        let norm = weights.output_norm.install(blueprint);
        ops.extend([Op::Normalize { from: stream, norm }, Op::Project { matrix }, Op::Select]);

        let picked = blueprint.add_buffer(Buffer { rows, width: weights.taps.len() * width });
        let from_chunk = [&[Op::Load { from: feed.buffer }], &remember[..]].concat();
        let from_nodes = [Op::Gather { from: feed.buffer, to: picked }, Op::Load { from: picked }];
        let mut program = |kind, rows, ops| blueprint.add_program(Program { kind, rows, ops });
        Self {
            remember_chunk: program(ProgramKind::Prefill, PREFILL_CHUNK, from_chunk),
            remember_nodes: program(ProgramKind::Block, rows, [&from_nodes, &remember[..]].concat()),
            block: program(ProgramKind::Block, rows, ops),
            block_sources: (0..rows).map(|row| row.min(1)).collect(),
            embedding: weights.embedding.clone(),
            embedding_scale: weights.embedding_scale,
            mask_token: weights.mask_token,
            decoded: Vec::new(),
            offers: Vec::new(),
            site,
            sequence,
            feed,
            inputs,
        }
    }

    fn write_inputs(&mut self, devices: &mut Devices, tokens: &[u32]) -> Result<()> {
        let rows = embed(&self.embedding, tokens, &mut self.decoded);
        rows.iter_mut().for_each(|value| *value *= self.embedding_scale);
        devices[self.site].write(self.inputs, rows)
    }
}

/// The operations that turn an operand of joined taps into keys and values, in the caches that `block` attends to.
///
/// A matrix cannot be sliced once it is on a device, so k | v is held twice. That is 3% of a real draft, and spares
/// each update from reading the queries' weights, which are twice as large.
fn install_context(weights: &Weights, block: &[Op], blueprint: &mut Blueprint) -> Vec<Op> {
    let context = blueprint.add_buffer(Buffer { rows: PREFILL_CHUNK, width: weights.embedding.columns });
    let mut ops = vec![
        Op::Project { matrix: weights.fuse.install(blueprint) },
        Op::Store { to: context },
        Op::Normalize { from: context, norm: weights.context_norm.install(blueprint) },
    ];
    let keys = block.iter().filter_map(|op| if let Op::Attend(attention) = op { Some(attention.keys) } else { None });
    for (layer, keys) in weights.layers.iter().zip(keys) {
        let Mixer::Attention(attention) = &layer.mixer else { unreachable!("DFlash has only attention layers") };
        ops.extend([Op::Project { matrix: attention.keys_and_values().install(blueprint) }, Op::Remember(keys)]);
    }
    ops
}

impl Proposer for DFlash {
    fn reset(&mut self, devices: &mut Devices) -> Result<()> {
        devices[self.site].reset(self.sequence)?;
        self.write_inputs(devices, &[self.mask_token; 2])
    }

    fn prefill(&mut self, devices: &mut Devices, start: usize, tokens: &[u32]) -> Result<()> {
        self.feed.fetch_chunk(devices, tokens.len())?;
        devices[self.site].run(self.remember_chunk, &Pass::new(start, Rows::Consecutive(tokens.len())))?;
        Ok(())
    }

    fn begin(&mut self, devices: &mut Devices, anchor: Anchor) -> Result<Place> {
        self.write_inputs(devices, &[anchor.token])?;
        let pass = Pass {
            start: anchor.start,
            rows: Rows::Consecutive(self.block_sources.len()),
            sources: &self.block_sources,
            selection: Selection { rule: anchor.rule, top: anchor.shape.siblings(), lead: 0 },
        };
        let choices = devices[self.site].run(self.block, &pass)?;
        self.offers.clear();
        self.offers.extend(choices.into_iter().skip(1).map(|choice| offers_of(choice, self.embedding.rows)));
        Ok(Place(0))
    }

    fn offers(&self, place: Place) -> &[Offer] {
        self.offers.get(place.0).map_or(&[], Vec::as_slice)
    }

    fn follow(&self, place: Place, _rank: usize) -> Option<Place> {
        Some(Place(place.0 + 1))
    }

    fn commit(&mut self, devices: &mut Devices, start: usize, _tree: &Tree, path: &[usize]) -> Result<()> {
        // Only a script can get a path accepted that is longer than a block.
        let rows = self.block_sources.len();
        for (start, nodes) in (start..).step_by(rows).zip(path.chunks(rows)) {
            let sources = &self.feed.fetch_nodes(devices, nodes)?;
            let pass = Pass { sources, ..Pass::new(start, Rows::Consecutive(nodes.len())) };
            devices[self.site].run(self.remember_nodes, &pass)?;
        }
        Ok(())
    }
}
