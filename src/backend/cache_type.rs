//! The precisions that keys and values can be cached in.

use serde::{Deserialize, Serialize};

/// The precision of cached keys and values.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum CacheType {
    #[default]
    F16,
    /// Blocks of 32 values of one head of one token, at eight bits each, with an f16 scale.
    Q8_0,
    /// The same at four bits each.
    Q4_0,
}

impl CacheType {
    /// From the largest to the smallest.
    pub(crate) const ALL: [Self; 3] = [Self::F16, Self::Q8_0, Self::Q4_0];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::F16 => "f16",
            Self::Q8_0 => "q8_0",
            Self::Q4_0 => "q4_0",
        }
    }

    /// For each value, scales aside.
    pub(crate) fn bits(self) -> usize {
        match self {
            Self::F16 => 16,
            Self::Q8_0 => 8,
            Self::Q4_0 => 4,
        }
    }

    pub(crate) fn is_quantized(self) -> bool {
        self != Self::F16
    }
}
