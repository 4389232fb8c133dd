//! A running softmax, which takes in one tile at a time.
//!
//! Queries are taken a few at a time to share the loads, but each has sums of its own, in the order of the slots.

use std::array::from_fn;
use std::ops::Range;

use super::cache::{TILE, TileFormat};
use crate::backend::cpu::math::{self, Terms, accumulate};
use crate::backend::cpu::simd::{Float, LANES, Simd};

type Vector = [f32; LANES];
type Scores = [Vector; TILE / LANES];

/// The floats that one query's running softmax takes: the weighted values, a vector that sums to the total weight, and
/// a vector that begins with the highest score.
pub fn partial_width(format: TileFormat) -> usize {
    format.value_width() + 2 * LANES
}

pub fn clear(partial: &mut [f32]) {
    partial.fill(0.0);
    partial[partial.len() - LANES] = f32::MIN;
}

/// The attention's result, from running softmaxes over different keys. Those that saw no key take no part.
#[inline(always)]
pub fn merge<'a, S: Simd>(simd: S, partials: impl Iterator<Item = &'a [f32]> + Clone, result: &mut [f32]) {
    let peak = |partial: &[f32]| partial[partial.len() - LANES];
    let highest = partials.clone().map(peak).fold(f32::MIN, math::larger);
    let mut total = 0.0;
    result.fill(0.0);
    for partial in partials {
        let weight = math::reduce(&partial[partial.len() - 2 * LANES..][..LANES], 0.0, |a, b| a + b);
        if weight != 0.0 {
            let factor = math::exp(simd, peak(partial) - highest);
            total = simd.fused(factor, weight, total);
            for (sum, &value) in result.iter_mut().zip(partial) {
                *sum = simd.fused(factor, value, *sum);
            }
        }
    }
    math::scale(result, 1.0 / total);
}

/// The queries of some rows, and their running softmaxes.
pub struct Queries<'a> {
    pub values: &'a [f32],
    pub partials: &'a mut [f32],
    /// The slots of the tile that each row sees. None is empty, and all have the same start.
    pub visible: &'a [Range<usize>],
}

/// Adds a tile to the running softmax of each query, and asks for the memory `lookahead` bytes on.
#[inline(always)]
pub fn absorb<S: Simd, F: Float>(simd: S, format: TileFormat, tile: &[F], lookahead: usize, queries: Queries<'_>) {
    let (keys, values) = tile[..format.cells()].split_at(format.head_size * TILE);
    let start = queries.visible[0].start;
    let mut tile = Tile { format, keys: keys.as_chunks().0, values: values.as_chunks().0, start, lookahead };
    let sharing = queries.values.len() / (format.head_size * queries.visible.len());
    let mut ends = queries.visible.iter().flat_map(|visible| std::iter::repeat_n(visible.end, sharing));
    let groups =
        queries.values.chunks(4 * format.head_size).zip(queries.partials.chunks_mut(4 * partial_width(format)));
    for (queries, partials) in groups {
        let ends = [(); 4].map(|()| ends.next().unwrap_or(0));
        match ends.iter().filter(|&&end| end > 0).count() {
            2 if const { S::REGISTERS >= 32 } => tile.absorb::<S, 2, 4>(simd, queries, &ends, partials),
            3 if const { S::REGISTERS >= 32 } => tile.absorb::<S, 3, 4>(simd, queries, &ends, partials),
            4 if const { S::REGISTERS >= 32 } => tile.absorb::<S, 4, 4>(simd, queries, &ends, partials),
            2 if const { S::REGISTERS < 32 } => tile.absorb::<S, 2, 2>(simd, queries, &ends, partials),
            3 if const { S::REGISTERS < 32 } => tile.absorb::<S, 3, 1>(simd, queries, &ends, partials),
            4 if const { S::REGISTERS < 32 } => tile.absorb::<S, 4, 1>(simd, queries, &ends, partials),
            _ => tile.absorb::<S, 1, 4>(simd, queries, &ends, partials),
        }
        tile.lookahead = 0;
    }
}

struct Tile<'a, F> {
    format: TileFormat,
    keys: &'a [[F; LANES]],
    values: &'a [[F; LANES]],
    /// The first slot that is seen.
    start: usize,
    lookahead: usize,
}

impl<F: Float> Tile<'_, F> {
    /// `QUERIES` × `WIDTH` vectors of sums stay in registers.
    #[inline(always)]
    fn absorb<S: Simd, const QUERIES: usize, const WIDTH: usize>(
        &self,
        simd: S,
        queries: &[f32],
        ends: &[usize; 4],
        partials: &mut [f32],
    ) {
        let (size, vectors) = (self.format.head_size, self.format.value_width() / LANES);
        let queries = from_fn(|query| &queries[query * size..][..size]);
        let mut scores = [Scores::default(); QUERIES];
        for first in (0..TILE / LANES / WIDTH).map(|group| group * WIDTH) {
            let mut sums = [[simd.splat(0.0); WIDTH]; QUERIES];
            let terms = Terms { matrix: self.keys, first, stride: TILE / LANES, lookahead: self.lookahead };
            accumulate(simd, &mut sums, queries, terms);
            for query in 0..QUERIES {
                for at in 0..WIDTH {
                    scores[query][first + at] = simd.unload(sums[query][at]);
                }
            }
        }
        let partials = partials.as_chunks_mut().0;
        for (query, partial) in partials.chunks_exact_mut(vectors + 2).enumerate().take(QUERIES) {
            weigh(simd, &mut scores[query], self.start..ends[query], partial);
        }
        let weights = from_fn(|query| &scores[query].as_flattened()[self.start..ends[query]]);
        for first in (0..vectors / WIDTH).map(|group| group * WIDTH) {
            self.add_values::<S, QUERIES, WIDTH>(simd, first, weights, partials);
        }
        for first in vectors / WIDTH * WIDTH..vectors {
            self.add_values::<S, QUERIES, 1>(simd, first, weights, partials);
        }
    }

    /// The queries go together as far as all see, and then each goes on alone. Hidden slots are never read.
    #[inline(always)]
    fn add_values<S: Simd, const QUERIES: usize, const WIDTH: usize>(
        &self,
        simd: S,
        first: usize,
        weights: [&[f32]; QUERIES],
        partials: &mut [Vector],
    ) {
        let stride = self.format.value_width() / LANES;
        let from =
            |slot: usize| Terms { matrix: &self.values[slot * stride..], first, stride, lookahead: self.lookahead };
        let shared = weights.iter().fold(TILE, |shared, weights| shared.min(weights.len()));
        let mut sums = [[simd.splat(0.0); WIDTH]; QUERIES];
        accumulate(simd, &mut sums, from_fn(|query| &weights[query][..shared]), from(self.start));
        for query in 0..QUERIES {
            let mut sums = [sums[query]];
            if weights[query].len() > shared {
                accumulate(simd, &mut sums, [&weights[query][shared..]], from(self.start + shared));
            }
            let partial = &mut partials[query * (stride + 2) + first..][..WIDTH];
            for at in 0..WIDTH {
                partial[at] = simd.unload(simd.add(simd.load(&partial[at]), sums[0][at]));
            }
        }
    }
}

/// Turns scores into weights and adds them to the total. A new highest score first rescales the earlier sums.
#[inline(always)]
fn weigh<S: Simd>(simd: S, scores: &mut Scores, visible: Range<usize>, partial: &mut [Vector]) {
    let [sums @ .., peak] = partial else { unreachable!("a running softmax is never empty") };
    let flat = scores.as_flattened_mut();
    if visible.len() < TILE {
        flat[..visible.start].fill(f32::NEG_INFINITY);
        flat[visible.end..].fill(f32::NEG_INFINITY);
    }
    let mut highest = peak[0];
    if flat.iter().fold(false, |any, &score| any | (score > highest)) {
        highest = math::reduce(flat, highest, math::larger);
        math::scale(sums.as_flattened_mut(), math::exp(simd, peak[0] - highest));
        peak[0] = highest;
    }
    for score in flat {
        *score = math::exp(simd, *score - highest);
    }
    let totals = &mut sums[sums.len() - 1];
    for weights in scores {
        *totals = simd.unload(simd.add(simd.load(totals), simd.load(weights)));
    }
}
