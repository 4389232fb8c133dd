//! What kernels take as arguments. Each struct mirrors the one of the same name in `kernels/`.

use bytemuck::{Pod, Zeroable};

use super::driver::{Address, Geometry};
use super::sources::ModuleKind;

/// One kernel launch, complete but for the compiled function.
#[derive(Clone)]
pub struct Launch {
    pub module: ModuleKind,
    pub kernel: &'static str,
    pub geometry: Geometry,
    pub arguments: Vec<Vec<u8>>,
    /// For a profile: the operation's shape, and the bytes of weights or state that it reads.
    shape: String,
    pub streamed_bytes: usize,
}

impl Launch {
    pub fn new(module: ModuleKind, kernel: &'static str, grid: [usize; 3], threads: usize) -> Self {
        let geometry = Geometry { grid, threads, shared_bytes: 0 };
        Self { module, kernel, geometry, arguments: Vec::new(), shape: String::new(), streamed_bytes: 0 }
    }

    pub fn described(self, shape: String, streamed_bytes: usize) -> Self {
        Self { shape, streamed_bytes, ..self }
    }

    pub fn label(&self) -> String {
        format!("{} {}", self.kernel, self.shape).trim_end().to_owned()
    }

    pub fn shared(mut self, bytes: usize) -> Self {
        self.geometry.shared_bytes = bytes;
        self
    }

    pub fn with(mut self, argument: impl Pod) -> Self {
        self.arguments.push(bytemuck::bytes_of(&argument).to_vec());
        self
    }

    /// Adds an argument that the kernel declares as `int`.
    pub fn int(self, value: impl Into<usize>) -> Self {
        self.with(value.into() as u32)
    }
}

macro_rules! mirrored {
    ($($(#[$doc:meta])* $name:ident { $($field:ident: $kind:ty),* $(,)? })*) => {$(
        $(#[$doc])*
        #[repr(C)]
        #[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
        pub struct $name {
            $(pub $field: $kind,)*
        }
    )*};
}

mirrored! {
    Operand { data: Address, squares: Address, chunks: u32, width: u32, epsilon: f32, padding: u32 }
    Product { data: Address, bias: Address, slice_stride: u64, slices: u32, pitch: u32 }
    Weights { records: Address, row_scales: Address, spans: Address, spans_per_block: u32, blocks: u32 }
    Span {
        offset: u64, kind: u32, strips: u32, record_bytes: u32, first_chunk: u32, chunks: u32, first_scale: u32,
        column: u32, columns: u32, slice: u32, end_slice: u32,
    }
    DeltaLayer { state: Address, log: Address, key_heads: u32, value_heads: u32, log_nodes: u32, log_pitch: u32 }
    Cache { data: Address, kv_heads: u32, slots: u32 }
    HeadForm {
        query_norm: Address, key_norm: Address, frequencies: Address, query_epsilon: f32, key_epsilon: f32,
        magnitude: f32, pairs: u32, adjacent_pairs: u32, size: u32,
    }
    Reach { window: u32, causal: u32, parts: u32 }
    Partials { sums: Address, scores: Address, rows: u32, heads: u32 }
    Vocabulary { stretches: Address, size: u32, stretch_length: u32 }
}
