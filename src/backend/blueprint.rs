//! Everything that one device is to hold and run, as plain data.

use std::ops::Range;

use anyhow::{Result, bail, ensure};

use super::cache_type::CacheType;
use super::experts::{ExpertCache, ExpertLayer};
use super::ids::*;
use super::op::Op;
use super::pass::{Pass, Rows, batch_rows};
use super::place::{Capacity, Commit, PAGE_TOKENS, Place};
use crate::format::Tensor;

/// The most rows in one pass, except over a prompt.
pub const MAX_ROWS: usize = 256;
/// The most rows in one pass over a prompt, on any device.
pub const MAX_PREFILL_ROWS: usize = 4096;
/// A prompt gives the same bits wherever it is cut into passes, as long as each starts at a multiple of this.
pub const PREFILL_GRID: usize = PAGE_TOKENS;
/// The size of a delta-net head, on the key side and the value side.
pub const DELTA_HEAD: usize = 128;
/// The tokens that a delta-net convolution spans.
pub const CONV_TAPS: usize = 4;
/// The largest attention head.
pub const MAX_HEAD: usize = 256;
/// Widths of buffers, operands and attention heads are multiples of this.
pub const WIDTH_UNIT: usize = 4;

/// Declares the lists of a blueprint, each with the type of its index and the method that adds to it.
macro_rules! blueprint {
    ($($list:ident: $item:ty, $id:ident, $add:ident;)*) => {
        /// Models that share a device share a blueprint, which is how a draft borrows the target's output matrix.
        #[derive(Clone, Default)]
        pub struct Blueprint {
            $(pub $list: Vec<$item>,)*
            pub expert_cache: ExpertCache,
            pub streaming: Streaming,
            /// The matrices that a card may multiply with a prompt in [int8](super::Arithmetic::Int8).
            pub int8_matrices: Range<usize>,
            pub capacity: Capacity,
        }

        $(
            impl Blueprint {
                pub fn $add(&mut self, item: $item) -> $id {
                    self.$list.push(item);
                    $id(self.$list.len() - 1)
                }
            }

            impl std::ops::Index<$id> for Blueprint {
                type Output = $item;

                fn index(&self, id: $id) -> &$item {
                    &self.$list[id.0]
                }
            }
        )*
    };
}

blueprint! {
    matrices: Matrix, MatrixId, add_matrix;
    experts: ExpertLayer, ExpertsId, add_experts;
    vectors: Vec<f32>, VectorId, add_vector;
    buffers: Buffer, BufferId, add_buffer;
    sequences: Sequence, SequenceId, add_sequence;
    caches: KvCache, CacheId, add_cache;
    states: DeltaState, StateId, add_state;
    programs: Program, ProgramId, add_program;
}

impl Blueprint {
    /// The matrices of SwiGLUs whose gates and ups are alike, in whole blocks of 128 and with no bias. A card interleaves those.
    pub fn interleaved(&self) -> Vec<MatrixId> {
        let pairs = self.programs.iter().flat_map(|program| program.ops.array_windows());
        let gated =
            pairs.filter_map(|pair| if let [Op::Project { matrix }, Op::SwiGlu] = *pair { Some(matrix) } else { None });
        let are_alike =
            |gate: &Tensor, up: &Tensor| gate.kind == up.kind && gate.rows == up.rows && up.rows.is_multiple_of(128);
        gated
            .filter(|&id| self[id].bias.is_none() && matches!(&self[id].parts[..], [gate, up] if are_alike(gate, up)))
            .collect()
    }

    /// The sequence whose caches or state an operation uses.
    pub fn sequence_of(&self, op: &Op) -> Option<SequenceId> {
        match *op {
            Op::Attend(layer) => Some(self[layer.keys.cache].sequence),
            Op::StoreKv(keys) => Some(self[keys.cache].sequence),
            Op::DeltaNet(layer) => Some(self[layer.state].sequence),
            _ => None,
        }
    }

    /// The pages of each cache of a sequence that keeps every token.
    pub fn pages(&self, sequence: SequenceId) -> usize {
        self.capacity.pages.max(self[sequence].cells().div_ceil(PAGE_TOKENS))
    }

    /// The pages of one cache, for all texts.
    pub fn cache_pages(&self, cache: &KvCache) -> usize {
        cache.ring(&self[cache.sequence]).map_or(self.pages(cache.sequence), |ring| ring * self.capacity.slots)
    }

    /// Fails if a pass is not of the program's kind, or would write beyond a buffer, a cache or its own pages.
    pub fn check_room(&self, program: &Program, batch: &[Pass<'_>]) -> Result<()> {
        let rows = batch_rows(batch);
        ensure!((1..=program.rows).contains(&rows), "a pass of {rows} rows, in a program for {}", program.rows);
        ensure!(batch.len() <= self.capacity.slots, "a batch of {} texts exceeds the slots", batch.len());
        ensure!(
            batch.iter().all(|pass| pass.is_short_prompt == batch[0].is_short_prompt),
            "a short prompt cannot share a pass with a long one"
        );
        // A program serves one model, and so uses one sequence at most.
        let sequence = program.ops.iter().find_map(|op| self.sequence_of(op));
        for pass in batch {
            let (tokens, nodes) = match (pass.rows, program.kind) {
                (Rows::Nodes { tree, .. }, ProgramKind::Tree) => (pass.start + 1, tree.size()),
                (Rows::Consecutive(count), ProgramKind::Prefill | ProgramKind::Block) => (pass.start + count, 0),
                (_, kind) => bail!("the wrong kind of rows for a {kind:?} program"),
            };
            let Some(sequence) = sequence else { continue };
            let room = self[sequence];
            ensure!(tokens <= room.context, "{tokens} tokens exceed the context of {}", room.context);
            self.check_place(sequence, pass.place, tokens.max(pass.start + nodes), (pass.log_offset, nodes))?;
        }
        Ok(())
    }

    /// Fails unless the path could be one of a tree that passed [`check_room`](Self::check_room).
    pub fn check_commit(&self, sequence: SequenceId, commit: &Commit<'_>) -> Result<()> {
        ensure!(commit.path.is_sorted_by(|a, b| a < b), "a path must run down the tree");
        ensure!(commit.start < self[sequence].context, "a path cannot start beyond the context");
        let nodes = commit.path.last().map_or(0, |last| last + 1);
        self.check_place(sequence, commit.place, commit.start + nodes, (commit.log_offset, nodes))
    }

    fn check_place(&self, sequence: SequenceId, place: Place<'_>, cells: usize, log: (usize, usize)) -> Result<()> {
        let (room, (log_offset, nodes), pages) = (self[sequence], log, self.pages(sequence));
        ensure!(nodes <= room.tree_nodes, "a tree of {nodes} nodes exceeds the limit of {}", room.tree_nodes);
        ensure!(log_offset + nodes <= room.forest_nodes, "the trees exceed the limit of {} nodes", room.forest_nodes);
        ensure!(place.slot < self.capacity.slots, "there is no slot {}", place.slot);
        let has_pages = place.pages.is_empty() || cells <= place.pages.len() * PAGE_TOKENS;
        ensure!(has_pages && place.pages.iter().all(|&page| (page as usize) < pages), "a text lacks its pages");
        Ok(())
    }
}

/// The matrices that a card may leave in host memory and upload in each pass. The CPU holds all of its own.
#[derive(Clone, Copy, Default)]
pub struct Streaming {
    /// So many of the blueprint's first matrices may stream. A program that uses one uses all, once each and in order.
    pub matrices: usize,
    /// The most bytes of them that stay on the card.
    pub resident_bytes: u64,
}

/// Tensors that take the same input, stacked: the product's columns are the rows of each part in turn.
/// The parts may differ in type.
#[derive(Clone)]
pub struct Matrix {
    pub parts: Vec<Tensor>,
    /// One value per row of the stack.
    pub bias: Option<VectorId>,
}

impl Matrix {
    pub fn inputs(&self) -> usize {
        self.parts[0].columns
    }

    pub fn outputs(&self) -> usize {
        self.parts.iter().map(|part| part.rows).sum()
    }
}

/// Rows of f32 that outlive a pass: a residual stream, or taps.
#[derive(Clone, Copy, Debug)]
pub struct Buffer {
    pub rows: usize,
    pub width: usize,
}

/// One model's view of the texts. A text's caches and states in it are committed and reset together.
#[derive(Clone, Copy, Debug)]
pub struct Sequence {
    /// `start` + rows never exceeds this in a pass over consecutive rows, nor `start` + 1 in a pass over a tree.
    pub context: usize,
    /// The most nodes in a tree, root included.
    pub tree_nodes: usize,
    /// The most nodes in the trees of all texts together.
    pub forest_nodes: usize,
    pub kv_type: CacheType,
}

impl Sequence {
    /// The most cells of a cache that one text takes. Node n of a tree waits in cell `start` + n until it is committed.
    pub fn cells(&self) -> usize {
        self.context + self.tree_nodes
    }
}

/// The keys and values of one attention layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KvCache {
    pub sequence: SequenceId,
    pub kv_heads: usize,
    pub head_size: usize,
    /// If set, only so many tokens before a pass are kept, and the cache takes no trees.
    pub window: Option<usize>,
}

impl KvCache {
    /// Under a window, the pages of each slot, which form a ring that the cells wrap around.
    pub fn ring(&self, sequence: &Sequence) -> Option<usize> {
        self.window.map(|window| sequence.cells().min(window + MAX_ROWS).div_ceil(PAGE_TOKENS))
    }
}

/// The recurrent state and convolution history of one delta-net layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeltaState {
    pub sequence: SequenceId,
    pub key_heads: usize,
    pub value_heads: usize,
}

impl DeltaState {
    /// The convolution's channels: queries, keys and values.
    pub fn channels(&self) -> usize {
        (2 * self.key_heads + self.value_heads) * DELTA_HEAD
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ProgramKind {
    /// Takes [`Rows::Consecutive`](super::Rows::Consecutive), and commits them as it goes. For prompts.
    /// A row's bits depend only on the tokens before it, if passes start at multiples of [`PREFILL_GRID`].
    Prefill,
    /// The same, but with no promise about its bits, and run at every step, so worth a graph. For a draft's block or context.
    Block,
    /// Takes [`Rows::Nodes`](super::Rows::Nodes), and leaves the committed sequence as it is.
    Tree,
}

#[derive(Clone)]
pub struct Program {
    pub kind: ProgramKind,
    /// The most rows in a pass, up to [`MAX_ROWS`] or, for a prompt, [`most_prefill_rows`](super::Device::most_prefill_rows).
    pub rows: usize,
    pub ops: Vec<Op>,
}
