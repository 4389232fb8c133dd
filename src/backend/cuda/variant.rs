//! The one table that says which kernels a card gets.

use super::compiler::{TURING, Target};

/// The most rows in one tile of a prompt's matmul.
pub const GEMM_ROWS: usize = 128;

/// Tensor-core instructions, in the order of `MMA_KIND` in `kernels/common/base.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mma {
    Shuffles,
    K4,
    K8,
    K16,
    Warpgroup,
}

/// How shared memory is filled, in the order of `COPY_KIND`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Copying {
    Plain,
    Async,
    Bulk,
}

/// One consistent set of kernels.
#[derive(Debug, PartialEq, Eq)]
pub struct Variant {
    pub name: &'static str,
    /// The compute capabilities, without their dot, that take this variant. The most common comes first.
    pub architectures: &'static [u32],
    /// The oldest that can be forced to run it.
    pub oldest: u32,
    pub mma: Mma,
    /// Whether each chunk of a matmul is summed in f16 and folded into f32, which a GeForce does twice as fast.
    pub half_sums: bool,
    pub copying: Copying,
    /// Whether a kernel may start before the one before it has ended.
    pub early_launch: bool,
    /// The most rows for which the weights are read once.
    pub slab_rows: usize,
    /// The shared memory that a block may take, on the card that has least.
    pub shared_bytes: usize,
}

const PORTABLE: Variant = Variant {
    name: "portable",
    architectures: &[],
    oldest: 70,
    mma: Mma::Shuffles,
    half_sums: false,
    copying: Copying::Plain,
    early_launch: false,
    slab_rows: 32,
    shared_bytes: 64 << 10,
};

const AMPERE: Variant = Variant {
    name: "ampere",
    architectures: &[86, 80, 89],
    oldest: 80,
    mma: Mma::K16,
    half_sums: true,
    copying: Copying::Async,
    slab_rows: 64,
    shared_bytes: 99 << 10,
    ..PORTABLE
};

const BLACKWELL: Variant = Variant {
    name: "blackwell",
    architectures: &[120, 121, 100, 103],
    oldest: 90,
    copying: Copying::Bulk,
    early_launch: true,
    ..AMPERE
};

pub static VARIANTS: [Variant; 6] = [
    PORTABLE,
    Variant { name: "volta", architectures: &[70], mma: Mma::K4, slab_rows: 64, shared_bytes: 96 << 10, ..PORTABLE },
    Variant {
        name: "turing",
        architectures: &[75],
        oldest: 75,
        mma: Mma::K8,
        half_sums: true,
        slab_rows: 64,
        ..PORTABLE
    },
    AMPERE,
    Variant {
        name: "hopper",
        architectures: &[90],
        mma: Mma::Warpgroup,
        half_sums: false,
        slab_rows: 128,
        shared_bytes: 227 << 10,
        ..BLACKWELL
    },
    BLACKWELL,
];

impl Variant {
    /// A card that the table does not list takes the portable variant, never a neighbour's.
    pub fn for_architecture(architecture: u32) -> &'static Self {
        VARIANTS.iter().find(|variant| variant.architectures.contains(&architecture)).unwrap_or(&VARIANTS[0])
    }

    pub fn runs_on(&self, architecture: u32) -> bool {
        if self.mma == Mma::Warpgroup { architecture == self.oldest } else { architecture >= self.oldest }
    }

    pub fn cubin_for(&self, architecture: u32) -> Target {
        Target { arch: architecture, specific: self.copying == Copying::Bulk, ptx: false }
    }

    /// For a card that these kernels were not made for and that NVRTC does not know. Its driver compiles the PTX.
    pub fn ptx_for(&self, architecture: u32) -> Option<Target> {
        let arch = self.oldest.max(TURING);
        let is_foreign = architecture >= arch && !self.architectures.contains(&architecture);
        is_foreign.then_some(Target { arch, specific: false, ptx: true })
    }

    /// What is left for a matmul's ring and codebook, beside its barriers and tables.
    pub fn ring_bytes(&self) -> usize {
        self.shared_bytes - 2048
    }

    /// What a matmul's block keeps in flight while the kernels before it run, whose loads queue behind these bytes. On an H100,
    /// both half as many and half as many again are slower. An RTX 50 has half that bandwidth for each multiprocessor.
    pub fn waiting_bytes(&self) -> usize {
        if self.mma == Mma::Warpgroup { 40 << 10 } else { 20 << 10 }
    }

    /// Plain loads wait in registers, which serve as a further slot of the ring.
    pub fn least_slots(&self) -> usize {
        if self.copying == Copying::Plain { 1 } else { 2 }
    }

    /// Whether long prompts have a matmul of their own. The others take decoding's, which has room for fewer rows.
    pub fn has_gemm(&self) -> bool {
        !self.gemm_tiles().is_empty()
    }

    /// Up to four slabs, reading the weights once for each is quicker than rounding them to int8, or than tiles without split-K.
    pub fn short_prompt_tokens(&self) -> usize {
        if self.has_gemm() { 4 * self.slab_rows } else { 0 }
    }

    /// Whether a step's matmul of so many rows can finish a SwiGLU. With fewer, the next matmul gains more by starting beside
    /// that operation's own kernel than the kernel costs. Quadpairs have no registers for it.
    pub fn fuses_swiglu(&self, rows: usize) -> bool {
        self.mma >= Mma::K8 && rows >= 32
    }

    /// The rows of the tiles that a prompt's matmul is compiled for. A short pass takes the smallest that holds it whole.
    /// Without warpgroups, the largest tile already skips a slab that has no rows.
    pub fn gemm_tiles(&self) -> &'static [usize] {
        match self.mma {
            Mma::Shuffles | Mma::K4 => &[],
            Mma::K8 | Mma::K16 => &[32, GEMM_ROWS],
            Mma::Warpgroup => &[32, 64, GEMM_ROWS],
        }
    }

    /// The chunks that the delta rule's scan keeps in shared memory. Plain loads cannot run ahead.
    pub fn scan_stages(&self) -> usize {
        if self.copying == Copying::Plain { 2 } else { 3 }
    }

    /// The blocks of the experts' matmul, for groups of so many rows, that a multiprocessor has registers for.
    pub fn expert_blocks(&self, rows: usize) -> usize {
        match (self.mma, rows) {
            (Mma::Shuffles | Mma::K4, _) => 1,
            (_, ..=8) => 2,
            _ => {
                if self.half_sums {
                    1
                } else {
                    2
                }
            }
        }
    }

    /// Mirrors `PRODUCER_THREADS` in `kernels/matmul/stream.cuh`.
    pub fn matmul_threads(&self, rows: usize) -> usize {
        256 + if self.copying == Copying::Bulk && rows < self.slab_rows { 64 } else { 128 }
    }
}
