//! DFlash: one pass over the anchor and a block of mask tokens guesses the whole block.
//!
//! Its layers attend to a *context*, whose keys and values come straight from the target's hidden states. A block's
//! own keys are written beyond the context, where the next update overwrites them. Row d predicts depth d whatever
//! came before, so a draft node is just a depth, unless DFlash2's selector scores it anew.

mod convolution;
mod dialect;
mod selector;
mod taps;
mod warnings;
mod weights;

use anyhow::Result;

pub use dialect::Dialect;
pub use weights::DflashWeights;

use self::selector::Lattice;
use super::taps::TapFeed;
use super::{Anchor, Candidate, DraftNode, Proposer, Room, candidates_of, install_output};
use crate::backend::{
    Blueprint, Buffer, BufferId, Op, Pass, Program, ProgramId, ProgramKind, Rows, Rule, Selection, Sequence, SequenceId,
};
use crate::format::Tensor;
use crate::model::{Devices, Holder, Installed, Model, Site, Staged, embed};
use crate::tree::Tree;

/// Blocks up to this length may be run at twice their length. Drafts guess well some way beyond what they were trained on.
const LONGEST_TO_DOUBLE: usize = 16;

pub struct DFlash {
    site: Site,
    sequence: SequenceId,
    feed: TapFeed,
    /// Extend the context by a prompt chunk, and by accepted nodes.
    store_kv_chunk: ProgramId,
    store_kv_nodes: ProgramId,
    block: ProgramId,
    /// Two rows: the anchor's embedding, and the mask token's, which is sent once.
    inputs: BufferId,
    /// The rows of the file's block.
    block_size: usize,
    /// For each row of the longest block, its row of `inputs`.
    block_sources: Vec<usize>,
    embedding: Tensor,
    embedding_scale: f32,
    mask_token: u32,
    decoded: Vec<f32>,
    output_tokens: Option<Vec<u32>>,
    candidates: Vec<Vec<Candidate>>,
    /// DFlash2's scores, which stand in for those candidates, and the buffer of projected hidden states that they need.
    lattice: Option<(Lattice, BufferId)>,
}

impl DFlash {
    pub fn install(
        weights: &DflashWeights,
        target: (&Model, &Staged),
        room: Room,
        blueprints: &mut [Blueprint],
    ) -> Self {
        let ((model, staged), site, block_size) = (target, room.site, weights.block_size);
        let may_double = !weights.is_block_given && block_size <= LONGEST_TO_DOUBLE.min(room.budget);
        let rows = if may_double { 2 * block_size } else { block_size };
        let width = model.width;
        let feed = TapFeed::install(&staged.taps, width, rows, room, blueprints);
        let blueprint = &mut blueprints[site.0];
        let sequence = Sequence { context: room.context + rows, tree_nodes: 1, kv_type: room.kv_type };
        let sequence = blueprint.add_sequence(sequence);
        let inputs = blueprint.add_buffer(Buffer { rows: 2, width });
        let stream = blueprint.add_buffer(Buffer { rows, width });
        let shared = Installed { stream, sequence, rope: weights.rotation.install(blueprint) };

        let mut ops = vec![Op::Gather { from: inputs, to: stream }];
        let layers: Vec<Vec<Op>> = weights.layers.iter().map(|layer| layer.install(blueprint, shared)).collect();
        ops.extend(wrap_layers(weights, &layers, stream, blueprint));
        let store_kv = install_context(weights, &layers, room.prefill_rows, blueprint);
        ops.push(Op::Normalize { from: stream, norm: weights.output_norm.install(blueprint) });
        let lattice = weights.selector.as_ref().map(|selector| {
            let hidden = blueprint.add_buffer(Buffer { rows, width: selector.rank() });
            ops.extend([Op::Project { matrix: selector.projection.install(blueprint) }, Op::Store { to: hidden }]);
            (Lattice::new(selector.clone()), hidden)
        });
        let matrix = install_output(weights.own_output.as_ref(), target, site, blueprint);
        ops.extend([Op::Project { matrix }, Op::Select]);

        let picked = blueprint.add_buffer(Buffer { rows, width: weights.taps.len() * width });
        let from_chunk = [&[Op::Load { from: feed.buffer }], &store_kv[..]].concat();
        let from_nodes = [Op::Gather { from: feed.buffer, to: picked }, Op::Load { from: picked }];
        let mut program = |kind, rows, ops| blueprint.add_program(Program { kind, rows, ops });
        Self {
            store_kv_chunk: program(ProgramKind::Prefill, room.prefill_rows, from_chunk),
            store_kv_nodes: program(ProgramKind::Block, rows, [&from_nodes, &store_kv[..]].concat()),
            block: program(ProgramKind::Block, rows, ops),
            block_size,
            block_sources: (0..rows).map(|row| row.min(1)).collect(),
            embedding: weights.embedding.clone(),
            embedding_scale: weights.embedding_scale,
            mask_token: weights.mask_token,
            decoded: Vec::new(),
            output_tokens: weights.output_tokens.clone(),
            candidates: Vec::new(),
            lattice,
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

/// The layers' operations in order, with DFlash2's convolutions around each half of a layer.
fn wrap_layers(weights: &DflashWeights, layers: &[Vec<Op>], stream: BufferId, blueprint: &mut Blueprint) -> Vec<Op> {
    let ops = layers.concat();
    let Some(first) = weights.wrappers.first() else { return ops };
    let buffers = first.add_buffers(stream, blueprint);
    let sublayers = ops.split_inclusive(|op| matches!(op, Op::Add { .. }));
    sublayers
        .zip(&weights.wrappers)
        .flat_map(|(sublayer, wrapper)| wrapper.wrap(sublayer, buffers, blueprint))
        .collect()
}

/// The operations that turn an operand of joined taps into keys and values, in the caches that the layers attend to.
fn install_context(weights: &DflashWeights, layers: &[Vec<Op>], rows: usize, blueprint: &mut Blueprint) -> Vec<Op> {
    let context = blueprint.add_buffer(Buffer { rows, width: weights.embedding.columns });
    let mut ops = vec![
        Op::Project { matrix: weights.fuse.install(blueprint) },
        Op::Store { to: context },
        Op::Normalize { from: context, norm: weights.context_norm.install(blueprint) },
    ];
    ops.extend(weights.layers.iter().zip(layers).flat_map(|(layer, ops)| layer.install_store_kv(ops, blueprint)));
    ops
}

impl Proposer for DFlash {
    fn reset(&mut self, devices: &mut Devices) -> Result<()> {
        self.feed.reset();
        devices[self.site].reset(self.sequence)?;
        self.write_inputs(devices, &[self.mask_token; 2])
    }

    fn holders(&self) -> Vec<Holder> {
        vec![Holder::Sequence(self.site, self.sequence)]
    }

    fn prefill(&mut self, devices: &mut Devices, start: usize, tokens: &[u32]) -> Result<()> {
        self.feed.fetch_chunk(devices, tokens.len())?;
        devices[self.site].run(self.store_kv_chunk, &Pass::new(start, Rows::Consecutive(tokens.len())))?;
        Ok(())
    }

    fn set_aside(&mut self, devices: &mut Devices, path: &[usize]) -> Result<()> {
        self.feed.set_aside(devices, path)
    }

    fn begin(&mut self, devices: &mut Devices, anchor: Anchor) -> Result<DraftNode> {
        self.write_inputs(devices, &[anchor.token])?;
        // Noise goes by the output matrix's row, so it is the target's only where the rows are its tokens.
        let rule = if self.output_tokens.is_some() { Rule::Greedy } else { anchor.rule };
        let top = self.lattice.as_ref().map_or(anchor.shape.siblings(), |(lattice, _)| lattice.selector.top);
        let rows = if anchor.long_block { self.block_sources.len() } else { self.block_size };
        let sources = &self.block_sources[..rows];
        let selection = Selection { rule, top, lead: 0 };
        let pass = Pass { sources, selection, ..Pass::new(anchor.start, Rows::Consecutive(rows)) };
        let choices = devices[self.site].run(self.block, &pass)?;
        self.candidates.clear();
        self.candidates.extend(choices.into_iter().skip(1).map(|choice| candidates_of(choice, self.embedding.rows)));
        if let Some(tokens) = &self.output_tokens {
            self.candidates.iter_mut().flatten().for_each(|candidate| candidate.0 = tokens[candidate.0 as usize]);
        }
        if let Some((lattice, hidden)) = &mut self.lattice {
            let hidden = devices[self.site].read(*hidden, rows)?;
            let temperature = if let Rule::SharedNoise(sampling) = rule { sampling.temperature } else { 1.0 };
            lattice.fill(anchor.token, self.candidates.drain(..), &hidden[lattice.selector.rank()..], temperature);
        }
        Ok(DraftNode(0))
    }

    fn candidates(&self, draft_node: DraftNode) -> &[Candidate] {
        match &self.lattice {
            Some((lattice, _)) => lattice.candidates(draft_node),
            None => self.candidates.get(draft_node.0).map_or(&[], Vec::as_slice),
        }
    }

    fn follow(&self, draft_node: DraftNode, rank: usize) -> Option<DraftNode> {
        self.lattice.as_ref().map_or(Some(DraftNode(draft_node.0 + 1)), |(lattice, _)| lattice.follow(draft_node, rank))
    }

    /// DFlash2's selector scores only what follows a listed token.
    fn follow_unlisted(&self, draft_node: DraftNode, _: u32) -> Option<DraftNode> {
        self.lattice.is_none().then_some(DraftNode(draft_node.0 + 1))
    }

    fn block_depth(&self) -> Option<usize> {
        (self.block_sources.len() > self.block_size).then_some(self.block_size - 1)
    }

    fn commit(&mut self, devices: &mut Devices, start: usize, _tree: &Tree, path: &[usize]) -> Result<()> {
        // With lookup, a path may be longer than a block.
        let rows = self.block_sources.len();
        for (start, nodes) in (start..).step_by(rows).zip(path.chunks(rows)) {
            let sources = &self.feed.fetch_nodes(devices, nodes)?;
            let pass = Pass { sources, ..Pass::new(start, Rows::Consecutive(nodes.len())) };
            devices[self.site].run(self.store_kv_nodes, &pass)?;
        }
        Ok(())
    }
}
