//! How one head of one token lies in a cache.

use crate::backend::CacheType;

/// The form of a cached head.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct HeadLayout {
    /// The head size, rounded up to 64.
    pub width: usize,
    pub kv_type: CacheType,
}

impl HeadLayout {
    pub fn new(head_size: usize, kv_type: CacheType) -> Self {
        Self { width: head_size.next_multiple_of(64), kv_type }
    }

    /// The bytes of a key and of a value. Mirrors `VECTOR_BYTES` in `kernels/common/kv_cache.cuh`.
    pub fn vector_bytes(self) -> [usize; 2] {
        let bits = [self.kv_type.keys.bits(), self.kv_type.values.bits()];
        bits.map(|bits| self.width * bits / 8 + if bits < 16 { 16 } else { 0 })
    }

    /// The bytes of a key and its value together.
    pub fn cell_bytes(self) -> usize {
        self.vector_bytes().iter().sum()
    }
}
