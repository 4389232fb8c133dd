//! Blocks of 32 weights with one scale.

use super::*;
use crate::format::{FP4_LEVELS, IQ4_LEVELS};

/// Four nibbles of the 32 that start at word `first`. The low nibbles come first.
#[inline(always)]
pub(super) fn nibbles<S: Simd>(block: Block<'_, S>, first: usize, step: usize) -> S::Words {
    field(block.simd, block.word(first + step % 4), step / 4 * 4, 4, 0)
}

pub struct Q8;

impl Format for Q8 {
    const BLOCK: (usize, usize) = TensorType::Q8_0.block();
    const HALVES: Range<usize> = 0..2;
    const BITS: u32 = 8;

    #[inline(always)]
    fn quants<S: Simd>(block: Block<'_, S>, _: usize, step: usize) -> S::Words {
        unsigned(block.simd, block.word(step))
    }

    #[inline(always)]
    fn scaling<S: Simd>(block: Block<'_, S>, _: usize, _: usize) -> (S::Floats, S::Floats) {
        centred(block.simd, block.half(0), 128.0)
    }
}

/// Q4_0, Q4_1, Q5_0 and Q5_1. Words: one of fifth bits if there are any, and 4 of nibbles.
pub struct Legacy<const BITS: u32, const MINIMUM: bool>;

impl<const BITS: u32, const MINIMUM: bool> Format for Legacy<BITS, MINIMUM> {
    const BLOCK: (usize, usize) = [TensorType::Q4_0, TensorType::Q4_1, TensorType::Q5_0, TensorType::Q5_1]
        [2 * (BITS as usize - 4) + MINIMUM as usize]
        .block();
    const HALVES: Range<usize> = 0..if MINIMUM { 4 } else { 2 };
    const BITS: u32 = BITS;
    const EXPAND_FROM: usize = if BITS == 5 { 4 } else { usize::MAX };

    #[inline(always)]
    fn quants<S: Simd>(block: Block<'_, S>, _: usize, step: usize) -> S::Words {
        if BITS == 4 {
            return nibbles(block, 0, step);
        }
        let fifth_bits = spread(block.simd, block.word(0), 4 * step);
        block.simd.xor(nibbles(block, 1, step), block.simd.shift_left(fifth_bits, 4))
    }

    #[inline(always)]
    fn scaling<S: Simd>(block: Block<'_, S>, _: usize, _: usize) -> (S::Floats, S::Floats) {
        if MINIMUM {
            (block.half(0), block.half(1))
        } else {
            centred(block.simd, block.half(0), (1 << (BITS - 1)) as f32)
        }
    }
}

pub struct Iq4;

impl Format for Iq4 {
    const BLOCK: (usize, usize) = TensorType::IQ4_NL.block();
    const HALVES: Range<usize> = 0..2;
    const BITS: u32 = 8;

    #[inline(always)]
    fn quants<S: Simd>(block: Block<'_, S>, _: usize, step: usize) -> S::Words {
        block.simd.look_up(const { raised(IQ4_LEVELS, 128) }, nibbles(block, 0, step))
    }

    #[inline(always)]
    fn scaling<S: Simd>(block: Block<'_, S>, _: usize, _: usize) -> (S::Floats, S::Floats) {
        centred(block.simd, block.half(0), 128.0)
    }
}

pub struct Fp4;

impl Format for Fp4 {
    const BLOCK: (usize, usize) = TensorType::MXFP4.block();
    const HALVES: Range<usize> = 0..1;
    const BITS: u32 = 5;

    #[inline(always)]
    fn quants<S: Simd>(block: Block<'_, S>, _: usize, step: usize) -> S::Words {
        block.simd.look_up(const { raised(FP4_LEVELS, 12) }, nibbles(block, 0, step))
    }

    #[inline(always)]
    fn scaling<S: Simd>(block: Block<'_, S>, _: usize, _: usize) -> (S::Floats, S::Floats) {
        let simd = block.simd;
        centred(simd, simd.mul(simd.reinterpret(simd.shift_left(block.lone_byte(), 23)), simd.splat(0.5)), 12.0)
    }
}
