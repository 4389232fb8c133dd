//! A running softmax, which takes in one tile at a time.
//!
//! Queries are taken a few at a time to share the loads, but each has sums of its own, in the order of the slots.

use std::ops::Range;

use super::cache::{Layout, TILE};
use crate::backend::cpu::math::{self, accumulate};
use crate::backend::cpu::simd::{Float, LANES, Simd};

/// The floats that one query's running softmax takes: the weighted values, then a vector that begins with the highest
/// score and the total weight.
pub fn partial_width(layout: Layout) -> usize {
    layout.value_width() + LANES
}

pub fn clear(partial: &mut [f32]) {
    partial.fill(0.0);
    partial[partial.len() - LANES] = f32::MIN;
}

/// The attention's result, from running softmaxes over different keys. Those that saw no key take no part.
#[inline(always)]
pub fn merge<'a, S: Simd>(simd: S, partials: impl Iterator<Item = &'a [f32]> + Clone, result: &mut [f32]) {
    let partials = partials.map(|partial| partial.split_at(partial.len() - LANES)).filter(|(_, tail)| tail[1] != 0.0);
    let highest = partials.clone().map(|(_, tail)| tail[0]).fold(f32::MIN, math::larger);
    let mut total = 0.0;
    result.fill(0.0);
    for (values, tail) in partials {
        let factor = math::exp(simd, tail[0] - highest);
        total = simd.fused(factor, tail[1], total);
        for (sum, &value) in result.iter_mut().zip(values) {
            *sum = simd.fused(factor, value, *sum);
        }
    }
    math::scale(result, 1.0 / total);
}

/// Adds the `visible` slots of a tile to the running softmax of each query.
#[inline(always)]
pub fn absorb<S: Simd, F: Float>(
    simd: S,
    layout: Layout,
    tile: &[F],
    visible: Range<usize>,
    queries: &[f32],
    partials: &mut [f32],
) {
    let (keys, values) = tile[..layout.cells()].split_at(layout.head_size * TILE);
    let tile = Tile { layout, keys: keys.as_chunks().0, values: values.as_chunks().0, visible };
    for (queries, partials) in queries.chunks(4 * layout.head_size).zip(partials.chunks_mut(4 * partial_width(layout)))
    {
        match (queries.len() / layout.head_size, S::ROOMY) {
            (1, _) => tile.absorb::<S, 1, 4>(simd, queries, partials),
            (2, true) => tile.absorb::<S, 2, 4>(simd, queries, partials),
            (3, true) => tile.absorb::<S, 3, 4>(simd, queries, partials),
            (_, true) => tile.absorb::<S, 4, 4>(simd, queries, partials),
            (2, false) => tile.absorb::<S, 2, 2>(simd, queries, partials),
            (3, false) => tile.absorb::<S, 3, 1>(simd, queries, partials),
            (_, false) => tile.absorb::<S, 4, 1>(simd, queries, partials),
        }
    }
}

struct Tile<'a, F> {
    layout: Layout,
    keys: &'a [[F; LANES]],
    values: &'a [[F; LANES]],
    visible: Range<usize>,
}

impl<F: Float> Tile<'_, F> {
    /// `QUERIES` × `WIDTH` vectors of sums stay in registers.
    #[inline(always)]
    fn absorb<S: Simd, const QUERIES: usize, const WIDTH: usize>(
        &self,
        simd: S,
        queries: &[f32],
        partials: &mut [f32],
    ) {
        let (size, width) = (self.layout.head_size, partial_width(self.layout));
        let queries = std::array::from_fn(|query| &queries[query * size..][..size]);
        let mut scores = [[[0.0; LANES]; TILE / LANES]; QUERIES];
        for first in (0..TILE / LANES).step_by(WIDTH) {
            let mut sums = [[simd.splat(0.0); WIDTH]; QUERIES];
            accumulate(simd, &mut sums, queries, self.keys, (first, TILE / LANES));
            for query in 0..QUERIES {
                for at in 0..WIDTH {
                    scores[query][first + at] = simd.unload(sums[query][at]);
                }
            }
        }
        let mut fades = [0.0; QUERIES];
        for query in 0..QUERIES {
            let tail = &mut partials[query * width..][width - LANES..width];
            fades[query] = weigh(simd, bytemuck::cast_mut(&mut scores[query]), &self.visible, tail);
        }
        let weights = std::array::from_fn(|query| &scores[query].as_flattened()[self.visible.clone()]);
        let vectors = self.layout.value_width() / LANES;
        for first in (0..vectors / WIDTH).map(|group| group * WIDTH) {
            self.add_values::<S, QUERIES, WIDTH>(simd, first, weights, &fades, partials);
        }
        for first in vectors / WIDTH * WIDTH..vectors {
            self.add_values::<S, QUERIES, 1>(simd, first, weights, &fades, partials);
        }
    }

    /// Hidden slots are not read, so whatever they hold does no harm.
    #[inline(always)]
    fn add_values<S: Simd, const QUERIES: usize, const WIDTH: usize>(
        &self,
        simd: S,
        first: usize,
        weights: [&[f32]; QUERIES],
        fades: &[f32; QUERIES],
        partials: &mut [f32],
    ) {
        let (partials, vectors) = (partials.as_chunks_mut().0, self.layout.value_width() / LANES);
        let mut sums = [[simd.splat(0.0); WIDTH]; QUERIES];
        accumulate(simd, &mut sums, weights, &self.values[self.visible.start * vectors..], (first, vectors));
        for query in 0..QUERIES {
            let partial = &mut partials[query * (vectors + 1) + first..][..WIDTH];
            for at in 0..WIDTH {
                partial[at] =
                    simd.unload(simd.mul_add(simd.splat(fades[query]), simd.load(&partial[at]), sums[query][at]));
            }
        }
    }
}

/// Turns scores into weights, updates the highest score and the total, and returns the factor for the earlier sums.
#[inline(always)]
fn weigh<S: Simd>(simd: S, scores: &mut [f32; TILE], visible: &Range<usize>, tail: &mut [f32]) -> f32 {
    if visible.len() < TILE {
        scores[..visible.start].fill(f32::NEG_INFINITY);
        scores[visible.end..].fill(f32::NEG_INFINITY);
    }
    let highest = math::reduce(scores, tail[0], math::larger);
    for score in scores.iter_mut() {
        *score = math::exp(simd, *score - highest);
    }
    let fade = math::exp(simd, tail[0] - highest);
    (tail[0], tail[1]) = (highest, simd.fused(fade, tail[1], math::reduce(scores, 0.0, |a, b| a + b)));
    fade
}
