//! A small decoder for each quantised type. Each reads a block as the file has it, but for 16 rows at once.

use std::ops::Range;

use super::panel::Block;
use crate::backend::cpu::simd::Simd;
use crate::format::TensorType;

/// How a type's blocks are read, in groups of 32 weights: weight = scale · quant + offset.
pub trait Format {
    const KIND: TensorType;
    /// The bytes of a block that are read as f16s. They lie at one end, and the rest is whole words.
    const HALVES: Range<usize>;
    /// The width of a quant.
    const BITS: u32;
    /// Whether 16 weights share a scale, not 32.
    const SPLIT: bool = false;

    /// Quants 4 · `step` to 4 · `step` + 3 of a group, as unsigned bytes.
    fn quants<S: Simd>(block: Block<'_, S>, group: usize, step: usize) -> S::Words;

    /// The scale and offset of a group, or of one `half` of it if the format is [`SPLIT`](Self::SPLIT).
    fn scaling<S: Simd>(block: Block<'_, S>, group: usize, half: usize) -> (S::Floats, S::Floats);
}

/// Evaluates `$quantized` with `$format` as the type's [`Format`], or `$float` with `$number` as its number.
macro_rules! by_type {
    ($kind:expr, |$format:ident| $quantized:expr, |$number:ident| $float:expr) => {{
        use $crate::backend::cpu::matmul::formats::*;
        use $crate::format::TensorType;
        match $kind {
            TensorType::F32 => {
                type $number = f32;
                $float
            }
            TensorType::F16 => {
                type $number = half::f16;
                $float
            }
            TensorType::BF16 => {
                type $number = half::bf16;
                $float
            }
            TensorType::Q8_0 => {
                type $format = Q8;
                $quantized
            }
            TensorType::Q4_K => {
                type $format = WithMinimums<4>;
                $quantized
            }
            TensorType::Q5_K => {
                type $format = WithMinimums<5>;
                $quantized
            }
            TensorType::Q6_K => {
                type $format = Q6K;
                $quantized
            }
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

pub struct Q8;

impl Format for Q8 {
    const KIND: TensorType = TensorType::Q8_0;
    const HALVES: Range<usize> = 0..2;
    const BITS: u32 = 8;

    #[inline(always)]
    fn quants<S: Simd>(block: Block<'_, S>, _: usize, step: usize) -> S::Words {
        unsigned(block.simd, block.word(step))
    }

    #[inline(always)]
    fn scaling<S: Simd>(block: Block<'_, S>, _: usize, _: usize) -> (S::Floats, S::Floats) {
        (block.half(0), block.simd.mul(block.half(0), block.simd.splat(-128.0)))
    }
}

/// Q4_K and Q5_K. Words: 3 of packed scales and minimums, 8 of fifth bits in Q5_K, and 32 of nibbles.
pub struct WithMinimums<const BITS: u32>;

impl<const BITS: u32> Format for WithMinimums<BITS> {
    const KIND: TensorType = if BITS == 4 { TensorType::Q4_K } else { TensorType::Q5_K };
    const HALVES: Range<usize> = 0..4;
    const BITS: u32 = BITS;

    #[inline(always)]
    fn quants<S: Simd>(block: Block<'_, S>, group: usize, step: usize) -> S::Words {
        let (simd, nibbles) = (block.simd, if BITS == 4 { 3 } else { 11 });
        let low = field(simd, block.word(nibbles + group / 2 * 8 + step), group % 2 * 4, 4, 0);
        if BITS == 4 { low } else { simd.xor(low, field(simd, block.word(3 + step), group, 1, 4)) }
    }

    #[inline(always)]
    fn scaling<S: Simd>(block: Block<'_, S>, group: usize, _: usize) -> (S::Floats, S::Floats) {
        let (simd, scales, minimums, low) = (block.simd, block.word(0), block.word(1), block.word(2));
        let (scales, minimums) = if group < 4 {
            (field(simd, scales, 0, 6, 0), field(simd, minimums, 0, 6, 0))
        } else {
            (
                simd.xor(field(simd, low, 0, 4, 0), field(simd, scales, 6, 2, 4)),
                simd.xor(field(simd, low, 4, 4, 0), field(simd, minimums, 6, 2, 4)),
            )
        };
        let minimum_unit = simd.mul(block.half(1), simd.splat(-1.0));
        (simd.mul(block.half(0), byte(simd, scales, group)), simd.mul(minimum_unit, byte(simd, minimums, group)))
    }
}

/// Words: 32 of nibbles, 16 of top bits, and 4 of signed scales.
pub struct Q6K;

impl Format for Q6K {
    const KIND: TensorType = TensorType::Q6_K;
    const HALVES: Range<usize> = 208..210;
    const BITS: u32 = 6;
    const SPLIT: bool = true;

    #[inline(always)]
    fn quants<S: Simd>(block: Block<'_, S>, group: usize, step: usize) -> S::Words {
        let (simd, half, quarter) = (block.simd, group / 4, group % 4);
        let (nibbles, top_bits) = (block.word(half * 16 + quarter % 2 * 8 + step), block.word(32 + half * 8 + step));
        simd.xor(field(simd, nibbles, quarter / 2 * 4, 4, 0), field(simd, top_bits, quarter * 2, 2, 4))
    }

    #[inline(always)]
    fn scaling<S: Simd>(block: Block<'_, S>, group: usize, half: usize) -> (S::Floats, S::Floats) {
        let (simd, unit) = (block.simd, block.half(0));
        let biased = byte(simd, unsigned(simd, block.word(48 + group / 2)), 2 * group + half);
        let scale = simd.mul_add(unit, biased, simd.mul(unit, simd.splat(-128.0)));
        (scale, simd.mul(scale, simd.splat(-32.0)))
    }
}
