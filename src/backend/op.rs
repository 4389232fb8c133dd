//! The operations of a program. Each acts on all rows of the pass.
//!
//! Besides the blueprint's buffers they use two registers, whose form is the back end's own business: the *operand*,
//! which a matrix multiplies, and the *product*, which that gives. A register keeps its value until an operation
//! writes it again, or the program ends. A feed-forward block reads:
//!
//! ```text
//! Normalize(stream)  Project(gate and up)  SwiGlu  Project(down)  Add(stream)
//! ```

use super::ids::{BufferId, CacheId, ExpertsId, MatrixId, StateId, VectorId};

#[derive(Clone, Copy, Debug)]
pub enum Op {
    /// operand = buffer.
    Load { from: BufferId },
    /// operand = the RMS norm of the buffer.
    Normalize { from: BufferId, norm: Norm },
    /// Writes the RMS norm of whole rows into another buffer, from `column` on.
    NormalizeInto { from: BufferId, norm: Norm, to: BufferId, column: usize },
    /// Mixes each row of a buffer with the rows before it. Only for consecutive rows.
    Convolve(Convolution),
    /// product = matrix · operand + bias.
    Project { matrix: MatrixId },
    /// buffer = product.
    Store { to: BufferId },
    /// buffer += product.
    Add { to: BufferId },
    /// Copies whole rows into a wider buffer, from `column` on.
    Copy { from: BufferId, to: BufferId, column: usize },
    /// Row r of `to` = row [`sources`](super::Pass::sources)`[r]` of `from`, another buffer of the same width.
    Gather { from: BufferId, to: BufferId },
    /// operand = silu(gate) ⊙ up, from a product of `[gate | up]`.
    SwiGlu,
    /// product = what a layer of experts makes of the RMS norm of the buffer.
    Experts { from: BufferId, norm: Norm, experts: ExpertsId },
    /// Caches the keys and values of a product of `[q | k | v]`; operand = the attention's result, by head.
    Attend(Attention),
    /// Caches the keys and values of a product of `[k | v]`.
    StoreKv(Keys),
    /// operand = the gated delta rule's normed and gated result, from a product of `[q | k | v | z | beta | alpha]`.
    DeltaNet(DeltaNet),
    /// Only between a `Project` and a `Select` that neither samples nor steers. The best [`RESCORED`](super::RESCORED) tokens get
    /// their logits from this matrix instead. It has one part, of five bits or more, and no bias.
    Rescore { matrix: MatrixId },
    /// Takes the product as logits, and ends the program with a [`Choice`](super::Choice) for each row.
    Select,
}

/// weight ⊙ x / √(mean(x²) + epsilon).
#[derive(Clone, Copy, Debug)]
pub struct Norm {
    pub weight: VectorId,
    pub epsilon: f32,
}

/// Row r, column c of the result is the sum over taps t ≤ r of
/// `(base[t][c] + dynamic[r][column + t · groups + c / group]) · from[r - t][c]`. The three buffers are distinct.
#[derive(Clone, Copy, Debug)]
pub struct Convolution {
    pub from: BufferId,
    pub to: BufferId,
    /// Whether the result is added to `to`, or replaces it.
    pub add: bool,
    /// One row of the buffer's width for each tap.
    pub base: VectorId,
    pub dynamic: BufferId,
    pub column: usize,
    /// The columns that share a dynamic weight: a multiple of [`WIDTH_UNIT`](super::WIDTH_UNIT) that divides the width.
    pub group: usize,
}

/// Which two values of a head turn together as pair j of n.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pairing {
    /// 2j and 2j + 1.
    Adjacent,
    /// j and j + n (NEOX).
    Halves,
}

#[derive(Clone, Copy, Debug)]
pub struct Rope {
    /// Radians per position for each pair, with any scaling applied. Values beyond the pairs stay as they are.
    pub frequencies: VectorId,
    pub pairing: Pairing,
    /// Multiplies cosine and sine; one, except under YaRN.
    pub magnitude: f32,
}

/// How keys reach a cache: the norm over each head, then RoPE.
#[derive(Clone, Copy, Debug)]
pub struct Keys {
    pub cache: CacheId,
    pub norm: Option<Norm>,
    pub rope: Rope,
}

#[derive(Clone, Copy, Debug)]
pub struct Attention {
    pub keys: Keys,
    /// Query heads: a multiple of the cache's.
    pub heads: usize,
    pub query_norm: Option<Norm>,
    /// Each query head is followed by as many gate values, whose sigmoid multiplies its result.
    pub gated: bool,
    /// A query at position a sees a key at position c only if a - c is less than this.
    pub window: Option<usize>,
    /// If false, each row sees all rows of the pass. Only for consecutive rows.
    pub causal: bool,
}

/// Value head h uses key head h mod `key_heads`.
#[derive(Clone, Copy, Debug)]
pub struct DeltaNet {
    pub state: StateId,
    /// [`CONV_TAPS`](super::CONV_TAPS) weights per channel; the last is the current token's.
    pub convolution: VectorId,
    /// Per value head: log decay = rate · softplus(alpha + bias).
    pub decay_rate: VectorId,
    pub decay_bias: VectorId,
    /// Over each head's result. Its epsilon also serves the unit length of queries and keys.
    pub norm: Norm,
}
