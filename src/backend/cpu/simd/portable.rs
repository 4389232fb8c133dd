//! Plain arrays, for the compiler to vectorise as it can.

use std::array::from_fn;

use bytemuck::{cast_mut, cast_ref};
use half::{bf16, f16};

use super::lanes::{LANES, Simd};

#[derive(Clone, Copy)]
pub struct Portable;

impl Simd for Portable {
    type Floats = [f32; LANES];
    type Words = [u32; LANES];
    const REGISTERS: usize = 4;

    #[inline(never)]
    fn enter<R>(self, kernel: impl FnOnce(Self) -> R) -> R {
        kernel(self)
    }

    /// Where the instruction may be missing, `mul_add` is a slow library call.
    #[inline(always)]
    fn fused(self, a: f32, b: f32, c: f32) -> f32 {
        if cfg!(target_arch = "aarch64") { a.mul_add(b, c) } else { a * b + c }
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Self::Floats {
        [value; LANES]
    }

    #[inline(always)]
    fn load(self, values: &[f32; LANES]) -> Self::Floats {
        *values
    }

    /// Without branches, unlike `f16::to_f32`.
    #[inline(always)]
    fn load_f16(self, values: &[f16; LANES]) -> Self::Floats {
        const REBIAS: f32 = f32::from_bits((127 + 112) << 23);
        let mut floats = [0.0; LANES];
        for lane in 0..LANES {
            let bits = u32::from(values[lane].to_bits());
            let magnitude = f32::from_bits((bits & 0x7fff) << 13) * REBIAS;
            let not_finite = if magnitude >= 65536.0 { 0x7f80_0000 } else { 0 };
            floats[lane] = f32::from_bits(magnitude.to_bits() | not_finite | (bits & 0x8000) << 16);
        }
        floats
    }

    #[inline(always)]
    fn load_bf16(self, values: &[bf16; LANES]) -> Self::Floats {
        from_fn(|lane| f32::from_bits(u32::from(values[lane].to_bits()) << 16))
    }

    #[inline(always)]
    fn load_i8(self, values: &[i8; LANES]) -> Self::Floats {
        from_fn(|lane| values[lane].into())
    }

    #[inline(always)]
    fn unload(self, vector: Self::Floats) -> [f32; LANES] {
        vector
    }

    #[inline(always)]
    fn add(self, a: Self::Floats, b: Self::Floats) -> Self::Floats {
        from_fn(|lane| a[lane] + b[lane])
    }

    #[inline(always)]
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats {
        from_fn(|lane| a[lane] * b[lane])
    }

    #[inline(always)]
    fn mul_add(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats {
        from_fn(|lane| self.fused(a[lane], b[lane], c[lane]))
    }

    #[inline(always)]
    fn splat_word(self, word: u32) -> Self::Words {
        [word; LANES]
    }

    #[inline(always)]
    fn load_words(self, bytes: &[u8; 4 * LANES]) -> Self::Words {
        from_fn(|lane| u32::from_le_bytes(bytes.as_chunks().0[lane]))
    }

    #[inline(always)]
    fn load_bytes(self, bytes: &[u8; LANES]) -> Self::Words {
        from_fn(|lane| bytes[lane].into())
    }

    #[inline(always)]
    fn load_shorts(self, bytes: &[u8; 2 * LANES]) -> Self::Words {
        from_fn(|lane| u16::from_le_bytes(bytes.as_chunks().0[lane]).into())
    }

    #[inline(always)]
    fn look_up(self, table: [u8; 16], mut bytes: Self::Words) -> Self::Words {
        cast_mut::<_, [u8; 4 * LANES]>(&mut bytes).iter_mut().for_each(|byte| *byte = table[usize::from(*byte & 15)]);
        bytes
    }

    #[inline(always)]
    fn gather(self, table: &[[u8; 4]], indices: Self::Words) -> Self::Words {
        from_fn(|lane| u32::from_le_bytes(table[indices[lane] as usize & (table.len() - 1)]))
    }

    /// 64 - size is 64 + size with its seven bits flipped, plus one.
    #[inline(always)]
    fn around_64(self, sizes: Self::Words, signs: Self::Words, from: usize) -> Self::Words {
        from_fn(|lane| {
            let negative = ((signs[lane] >> from & 15) * 0x0020_4081) & 0x0101_0101;
            (sizes[lane] ^ 0x4040_4040 ^ (negative * 0x7f)) + negative
        })
    }

    #[inline(always)]
    fn add_words(self, a: Self::Words, b: Self::Words) -> Self::Words {
        from_fn(|lane| a[lane].wrapping_add(b[lane]))
    }

    #[inline(always)]
    fn reinterpret(self, words: Self::Words) -> Self::Floats {
        bytemuck::cast(words)
    }

    #[inline(always)]
    fn and(self, a: Self::Words, b: Self::Words) -> Self::Words {
        from_fn(|lane| a[lane] & b[lane])
    }

    #[inline(always)]
    fn xor(self, a: Self::Words, b: Self::Words) -> Self::Words {
        from_fn(|lane| a[lane] ^ b[lane])
    }

    #[inline(always)]
    fn shift_left(self, words: Self::Words, bits: u32) -> Self::Words {
        from_fn(|lane| words[lane].wrapping_shl(bits))
    }

    #[inline(always)]
    fn shift_right(self, words: Self::Words, bits: u32) -> Self::Words {
        from_fn(|lane| words[lane].wrapping_shr(bits))
    }

    #[inline(always)]
    fn to_floats(self, words: Self::Words) -> Self::Floats {
        from_fn(|lane| words[lane] as i32 as f32)
    }

    #[inline(always)]
    fn dot_bytes<const STEPS: usize, const ROWS: usize>(
        self,
        _: u32,
        weights: impl Fn(usize) -> Self::Words,
        operands: [&[u32; STEPS]; ROWS],
    ) -> [Self::Words; ROWS] {
        let mut sums = [[0; LANES]; ROWS];
        for step in 0..STEPS {
            let weights = weights(step);
            for (sums, operand) in sums.iter_mut().zip(operands) {
                add_products(sums, &weights, operand[step]);
            }
        }
        sums
    }
}

/// Products of bytes fit 16 bits, which every vector unit can multiply. Even and odd bytes go apart.
#[inline(always)]
fn add_products(sums: &mut [u32; LANES], weights: &[u32; LANES], operand: u32) {
    let operand = [operand; LANES];
    let (pairs, factors): (&[u16; 2 * LANES], &[i16; 2 * LANES]) = (cast_ref(weights), cast_ref(&operand));
    let (mut even, mut odd) = ([0i32; LANES], [0i32; LANES]);
    let (even_halves, odd_halves): (&mut [i16; 2 * LANES], &mut [i16; 2 * LANES]) =
        (cast_mut(&mut even), cast_mut(&mut odd));
    for at in 0..2 * LANES {
        even_halves[at] = ((pairs[at] & 0xff) as i16).wrapping_mul(factors[at] << 8 >> 8);
        odd_halves[at] = ((pairs[at] >> 8) as i16).wrapping_mul(factors[at] >> 8);
    }
    let both = |pair: i32| (pair << 16 >> 16).wrapping_add(pair >> 16);
    for lane in 0..LANES {
        sums[lane] = sums[lane].wrapping_add_signed(both(even[lane]).wrapping_add(both(odd[lane])));
    }
}
