//! Keys and values, in tiles of [`TILE`] slots of one head.
//!
//! A tile holds its keys by dimension and then slot, and its values by slot and then dimension, so both of attention's
//! products run along vectors. A q8_0 tile ends with the scales, in the same two orders. The heads' tiles for the same
//! slots are adjacent, so a cache fills its pages from the front.

use std::ops::Range;

use anyhow::Result;
use bytemuck::{Pod, cast_slice, cast_slice_mut};
use half::f16;
use half::slice::HalfFloatSliceExt;

use crate::backend::cpu::math;
use crate::backend::cpu::memory::{Account, Allocator, Array};
use crate::backend::cpu::simd::{LANES, Simd};
use crate::backend::{KvCache, KvType, MAX_HEAD, Sequence};

pub const TILE: usize = 64;
/// Values to a q8_0 scale.
const BLOCK: usize = 32;

/// The form of a tile.
#[derive(Clone, Copy)]
pub struct TileFormat {
    pub kv_type: KvType,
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

    fn planes(self) -> (Plane, Plane) {
        let numbers = Plane { key_rows: self.head_size, value_width: self.value_width() };
        let blocks = self.head_size.div_ceil(BLOCK);
        match self.kv_type {
            KvType::F16 => (Plane { key_rows: 0, value_width: 0 }, numbers),
            KvType::Q8_0 => (numbers, Plane { key_rows: blocks, value_width: blocks }),
        }
    }

    #[inline(always)]
    pub fn encode(self, key: &[f32], value: &[f32]) -> Entry {
        let mut entry = Entry::ZERO;
        for ((numbers, halves), quants) in [key, value].into_iter().zip(&mut entry.halves).zip(&mut entry.quants) {
            match self.kv_type {
                KvType::F16 => halves[..numbers.len()].convert_from_f32_slice(numbers),
                KvType::Q8_0 => {
                    for ((block, quants), scale) in numbers.chunks(BLOCK).zip(quants.chunks_mut(BLOCK)).zip(halves) {
                        *scale = f16::from_f32(math::quantize(block, quants));
                    }
                }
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

    /// Expands a q8_0 tile to [`cells`](Self::cells) numbers, and asks for the memory `lookahead` bytes on.
    #[inline(always)]
    pub fn expand<S: Simd>(self, simd: S, tile: &[u8], lookahead: usize, numbers: &mut [f32]) {
        let (quants, halves) = tile.split_at(self.cells());
        let (key_quants, value_quants) = cast_slice::<u8, i8>(quants).split_at(self.head_size * TILE);
        let (keys, values) = numbers.split_at_mut(self.head_size * TILE);
        let mut scales = [[0.0; LANES]; 2 * MAX_HEAD / BLOCK * TILE / LANES];
        for (scales, halves) in scales.iter_mut().zip(cast_slice(halves).as_chunks().0) {
            *scales = simd.unload(simd.load_f16(halves));
        }
        let blocks = self.head_size.div_ceil(BLOCK);
        let (key_scales, value_scales) = scales.as_flattened().split_at(blocks * TILE);
        let key_rows = keys.as_chunks_mut::<TILE>().0.iter_mut().zip(key_quants.as_chunks::<TILE>().0);
        for (dimension, (row, quants)) in key_rows.enumerate() {
            let scales = &key_scales.as_chunks::<TILE>().0[dimension / BLOCK];
            simd.prefetch(quants.as_ptr().wrapping_add(lookahead).cast());
            for ((vector, quants), scales) in
                row.as_chunks_mut().0.iter_mut().zip(quants.as_chunks().0).zip(scales.as_chunks().0)
            {
                *vector = simd.unload(simd.mul(simd.load(scales), simd.load_i8(quants)));
            }
        }
        let value_rows = values.chunks_exact_mut(self.value_width()).zip(value_quants.chunks_exact(self.value_width()));
        for ((row, quants), scales) in value_rows.zip(value_scales.chunks_exact(blocks)) {
            let vectors = row.as_chunks_mut::<LANES>().0.iter_mut().zip(quants.as_chunks::<LANES>().0);
            for (at, (vector, quants)) in vectors.enumerate() {
                simd.prefetch(quants.as_ptr().wrapping_add(lookahead).cast());
                *vector = simd.unload(simd.mul(simd.splat(scales[at / (BLOCK / LANES)]), simd.load_i8(quants)));
            }
        }
    }
}

/// Where a cache's tiles lie in its bytes.
#[derive(Clone, Copy)]
pub struct Tiles {
    per_head: usize,
    heads: usize,
    bytes_each: usize,
}

impl Tiles {
    /// The bytes of the tile that holds a slot.
    pub fn range(self, head: usize, slot: usize) -> Range<usize> {
        let first = (slot / TILE % self.per_head * self.heads + head) * self.bytes_each;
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
    pub fn new(shape: &KvCache, sequence: &Sequence, allocator: &mut Allocator) -> Result<Self> {
        anyhow::ensure!(
            shape.head_size <= MAX_HEAD,
            "heads of {} values exceed the limit of {MAX_HEAD}",
            shape.head_size
        );
        let format = TileFormat { kv_type: sequence.kv_type, head_size: shape.head_size };
        let tiles =
            Tiles { per_head: shape.slots(sequence).div_ceil(TILE), heads: shape.kv_heads, bytes_each: format.bytes() };
        let bytes = allocator.fresh(Account::Caches, &[tiles.per_head, tiles.heads, tiles.bytes_each])?;
        bytes.prefer_huge_pages();
        Ok(Self { shape: *shape, format, tiles, bytes })
    }

    pub(super) fn tile(&self, head: usize, slot: usize) -> &[u8] {
        &self.bytes[self.tiles.range(head, slot)]
    }

    /// A node never lies before its depth, so going down the path overwrites nothing that is still to be moved.
    pub fn commit(&mut self, start: usize, path: &[usize]) {
        for (depth, &node) in path.iter().enumerate().filter(|&(depth, &node)| depth != node) {
            for head in 0..self.shape.kv_heads {
                let entry = self.format.read(self.tile(head, start + node), start + node);
                let tile = &mut self.bytes[self.tiles.range(head, start + depth)];
                self.format.write(tile, start + depth, &entry);
            }
        }
    }
}
