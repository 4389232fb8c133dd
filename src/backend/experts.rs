//! A layer of routed experts, as plain data.

use serde::{Deserialize, Serialize};

use crate::format::Tensor;

/// The most routed experts in a layer.
pub const MAX_EXPERTS: usize = 512;
/// The most that one row is routed to.
pub const MAX_USED_EXPERTS: usize = 32;

/// How much of a card the routed experts may take. The CPU always holds all of them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ExpertCache {
    #[default]
    All,
    /// The least that is worth having.
    OneLayer,
    Bytes(u64),
}

/// Where a card's routed experts are.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct ExpertShare {
    pub experts: usize,
    pub on_card: usize,
    pub card_bytes: u64,
    /// What would be pinned to hold all of them. Zero if all are on the card.
    pub host_bytes: u64,
}

/// What the expert caches did. An expert counts once for each pass that needs it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ExpertTraffic {
    pub hits: u64,
    pub misses: u64,
    pub uploaded_bytes: u64,
}

impl ExpertTraffic {
    pub(crate) fn plus(self, other: Self) -> Self {
        let uploaded_bytes = self.uploaded_bytes + other.uploaded_bytes;
        Self { hits: self.hits + other.hits, misses: self.misses + other.misses, uploaded_bytes }
    }
}

/// One SwiGLU network: down · (silu(gate · x) ⊙ up · x).
#[derive(Clone)]
pub struct Expert {
    pub gate: Tensor,
    pub up: Tensor,
    pub down: Tensor,
}

impl Expert {
    pub fn tensors(&self) -> [&Tensor; 3] {
        [&self.gate, &self.up, &self.down]
    }
}

/// The gate and up matrices of all routed experts.
#[derive(Clone)]
pub enum ExpertStack {
    Split {
        gate: Tensor,
        up: Tensor,
    },
    /// Each expert's gate rows are followed by its up rows.
    Fused(Tensor),
}

/// Each row goes to the `used` experts with the highest logits, the lower id first among equals. Their results are
/// weighted by the softmax of those logits and added in that order, and the shared expert's comes last.
#[derive(Clone)]
pub struct ExpertLayer {
    /// A row of F32, F16 or BF16 for each routed expert. If a second tensor follows, the sigmoid of its one logit
    /// weighs the shared expert.
    pub router: Vec<Tensor>,
    pub used: usize,
    pub input: ExpertStack,
    /// The down matrices of all routed experts.
    pub down: Tensor,
    /// The expert that every row goes to.
    pub shared: Option<Expert>,
}

impl ExpertLayer {
    /// How many routed experts there are.
    pub fn count(&self) -> usize {
        self.router[0].rows
    }

    /// The experts that one row goes to, the shared one included.
    pub fn ranks(&self) -> usize {
        self.used + usize::from(self.shared.is_some())
    }

    pub fn router_outputs(&self) -> usize {
        self.router.iter().map(|tensor| tensor.rows).sum()
    }

    /// Of the input and of the result.
    pub fn width(&self) -> usize {
        self.router[0].columns
    }

    pub fn routed(&self, index: usize) -> Expert {
        let inner = self.down.columns;
        let nth = |stack: &Tensor, place: usize, rows: usize| stack.slice_rows(place * rows..(place + 1) * rows);
        let (gate, up) = match &self.input {
            ExpertStack::Split { gate, up } => (nth(gate, index, inner), nth(up, index, inner)),
            ExpertStack::Fused(both) => (nth(both, 2 * index, inner), nth(both, 2 * index + 1, inner)),
        };
        Expert { gate, up, down: nth(&self.down, index, self.width()) }
    }

    /// The tensors that hold the routed experts.
    pub fn stacks(&self) -> Vec<&Tensor> {
        match &self.input {
            ExpertStack::Split { gate, up } => vec![gate, up, &self.down],
            ExpertStack::Fused(both) => vec![both, &self.down],
        }
    }

    pub fn tensors(&self) -> Vec<&Tensor> {
        self.router.iter().chain(self.stacks()).chain(self.shared.iter().flat_map(Expert::tensors)).collect()
    }
}
