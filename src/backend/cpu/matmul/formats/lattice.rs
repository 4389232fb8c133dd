//! The types that index a codebook. `src/format/quants/lattice.rs` has their layouts.

use super::*;
use crate::format::CODEBOOKS;

/// The magnitudes in the IQ2 codebooks.
const IQ2_SIZES: [u8; 16] = [8, 25, 43, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];

/// An IQ2 codebook with a whole entry in each word, which halves the gathers. A nibble is a place in [`IQ2_SIZES`], and
/// the first four weights have the low ones.
const fn condensed<const ENTRIES: usize>(kind: TensorType) -> [[u8; 4]; ENTRIES] {
    let (mut entries, mut weight) = ([[0; 4]; ENTRIES], 0);
    while weight < 8 * ENTRIES {
        let (size, mut place) = (CODEBOOKS[kind.codebook().start + weight / 4][weight % 4], 0);
        while IQ2_SIZES[place] != size {
            place += 1;
        }
        entries[weight / 8][weight % 4] |= (place as u8) << (weight % 8 / 4 * 4);
        weight += 1;
    }
    entries
}

/// A step's four magnitudes, from the entry of eight of a [`condensed`] codebook.
#[inline(always)]
fn iq2_sizes<S: Simd>(simd: S, codebook: &[[u8; 4]], entry: S::Words, step: usize) -> S::Words {
    simd.look_up(IQ2_SIZES, field(simd, simd.gather(codebook, entry), step % 2 * 4, 4, 0))
}

/// Byte `at` of `low`, under the bits of `high`.
#[inline(always)]
fn index<S: Simd>(simd: S, low: S::Words, at: usize, high: S::Words) -> S::Words {
    simd.xor(bits(simd, low, 8 * at, 8), simd.shift_left(high, 8))
}

/// Adds to the seven sign bits in each byte an eighth that makes their number even.
#[inline(always)]
fn with_parity<S: Simd>(simd: S, sevens: S::Words) -> S::Words {
    const ODD: [u8; 16] = [0, 128, 128, 0, 128, 0, 0, 128, 128, 0, 0, 128, 0, 128, 128, 0];
    let folded = field(simd, simd.xor(sevens, simd.shift_right(sevens, 4)), 0, 4, 0);
    simd.xor(sevens, simd.look_up(ODD, folded))
}

/// The 32 signs of a group, from a word that starts with four runs of seven.
#[inline(always)]
fn packed_signs<S: Simd>(simd: S, words: S::Words) -> S::Words {
    let halves = simd.xor(bits(simd, words, 0, 14), simd.shift_left(bits(simd, words, 14, 14), 16));
    // Adding the upper run of each half to itself moves it up by one bit.
    with_parity(simd, simd.add_words(halves, simd.and(halves, simd.splat_word(0x3f80_3f80))))
}

/// The scaling of weights worth `block_scale` · (2 · `small` + 1) · `unit` · (quant - `middle`).
#[inline(always)]
fn odd_scale<S: Simd>(
    simd: S,
    block_scale: S::Floats,
    small: S::Words,
    unit: f32,
    middle: f32,
) -> (S::Floats, S::Floats) {
    let odd = simd.mul_add(simd.to_floats(small), simd.splat(2.0 * unit), simd.splat(unit));
    centred(simd, simd.mul(block_scale, odd), middle)
}

/// Four IQ1 weights in eighths, around 9. They move down by one if bit `down_at` of `flags` is set, and otherwise up.
#[inline(always)]
fn ternary<S: Simd>(simd: S, entry: S::Words, step: usize, flags: S::Words, down_at: usize) -> S::Words {
    let values = field(simd, simd.gather(&CODEBOOKS[TensorType::IQ1_S.codebook()], entry), step % 2 * 4, 2, 3);
    let up_in_each_byte = simd.add_words(bits(simd, flags, down_at, 1), simd.splat_word(u32::MAX));
    simd.xor(values, simd.and(up_in_each_byte, simd.splat_word(0x0202_0202)))
}

pub struct Iq2Xxs;

impl Format for Iq2Xxs {
    const BLOCK: (usize, usize) = TensorType::IQ2_XXS.block();
    const HALVES: Range<usize> = 0..2;
    const BITS: u32 = 7;
    const PAIRED: bool = true;
    const EXPAND_FROM: usize = 2;

    #[inline(always)]
    fn quants<S: Simd>(block: Block<'_, S>, group: usize, step: usize) -> S::Words {
        static CODEBOOK: [[u8; 4]; 256] = condensed(TensorType::IQ2_XXS);
        let (simd, entry) = (block.simd, bits(block.simd, block.word(2 * group), step / 2 * 8, 8));
        simd.around_64(iq2_sizes(simd, &CODEBOOK, entry, step), packed_signs(simd, block.word(2 * group + 1)), 4 * step)
    }

    #[inline(always)]
    fn scaling<S: Simd>(block: Block<'_, S>, group: usize, _: usize) -> (S::Floats, S::Floats) {
        odd_scale(block.simd, block.half(0), bits(block.simd, block.word(2 * group + 1), 28, 4), 0.125, 64.0)
    }
}

pub struct Iq2Xs;

impl Format for Iq2Xs {
    const BLOCK: (usize, usize) = TensorType::IQ2_XS.block();
    const HALVES: Range<usize> = 0..2;
    const BITS: u32 = 7;
    const SPLIT: bool = true;
    const PAIRED: bool = true;
    const EXPAND_FROM: usize = 2;

    #[inline(always)]
    fn quants<S: Simd>(block: Block<'_, S>, group: usize, step: usize) -> S::Words {
        static CODEBOOK: [[u8; 4]; 512] = condensed(TensorType::IQ2_XS);
        let (simd, packed, at) = (block.simd, block.word(2 * group + step / 4), step / 2 % 2 * 16);
        let signs = with_parity(simd, simd.and(simd.shift_right(packed, 9), simd.splat_word(0x007f_007f)));
        simd.around_64(iq2_sizes(simd, &CODEBOOK, bits(simd, packed, at, 9), step), signs, at + step % 2 * 4)
    }

    #[inline(always)]
    fn scaling<S: Simd>(block: Block<'_, S>, group: usize, half: usize) -> (S::Floats, S::Floats) {
        let small = bits(block.simd, block.word(16 + group / 4), group % 4 * 8 + 4 * half, 4);
        odd_scale(block.simd, block.half(0), small, 0.125, 64.0)
    }
}

pub struct Iq2S;

impl Format for Iq2S {
    const BLOCK: (usize, usize) = TensorType::IQ2_S.block();
    const HALVES: Range<usize> = 0..2;
    const BITS: u32 = 7;
    const SPLIT: bool = true;
    const PAIRED: bool = true;
    const EXPAND_FROM: usize = 2;

    #[inline(always)]
    fn quants<S: Simd>(block: Block<'_, S>, group: usize, step: usize) -> S::Words {
        static CODEBOOK: [[u8; 4]; 1024] = condensed(TensorType::IQ2_S);
        let (simd, j) = (block.simd, step / 2);
        let entry = index(simd, block.word(group), j, bits(simd, block.word(16 + group / 4), group % 4 * 8 + 2 * j, 2));
        simd.around_64(iq2_sizes(simd, &CODEBOOK, entry, step), block.word(8 + group), 4 * step)
    }

    #[inline(always)]
    fn scaling<S: Simd>(block: Block<'_, S>, group: usize, half: usize) -> (S::Floats, S::Floats) {
        let small = bits(block.simd, block.word(18 + group / 4), group % 4 * 8 + 4 * half, 4);
        odd_scale(block.simd, block.half(0), small, 0.125, 64.0)
    }
}

pub struct Iq3Xxs;

impl Format for Iq3Xxs {
    const BLOCK: (usize, usize) = TensorType::IQ3_XXS.block();
    const HALVES: Range<usize> = 0..2;
    const BITS: u32 = 7;
    const EXPAND_FROM: usize = 2;

    #[inline(always)]
    fn quants<S: Simd>(block: Block<'_, S>, group: usize, step: usize) -> S::Words {
        let (simd, word) = (block.simd, bits(block.simd, block.word(2 * group + step / 4), step % 4 * 8, 8));
        let sizes = simd.gather(&CODEBOOKS[TensorType::IQ3_XXS.codebook()], word);
        simd.around_64(sizes, packed_signs(simd, block.word(16 + group)), 4 * step)
    }

    #[inline(always)]
    fn scaling<S: Simd>(block: Block<'_, S>, group: usize, _: usize) -> (S::Floats, S::Floats) {
        odd_scale(block.simd, block.half(0), bits(block.simd, block.word(16 + group), 28, 4), 0.25, 64.0)
    }
}

pub struct Iq3S;

impl Format for Iq3S {
    const BLOCK: (usize, usize) = TensorType::IQ3_S.block();
    const HALVES: Range<usize> = 0..2;
    const BITS: u32 = 7;
    const EXPAND_FROM: usize = 2;

    #[inline(always)]
    fn quants<S: Simd>(block: Block<'_, S>, group: usize, step: usize) -> S::Words {
        let (simd, high) = (block.simd, bits(block.simd, block.word(16 + group / 4), group % 4 * 8 + step, 1));
        let entry = index(simd, block.word(2 * group + step / 4), step % 4, high);
        simd.around_64(simd.gather(&CODEBOOKS[TensorType::IQ3_S.codebook()], entry), block.word(18 + group), 4 * step)
    }

    #[inline(always)]
    fn scaling<S: Simd>(block: Block<'_, S>, group: usize, _: usize) -> (S::Floats, S::Floats) {
        odd_scale(block.simd, block.half(0), bits(block.simd, block.word(26), 4 * group, 4), 1.0, 64.0)
    }
}

pub struct Iq1S;

impl Format for Iq1S {
    const BLOCK: (usize, usize) = TensorType::IQ1_S.block();
    const HALVES: Range<usize> = 0..2;
    const BITS: u32 = 5;
    const PAIRED: bool = true;
    const EXPAND_FROM: usize = 2;

    #[inline(always)]
    fn quants<S: Simd>(block: Block<'_, S>, group: usize, step: usize) -> S::Words {
        let (simd, packed, at) = (block.simd, block.word(8 + group / 2), group % 2 * 16);
        let entry = index(simd, block.word(group), step / 2, bits(simd, packed, at + step / 2 * 3, 3));
        ternary(simd, entry, step, packed, at + 15)
    }

    #[inline(always)]
    fn scaling<S: Simd>(block: Block<'_, S>, group: usize, _: usize) -> (S::Floats, S::Floats) {
        odd_scale(
            block.simd,
            block.half(0),
            bits(block.simd, block.word(8 + group / 2), group % 2 * 16 + 12, 3),
            0.125,
            9.0,
        )
    }
}

pub struct Iq1M;

impl Format for Iq1M {
    const BLOCK: (usize, usize) = TensorType::IQ1_M.block();
    const HALVES: Range<usize> = 0..0;
    const BITS: u32 = 5;
    const SPLIT: bool = true;
    const PAIRED: bool = true;
    const EXPAND_FROM: usize = 2;

    #[inline(always)]
    fn quants<S: Simd>(block: Block<'_, S>, group: usize, step: usize) -> S::Words {
        let (simd, packed, at) = (block.simd, block.word(8 + group / 2), group % 2 * 16 + step / 2 * 4);
        ternary(simd, index(simd, block.word(group), step / 2, bits(simd, packed, at, 3)), step, packed, at + 3)
    }

    #[inline(always)]
    fn scaling<S: Simd>(block: Block<'_, S>, group: usize, half: usize) -> (S::Floats, S::Floats) {
        let (simd, first, second) = (block.simd, block.word(12), block.word(13));
        // The f16's nibbles go to their places in an f32, whose exponent is then 112 too low.
        let mut scale = simd.and(second, simd.splat_word(1 << 31));
        for (words, from, width, to) in
            [(first, 12, 4, 13), (first, 28, 4, 17), (second, 12, 4, 21), (second, 28, 3, 25)]
        {
            scale = simd.xor(scale, simd.shift_left(bits(simd, words, from, width), to));
        }
        let small = bits(simd, block.word(12 + group / 4), group / 2 % 2 * 16 + group % 2 * 6 + 3 * half, 3);
        odd_scale(
            simd,
            simd.mul(simd.reinterpret(scale), simd.splat(f32::from_bits((127 + 112) << 23))),
            small,
            0.125,
            9.0,
        )
    }
}
