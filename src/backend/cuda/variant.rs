//! The one table that says which kernels a card gets.

/// Tensor-core instructions, in the order of `MMA_KIND` in `kernels/common/base.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mma {
    Shuffles,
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
    /// The compute capabilities, without their dot, that take this variant.
    pub architectures: &'static [u32],
    /// The oldest that can be forced to run it.
    oldest: u32,
    pub mma: Mma,
    pub copying: Copying,
    /// Whether a kernel may start before the one before it has ended.
    pub early_launch: bool,
    /// The most rows for which the weights are read once.
    pub slab_rows: usize,
    /// Dynamic shared memory that a matmul may take.
    pub shared_bytes: usize,
}

/// What the matmul keeps in shared memory beside its ring.
const STATIC_SHARED: usize = 2048;

const PORTABLE: Variant = Variant {
    name: "portable",
    architectures: &[70],
    oldest: 70,
    mma: Mma::Shuffles,
    copying: Copying::Plain,
    early_launch: false,
    slab_rows: 64,
    shared_bytes: (64 << 10) - STATIC_SHARED,
};

const AMPERE: Variant = Variant {
    name: "ampere",
    architectures: &[80, 86, 89],
    oldest: 80,
    mma: Mma::K16,
    copying: Copying::Async,
    shared_bytes: (99 << 10) - STATIC_SHARED,
    ..PORTABLE
};

const BLACKWELL: Variant = Variant {
    name: "blackwell",
    architectures: &[100, 120],
    oldest: 90,
    copying: Copying::Bulk,
    early_launch: true,
    ..AMPERE
};

pub static VARIANTS: [Variant; 5] = [
    PORTABLE,
    Variant { name: "turing", architectures: &[75], oldest: 75, mma: Mma::K8, ..PORTABLE },
    AMPERE,
    Variant {
        name: "hopper",
        architectures: &[90],
        mma: Mma::Warpgroup,
        slab_rows: 128,
        shared_bytes: (227 << 10) - STATIC_SHARED,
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

    /// Mirrors `PRODUCER_THREADS` in `kernels/matmul.cu`.
    pub fn matmul_threads(&self, rows: usize) -> usize {
        256 + if self.copying == Copying::Bulk && rows < 128 { 32 } else { 128 }
    }
}
