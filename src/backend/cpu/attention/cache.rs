//! Keys and values, in tiles of [`TILE`] slots of one head.
//!
//! A tile holds its keys by dimension and then slot, and its values by slot and then dimension, so both of attention's
//! products run along vectors. A quantised tile ends with the scales, in the same two orders. In q4_0, the first half of a
//! key or value is in the bytes' low nibbles and the second in their high ones. The heads' tiles for the same slots are
//! adjacent, and make up a page.

use std::ops::Range;

use anyhow::Result;
use bytemuck::{Pod, cast_slice, cast_slice_mut};
use half::f16;
use half::slice::HalfFloatSliceExt;

use super::rotation::rotate;
use crate::backend::cpu::math;
use crate::backend::cpu::memory::{Account, Allocator, Array};
use crate::backend::cpu::simd::{LANES, Simd};
use crate::backend::{Blueprint, CacheType, Commit, KvCache, MAX_HEAD, PAGE_TOKENS, Part, Place, Precision};

pub const TILE: usize = PAGE_TOKENS;
/// Values to a scale.
const BLOCK: usize = 32;

/// The form of a tile.
#[derive(Clone, Copy)]
pub struct TileFormat {
    pub kv_type: CacheType,
    pub head_size: usize,
}

/// Keys and values of one type, or their scales: `key_rows` × [`TILE`] cells, then [`TILE`] × `value_width`.
#[derive(Clone, Copy)]
struct Plane {
    key_rows: usize,
    value_width: usize,
}

impl Plane {
    fn cells(self) -> usize {
        (self.key_rows + self.value_width) * TILE
    }

    fn read<T: Pod>(self, plane: &[T], slot: usize, key: &mut [T], value: &mut [T]) {
        let (keys, values) = plane.split_at(self.key_rows * TILE);
        key.iter_mut().zip(keys.as_chunks::<TILE>().0).for_each(|(cell, row)| *cell = row[slot % TILE]);
        value[..self.value_width].copy_from_slice(&values[slot % TILE * self.value_width..][..self.value_width]);
    }

    fn write<T: Pod>(self, plane: &mut [T], slot: usize, key: &[T], value: &[T]) {
        let (keys, values) = plane.split_at_mut(self.key_rows * TILE);
        keys.as_chunks_mut::<TILE>().0.iter_mut().zip(key).for_each(|(row, cell)| row[slot % TILE] = *cell);
        values[slot % TILE * self.value_width..][..self.value_width].copy_from_slice(&value[..self.value_width]);
    }
}

/// One head's key and value, as they are cached.
pub struct Entry {
    /// The numbers themselves, or the scales of `quants`.
    halves: [[f16; MAX_HEAD]; 2],
    quants: [[i8; MAX_HEAD]; 2],
}

impl Entry {
    const ZERO: Self = Self { halves: [[f16::ZERO; MAX_HEAD]; 2], quants: [[0; MAX_HEAD]; 2] };
}

impl TileFormat {
    /// A value's length, padded to whole vectors.
    pub fn value_width(self) -> usize {
        self.head_size.next_multiple_of(LANES)
    }

    /// The numbers in a tile, scales aside.
    pub fn cells(self) -> usize {
        (self.head_size + self.value_width()) * TILE
    }

    pub fn bytes(self) -> usize {
        let (quants, halves) = self.planes();
        quants.cells() + halves.cells() * size_of::<f16>()
    }

    /// The plane of quants, and that of halves.
    fn planes(self) -> (Plane, Plane) {
        let cells = |precision, numbers: usize| match precision {
            Precision::F16 => (0, numbers),
            Precision::Q8_0 | Precision::Q4_0 => (numbers * precision.bits() / 8, self.head_size.div_ceil(BLOCK)),
        };
        let (keys, values) = (cells(self.kv_type.keys, self.head_size), cells(self.kv_type.values, self.value_width()));
        (Plane { key_rows: keys.0, value_width: values.0 }, Plane { key_rows: keys.1, value_width: values.1 })
    }

    #[inline(always)]
    pub fn encode(self, key: &[f32], value: &[f32]) -> Entry {
        let mut entry = Entry::ZERO;
        let sides = [(key, self.kv_type.keys, self.head_size), (value, self.kv_type.values, self.value_width())];
        for (((given, precision, width), halves), quants) in
            sides.into_iter().zip(&mut entry.halves).zip(&mut entry.quants)
        {
            let numbers = &mut [0.0; MAX_HEAD][..given.len()];
            numbers.copy_from_slice(given);
            if self.kv_type.is_rotated() {
                rotate(numbers);
            }
            if precision == Precision::F16 {
                halves[..numbers.len()].convert_from_f32_slice(numbers);
                continue;
            }
            let quantize = if precision == Precision::Q8_0 { math::quantize } else { quantize_to_nibbles };
            for ((block, quants), scale) in numbers.chunks(BLOCK).zip(quants.chunks_mut(BLOCK)).zip(halves) {
                *scale = f16::from_f32(quantize(block, quants));
            }
            if precision == Precision::Q4_0 {
                let (lows, highs) = quants[..width].split_at_mut(width / 2);
                lows.iter_mut().zip(highs).for_each(|(low, high)| *low = *low & 15 | *high << 4);
            }
        }
        entry
    }

    pub fn read(self, tile: &[u8], slot: usize) -> Entry {
        let ((quants, halves), mut entry) = (self.planes(), Entry::ZERO);
        let Entry { quants: [key_quants, value_quants], halves: [key_halves, value_halves] } = &mut entry;
        quants.read(cast_slice(&tile[..quants.cells()]), slot, key_quants, value_quants);
        halves.read(cast_slice(&tile[quants.cells()..]), slot, key_halves, value_halves);
        entry
    }

    pub fn write(self, tile: &mut [u8], slot: usize, entry: &Entry) {
        let (quants, halves) = self.planes();
        quants.write(cast_slice_mut(&mut tile[..quants.cells()]), slot, &entry.quants[0], &entry.quants[1]);
        halves.write(cast_slice_mut(&mut tile[quants.cells()..]), slot, &entry.halves[0], &entry.halves[1]);
    }

    /// Expands a quantised tile to [`cells`](Self::cells) numbers, and asks for the memory `lookahead` bytes on.
    #[inline(always)]
    pub fn expand<S: Simd>(self, simd: S, tile: &[u8], lookahead: usize, numbers: &mut [f32]) {
        let (quant_plane, half_plane) = self.planes();
        let (quants, halves) = tile.split_at(quant_plane.cells());
        let (key_quants, value_quants) = cast_slice::<u8, i8>(quants).split_at(quant_plane.key_rows * TILE);
        let (key_halves, value_halves) = cast_slice::<u8, f16>(halves).split_at(half_plane.key_rows * TILE);
        let (keys, values) = numbers[..self.cells()].split_at_mut(self.head_size * TILE);
        let mut scales = [0.0; MAX_HEAD / BLOCK * TILE];
        match self.kv_type.keys {
            Precision::F16 => widen(simd, key_halves, keys),
            precision => {
                widen(simd, key_halves, &mut scales);
                let pairs = key_quants.len();
                with_bytes(
                    simd,
                    precision,
                    (key_quants, pairs),
                    lookahead,
                    #[inline(always)]
                    |quants, lookahead| scale_keys(simd, quants, &scales, lookahead, keys),
                );
            }
        }
        match self.kv_type.values {
            Precision::F16 => widen(simd, value_halves, values),
            precision => {
                widen(simd, value_halves, &mut scales);
                let (width, pairs) = (self.value_width(), quant_plane.value_width);
                with_bytes(
                    simd,
                    precision,
                    (value_quants, pairs),
                    lookahead,
                    #[inline(always)]
                    |quants, lookahead| scale_values(simd, (quants, width), &scales, lookahead, values),
                );
            }
        }
    }
}

#[inline(always)]
fn widen<S: Simd>(simd: S, halves: &[f16], numbers: &mut [f32]) {
    for (vector, halves) in numbers.as_chunks_mut().0.iter_mut().zip(halves.as_chunks().0) {
        *vector = simd.unload(simd.load_f16(halves));
    }
}

/// Hands `scale` the quants, one to a byte, and the lookahead that is left for it to use. In q4_0, each run of so many
/// `pairs` has its first half in the low nibbles.
#[inline(always)]
fn with_bytes<S: Simd>(
    simd: S,
    precision: Precision,
    (quants, pairs): (&[i8], usize),
    lookahead: usize,
    scale: impl FnOnce(&[i8], usize),
) {
    if precision == Precision::Q8_0 {
        return scale(quants, lookahead);
    }
    let mut bytes = [0; MAX_HEAD * TILE];
    for (pairs, run) in quants.chunks_exact(pairs).zip(bytes.chunks_exact_mut(2 * pairs)) {
        simd.prefetch(pairs.as_ptr().wrapping_add(lookahead).cast());
        split_nibbles(pairs, run);
    }
    scale(&bytes, 0);
}

#[inline(always)]
fn scale_keys<S: Simd>(simd: S, quants: &[i8], scales: &[f32], lookahead: usize, keys: &mut [f32]) {
    let rows = keys.as_chunks_mut::<TILE>().0.iter_mut().zip(quants.as_chunks::<TILE>().0);
    for (dimension, (row, quants)) in rows.enumerate() {
        let scales = &scales.as_chunks::<TILE>().0[dimension / BLOCK];
        simd.prefetch(quants.as_ptr().wrapping_add(lookahead).cast());
        for ((vector, quants), scales) in
            row.as_chunks_mut().0.iter_mut().zip(quants.as_chunks().0).zip(scales.as_chunks().0)
        {
            *vector = simd.unload(simd.mul(simd.load(scales), simd.load_i8(quants)));
        }
    }
}

#[inline(always)]
fn scale_values<S: Simd>(
    simd: S,
    (quants, width): (&[i8], usize),
    scales: &[f32],
    lookahead: usize,
    values: &mut [f32],
) {
    let rows = values.chunks_exact_mut(width).zip(quants.chunks_exact(width));
    for ((row, quants), scales) in rows.zip(scales.chunks_exact(width.div_ceil(BLOCK))) {
        let vectors = row.as_chunks_mut::<LANES>().0.iter_mut().zip(quants.as_chunks::<LANES>().0);
        for (at, (vector, quants)) in vectors.enumerate() {
            simd.prefetch(quants.as_ptr().wrapping_add(lookahead).cast());
            *vector = simd.unload(simd.mul(simd.splat(scales[at / (BLOCK / LANES)]), simd.load_i8(quants)));
        }
    }
}

/// Rounds values to -8..=7 and returns their scale, which is not finite if any value is not. It tries the extreme value at
/// -7 to -9, which leaves no level unused, and keeps the quants that fit best, with their least-squares scale.
fn quantize_to_nibbles(values: &[f32], quants: &mut [i8]) -> f32 {
    let (above, below) =
        values.iter().fold((0.0f32, 0.0f32), |(above, below), &value| (above.max(value), below.max(-value)));
    let extreme = if above > below { above } else { -below };
    let nibble = |value: f32, inverse: f32| (value * inverse).round_ties_even().clamp(-8.0, 7.0);
    let (mut best, mut scale, mut inverse) = (0.0, 0.0, 0.0);
    for tried in [-7.0, -7.5, -8.0, -8.5, -9.0].map(|level| if extreme.abs() > 1e-18 { level / extreme } else { 0.0 }) {
        let (products, squares) = values.iter().fold((0.0f32, 0.0f32), |(products, squares), &value| {
            let quant = nibble(value, tried);
            (products + value * quant, squares + quant * quant)
        });
        let fitted = products / squares.max(1.0);
        if fitted * products > best {
            (best, scale, inverse) = (fitted * products, fitted, tried);
        }
    }
    quants.iter_mut().zip(values).for_each(|(quant, &value)| *quant = nibble(value, inverse) as i8);
    if values.iter().all(|value| value.is_finite()) { scale } else { f32::NAN }
}

/// Writes the signed low nibbles of `pairs`, and then their high ones.
#[inline(always)]
fn split_nibbles(pairs: &[i8], quants: &mut [i8]) {
    let (lows, highs) = quants.split_at_mut(pairs.len());
    for ((low, high), pair) in lows.iter_mut().zip(highs).zip(pairs) {
        (*low, *high) = (pair << 4 >> 4, pair >> 4);
    }
}

/// Where a cache's tiles lie in its bytes.
#[derive(Clone, Copy)]
pub struct Tiles {
    /// The pages of each text, if the cache keeps only a window.
    ring: Option<usize>,
    heads: usize,
    bytes_each: usize,
}

impl Tiles {
    /// The bytes of the tile that holds a cell of a text.
    pub fn range(self, place: Place<'_>, head: usize, cell: usize) -> Range<usize> {
        let first = (place.page(cell, self.ring) * self.heads + head) * self.bytes_each;
        first..first + self.bytes_each
    }
}

pub struct Cache {
    pub shape: KvCache,
    pub(super) format: TileFormat,
    pub(super) tiles: Tiles,
    pub(super) bytes: Array<u8>,
}

impl Cache {
    pub fn new(shape: &KvCache, blueprint: &Blueprint, allocator: &mut Allocator) -> Result<Self> {
        anyhow::ensure!(
            shape.head_size <= MAX_HEAD,
            "heads of {} values exceed the limit of {MAX_HEAD}",
            shape.head_size
        );
        let sequence = &blueprint[shape.sequence];
        let format = TileFormat { kv_type: sequence.kv_type, head_size: shape.head_size };
        let tiles = Tiles { ring: shape.ring(sequence), heads: shape.kv_heads, bytes_each: format.bytes() };
        let bytes = allocator.fresh(Account::Caches, &[blueprint.cache_pages(shape), tiles.heads, tiles.bytes_each])?;
        bytes.prefer_huge_pages();
        Ok(Self { shape: *shape, format, tiles, bytes })
    }

    pub(super) fn tile(&self, place: Place<'_>, head: usize, cell: usize) -> &[u8] {
        &self.bytes[self.tiles.range(place, head, cell)]
    }

    /// The cache's share of a part of its sequence, if it has one.
    pub fn piece(&mut self, part: Part) -> Option<&mut [u8]> {
        let page_bytes = self.tiles.heads * self.tiles.bytes_each;
        match (part, self.tiles.ring) {
            (Part::Page(page), None) => self.bytes.chunks_mut(page_bytes).nth(page),
            (Part::State(slot), Some(ring)) => self.bytes.chunks_mut(ring * page_bytes).nth(slot),
            _ => None,
        }
    }

    /// A node never lies before its depth, so going down the path overwrites nothing that is still to be moved.
    pub fn commit(&mut self, &Commit { place, start, path, .. }: &Commit<'_>) {
        for (depth, &node) in path.iter().enumerate().filter(|&(depth, &node)| depth != node) {
            for head in 0..self.shape.kv_heads {
                let entry = self.format.read(self.tile(place, head, start + node), start + node);
                let tile = &mut self.bytes[self.tiles.range(place, head, start + depth)];
                self.format.write(tile, start + depth, &entry);
            }
        }
    }
}
