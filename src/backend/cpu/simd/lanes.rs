//! The operations on vectors that each instruction set provides.

use half::{bf16, f16};

pub const LANES: usize = 16;

/// A loop of up to 8 turns, written out. The arrays that it indexes can then live in registers.
macro_rules! unroll {
    (for $index:ident in 0..$count:tt $body:block) => { unroll!($index, $count, $body, 0 1 2 3 4 5 6 7) };
    ($index:ident, $count:tt, $body:block, $($turn:literal)*) => {{
        const { assert!($count <= 8) };
        $(if const { $turn < $count } {
            // A bare literal would be linted as out of bounds even in the turns that do not run.
            let $index: usize = std::convert::identity($turn);
            $body
        })*
    }};
}
pub(in crate::backend::cpu) use unroll;

/// An instruction set. Holding a value proves that the CPU has it.
pub trait Simd: Copy {
    type Floats: Copy;
    /// Lanes of 32 bits.
    type Words: Copy;
    /// How many vectors the registers hold.
    const REGISTERS: usize;
    /// Whether [`dot_bytes`](Self::dot_bytes) subtracts 128 from weights of 8 bits, as all such types ask for.
    const CENTRES_BYTES: bool = false;

    /// Calls `kernel` from a function of its own, compiled for this instruction set.
    fn enter<R>(self, kernel: impl FnOnce(Self) -> R) -> R;

    /// a · b + c for one value, rounded as [`mul_add`](Self::mul_add) rounds it.
    #[inline(always)]
    fn fused(self, a: f32, b: f32, c: f32) -> f32 {
        a.mul_add(b, c)
    }

    /// Asks for the cache line at an address, which need not be valid.
    #[inline(always)]
    fn prefetch(self, _address: *const u8) {}

    fn splat(self, value: f32) -> Self::Floats;
    fn load(self, values: &[f32; LANES]) -> Self::Floats;
    fn load_f16(self, values: &[f16; LANES]) -> Self::Floats;
    fn load_bf16(self, values: &[bf16; LANES]) -> Self::Floats;
    fn load_i8(self, values: &[i8; LANES]) -> Self::Floats;
    fn unload(self, vector: Self::Floats) -> [f32; LANES];
    fn add(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn mul_add(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats;

    fn splat_word(self, word: u32) -> Self::Words;
    fn load_words(self, bytes: &[u8; 4 * LANES]) -> Self::Words;
    /// A byte or two in each lane, unsigned.
    fn load_bytes(self, bytes: &[u8; LANES]) -> Self::Words;
    fn load_shorts(self, bytes: &[u8; 2 * LANES]) -> Self::Words;
    /// Replaces each byte, which is below 16, with that entry of the table.
    fn look_up(self, table: [u8; 16], bytes: Self::Words) -> Self::Words;
    /// The entries at `indices`, modulo the table's length, which is a power of two.
    fn gather(self, table: &[[u8; 4]], indices: Self::Words) -> Self::Words;
    /// 64 plus each byte of `sizes`, or minus it where its bit of `signs` is set. The four bits start at `from`, a
    /// multiple of 4.
    fn around_64(self, sizes: Self::Words, signs: Self::Words, from: usize) -> Self::Words;
    fn add_words(self, a: Self::Words, b: Self::Words) -> Self::Words;
    /// Takes each word as the bits of an f32.
    fn reinterpret(self, words: Self::Words) -> Self::Floats;
    fn and(self, a: Self::Words, b: Self::Words) -> Self::Words;
    fn xor(self, a: Self::Words, b: Self::Words) -> Self::Words;
    fn shift_left(self, words: Self::Words, bits: u32) -> Self::Words;
    fn shift_right(self, words: Self::Words, bits: u32) -> Self::Words;
    /// Takes each word as signed.
    fn to_floats(self, words: Self::Words) -> Self::Floats;

    /// For each operand and in each lane, the exact dot product of that lane's bytes in `weights(0..STEPS)`, which are
    /// unsigned and below 2^`bits`, with the operand's bytes, which are signed and within ±127.
    fn dot_bytes<const STEPS: usize, const ROWS: usize>(
        self,
        bits: u32,
        weights: impl Fn(usize) -> Self::Words,
        operands: [&[u32; STEPS]; ROWS],
    ) -> [Self::Words; ROWS];
}

/// A number that vectors of f32 can be loaded from.
pub trait Float: bytemuck::Pod {
    fn load<S: Simd>(simd: S, values: &[Self; LANES]) -> S::Floats;
}

macro_rules! float {
    ($($float:ty: $load:ident),*) => {$(
        impl Float for $float {
            #[inline(always)]
            fn load<S: Simd>(simd: S, values: &[Self; LANES]) -> S::Floats {
                simd.$load(values)
            }
        }
    )*};
}

float!(f32: load, f16: load_f16, bf16: load_bf16);
