//! Multiplies one panel by a few rows of the operand.
//!
//! Each lane sums one output along the whole row, group by group, and nothing is added across lanes or rows. That is
//! why a result does not depend on how many rows are taken together.

use bytemuck::{Pod, Zeroable};

use super::formats::{Format, Group};
use super::panel::Block;
use crate::backend::cpu::math;
use crate::backend::cpu::simd::{Float, LANES, Simd};

/// Values of the operand to a scale.
pub const GROUP: usize = 32;
/// How many bytes ahead the weights are asked for. The hardware alone does not keep enough reads in flight.
const LOOKAHEAD: usize = 4096;

/// [`GROUP`] values of the operand: value = scale · quant.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Rounded {
    quants: [u32; 8],
    scale: f32,
    /// Of all quants, and of each half. The weights' offsets multiply these.
    sum: f32,
    half_sums: [f32; 2],
}

impl Rounded {
    #[inline(always)]
    pub fn new(values: &[f32; GROUP]) -> Self {
        let mut quants = [[0; GROUP / 2]; 2];
        let scale = math::quantize(values, quants.as_flattened_mut());
        let mut half_sums = [0.0; 2];
        for (sum, half) in half_sums.iter_mut().zip(&quants) {
            *sum = f32::from(half.iter().fold(0i16, |sum, &quant| sum.wrapping_add(quant.into())));
        }
        Self { quants: bytemuck::cast(quants), scale, sum: half_sums[0] + half_sums[1], half_sums }
    }
}

/// `operand` is by group, then row.
#[inline(always)]
pub fn quantized<S: Simd, F: Format, const ROWS: usize>(
    simd: S,
    panel: &[u8],
    operand: &[Rounded],
) -> [[f32; LANES]; ROWS] {
    let (groups, bytes) = const { (F::KIND.block().0 / GROUP, F::KIND.block().1 * LANES) };
    let mut totals = [simd.splat(0.0); ROWS];
    for (block, operand) in panel.chunks_exact(bytes).zip(operand.as_chunks::<ROWS>().0.chunks_exact(groups)) {
        for (index, operand) in operand.iter().enumerate() {
            let ahead = block.as_ptr().wrapping_add(LOOKAHEAD + index * (bytes / groups));
            for line in 0..(bytes / groups).div_ceil(64) {
                simd.prefetch(ahead.wrapping_add(64 * line));
            }
            let group = F::group(Block::new::<F>(simd, block), index);
            for row in 0..ROWS {
                let product = product::<S, F>(simd, &group, &operand[row]);
                totals[row] = simd.mul_add(simd.splat(operand[row].scale), product, totals[row]);
            }
        }
    }
    unload(simd, totals)
}

/// The dot product of a group's weights with the operand's quants.
#[inline(always)]
fn product<S: Simd, F: Format>(simd: S, group: &Group<S>, operand: &Rounded) -> S::Floats {
    if !F::SPLIT {
        let dot = simd.to_floats(simd.dot_bytes(F::BITS, &group.quants, &operand.quants));
        return simd.mul_add(group.scales[0], dot, simd.mul(group.offsets[0], simd.splat(operand.sum)));
    }
    let (weights, quants) = (group.quants.as_chunks::<4>().0, operand.quants.as_chunks::<4>().0);
    let mut sum = simd.mul(group.offsets[0], simd.splat(operand.half_sums[0]));
    sum = simd.mul_add(group.offsets[1], simd.splat(operand.half_sums[1]), sum);
    for half in 0..2 {
        sum = simd.mul_add(
            group.scales[half],
            simd.to_floats(simd.dot_bytes(F::BITS, &weights[half], &quants[half])),
            sum,
        );
    }
    sum
}

/// `operand` is by row, and is not rounded.
#[inline(always)]
pub fn floats<S: Simd, F: Float, const ROWS: usize>(simd: S, panel: &[u8], operand: &[f32]) -> [[f32; LANES]; ROWS] {
    let (weights, width) = (bytemuck::cast_slice::<u8, F>(panel).as_chunks().0, operand.len() / ROWS);
    let mut totals = [[simd.splat(0.0)]; ROWS];
    math::accumulate(simd, &mut totals, std::array::from_fn(|row| &operand[row * width..][..width]), weights, (0, 1));
    unload(simd, totals.map(|[total]| total))
}

#[inline(always)]
fn unload<S: Simd, const ROWS: usize>(simd: S, totals: [S::Floats; ROWS]) -> [[f32; LANES]; ROWS] {
    let mut outputs = [[0.0; LANES]; ROWS];
    for row in 0..ROWS {
        outputs[row] = simd.unload(totals[row]);
    }
    outputs
}
