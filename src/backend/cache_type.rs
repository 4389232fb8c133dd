//! The precisions that keys and values can be cached in.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// How the keys or the values of a cache are stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) enum Precision {
    #[default]
    F16,
    /// Blocks of 32 values of one head of one token, at eight bits each, with an f16 scale.
    Q8_0,
    /// The same blocks at four bits each.
    Q4_0,
}

impl Precision {
    const ALL: [Self; 3] = [Self::F16, Self::Q8_0, Self::Q4_0];

    fn name(self) -> &'static str {
        match self {
            Self::F16 => "f16",
            Self::Q8_0 => "q8_0",
            Self::Q4_0 => "q4_0",
        }
    }

    /// The bits of one value, scales aside.
    pub fn bits(self) -> usize {
        match self {
            Self::F16 => 16,
            Self::Q8_0 => 8,
            Self::Q4_0 => 4,
        }
    }
}

/// The precision of cached keys and values. It is written as one type for both, such as `q8_0`, or as that of the keys
/// and that of the values, such as `q8_0,q4_0`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct CacheType {
    pub(crate) keys: Precision,
    pub(crate) values: Precision,
}

impl CacheType {
    pub const F16: Self = Self { keys: Precision::F16, values: Precision::F16 };
    pub const Q8_0: Self = Self { keys: Precision::Q8_0, values: Precision::Q8_0 };
    /// Keys of eight bits and values of four. Most of a small cache's error is in its keys.
    pub const Q8_0_Q4_0: Self = Self { keys: Precision::Q8_0, values: Precision::Q4_0 };
    pub const Q4_0: Self = Self { keys: Precision::Q4_0, values: Precision::Q4_0 };

    /// The bits of one key's value and one value's together, scales aside.
    pub(crate) fn pair_bits(self) -> usize {
        self.keys.bits() + self.values.bits()
    }

    pub(crate) fn is_quantized(self) -> bool {
        self != Self::F16
    }

    /// Whether queries, keys and values go through a Hadamard transform, and attention's results back through it. That
    /// changes no dot product, but spreads an outlier that would take most of a block's sixteen levels.
    pub(crate) fn is_rotated(self) -> bool {
        self.keys == Precision::Q4_0 || self.values == Precision::Q4_0
    }
}

impl FromStr for CacheType {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let named = |name: &str| Precision::ALL.into_iter().find(|kind| kind.name().eq_ignore_ascii_case(name.trim()));
        let (keys, values) = text.split_once(',').unwrap_or((text, text));
        let both = named(keys).zip(named(values)).map(|(keys, values)| Self { keys, values });
        both.ok_or("expected f16, q8_0 or q4_0, or one of them for keys and one for values, as in q8_0,q4_0")
    }
}

impl fmt::Display for CacheType {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.keys.name())?;
        if self.keys == self.values { Ok(()) } else { write!(formatter, ",{}", self.values.name()) }
    }
}
