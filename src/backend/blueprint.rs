//! Everything that one device is to hold and run, as plain data.

use super::experts::ExpertLayer;
use super::ids::*;
use super::op::Op;
use crate::format::Tensor;

/// The most rows in one pass.
pub const MAX_ROWS: usize = 256;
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

/// The precision of cached keys and values.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum KvType {
    #[default]
    F16,
    /// Blocks of 32 values of one head of one token, with an f16 scale.
    Q8_0,
}

/// One model's view of one text. Its caches and states are committed and reset together.
#[derive(Clone, Copy, Debug)]
pub struct Sequence {
    /// `start` + rows never exceeds this in a pass over consecutive rows, nor `start` + 1 in a pass over a tree.
    pub context: usize,
    /// The most nodes in a tree, root included.
    pub tree_nodes: usize,
    pub kv_type: KvType,
}

impl Sequence {
    /// Node n of a tree waits in slot `start` + n until it is committed.
    pub fn slots(&self) -> usize {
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
    /// Tokens that it has room for. Under a window, they are a ring that slots wrap around.
    pub fn slots(&self, sequence: &Sequence) -> usize {
        // A multiple of every back end's tile.
        const RING_UNIT: usize = 64;
        let ring = self.window.map_or(usize::MAX, |window| (window + MAX_ROWS).next_multiple_of(RING_UNIT));
        sequence.slots().min(ring)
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
    /// Its arithmetic may depend on the rows and their positions, but on nothing else.
    Prefill,
    /// The same, but run at every step, so worth a graph. For a draft's block or context.
    Block,
    /// Takes [`Rows::Nodes`](super::Rows::Nodes), and leaves the committed sequence as it is.
    Tree,
}

#[derive(Clone)]
pub struct Program {
    pub kind: ProgramKind,
    /// The most rows in a pass, up to [`MAX_ROWS`].
    pub rows: usize,
    pub ops: Vec<Op>,
}
