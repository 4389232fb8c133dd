//! A kernel launch as plain data, so that the memory plan can count it without a card.

use bytemuck::Pod;

use super::arguments::Frame;
use super::driver::{Address, Geometry};
use super::memory_map::Hardware;
use super::sources::ModuleKind;

/// One kernel launch, complete but for the compiled function.
#[derive(Clone)]
pub struct Launch {
    pub module: ModuleKind,
    pub kernel: &'static str,
    pub geometry: Geometry,
    /// The dynamic shared memory that the kernel uses. The geometry may ask for more, to keep blocks apart.
    pub used_shared_bytes: usize,
    /// Laid out as the fields of a C struct, without padding at the end.
    pub arguments: Vec<u8>,
    /// For a profile: the operation's shape, and the bytes of weights or state that it reads.
    pub shape: String,
    pub read_bytes: usize,
    /// Set on the matmuls of a layer of experts, which a cache must first bring.
    pub experts: Option<ExpertStage>,
    /// Set on the matmul of a streamed matrix, to that matrix's turn in the ring.
    pub turn: Option<usize>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct ExpertStage {
    pub layer: usize,
    /// Where the router has left a flag for each expert.
    pub is_needed: Address,
}

impl Launch {
    pub fn new(module: ModuleKind, kernel: &'static str, grid: [usize; 3], threads: usize) -> Self {
        let geometry = Geometry { grid, threads, shared_bytes: 0 };
        let (used_shared_bytes, arguments, shape, read_bytes, experts, turn) = Default::default();
        Self { module, kernel, geometry, used_shared_bytes, arguments, shape, read_bytes, experts, turn }
    }

    /// A kernel that only notes, at `stamp`, when the kernels before it ended.
    pub fn end_of_pass(stamp: Address) -> Self {
        Self::new(ModuleKind::Rows, "end_of_pass", [1, 1, 1], 32).with(Frame { pass: 0, stamp })
    }

    pub fn described(self, shape: String, read_bytes: usize) -> Self {
        Self { shape, read_bytes, ..self }
    }

    pub fn label(&self) -> String {
        format!("{} {}", self.kernel, self.shape).trim_end().to_owned()
    }

    pub fn shared(mut self, bytes: usize) -> Self {
        (self.geometry.shared_bytes, self.used_shared_bytes) = (bytes, bytes);
        self
    }

    /// Asks for enough shared memory that each of so many blocks gets a multiprocessor to itself. Blocks that start
    /// early would otherwise pair up on those that are free first.
    pub fn spread(mut self, blocks: usize, hardware: Hardware) -> Self {
        if hardware.variant.early_launch && (hardware.multiprocessors / 3..=hardware.multiprocessors).contains(&blocks)
        {
            self.geometry.shared_bytes = self.used_shared_bytes.max(hardware.shared_bytes / 2);
        }
        self
    }

    pub fn with(mut self, argument: impl Pod) -> Self {
        self.arguments.resize(self.arguments.len().next_multiple_of(align_of_val(&argument)), 0);
        self.arguments.extend(bytemuck::bytes_of(&argument));
        self
    }

    /// Adds an argument that the kernel declares as `int`.
    pub fn int(self, value: impl Into<usize>) -> Self {
        self.with(value.into() as u32)
    }
}
