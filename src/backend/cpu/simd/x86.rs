//! AVX-512 with VNNI, where a vector is one register, and AVX2, where it is two.

use std::arch::x86_64::*;
use std::hint::black_box;
use std::mem::{MaybeUninit, transmute};

use half::{bf16, f16};

use super::lanes::{LANES, Simd, unroll};

/// Declares the proof that the CPU has some features, and the way into code that uses them.
macro_rules! instruction_set {
    ($name:ident: $($feature:tt),*) => {
        #[derive(Clone, Copy)]
        pub struct $name(());

        impl $name {
            pub fn detect() -> Option<Self> {
                ($(is_x86_feature_detected!($feature))&&*).then_some(Self(()))
            }

            $(#[target_feature(enable = $feature)])*
            #[inline(never)]
            fn call<R>(self, kernel: impl FnOnce(Self) -> R) -> R {
                // This local makes the compiler align the frame. Otherwise a spilled vector may straddle two pages, which
                // slows a kernel in the processes whose stack happens to lie so.
                black_box(&MaybeUninit::<__m512>::uninit());
                kernel(self)
            }
        }
    };
}

instruction_set!(Avx512: "avx2", "fma", "f16c", "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni");
instruction_set!(Avx2: "avx2", "fma", "f16c");

/// Methods whose bodies are intrinsics, and transmutes between vectors and arrays of numbers.
macro_rules! intrinsics {
    ($(fn $name:ident($($argument:ident: $kind:ty),*) -> $result:ty { $($body:tt)* })*) => {
        #[inline(always)]
        fn enter<R>(self, kernel: impl FnOnce(Self) -> R) -> R {
            // SAFETY: `self` exists only if the features were detected.
            unsafe { self.call(kernel) }
        }

        #[inline(always)]
        fn prefetch(self, address: *const u8) {
            // SAFETY: a prefetch never faults.
            unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
        }

        $(
            #[inline(always)]
            fn $name(self, $($argument: $kind),*) -> $result {
                // SAFETY: `self` exists only if the features were detected, and any bits are a valid number.
                unsafe { $($body)* }
            }
        )*
    };
}

/// Keeps a gather inside its table, which is what makes it sound.
#[inline(always)]
fn index_mask(table: &[[u8; 4]]) -> i32 {
    assert!(table.len().is_power_of_two() && table.len() < 1 << 16);
    table.len() as i32 - 1
}

/// A shuffle that fills each word with its byte that has bit `from`, and the four bits from there on, one in each byte.
#[inline(always)]
fn sign_finders(from: usize) -> ([u32; LANES], i32) {
    let mut selector = [0; LANES];
    for (lane, word) in selector.iter_mut().enumerate() {
        *word = (lane % 4 * 4 + from / 8) as u32 * 0x0101_0101;
    }
    (selector, 0x0804_0201 << (from % 8))
}

impl Simd for Avx512 {
    type Floats = __m512;
    type Words = __m512i;
    const REGISTERS: usize = 32;

    intrinsics! {
        fn splat(value: f32) -> __m512 { _mm512_set1_ps(value) }
        fn load(values: &[f32; LANES]) -> __m512 { transmute::<[f32; LANES], __m512>(*values) }
        fn load_f16(values: &[f16; LANES]) -> __m512 { _mm512_cvtph_ps(transmute::<[f16; LANES], __m256i>(*values)) }
        fn load_bf16(values: &[bf16; LANES]) -> __m512 {
            let words = _mm512_cvtepu16_epi32(transmute::<[bf16; LANES], __m256i>(*values));
            _mm512_castsi512_ps(_mm512_slli_epi32::<16>(words))
        }
        fn load_i8(values: &[i8; LANES]) -> __m512 {
            _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(transmute::<[i8; LANES], __m128i>(*values)))
        }
        fn unload(vector: __m512) -> [f32; LANES] { transmute::<__m512, [f32; LANES]>(vector) }
        fn add(a: __m512, b: __m512) -> __m512 { _mm512_add_ps(a, b) }
        fn mul(a: __m512, b: __m512) -> __m512 { _mm512_mul_ps(a, b) }
        fn mul_add(a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fmadd_ps(a, b, c) }
        fn splat_word(word: u32) -> __m512i { _mm512_set1_epi32(word as i32) }
        fn load_words(bytes: &[u8; 4 * LANES]) -> __m512i { transmute::<[u8; 4 * LANES], __m512i>(*bytes) }
        fn load_bytes(bytes: &[u8; LANES]) -> __m512i { _mm512_cvtepu8_epi32(transmute::<[u8; LANES], __m128i>(*bytes)) }
        fn load_shorts(bytes: &[u8; 2 * LANES]) -> __m512i {
            _mm512_cvtepu16_epi32(transmute::<[u8; 2 * LANES], __m256i>(*bytes))
        }
        fn look_up(table: [u8; 16], bytes: __m512i) -> __m512i {
            _mm512_shuffle_epi8(transmute::<[[u8; 16]; 4], __m512i>([table; 4]), bytes)
        }
        fn gather(table: &[[u8; 4]], indices: __m512i) -> __m512i {
            let indices = _mm512_and_si512(indices, _mm512_set1_epi32(index_mask(table)));
            _mm512_i32gather_epi32::<4>(indices, table.as_ptr().cast())
        }
        fn around_64(sizes: __m512i, signs: __m512i, from: usize) -> __m512i {
            let (selector, bits) = sign_finders(from);
            let bytes = _mm512_shuffle_epi8(signs, transmute::<[u32; LANES], __m512i>(selector));
            let (negative, middle) = (_mm512_test_epi8_mask(bytes, _mm512_set1_epi32(bits)), _mm512_set1_epi8(64));
            _mm512_mask_sub_epi8(_mm512_add_epi8(middle, sizes), negative, middle, sizes)
        }
        fn add_words(a: __m512i, b: __m512i) -> __m512i { _mm512_add_epi32(a, b) }
        fn reinterpret(words: __m512i) -> __m512 { _mm512_castsi512_ps(words) }
        fn and(a: __m512i, b: __m512i) -> __m512i { _mm512_and_si512(a, b) }
        fn xor(a: __m512i, b: __m512i) -> __m512i { _mm512_xor_si512(a, b) }
        fn shift_left(words: __m512i, bits: u32) -> __m512i { _mm512_sllv_epi32(words, _mm512_set1_epi32(bits as i32)) }
        fn shift_right(words: __m512i, bits: u32) -> __m512i { _mm512_srlv_epi32(words, _mm512_set1_epi32(bits as i32)) }
        fn to_floats(words: __m512i) -> __m512 { _mm512_cvtepi32_ps(words) }
    }

    /// The rows take turns, as each step must wait for the one before it.
    #[inline(always)]
    fn dot_bytes<const STEPS: usize, const ROWS: usize>(
        self,
        _: u32,
        weights: impl Fn(usize) -> __m512i,
        operands: [&[u32; STEPS]; ROWS],
    ) -> [__m512i; ROWS] {
        let mut sums = [self.splat_word(0); ROWS];
        unroll!(for step in 0..STEPS {
            let weights = weights(step);
            for row in 0..ROWS {
                // SAFETY: `self` exists only if the features were detected.
                sums[row] = unsafe { _mm512_dpbusd_epi32(sums[row], weights, self.splat_word(operands[row][step])) };
            }
        });
        sums
    }
}

/// Applies an intrinsic to both halves of some vectors.
macro_rules! both {
    ($intrinsic:expr, $($vector:expr),*) => { [$intrinsic($($vector[0]),*), $intrinsic($($vector[1]),*)] };
}

type Floats = [__m256; 2];
type Words = [__m256i; 2];

impl Simd for Avx2 {
    type Floats = Floats;
    type Words = Words;
    const REGISTERS: usize = 8;
    const CENTRES_BYTES: bool = true;

    intrinsics! {
        fn splat(value: f32) -> Floats { [_mm256_set1_ps(value); 2] }
        fn load(values: &[f32; LANES]) -> Floats { transmute::<[f32; LANES], Floats>(*values) }
        fn load_f16(values: &[f16; LANES]) -> Floats {
            both!(_mm256_cvtph_ps, transmute::<[f16; LANES], [__m128i; 2]>(*values))
        }
        fn load_bf16(values: &[bf16; LANES]) -> Floats {
            let words = both!(_mm256_cvtepu16_epi32, transmute::<[bf16; LANES], [__m128i; 2]>(*values));
            transmute::<Words, Floats>(both!(_mm256_slli_epi32::<16>, words))
        }
        fn load_i8(values: &[i8; LANES]) -> Floats {
            let bytes = both!(_mm_cvtsi64_si128, transmute::<[i8; LANES], [i64; 2]>(*values));
            let words = both!(_mm256_cvtepi8_epi32, bytes);
            both!(_mm256_cvtepi32_ps, words)
        }
        fn unload(vector: Floats) -> [f32; LANES] { transmute::<Floats, [f32; LANES]>(vector) }
        fn add(a: Floats, b: Floats) -> Floats { both!(_mm256_add_ps, a, b) }
        fn mul(a: Floats, b: Floats) -> Floats { both!(_mm256_mul_ps, a, b) }
        fn mul_add(a: Floats, b: Floats, c: Floats) -> Floats { both!(_mm256_fmadd_ps, a, b, c) }
        fn splat_word(word: u32) -> Words { [_mm256_set1_epi32(word as i32); 2] }
        fn load_words(bytes: &[u8; 4 * LANES]) -> Words { transmute::<[u8; 4 * LANES], Words>(*bytes) }
        fn load_bytes(bytes: &[u8; LANES]) -> Words {
            let bytes = both!(_mm_cvtsi64_si128, transmute::<[u8; LANES], [i64; 2]>(*bytes));
            both!(_mm256_cvtepu8_epi32, bytes)
        }
        fn load_shorts(bytes: &[u8; 2 * LANES]) -> Words {
            both!(_mm256_cvtepu16_epi32, transmute::<[u8; 2 * LANES], [__m128i; 2]>(*bytes))
        }
        fn look_up(table: [u8; 16], bytes: Words) -> Words {
            both!(_mm256_shuffle_epi8, transmute::<[[u8; 16]; 4], Words>([table; 4]), bytes)
        }
        fn gather(table: &[[u8; 4]], indices: Words) -> Words {
            let indices = both!(_mm256_and_si256, indices, [_mm256_set1_epi32(index_mask(table)); 2]);
            both!(_mm256_i32gather_epi32::<4>, [table.as_ptr().cast(); 2], indices)
        }
        fn around_64(sizes: Words, signs: Words, from: usize) -> Words {
            let (selector, bits) = sign_finders(from);
            let bits = [_mm256_set1_epi32(bits); 2];
            let bytes = both!(_mm256_shuffle_epi8, signs, transmute::<[u32; LANES], Words>(selector));
            let set = both!(_mm256_and_si256, bytes, bits);
            let negative = both!(_mm256_cmpeq_epi8, set, bits);
            let flipped = both!(_mm256_xor_si256, sizes, negative);
            let signed = both!(_mm256_sub_epi8, flipped, negative);
            both!(_mm256_add_epi8, signed, [_mm256_set1_epi8(64); 2])
        }
        fn add_words(a: Words, b: Words) -> Words { both!(_mm256_add_epi32, a, b) }
        fn reinterpret(words: Words) -> Floats { transmute::<Words, Floats>(words) }
        fn and(a: Words, b: Words) -> Words { both!(_mm256_and_si256, a, b) }
        fn xor(a: Words, b: Words) -> Words { both!(_mm256_xor_si256, a, b) }
        fn shift_left(words: Words, bits: u32) -> Words {
            both!(_mm256_sllv_epi32, words, [_mm256_set1_epi32(bits as i32); 2])
        }
        fn shift_right(words: Words, bits: u32) -> Words {
            both!(_mm256_srlv_epi32, words, [_mm256_set1_epi32(bits as i32); 2])
        }
        fn to_floats(words: Words) -> Floats { both!(_mm256_cvtepi32_ps, words) }
    }

    /// AVX2 adds pairs of products in 16 bits. That has room for 2^(7 - `bits`) steps. Whole bytes fit one step once they
    /// are centred, and their signs have been moved to the operand.
    #[inline(always)]
    fn dot_bytes<const STEPS: usize, const ROWS: usize>(
        self,
        bits: u32,
        weights: impl Fn(usize) -> Words,
        operands: [&[u32; STEPS]; ROWS],
    ) -> [Words; ROWS] {
        let run = (128 >> bits).max(1);
        let [mut sums, mut pairs] = [[self.splat_word(0); ROWS]; 2];
        unroll!(for step in 0..STEPS {
            let weights = weights(step);
            for row in 0..ROWS {
                let operand = self.splat_word(operands[row][step]);
                // SAFETY: `self` exists only if the features were detected.
                unsafe {
                    if bits == 8 {
                        let centred = self.xor(weights, self.splat_word(0x8080_8080));
                        sums[row] = pinned(add_widened(sums[row], signed_pairs(centred, operand)));
                    } else {
                        pairs[row] = pinned(add_pairs(pairs[row], weights, operand));
                    }
                }
            }
            if bits < 8 && (step % run == run - 1 || step == STEPS - 1) {
                for row in 0..ROWS {
                    // SAFETY: as above.
                    sums[row] = unsafe { add_widened(sums[row], pairs[row]) };
                    pairs[row] = self.splat_word(0);
                }
            }
        });
        sums
    }
}

#[target_feature(enable = "avx2")]
#[inline]
fn add_pairs(pairs: Words, weights: Words, operand: Words) -> Words {
    let products = both!(_mm256_maddubs_epi16, weights, operand);
    both!(_mm256_add_epi16, pairs, products)
}

#[target_feature(enable = "avx2")]
#[inline]
fn signed_pairs(weights: Words, operand: Words) -> Words {
    let (sizes, signed) = (both!(_mm256_abs_epi8, weights), both!(_mm256_sign_epi8, operand, weights));
    both!(_mm256_maddubs_epi16, sizes, signed)
}

#[target_feature(enable = "avx2")]
#[inline]
fn add_widened(sums: Words, pairs: Words) -> Words {
    let widened = both!(_mm256_madd_epi16, pairs, [_mm256_set1_epi16(1); 2]);
    both!(_mm256_add_epi32, sums, widened)
}

/// Pins the order of the steps. Left alone, the compiler regroups the sums and runs out of registers.
#[target_feature(enable = "avx2")]
#[inline]
fn pinned([mut low, mut high]: Words) -> Words {
    // SAFETY: there is no instruction.
    unsafe {
        std::arch::asm!("/* {} {} */", inout(ymm_reg) low, inout(ymm_reg) high, options(nostack, preserves_flags))
    };
    [low, high]
}
