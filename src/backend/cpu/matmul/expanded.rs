//! Decodes a panel once for many rows of the operand: a stretch at a time, into bytes that stay in the first-level cache.
//!
//! The quants, the scales and the order of the sums are those of the direct kernel, and so are the results.

use std::ops::Range;

use super::formats::{Block, Format};
use super::kernel::{self, GROUP, Rounded, add_products};
use crate::backend::cpu::simd::{LANES, Simd, unroll};

/// The groups that are decoded at a time.
const STRETCH: usize = 16;
/// The vectors of a group: 8 of quants, held as the bits of floats, and a scale and an offset for each half.
const VECTORS: usize = 12;

#[repr(align(64))]
pub struct Stretch([[[f32; LANES]; VECTORS]; STRETCH]);

impl Stretch {
    pub fn new() -> Self {
        Self([[[0.0; LANES]; VECTORS]; STRETCH])
    }

    #[inline(always)]
    fn decode<S: Simd, F: Format>(&mut self, simd: S, blocks: &[u8]) {
        let places = self.0.chunks_exact_mut(F::BLOCK.0 / GROUP);
        for (bytes, places) in blocks.chunks_exact(F::BLOCK.1 * LANES).zip(places) {
            let block = Block::new::<F>(simd, bytes);
            for (group, place) in places.iter_mut().enumerate() {
                kernel::look_ahead::<S, F>(simd, bytes, group);
                let quants = kernel::quants_together::<S, F, 8>(block, group, 0);
                unroll!(for step in 0..8 {
                    place[step] = simd.unload(simd.reinterpret(quants[step]));
                });
                unroll!(for half in 0..2 {
                    if half == 0 || F::SPLIT {
                        let (scale, offset) = F::scaling(block, group, half);
                        place[8 + 2 * half] = simd.unload(scale);
                        place[9 + 2 * half] = simd.unload(offset);
                    }
                });
            }
        }
    }
}

/// A group of a [`Stretch`].
struct Expanded<const BITS: u32, const SPLIT: bool>;

impl<const BITS: u32, const SPLIT: bool> Format for Expanded<BITS, SPLIT> {
    const BLOCK: (usize, usize) = (GROUP, 4 * VECTORS);
    const HALVES: Range<usize> = 0..0;
    const BITS: u32 = BITS;
    const SPLIT: bool = SPLIT;
    const STREAMED: bool = false;

    #[inline(always)]
    fn quants<S: Simd>(block: Block<'_, S>, _: usize, step: usize) -> S::Words {
        block.word(step)
    }

    #[inline(always)]
    fn scaling<S: Simd>(block: Block<'_, S>, _: usize, half: usize) -> (S::Floats, S::Floats) {
        (block.simd.reinterpret(block.word(8 + 2 * half)), block.simd.reinterpret(block.word(9 + 2 * half)))
    }
}

/// Adds to `outputs`, which has the rows of `batches`. `operand` is by batch, group and row.
pub fn multiply<S: Simd, F: Format>(
    simd: S,
    panel: &[u8],
    operand: &[Rounded],
    batches: &[Range<usize>],
    stretch: &mut Stretch,
    outputs: &mut [[f32; LANES]],
) {
    let (block_groups, block_bytes) = (F::BLOCK.0 / GROUP, F::BLOCK.1 * LANES);
    let groups = panel.len() / block_bytes * block_groups;
    // Widths that need as many widenings on AVX2 share a kernel.
    let add_products = match (F::BITS, F::SPLIT) {
        (..=4, false) => add_products::<S, Expanded<4, false>>,
        (5, false) => add_products::<S, Expanded<5, false>>,
        (6 | 7, false) => add_products::<S, Expanded<7, false>>,
        (..=5, true) => add_products::<S, Expanded<5, true>>,
        (6, true) => add_products::<S, Expanded<6, true>>,
        (7, true) => add_products::<S, Expanded<7, true>>,
        (_, false) => add_products::<S, Expanded<8, false>>,
        (_, true) => unreachable!("no type has whole bytes under split scales"),
    };
    for (index, blocks) in panel.chunks(STRETCH / block_groups * block_bytes).enumerate() {
        simd.enter(
            #[inline(always)]
            |simd| stretch.decode::<S, F>(simd, blocks),
        );
        let decoded = bytemuck::cast_slice(&stretch.0[..blocks.len() / block_bytes * block_groups]);
        for batch in batches {
            let operand = &operand[batch.start * groups + index * STRETCH * batch.len()..];
            add_products(simd, decoded, operand, &mut outputs[batch.start - batches[0].start..][..batch.len()]);
        }
    }
}
