//! A small decoder for each quantised type. Each reads a block as the file has it, but for 16 rows at once.

pub mod k;
pub mod lattice;
pub mod short;

use std::ops::Range;

use half::f16;

use crate::backend::cpu::simd::{LANES, Simd};
use crate::format::TensorType;

/// The 16 blocks at one place of a panel.
#[derive(Clone, Copy)]
pub struct Block<'a, S> {
    pub simd: S,
    halves: &'a [u8],
    words: &'a [[u8; 4 * LANES]],
}

impl<'a, S: Simd> Block<'a, S> {
    #[inline(always)]
    pub fn new<F: Format>(simd: S, bytes: &'a [u8]) -> Self {
        let (halves, words) = bytes.split_at(F::HALVES.len() * LANES);
        Self { simd, halves, words: words.as_chunks().0 }
    }

    #[inline(always)]
    pub fn half(self, index: usize) -> S::Floats {
        // SAFETY: any bits are an f16.
        self.simd.load_f16(&unsafe {
            std::mem::transmute::<[u8; 2 * LANES], [f16; LANES]>(self.halves.as_chunks().0[index])
        })
    }

    /// The same two bytes, as an integer.
    #[inline(always)]
    pub fn short(self, index: usize) -> S::Words {
        self.simd.load_shorts(&self.halves.as_chunks().0[index])
    }

    /// For a type that has one byte in place of its f16s.
    #[inline(always)]
    pub fn lone_byte(self) -> S::Words {
        self.simd.load_bytes(&self.halves.as_chunks().0[0])
    }

    #[inline(always)]
    pub fn word(self, index: usize) -> S::Words {
        self.simd.load_words(&self.words[index])
    }
}

/// How a type's blocks are read, in groups of 32 weights: weight = scale · quant + offset.
pub trait Format {
    /// The weights and the bytes of a block.
    const BLOCK: (usize, usize);
    /// The bytes of a block that are read as f16s. They lie at one end, and the rest is whole words.
    const HALVES: Range<usize>;
    /// The width of a quant. Those of 8 bits have their zero at 128.
    const BITS: u32;
    /// Whether 16 weights share a scale, not 32.
    const SPLIT: bool = false;
    /// Whether two steps share an entry of a codebook.
    const PAIRED: bool = false;
    /// From how many batches of rows on it pays to decode a panel once and keep the result.
    const EXPAND_FROM: usize = usize::MAX;
    /// Whether the blocks come from memory, rather than from the cache.
    const STREAMED: bool = true;

    /// Quants 4 · `step` to 4 · `step` + 3 of a group, as unsigned bytes.
    fn quants<S: Simd>(block: Block<'_, S>, group: usize, step: usize) -> S::Words;

    /// The scale and offset of a group, or of one `half` of it if the format is [`SPLIT`](Self::SPLIT).
    fn scaling<S: Simd>(block: Block<'_, S>, group: usize, half: usize) -> (S::Floats, S::Floats);
}

/// Evaluates `$quantized` with `$format` as the type's [`Format`], or `$float` with `$number` as its number.
macro_rules! by_type {
    ($kind:expr, |$format:ident| $quantized:expr, |$number:ident| $float:expr) => {
        by_type!(
            @match $kind, $number, $float, [F32: f32, F16: half::f16, BF16: half::bf16],
            $format, $quantized, [
                Q8_0: short::Q8, Q4_0: short::Legacy<4, false>, Q4_1: short::Legacy<4, true>,
                Q5_0: short::Legacy<5, false>, Q5_1: short::Legacy<5, true>, IQ4_NL: short::Iq4, MXFP4: short::Fp4,
                Q2_K: k::Q2K, Q3_K: k::Q3K, Q4_K: k::WithMinimums<4>, Q5_K: k::WithMinimums<5>, Q6_K: k::Q6K,
                IQ4_XS: k::Iq4Xs, IQ1_S: lattice::Iq1S, IQ1_M: lattice::Iq1M, IQ2_XXS: lattice::Iq2Xxs,
                IQ2_XS: lattice::Iq2Xs, IQ2_S: lattice::Iq2S, IQ3_XXS: lattice::Iq3Xxs, IQ3_S: lattice::Iq3S
            ]
        )
    };
    (
        @match $kind:expr, $number:ident, $float:expr, [$($plain:ident: $numbers:ty),*],
        $format:ident, $quantized:expr, [$($name:ident: $formats:ty),*]
    ) => {{
        use $crate::backend::cpu::matmul::formats::{k, lattice, short};
        match $kind {
            $($crate::format::TensorType::$plain => {
                type $number = $numbers;
                $float
            })*
            $($crate::format::TensorType::$name => {
                type $format = $formats;
                $quantized
            })*
        }
    }};
}
pub(super) use by_type;

/// Moves `width` bits of every byte from bit `from` to bit `to`, and clears the rest.
#[inline(always)]
fn field<S: Simd>(simd: S, words: S::Words, from: usize, width: u32, to: u32) -> S::Words {
    let low = simd.and(simd.shift_right(words, from as u32), simd.splat_word(((1 << width) - 1) * 0x0101_0101));
    simd.shift_left(low, to)
}

/// One unsigned byte of each word.
#[inline(always)]
fn byte<S: Simd>(simd: S, words: S::Words, index: usize) -> S::Floats {
    simd.to_floats(simd.and(simd.shift_right(words, 8 * (index % 4) as u32), simd.splat_word(0xff)))
}

/// Adds 128 to signed bytes.
#[inline(always)]
fn unsigned<S: Simd>(simd: S, words: S::Words) -> S::Words {
    simd.xor(words, simd.splat_word(0x8080_8080))
}

/// `width` bits of each word, from bit `from` on.
#[inline(always)]
fn bits<S: Simd>(simd: S, words: S::Words, from: usize, width: u32) -> S::Words {
    simd.and(simd.shift_right(words, from as u32), simd.splat_word((1 << width) - 1))
}

/// Deals four bits of each word, from bit `from` on, to the lowest bit of each of its bytes.
#[inline(always)]
fn spread<S: Simd>(simd: S, words: S::Words, from: usize) -> S::Words {
    let four = bits(simd, words, from, 4);
    let twice = simd.xor(four, simd.shift_left(four, 7));
    simd.and(simd.xor(twice, simd.shift_left(twice, 14)), simd.splat_word(0x0101_0101))
}

/// The scale and offset of quants whose zero is at `middle`.
#[inline(always)]
fn centred<S: Simd>(simd: S, scale: S::Floats, middle: f32) -> (S::Floats, S::Floats) {
    (scale, simd.mul(scale, simd.splat(-middle)))
}

/// Signed levels as quants whose zero is at `middle`.
const fn raised(levels: [i8; 16], middle: u8) -> [u8; 16] {
    let (mut quants, mut at) = ([0; 16], 0);
    while at < 16 {
        quants[at] = middle.wrapping_add_signed(levels[at]);
        at += 1;
    }
    quants
}
