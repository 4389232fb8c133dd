//! Multiplies one panel by a few rows of the operand.
//!
//! Each lane sums one output along the whole row, group by group, and nothing is added across lanes or rows. That is
//! why a result does not depend on how many rows are taken together.

use std::array::from_fn;

use bytemuck::{Pod, Zeroable};

use super::formats::{Block, Format};
use crate::backend::cpu::math::{self, Terms};
use crate::backend::cpu::simd::{Float, LANES, Simd, unroll};

/// Values of the operand to a scale.
pub const GROUP: usize = 32;
/// How many bytes ahead the weights are asked for. The hardware alone does not keep enough reads in flight.
const LOOKAHEAD: usize = 4096;

/// Evaluates `$body` with the constant `$rows` equal to `$count`, which is the size of a batch.
macro_rules! by_rows {
    ($simd:ty, $count:expr, |$rows:ident| $body:expr) => { by_rows!(@match $simd, $count, $rows, $body, 8 6 4 3 2 1) };
    (@match $simd:ty, $count:expr, $rows:ident, $body:expr, $($size:literal)*) => {
        match $count {
            $($size if const { 2 * $size <= <$simd>::REGISTERS } => {
                const $rows: usize = $size;
                $body
            })*
            size => unreachable!("no kernel for {size} rows"),
        }
    };
}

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

/// Adds to `outputs`, which are a batch, so a panel may come in parts. `operand` is by group, then row.
pub fn add_products<S: Simd, F: Format>(simd: S, panel: &[u8], operand: &[Rounded], outputs: &mut [[f32; LANES]]) {
    by_rows!(S, outputs.len(), |ROWS| simd.enter(
        #[inline(always)]
        |simd| quantized::<S, F, ROWS>(simd, panel, operand, outputs)
    ));
}

/// `operand` is by row, and is not rounded.
pub fn float_products<S: Simd, F: Float>(simd: S, panel: &[u8], operand: &[f32], outputs: &mut [[f32; LANES]]) {
    by_rows!(S, outputs.len(), |ROWS| simd.enter(
        #[inline(always)]
        |simd| outputs.copy_from_slice(&floats::<S, F, ROWS>(simd, panel, operand))
    ));
}

#[inline(always)]
fn quantized<S: Simd, F: Format, const ROWS: usize>(
    simd: S,
    panel: &[u8],
    operand: &[Rounded],
    outputs: &mut [[f32; LANES]],
) {
    let (groups, bytes) = const { (F::BLOCK.0 / GROUP, F::BLOCK.1 * LANES) };
    let mut totals = [simd.splat(0.0); ROWS];
    for row in 0..ROWS {
        totals[row] = simd.load(&outputs[row]);
    }
    for (block, operand) in panel.chunks_exact(bytes).zip(operand.as_chunks::<ROWS>().0.chunks_exact(groups)) {
        for (index, operand) in operand.iter().enumerate() {
            if const { F::STREAMED } {
                look_ahead::<S, F>(simd, block, index);
            }
            let products = products::<S, F, ROWS>(Block::new::<F>(simd, block), index, operand);
            unroll!(for row in 0..ROWS {
                totals[row] = simd.mul_add(simd.splat(operand[row].scale), products[row], totals[row]);
            });
        }
    }
    outputs.copy_from_slice(&unload(simd, totals));
}

/// Asks for a group's share of the bytes that follow its block.
#[inline(always)]
pub fn look_ahead<S: Simd, F: Format>(simd: S, block: &[u8], group: usize) {
    let share = const { F::BLOCK.1 * LANES / (F::BLOCK.0 / GROUP) };
    for line in 0..share.div_ceil(64) {
        simd.prefetch(block.as_ptr().wrapping_add(LOOKAHEAD + group * share + 64 * line));
    }
}

/// The dot products of a group's weights with each row's quants.
#[inline(always)]
fn products<S: Simd, F: Format, const ROWS: usize>(
    block: Block<'_, S>,
    group: usize,
    operand: &[Rounded; ROWS],
) -> [S::Floats; ROWS] {
    let simd = block.simd;
    let mut sums = [simd.splat(0.0); ROWS];
    if const { F::SPLIT } {
        unroll!(for half in 0..2 {
            let dots = dots::<S, F, 4, ROWS>(block, group, half, operand);
            let (scale, offset) = F::scaling(block, group, half);
            for row in 0..ROWS {
                sums[row] = simd.mul_add(offset, simd.splat(operand[row].half_sums[half]), sums[row]);
                sums[row] = simd.mul_add(scale, simd.to_floats(dots[row]), sums[row]);
            }
        });
    } else {
        let dots = dots::<S, F, 8, ROWS>(block, group, 0, operand);
        let (scale, offset) = F::scaling(block, group, 0);
        for row in 0..ROWS {
            let dots = simd.to_floats(dots[row]);
            sums[row] = if const { S::CENTRES_BYTES && F::BITS == 8 } {
                simd.mul(scale, dots)
            } else {
                simd.mul_add(scale, dots, simd.mul(offset, simd.splat(operand[row].sum)))
            };
        }
    }
    sums
}

/// The integer dot products over one run of `STEPS` words of a group.
#[inline(always)]
fn dots<S: Simd, F: Format, const STEPS: usize, const ROWS: usize>(
    block: Block<'_, S>,
    group: usize,
    run: usize,
    operand: &[Rounded; ROWS],
) -> [S::Words; ROWS] {
    let together = F::PAIRED.then(
        #[inline(always)]
        || quants_together::<S, F, STEPS>(block, group, run),
    );
    block.simd.dot_bytes::<STEPS, ROWS>(
        F::BITS,
        #[inline(always)]
        |step| match together {
            Some(quants) => quants[step],
            None => F::quants(block, group, run * STEPS + step),
        },
        from_fn(|row| &operand[row].quants.as_chunks().0[run]),
    )
}

/// With nothing between the steps, the compiler fetches an entry that two of them share only once.
#[inline(always)]
pub fn quants_together<S: Simd, F: Format, const STEPS: usize>(
    block: Block<'_, S>,
    group: usize,
    run: usize,
) -> [S::Words; STEPS] {
    let mut quants = [block.simd.splat_word(0); STEPS];
    unroll!(for step in 0..STEPS {
        quants[step] = F::quants(block, group, run * STEPS + step);
    });
    quants
}

#[inline(always)]
fn floats<S: Simd, F: Float, const ROWS: usize>(simd: S, panel: &[u8], operand: &[f32]) -> [[f32; LANES]; ROWS] {
    let (weights, width) = (bytemuck::cast_slice::<u8, F>(panel).as_chunks().0, operand.len() / ROWS);
    let mut totals = [[simd.splat(0.0)]; ROWS];
    math::accumulate(
        simd,
        &mut totals,
        from_fn(|row| &operand[row * width..][..width]),
        Terms { matrix: weights, first: 0, stride: 1, lookahead: LOOKAHEAD },
    );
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
