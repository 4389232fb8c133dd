//! The rule that picks a token. `kernels/select.cu` follows the same rule.
//!
//! Tokens are ranked by logit, the lower id first among equals. With weights exp((logit - best logit) / temperature):
//! top-k keeps the first k; top-p keeps those of them whose predecessors weigh less than p of all that top-k kept;
//! min-p keeps those that weigh at least min-p. The best token always stays. The pick is the kept token with the
//! highest (logit - best logit) / temperature + noise. That is an exact sample, and as the noise depends only on the
//! seed, the position and the token, it is the same sample however the position was reached.

use std::f32::consts::{FRAC_1_SQRT_2, LN_2};

/// How tokens are sampled. Greedy decoding is the absence of one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sampling {
    /// Above zero.
    pub temperature: f32,
    /// Zero keeps all.
    pub top_k: usize,
    /// One keeps all.
    pub top_p: f32,
    /// Zero keeps all.
    pub min_p: f32,
    pub seed: u64,
}

/// Gumbel noise for every token at one position.
#[derive(Clone, Copy, Debug)]
pub struct Noise(pub u64);

impl Noise {
    /// `position` is that of the token to be picked.
    pub fn new(seed: u64, position: usize) -> Self {
        Self(mix(mix(seed).wrapping_add(position as u64)))
    }

    pub fn gumbel(self, token: u32) -> f32 {
        gumbel_from_bits(self.bits(token))
    }

    /// The same to within 10⁻⁵, which is enough for a guess. Unlike the exact one, a loop over it vectorises.
    #[inline(always)]
    pub fn approximate_gumbel(self, token: u32) -> f32 {
        approximate_gumbel_from_bits(self.bits(token))
    }

    /// A bound on [`Self::gumbel`] that takes no logarithm.
    pub fn gumbel_bound(self, token: u32) -> f32 {
        gumbel_bound_from_bits(self.bits(token))
    }

    #[inline(always)]
    fn bits(self, token: u32) -> u32 {
        (mix(self.0.wrapping_add(u64::from(token).wrapping_mul(GOLDEN))) >> 32) as u32
    }
}

const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;

/// SplitMix64's output function.
#[inline(always)]
fn mix(state: u64) -> u64 {
    let mut bits = state.wrapping_add(GOLDEN);
    bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ bits >> 31
}

/// Rounding could lift the uniform to one; the `min` keeps it inside.
#[inline(always)]
fn uniform_from_bits(bits: u32) -> f32 {
    ((bits as f32 + 0.5) / 4_294_967_296.0).min(1.0 - f32::EPSILON / 2.0)
}

/// Large noise comes from uniforms near zero, where floats are dense, so rare tokens keep their true odds.
fn gumbel_from_bits(bits: u32) -> f32 {
    -(-(-uniform_from_bits(bits)).ln_1p()).ln()
}

#[inline(always)]
fn approximate_gumbel_from_bits(bits: u32) -> f32 {
    let uniform = uniform_from_bits(bits);
    let rest = 1.0 - uniform;
    // The quotient puts back what that subtraction has rounded away, which is all of a tiny uniform.
    -branchless_ln((uniform - (1.0 - rest)) / rest - branchless_ln(rest))
}

/// The noise is at most −ln(uniform), to which each leading zero adds ln 2. The factor is larger, to leave room for rounding.
fn gumbel_bound_from_bits(bits: u32) -> f32 {
    0.7 * (bits.leading_zeros() + 1) as f32
}

/// The logarithm of a positive, normal number, from its exponent and the series of artanh.
#[inline(always)]
fn branchless_ln(value: f32) -> f32 {
    let exponent = (value.to_bits() as i32 - FRAC_1_SQRT_2.to_bits() as i32) >> 23;
    let mantissa = f32::from_bits((value.to_bits() as i32 - (exponent << 23)) as u32);
    let ratio = (mantissa - 1.0) / (mantissa + 1.0);
    let square = ratio * ratio;
    exponent as f32 * LN_2 + ratio * (2.0 + square * (2.0 / 3.0 + square * (2.0 / 5.0 + square * (2.0 / 7.0))))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn noise_is_finite_at_both_ends() {
        for bits in [0, 1, u32::MAX - 1, u32::MAX] {
            assert!((-3.0..23.0).contains(&gumbel_from_bits(bits)), "{bits}");
        }
    }

    #[test]
    fn the_approximation_is_close_and_the_bound_holds_at_every_magnitude() {
        let drawn = (0..400_000).map(|at| Noise::new(3, 0).bits(at) >> (at % 32));
        for bits in drawn.chain((0..32).map(|power| 1 << power)).flat_map(|bits| [bits, !bits]) {
            let exact = gumbel_from_bits(bits);
            assert!((approximate_gumbel_from_bits(bits) - exact).abs() < 1e-5, "{bits}");
            assert!(exact < gumbel_bound_from_bits(bits), "{bits}");
        }
    }

    #[test]
    fn noise_has_the_moments_of_a_gumbel_distribution() {
        let draws: Vec<f64> = (0..200_000).map(|at| Noise::new(7, at / 500).gumbel(at as u32 % 500).into()).collect();
        let mean = draws.iter().sum::<f64>() / draws.len() as f64;
        let variance = draws.iter().map(|draw| (draw - mean).powi(2)).sum::<f64>() / draws.len() as f64;
        assert!((mean - 0.5772).abs() < 0.01, "{mean}");
        assert!((variance - std::f64::consts::PI.powi(2) / 6.0).abs() < 0.03, "{variance}");
    }
}
