//! Blocks of 256 weights, whose groups have small scales of their own under the block's.

use super::*;
use crate::format::IQ4_LEVELS;

/// The low two bits of four quants of Q2_K or Q3_K, whose 16 words start at `first`.
#[inline(always)]
fn crumbs<S: Simd>(block: Block<'_, S>, first: usize, group: usize, step: usize) -> S::Words {
    field(block.simd, block.word(first + group / 4 * 8 + step), group % 4 * 2, 2, 0)
}

/// The block's scale times a 6-bit one that comes in two parts, less 32.
#[inline(always)]
fn six_bit_scale<S: Simd>(block: Block<'_, S>, low_four: S::Words, high_two: S::Words) -> S::Floats {
    let simd = block.simd;
    let biased = simd.to_floats(simd.xor(low_four, simd.shift_left(high_two, 4)));
    simd.mul(block.half(0), simd.add(biased, simd.splat(-32.0)))
}

/// Words: 4 of scales and minimums, and 16 of quants.
pub struct Q2K;

impl Format for Q2K {
    const BLOCK: (usize, usize) = TensorType::Q2_K.block();
    const HALVES: Range<usize> = 80..84;
    const BITS: u32 = 2;
    const SPLIT: bool = true;
    const EXPAND_FROM: usize = 4;

    #[inline(always)]
    fn quants<S: Simd>(block: Block<'_, S>, group: usize, step: usize) -> S::Words {
        crumbs(block, 4, group, step)
    }

    #[inline(always)]
    fn scaling<S: Simd>(block: Block<'_, S>, group: usize, half: usize) -> (S::Floats, S::Floats) {
        let (simd, packed, at) = (block.simd, block.word(group / 2), (group % 2 * 2 + half) * 8);
        let (scale, minimum) =
            (simd.to_floats(bits(simd, packed, at, 4)), simd.to_floats(bits(simd, packed, at + 4, 4)));
        (simd.mul(block.half(0), scale), simd.mul(simd.mul(block.half(1), simd.splat(-1.0)), minimum))
    }
}

/// Words: 8 of third bits, 16 of low bits, and 3 of scales.
pub struct Q3K;

impl Format for Q3K {
    const BLOCK: (usize, usize) = TensorType::Q3_K.block();
    const HALVES: Range<usize> = 108..110;
    const BITS: u32 = 3;
    const SPLIT: bool = true;
    const EXPAND_FROM: usize = 4;

    #[inline(always)]
    fn quants<S: Simd>(block: Block<'_, S>, group: usize, step: usize) -> S::Words {
        block.simd.xor(crumbs(block, 8, group, step), field(block.simd, block.word(step), group, 1, 2))
    }

    #[inline(always)]
    fn scaling<S: Simd>(block: Block<'_, S>, group: usize, half: usize) -> (S::Floats, S::Floats) {
        let (simd, index) = (block.simd, 2 * group + half);
        let low = bits(simd, block.word(24 + index % 8 / 4), index % 4 * 8 + index / 8 * 4, 4);
        centred(simd, six_bit_scale(block, low, bits(simd, block.word(26), index % 4 * 8 + index / 4 * 2, 2)), 4.0)
    }
}

/// Q4_K and Q5_K. Words: 3 of packed scales and minimums, 8 of fifth bits in Q5_K, and 32 of nibbles.
pub struct WithMinimums<const BITS: u32>;

impl<const BITS: u32> Format for WithMinimums<BITS> {
    const BLOCK: (usize, usize) = if BITS == 4 { TensorType::Q4_K } else { TensorType::Q5_K }.block();
    const HALVES: Range<usize> = 0..4;
    const BITS: u32 = BITS;
    const EXPAND_FROM: usize = 4;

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
    const BLOCK: (usize, usize) = TensorType::Q6_K.block();
    const HALVES: Range<usize> = 208..210;
    const BITS: u32 = 6;
    const SPLIT: bool = true;
    const EXPAND_FROM: usize = 4;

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
        centred(simd, scale, 32.0)
    }
}

/// The second f16's place holds the scales' high bits. Words: one of their low bits, and 32 of nibbles.
pub struct Iq4Xs;

impl Format for Iq4Xs {
    const BLOCK: (usize, usize) = TensorType::IQ4_XS.block();
    const HALVES: Range<usize> = 0..4;
    const BITS: u32 = 8;
    const EXPAND_FROM: usize = 4;

    #[inline(always)]
    fn quants<S: Simd>(block: Block<'_, S>, group: usize, step: usize) -> S::Words {
        block.simd.look_up(const { raised(IQ4_LEVELS, 128) }, short::nibbles(block, 1 + 4 * group, step))
    }

    #[inline(always)]
    fn scaling<S: Simd>(block: Block<'_, S>, group: usize, _: usize) -> (S::Floats, S::Floats) {
        let (simd, low) = (block.simd, bits(block.simd, block.word(0), 4 * group, 4));
        centred(simd, six_bit_scale(block, low, bits(simd, block.short(1), 2 * group, 2)), 128.0)
    }
}
