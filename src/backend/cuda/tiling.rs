//! How a matrix is laid out on the card and shared among its multiprocessors. See `kernels/matmul.cu`.
//!
//! All of it follows from the matrix's shape and the card, and none from the number of rows in a pass.

use std::ops::Range;

use super::arguments::Span;
use super::variant::{Copying, Variant};
use crate::backend::Matrix;
use crate::format::TensorType;

pub const CHUNK: usize = 128;
pub const STRIP_ROWS: usize = 32;
/// The gates and ups of one chunk. See `kernels/common/swiglu.cuh`.
pub const INTERLEAVED_ROWS: usize = 2 * CHUNK;

/// A block with fewer chunks than this would spend longer on its partial sums than it saves.
const LEAST_SHARE: usize = 4;
/// With this many tiles for each block, shares are even enough without cutting any tile.
const MANY_TILES: usize = 6;
/// What multiplying a chunk costs beside reading it, in bytes.
const CHUNK_OVERHEAD: usize = 16 << 10;
/// What storing a span's sums and reading them back costs, in chunks.
const SPAN_OVERHEAD: usize = 3;
/// What the registers of a producer that makes plain loads can hold.
const MOST_PLAIN_CHUNK_BYTES: usize = 28 << 10;

/// Mirrors `RECORD_BYTES` in `kernels/weights/record.cuh`.
pub fn record_bytes(kind: TensorType) -> usize {
    use TensorType::*;
    let (bits, scale_bytes) = match kind {
        F32 | F16 | BF16 => (16, 0),
        Q8_0 => (8, 256),
        Q4_0 | IQ4_NL | MXFP4 => (4, 256),
        Q4_1 => (4, 512),
        Q5_0 => (5, 256),
        Q5_1 => (5, 512),
        Q2_K => (2, 384),
        Q3_K => (3, 320),
        Q4_K => (4, 320),
        Q5_K => (5, 320),
        Q6_K => (6, 320),
        IQ4_XS => (4, 192),
        IQ1_S => (1, 320),
        IQ1_M => (1, 448),
        IQ2_XXS => (2, 64),
        IQ2_XS => (2, 192),
        IQ2_S => (2, 320),
        IQ3_XXS => (3, 64),
        IQ3_S => (3, 320),
    };
    bits * 512 + scale_bytes
}

/// The type whose decoder reads a repacked tensor.
pub fn stored_type(kind: TensorType) -> TensorType {
    if kind.block().0 == 1 { TensorType::F16 } else { kind }
}

/// Whether a type is so coarse that rounding it again to int8 adds little to its error.
pub fn fits_int8(kind: TensorType) -> bool {
    record_bytes(kind) < record_bytes(TensorType::Q8_0)
}

pub fn every_stored_type() -> Vec<TensorType> {
    TensorType::ALL.into_iter().filter(|&kind| stored_type(kind) == kind).collect()
}

/// One chunk of an operand, for so many rows.
pub fn operand_chunk_bytes(rows: usize) -> usize {
    128 + rows * CHUNK * 2
}

/// All that a tiling depends on.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Shape {
    inputs: usize,
    /// The type and rows of each part.
    parts: Vec<(TensorType, usize)>,
    is_interleaved: bool,
}

impl Shape {
    pub fn of(matrix: &Matrix, is_interleaved: bool) -> Self {
        let parts = matrix.parts.iter().map(|part| (part.kind, part.rows)).collect();
        Self { inputs: matrix.inputs(), parts, is_interleaved }
    }
}

/// Neighbouring parts of one type, which are tiled as one.
pub struct Run {
    pub kind: TensorType,
    pub parts: Range<usize>,
    pub rows: usize,
    pub tile_strips: usize,
    /// Of its first record, in bytes.
    pub offset: usize,
    /// Of its first row, among the row scales, which are padded to whole strips.
    pub first_scale: usize,
    pub first_column: usize,
}

impl Run {
    pub fn strips(&self) -> usize {
        self.rows.div_ceil(STRIP_ROWS)
    }

    /// Each tile as one span over all its chunks.
    fn tiles(&self, chunks: usize) -> impl Iterator<Item = Span> {
        (0..self.strips()).step_by(self.tile_strips).map(move |strip| Span {
            offset: (self.offset + strip * chunks * record_bytes(self.kind)) as u64,
            kind: stored_type(self.kind) as u32,
            strips: self.tile_strips.min(self.strips() - strip) as u32,
            record_bytes: record_bytes(self.kind) as u32,
            chunks: chunks as u32,
            first_scale: (self.first_scale + strip * STRIP_ROWS) as u32,
            column: (self.first_column + strip * STRIP_ROWS) as u32,
            columns: (self.tile_strips * STRIP_ROWS).min(self.rows - strip * STRIP_ROWS) as u32,
            ..Span::default()
        })
    }
}

pub struct Tiling {
    pub runs: Vec<Run>,
    pub record_bytes: usize,
    pub scale_count: usize,
    /// Whether each tile has the gates and the ups of some columns, in place of rows in the matrix's order.
    pub is_interleaved: bool,
    /// For each block, its spans, in the order of their records.
    pub shares: Vec<Vec<Span>>,
    /// How many partial sums each output has.
    pub slices: usize,
    /// Shared memory for the largest codebook among the parts.
    pub codebook_bytes: usize,
}

impl Tiling {
    pub fn new(shape: &Shape, variant: &Variant, multiprocessors: usize) -> Self {
        let chunks = shape.inputs.div_ceil(CHUNK);
        let (mut runs, mut part, mut offset, mut first_scale, mut first_column) = (Vec::new(), 0, 0, 0, 0);
        let codebook_bytes = shape.parts.iter().map(|part| 4 * part.0.codebook().len()).max().unwrap_or(0);
        for alike in shape.parts.chunk_by(|a, b| a.0 == b.0) {
            let (kind, rows) = (alike[0].0, alike.iter().map(|part| part.1).sum());
            // The ring needs its slots even for a whole slab of rows.
            let slot_bytes = (variant.ring_bytes() - codebook_bytes) / variant.least_slots();
            let most = if variant.copying == Copying::Plain { MOST_PLAIN_CHUNK_BYTES } else { usize::MAX };
            let room = most.min(slot_bytes - 128 - operand_chunk_bytes(variant.slab_rows));
            let tile_strips = 1 << (room / record_bytes(kind)).min(8).ilog2();
            let run =
                Run { kind, parts: part..part + alike.len(), rows, tile_strips, offset, first_scale, first_column };
            part += alike.len();
            offset += run.strips() * chunks * record_bytes(kind);
            first_scale += run.strips() * STRIP_ROWS;
            first_column += rows;
            runs.push(run);
        }
        let tiles: Vec<Span> = runs.iter().flat_map(|run| run.tiles(chunks)).collect();
        let blocks = (tiles.len() * chunks / LEAST_SHARE).clamp(1, multiprocessors);
        let choices = [split_each(&tiles, blocks / tiles.len()), Some(share_out(&tiles, blocks))];
        let mut shares = choices.into_iter().flatten().min_by_key(|shares| highest_cost(shares)).expect("there is one");
        let (slices, is_interleaved) = (number_slices(&mut shares), shape.is_interleaved);
        Self { runs, record_bytes: offset, scale_count: first_scale, is_interleaved, shares, slices, codebook_bytes }
    }

    /// One slot of the matmul's ring, which holds a chunk of the weights and of so many rows of the operand.
    pub fn slot_bytes(&self, rows: usize) -> usize {
        (operand_chunk_bytes(rows) + self.chunk_bytes()).next_multiple_of(128)
    }

    /// Each block's list is padded with at least one empty span, which ends it and says where its records end.
    pub fn spans_per_block(&self) -> usize {
        self.shares.iter().map(Vec::len).max().unwrap_or(0) + 1
    }

    /// With an interleaved matrix a block begins with its last span, whose sums its neighbour may need.
    pub fn span_table(&self) -> Vec<Span> {
        let ends = self.shares[1..].iter().map(|share| share[0].offset).chain([self.record_bytes as u64]);
        let padded = self.shares.iter().cloned().zip(ends).map(|(mut share, offset)| {
            if self.is_interleaved {
                share.reverse();
            }
            share.resize(self.spans_per_block(), Span { offset, ..Span::default() });
            share
        });
        padded.flatten().collect()
    }

    /// The most bytes of weights in one chunk of one tile.
    pub fn chunk_bytes(&self) -> usize {
        self.runs.iter().map(|run| run.tile_strips.min(run.strips()) * record_bytes(run.kind)).max().unwrap_or(0)
    }

    /// The most chunks in one block's share.
    pub fn longest_share(&self) -> usize {
        self.shares.iter().map(|share| share.iter().map(|span| span.chunks as usize).sum()).max().unwrap_or(0)
    }
}

/// Numbers each tile's spans from its last, and returns the most that any has.
fn number_slices(shares: &mut [Vec<Span>]) -> usize {
    let mut spans = Vec::from_iter(shares.iter_mut().flatten());
    for tile in spans.chunk_by_mut(|a, b| a.column == b.column) {
        let slices = tile.len() as u32;
        tile.iter_mut().rev().zip(0..).for_each(|(span, slice)| (span.slice, span.slices) = (slice, slices));
    }
    spans.iter().map(|span| span.slices as usize).max().unwrap_or(1)
}

fn chunk_bytes(span: &Span) -> usize {
    (span.strips * span.record_bytes) as usize
}

fn chunk_cost(span: &Span) -> usize {
    chunk_bytes(span) + CHUNK_OVERHEAD
}

fn highest_cost(shares: &[Vec<Span>]) -> usize {
    let cost = |span: &Span| chunk_cost(span) * (span.chunks as usize + SPAN_OVERHEAD);
    shares.iter().map(|share| share.iter().map(cost).sum()).max().unwrap_or(0)
}

/// Cuts every tile into so many shares. That may leave a few multiprocessors idle, but it makes the fewest slices.
fn split_each(tiles: &[Span], parts: usize) -> Option<Vec<Vec<Span>>> {
    let part = |tile: &Span, slice: u32| {
        let [first_chunk, end] = [slice, slice + 1].map(|cut| cut * tile.chunks / parts as u32);
        let offset = tile.offset + (first_chunk as usize * chunk_bytes(tile)) as u64;
        vec![Span { offset, first_chunk, chunks: end - first_chunk, ..*tile }]
    };
    (parts > 0).then(|| tiles.iter().flat_map(|tile| (0..parts as u32).map(move |slice| part(tile, slice))).collect())
}

/// Deals the tiles' chunks, in order, into at most `blocks` shares of even cost.
fn share_out(tiles: &[Span], blocks: usize) -> Vec<Vec<Span>> {
    let total: usize = tiles.iter().map(|tile| chunk_cost(tile) * tile.chunks as usize).sum();
    let mut shares = vec![Vec::<Span>::new(); blocks];
    let mut dealt = 0;
    for tile in tiles {
        let piece = if tiles.len() >= MANY_TILES * blocks { tile.chunks } else { 1 };
        let cost = chunk_cost(tile) * piece as usize;
        for first_chunk in (0..tile.chunks).step_by(piece as usize) {
            let share = &mut shares[(dealt + cost / 2) * blocks / total];
            dealt += cost;
            match share.last_mut() {
                Some(span) if span.column == tile.column => span.chunks += piece,
                _ => {
                    let offset = tile.offset + (first_chunk as usize * chunk_bytes(tile)) as u64;
                    share.push(Span { offset, first_chunk, chunks: piece, ..*tile });
                }
            }
        }
    }
    shares.retain(|share| !share.is_empty());
    shares
}

#[cfg(test)]
mod tests {
    use rand::seq::IndexedRandom;
    use rand::{Rng, SeedableRng, rngs::StdRng};

    use super::super::variant::VARIANTS;
    use super::*;

    #[test]
    fn shares_read_each_record_once_and_write_each_slice_once() {
        let mut rng = StdRng::seed_from_u64(3);
        for _ in 0..300 {
            let part = |rng: &mut StdRng| (*TensorType::ALL.choose(rng).unwrap(), rng.random_range(1..6000));
            let parts: Vec<_> = (0..rng.random_range(1..5)).map(|_| part(&mut rng)).collect();
            let outputs: usize = parts.iter().map(|part| part.1).sum();
            let (variant, multiprocessors) = (VARIANTS.choose(&mut rng).unwrap(), rng.random_range(1..150));
            let tiling = Tiling::new(
                &Shape { inputs: rng.random_range(1..9000), parts, is_interleaved: true },
                variant,
                multiprocessors,
            );
            assert!(tiling.shares.len() <= multiprocessors);
            let slot_bytes = (tiling.chunk_bytes() + operand_chunk_bytes(variant.slab_rows)).next_multiple_of(128);
            assert!(variant.least_slots() * slot_bytes + tiling.codebook_bytes <= variant.ring_bytes());

            let (mut offset, mut writes) = (0, vec![0; tiling.slices * outputs]);
            for span in tiling.shares.iter().flatten() {
                assert_eq!(span.offset, offset);
                offset += u64::from(span.chunks * span.strips * span.record_bytes);
                let end = if span.slice + 1 == span.slices { tiling.slices as u32 } else { span.slice + 1 };
                for slice in span.slice..end {
                    let first = slice as usize * outputs + span.column as usize;
                    writes[first..][..span.columns as usize].iter_mut().for_each(|count| *count += 1);
                }
            }
            assert_eq!(offset, tiling.record_bytes as u64);
            assert!(writes.iter().all(|&count| count == 1));

            // The relay has one place for each block, and finds a tile's other slices in the blocks just before.
            let table = tiling.span_table();
            let lists = Vec::from_iter(table.chunks(tiling.spans_per_block()));
            for (block, listed) in lists.iter().enumerate() {
                assert!(listed[1..].iter().all(|span| span.slice == 0));
                let (first, end) = (listed[0], listed.last().unwrap());
                assert_eq!(
                    (end.chunks, end.offset),
                    (0, first.offset + (first.chunks as usize * chunk_bytes(&first)) as u64)
                );
                for (span, slice) in listed
                    .iter()
                    .filter(|span| span.slice == 0)
                    .flat_map(|span| (1..span.slices).map(move |slice| (span, slice)))
                {
                    let other = lists[block - slice as usize][0];
                    assert_eq!((other.column, other.slice), (span.column, slice));
                }
            }
        }
    }
}
