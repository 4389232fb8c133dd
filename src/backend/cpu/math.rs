//! Arithmetic that several kernels share. Nothing here branches on a value, so loops over it vectorise, and a NaN
//! always comes out as a NaN.

use super::simd::{Float, LANES, Simd};

/// Adding this to a small number rounds it to an integer, which is left in the low bits.
const ROUNDER: f32 = 12_582_912.0;

/// e^x to about one part in 10^7. Zero below -88, and constant above 88.
#[inline(always)]
pub fn exp<S: Simd>(simd: S, x: f32) -> f32 {
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;
    let x = x.clamp(-88.0, 88.0);
    let biased = simd.fused(x, std::f32::consts::LOG2_E, ROUNDER + 127.0);
    let power = biased - (ROUNDER + 127.0);
    let rest = simd.fused(power, -LN_2_LOW, simd.fused(power, -LN_2_HIGH, x));
    let high = simd.fused(simd.fused(rest, 1.0 / 5040.0, 1.0 / 720.0), rest, 1.0 / 120.0);
    let middle = simd.fused(simd.fused(simd.fused(high, rest, 1.0 / 24.0), rest, 1.0 / 6.0), rest, 0.5);
    simd.fused(simd.fused(middle, rest, 1.0), rest, 1.0) * f32::from_bits(biased.to_bits() << 23)
}

#[inline(always)]
pub fn sigmoid<S: Simd>(simd: S, x: f32) -> f32 {
    1.0 / (1.0 + exp(simd, -x))
}

#[inline(always)]
pub fn silu<S: Simd>(simd: S, x: f32) -> f32 {
    x / (1.0 + exp(simd, -x))
}

/// silu(gate) ⊙ up, from a row of `[gate | up]`.
#[inline(always)]
pub fn swiglu<S: Simd>(simd: S, both: &[f32], results: &mut [f32]) {
    let (gates, ups) = both.split_at(results.len());
    for ((result, &gate), up) in results.iter_mut().zip(gates).zip(ups) {
        *result = silu(simd, gate) * up;
    }
}

/// Combines lanes pairwise, in a fixed order.
#[inline(always)]
pub fn fold(mut lanes: [f32; LANES], combine: impl Fn(f32, f32) -> f32) -> f32 {
    for half in [8, 4, 2, 1] {
        for lane in 0..half {
            lanes[lane] = combine(lanes[lane], lanes[lane + half]);
        }
    }
    lanes[0]
}

/// Combines all values with `neutral`, in an order that depends only on their number.
#[inline(always)]
pub fn reduce(values: &[f32], neutral: f32, combine: impl Fn(f32, f32) -> f32) -> f32 {
    let (vectors, rest) = values.as_chunks::<LANES>();
    let mut lanes = [neutral; LANES];
    for vector in vectors {
        for lane in 0..LANES {
            lanes[lane] = combine(lanes[lane], vector[lane]);
        }
    }
    rest.iter().fold(fold(lanes, &combine), |all, &value| combine(all, value))
}

/// `a` if `b` is NaN. One instruction, unlike `f32::max`.
#[inline(always)]
pub fn larger(a: f32, b: f32) -> f32 {
    if b > a { b } else { a }
}

#[inline(always)]
pub fn dot<S: Simd>(simd: S, a: &[f32], b: &[f32]) -> f32 {
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks(), b.as_chunks());
    let mut sums = simd.splat(0.0);
    for (a, b) in a.iter().zip(b) {
        sums = simd.mul_add(simd.load(a), simd.load(b), sums);
    }
    a_rest.iter().zip(b_rest).fold(fold(simd.unload(sums), |a, b| a + b), |sum, (a, b)| sum + a * b)
}

#[inline(always)]
pub fn scale(values: &mut [f32], factor: f32) {
    for value in values {
        *value *= factor;
    }
}

#[inline(always)]
pub fn rms_norm<S: Simd>(simd: S, values: &mut [f32], weights: &[f32], epsilon: f32) {
    let factor = 1.0 / (dot(simd, values, values) / values.len() as f32 + epsilon).sqrt();
    for (value, weight) in values.iter_mut().zip(weights) {
        *value = *value * factor * weight;
    }
}

/// The largest magnitude, or a NaN if there is one: as integers, NaNs rank above infinity.
#[inline(always)]
pub fn magnitude(values: &[f32]) -> f32 {
    let mut largest = 0;
    for value in values {
        largest = (value.to_bits() & 0x7fff_ffff).max(largest);
    }
    f32::from_bits(largest)
}

/// Rounds values to bytes within ±127 and returns their scale, which is not finite if any value is not.
#[inline(always)]
pub fn quantize(values: &[f32], quants: &mut [i8]) -> f32 {
    let largest = magnitude(values);
    let inverse = if largest > 1e-36 { 127.0 / largest } else { 0.0 };
    for (quant, value) in quants.iter_mut().zip(values) {
        *quant = (value * inverse + ROUNDER).to_bits() as i8;
    }
    largest / 127.0
}

/// Some columns of a matrix of vectors.
#[derive(Clone, Copy)]
pub struct Terms<'a, F> {
    pub matrix: &'a [[F; LANES]],
    /// The first column, and the vectors to a row.
    pub first: usize,
    pub stride: usize,
    /// As each row is read, the memory so many bytes further on is asked for.
    pub lookahead: usize,
}

/// `sums[r] += Σ_i factors[r][i] · matrix[i]`, term by term, over `WIDTH` columns.
#[inline(always)]
pub fn accumulate<S: Simd, F: Float, const ROWS: usize, const WIDTH: usize>(
    simd: S,
    sums: &mut [[S::Floats; WIDTH]; ROWS],
    mut factors: [&[f32]; ROWS],
    Terms { matrix, first, stride, lookahead }: Terms<'_, F>,
) {
    let terms = factors[0].len();
    for row in &mut factors {
        *row = &row[..terms];
    }
    assert!(first + WIDTH <= stride && terms * stride <= matrix.len());
    let mut next = matrix.as_ptr().wrapping_add(first);
    #[expect(clippy::needless_range_loop, reason = "`term` indexes each row of the factors, not the list of rows")]
    for term in 0..terms {
        // SAFETY: `next` is vector `first` of row `term`, and the assertion covers `WIDTH` vectors from there.
        let stored = unsafe { &*next.cast::<[[F; LANES]; WIDTH]>() };
        for line in 0..size_of_val(stored).div_ceil(64) {
            simd.prefetch(next.cast::<u8>().wrapping_add(lookahead).wrapping_add(64 * line));
        }
        next = next.wrapping_add(stride);
        let mut vectors = [simd.splat(0.0); WIDTH];
        for at in 0..WIDTH {
            vectors[at] = F::load(simd, &stored[at]);
        }
        for row in 0..ROWS {
            let factor = simd.splat(factors[row][term]);
            for at in 0..WIDTH {
                sums[row][at] = simd.mul_add(factor, vectors[at], sums[row][at]);
            }
        }
    }
}
