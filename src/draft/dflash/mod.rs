//! DFlash: one pass over the anchor and a block of mask tokens guesses the whole block.
//!
//! Its layers attend to a *context*, whose keys and values come straight from the target's hidden states. A block's
//! own keys are written beyond the context, where the next update overwrites them. Row d predicts depth d whatever
//! came before, so a draft node is just a depth, unless DFlash2's selector or DSpark's Markov head scores it anew.
//! A draft that predicts from the anchor has depth d in row d - 1, and so one guess more.

mod convolution;
mod dialect;
mod markov;
mod selector;
mod taps;
mod warnings;
mod weights;

use std::rc::Rc;

use anyhow::Result;

pub use dialect::Dialect;
pub use weights::DflashWeights;

use self::markov::{Bigrams, MarkovHead};
use self::selector::{Lattice, Selector};
use super::candidates::{Candidate, Candidates, DraftNode, candidates_of};
use super::model::{Anchor, DraftModel, DraftState, DraftTraits, Kept, Room};
use super::taps::TapFeed;
use crate::backend::{
    Blueprint, Buffer, BufferId, Embedded, MAX_ROWS, Op, Pass, Program, ProgramId, ProgramKind, Rows, Rule, Selection,
    Sequence, SequenceId, batch_rows, with_first_rows,
};
use crate::format::Tensor;
use crate::model::{Chunk, Devices, Holder, Installed, Model, Site, Staged};

/// Blocks up to this length may be run at twice their length. Drafts guess well some way beyond what they were trained on,
/// but not far: at 32 rows, the tests' draft of 16 keeps half as many tokens a step.
const LONGEST_TO_DOUBLE: usize = 8;

pub struct DFlash {
    site: Site,
    sequence: SequenceId,
    feed: TapFeed,
    /// The programs that extend the context by chunks of prompts, and by accepted nodes.
    store_kv_chunk: ProgramId,
    store_kv_nodes: ProgramId,
    block: ProgramId,
    /// The most rows in a pass over blocks or accepted nodes.
    rows: usize,
    /// The embeddings of a pass's anchors, and in `mask_row` that of the mask token, which is sent once.
    inputs: BufferId,
    mask_row: usize,
    is_mask_sent: bool,
    /// The rows of the file's block, and of the longest.
    block_size: usize,
    longest_block: usize,
    /// The row of a block that predicts depth 1.
    first_row: usize,
    embedding: Tensor,
    embedding_scale: f32,
    mask_token: u32,
    output_tokens: Option<Vec<u32>>,
    /// DFlash2's selector, and the buffer of projected hidden states that it needs.
    selector: Option<(Rc<Selector>, BufferId)>,
    markov_head: Option<Rc<MarkovHead>>,
    /// The guesses of the latest step, by member.
    guesses: Vec<Box<dyn Candidates>>,
}

/// The candidates of each depth, whatever came before.
struct Block(Vec<Vec<Candidate>>);

impl Candidates for Block {
    fn after(&self, draft_node: DraftNode) -> &[Candidate] {
        self.0.get(draft_node.0).map_or(&[], Vec::as_slice)
    }

    fn follow(&self, draft_node: DraftNode, _: u32, _: Option<usize>) -> Option<DraftNode> {
        Some(DraftNode(draft_node.0 + 1))
    }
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
        let longest_block = if may_double { 2 * block_size } else { block_size };
        let rows = (room.slots * block_size).min(MAX_ROWS).max(longest_block);
        let width = model.width;
        let feed = TapFeed::install(&staged.taps, width, rows, site, blueprints);
        let blueprint = &mut blueprints[site.0];
        let sequence =
            Sequence { context: room.context + longest_block, tree_nodes: 1, forest_nodes: 1, kv_type: room.kv_type };
        let sequence = blueprint.add_sequence(sequence);
        let inputs = blueprint.add_buffer(Buffer { rows: room.slots + 1, width });
        let stream = blueprint.add_buffer(Buffer { rows, width });
        let shared = Installed { stream, sequence, rope: weights.rotation.install(blueprint) };

        let mut ops = vec![Op::Gather { from: inputs, to: stream }];
        let first_matrix = blueprint.matrices.len();
        let layers: Vec<Vec<Op>> = weights.layers.iter().map(|layer| layer.install(blueprint, shared)).collect();
        let store_kv = install_context(weights, &layers, room.prefill_rows, blueprint);
        if weights.is_narrowed {
            let parts = blueprint.matrices[first_matrix..].iter_mut().flat_map(|matrix| &mut matrix.parts);
            parts.for_each(|part| *part = part.narrowed());
        }
        ops.extend(wrap_layers(weights, &layers, stream, blueprint));
        ops.push(Op::Normalize { from: stream, norm: weights.output_norm.install(blueprint) });
        let selector = weights.selector.as_ref().map(|selector| {
            let hidden = blueprint.add_buffer(Buffer { rows, width: selector.rank() });
            ops.extend([Op::Project { matrix: selector.projection.install(blueprint) }, Op::Store { to: hidden }]);
            (Rc::new(selector.clone()), hidden)
        });
        ops.extend(weights.output.install(target, room, blueprint));

        let picked = blueprint.add_buffer(Buffer { rows, width: weights.taps.len() * width });
        let from_chunk = [&[Op::Load { from: feed.buffer }], &store_kv[..]].concat();
        let from_nodes = [Op::Gather { from: feed.buffer, to: picked }, Op::Load { from: picked }];
        let mut program = |kind, rows, ops| blueprint.add_program(Program { kind, rows, ops });
        Self {
            store_kv_chunk: program(ProgramKind::Prefill, room.prefill_rows, from_chunk),
            store_kv_nodes: program(ProgramKind::Block, rows, [&from_nodes, &store_kv[..]].concat()),
            block: program(ProgramKind::Block, rows, ops),
            block_size,
            longest_block,
            rows,
            mask_row: room.slots,
            is_mask_sent: false,
            embedding: weights.embedding.clone(),
            embedding_scale: weights.embedding_scale,
            mask_token: weights.mask_token,
            output_tokens: weights.output_tokens.clone(),
            guesses: Vec::new(),
            first_row: weights.first_row,
            markov_head: weights.markov_head.clone().map(Rc::new),
            selector,
            site,
            sequence,
            feed,
            inputs,
        }
    }

    fn write_inputs(&mut self, devices: &mut Devices, mut tokens: Vec<u32>) -> Result<()> {
        if !self.is_mask_sent {
            tokens.resize(self.mask_row + 1, self.mask_token);
        }
        let rows = Embedded { table: &self.embedding, tokens: &tokens, scale: self.embedding_scale };
        devices[self.site].embed(self.inputs, rows)?;
        self.is_mask_sent = true;
        Ok(())
    }

    /// Runs a block of `rows` for each anchor in one pass, and adds their guesses.
    fn run_blocks(&mut self, devices: &mut Devices, anchors: &[(Anchor<'_>, &DraftState)], rows: usize) -> Result<()> {
        self.write_inputs(devices, anchors.iter().map(|(anchor, _)| anchor.token).collect())?;
        let source = |row: usize| if row.is_multiple_of(rows) { row / rows } else { self.mask_row };
        let sources = Vec::from_iter((0..anchors.len() * rows).map(source));
        let batch = Vec::from_iter(anchors.iter().zip(sources.chunks(rows)).map(|((anchor, _), sources)| {
            // Noise goes by the output matrix's row, so it is the target's only where the rows are its tokens.
            let rule = if self.output_tokens.is_some() { Rule::Greedy } else { anchor.rule };
            let rescored = self.selector.as_ref().map(|(selector, _)| selector.top);
            let top = rescored.or(self.markov_head.as_ref().map(|head| head.top)).unwrap_or(anchor.shape.siblings());
            let pass = Pass::new(anchor.start, Rows::Consecutive(rows));
            Pass { place: anchor.place, sources, selection: Selection { rule, top, lead: 1 - self.first_row }, ..pass }
        }));
        let mut choices = devices[self.site].run_batch(self.block, &batch)?.into_iter();
        let hidden = self.selector.as_ref().map(|(_, hidden)| devices[self.site].read(*hidden, sources.len()));
        let hidden = hidden.transpose()?.unwrap_or_default();
        for ((block_start, pass), (anchor, _)) in with_first_rows(&batch).zip(anchors) {
            let own = choices.by_ref().take(rows).skip(self.first_row);
            let mut candidates = Vec::from_iter(own.map(|choice| candidates_of(choice, self.embedding.rows)));
            let (tokens, temperature) = (self.output_tokens.as_deref(), pass.selection.rule.divisor());
            if let Some(head) = &self.markov_head {
                self.guesses.push(Box::new(Bigrams::new(head, anchor.token, candidates, tokens, temperature)));
                continue;
            }
            if let Some(tokens) = tokens {
                candidates.iter_mut().flatten().for_each(|candidate| candidate.0 = tokens[candidate.0 as usize]);
            }
            self.guesses.push(match &self.selector {
                None => Box::new(Block(candidates)),
                Some((selector, _)) => {
                    let hidden = &hidden[(block_start + self.first_row) * selector.rank()..];
                    Box::new(Lattice::new(selector, anchor.token, candidates, hidden, temperature))
                }
            });
        }
        Ok(())
    }

    /// Extends the context by the nodes of the target's forest that the passes name as their sources.
    fn store_nodes(&self, devices: &mut Devices, batch: &[Pass<'_>]) -> Result<()> {
        let sources =
            self.feed.fetch_nodes(devices, &Vec::from_iter(batch.iter().flat_map(|pass| pass.sources).copied()))?;
        let fetched =
            with_first_rows(batch).map(|(row, pass)| Pass { sources: &sources[row..][..pass.row_count()], ..*pass });
        devices[self.site].run_batch(self.store_kv_nodes, &Vec::from_iter(fetched)).map(drop)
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

impl DraftModel for DFlash {
    fn traits(&self) -> DraftTraits {
        let block_depth = (self.longest_block > self.block_size).then_some(self.block_size - self.first_row);
        DraftTraits { block_depth, ..DraftTraits::default() }
    }

    fn holders(&self) -> Vec<Holder> {
        vec![Holder { site: self.site, sequence: self.sequence }]
    }

    fn feed(&self) -> Option<&TapFeed> {
        Some(&self.feed)
    }

    fn prefill(&mut self, devices: &mut Devices, chunks: &mut [(Chunk<'_>, &mut DraftState)]) -> Result<()> {
        let batch = Vec::from_iter(chunks.iter().map(|(chunk, _)| chunk.pass()));
        devices[self.site].run_batch(self.store_kv_chunk, &batch).map(drop)
    }

    fn begin(&mut self, devices: &mut Devices, anchors: &[(Anchor<'_>, &DraftState)], long_block: bool) -> Result<()> {
        let rows = if long_block { self.longest_block } else { self.block_size };
        self.guesses.clear();
        anchors.chunks(self.rows / rows).try_for_each(|anchors| self.run_blocks(devices, anchors, rows))
    }

    fn candidates(&self, member: usize) -> &dyn Candidates {
        &*self.guesses[member]
    }

    fn commit(&mut self, devices: &mut Devices, kept: &mut [Kept<'_>]) -> Result<()> {
        let (rows, mut batch) = (Vec::from_iter(kept.iter().map(|kept| Vec::from_iter(kept.rows()))), Vec::new());
        for (kept, rows) in kept.iter().zip(&rows) {
            // With lookup, a path may be longer than a pass.
            for (start, sources) in (kept.start..).step_by(self.rows).zip(rows.chunks(self.rows)) {
                if batch_rows(&batch) + sources.len() > self.rows {
                    self.store_nodes(devices, &std::mem::take(&mut batch))?;
                }
                batch.push(Pass { place: kept.place, sources, ..Pass::new(start, Rows::Consecutive(sources.len())) });
            }
        }
        self.store_nodes(devices, &batch)
    }
}
