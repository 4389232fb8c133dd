//! A small decoder for each quantised type. Each reads a block as the file has it, but for 16 rows at once.

use std::ops::Range;

use super::panel::Block;
use crate::backend::cpu::simd::Simd;
use crate::format::TensorType;

/// 32 weights of each row: weight = scale · quant + offset.
pub struct Group<S: Simd> {
    /// Unsigned bytes, four to a word.
    pub quants: [S::Words; 8],
    /// For the first 16 weights and the second. Unless the format is [`SPLIT`](Format::SPLIT), the two are equal.
    pub scales: [S::Floats; 2],
    pub offsets: [S::Floats; 2],
}

pub trait Format {
    const KIND: TensorType;
    /// The bytes of a block that are read as f16s. They lie at one end, and the rest is whole words.
    const HALVES: Range<usize>;
    /// The width of a quant.
    const BITS: u32;
    /// Whether 16 weights share a scale, not 32.
    const SPLIT: bool = false;

    fn group<S: Simd>(block: Block<'_, S>, index: usize) -> Group<S>;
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
    fn group<S: Simd>(block: Block<'_, S>, _: usize) -> Group<S> {
        let (simd, scale) = (block.simd, block.half(0));
        let mut quants = block.words(0);
        for quant in &mut quants {
            *quant = unsigned(simd, *quant);
        }
        Group { quants, scales: [scale; 2], offsets: [simd.mul(scale, simd.splat(-128.0)); 2] }
    }
}

/// Q4_K and Q5_K. Words: 3 of packed scales and minimums, 8 of fifth bits in Q5_K, and 32 of nibbles.
pub struct WithMinimums<const BITS: u32>;

impl<const BITS: u32> Format for WithMinimums<BITS> {
    const KIND: TensorType = if BITS == 4 { TensorType::Q4_K } else { TensorType::Q5_K };
    const HALVES: Range<usize> = 0..4;
    const BITS: u32 = BITS;

    #[inline(always)]
    fn group<S: Simd>(block: Block<'_, S>, index: usize) -> Group<S> {
        let simd = block.simd;
        let [scales, minimums, low] = block.words(0);
        let (scales, minimums) = if index < 4 {
            (field(simd, scales, 0, 6, 0), field(simd, minimums, 0, 6, 0))
        } else {
            (
                simd.xor(field(simd, low, 0, 4, 0), field(simd, scales, 6, 2, 4)),
                simd.xor(field(simd, low, 4, 4, 0), field(simd, minimums, 6, 2, 4)),
            )
        };
        let mut quants = block.words(if BITS == 4 { 3 } else { 11 } + index / 2 * 8);
        let fifth_bits: [_; 8] = block.words(3);
        for (quant, high) in quants.iter_mut().zip(&fifth_bits) {
            *quant = field(simd, *quant, index % 2 * 4, 4, 0);
            if BITS == 5 {
                *quant = simd.xor(*quant, field(simd, *high, index, 1, 4));
            }
        }
        let scale = simd.mul(block.half(0), byte(simd, scales, index));
        let offset = simd.mul(simd.mul(block.half(1), simd.splat(-1.0)), byte(simd, minimums, index));
        Group { quants, scales: [scale; 2], offsets: [offset; 2] }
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
    fn group<S: Simd>(block: Block<'_, S>, index: usize) -> Group<S> {
        let (simd, half, quarter) = (block.simd, index / 4, index % 4);
        let mut quants = block.words(half * 16 + quarter % 2 * 8);
        let top_bits: [_; 8] = block.words(32 + half * 8);
        for (quant, high) in quants.iter_mut().zip(&top_bits) {
            *quant = simd.xor(field(simd, *quant, quarter / 2 * 4, 4, 0), field(simd, *high, quarter * 2, 2, 4));
        }
        let [packed] = block.words(48 + index / 2);
        let (unit, bias) = (block.half(0), simd.mul(block.half(0), simd.splat(-128.0)));
        let first = simd.mul_add(unit, byte(simd, unsigned(simd, packed), 2 * index), bias);
        let second = simd.mul_add(unit, byte(simd, unsigned(simd, packed), 2 * index + 1), bias);
        let zero = simd.splat(-32.0);
        Group { quants, scales: [first, second], offsets: [simd.mul(first, zero), simd.mul(second, zero)] }
    }
}
