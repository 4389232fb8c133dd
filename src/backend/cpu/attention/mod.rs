//! Attention: caches a pass's keys and values, sweeps its queries over the cache, and merges the stripes.

mod cache;
mod rope;
mod rotation;
mod softmax;
mod sweep;

use std::ops::Range;
use std::sync::Mutex;

use anyhow::Result;

pub use self::cache::Cache;
use self::cache::TileFormat;
use self::rope::Turns;
use self::rotation::rotate;
pub use self::sweep::Sight;
use self::sweep::{BAND, SEGMENT, STRIPES, Scratch, Sweep};
use super::context::Context;
use super::math;
use super::memory::{Account, Allocator, Array, largest};
use super::pool::{Divided, lock};
use super::simd::{Simd, dispatch};
use super::table::Table;
use crate::backend::{Attention, Blueprint, Keys, KvCache, MAX_HEAD, Norm, Op, Rope};

/// Rows that are swept before they are merged. This bounds the memory for running softmaxes.
const SLAB: usize = 4 * BAND;

pub struct Work {
    turns: Turns,
    /// By head of the cache, row, and query head among those that share it.
    queries: Array<f32>,
    /// By band, head of the cache and stripe; then as the queries.
    partials: Array<f32>,
    /// By thread.
    scratch: Vec<Mutex<Scratch>>,
}

impl Work {
    pub fn new(blueprint: &Blueprint, threads: usize, allocator: &mut Allocator) -> Result<Self> {
        let format =
            |cache: KvCache| TileFormat { kv_type: blueprint[cache.sequence].kv_type, head_size: cache.head_size };
        let most = |need: fn(usize, usize, TileFormat) -> usize| {
            largest(blueprint, |op, rows| match op {
                Op::Attend(layer) => need(rows, layer.heads, format(blueprint[layer.keys.cache])),
                _ => 0,
            })
        };
        let partials = most(|rows, heads, format| {
            let rows = if rows < BAND { rows } else { rows.min(SLAB).next_multiple_of(BAND) };
            rows * heads * STRIPES * softmax::partial_width(format)
        });
        let tile_bytes = most(|_, _, format| format.bytes());
        let expanded = most(|_, _, format| if format.kv_type.is_quantized() { format.cells() } else { 0 });
        let scratch = (0..threads).map(|_| Scratch::new(tile_bytes, expanded, allocator).map(Mutex::new));
        Ok(Self {
            scratch: scratch.collect::<Result<_>>()?,
            turns: Turns::new(largest(blueprint, |_, rows| rows), allocator)?,
            queries: allocator.fresh(Account::Work, &[most(|rows, heads, format| rows * heads * format.head_size)])?,
            partials: allocator.fresh(Account::Work, &[partials])?,
        })
    }

    pub fn begin_pass(&mut self) {
        self.turns.forget();
    }

    /// Caches the keys and values that each row of the product ends with.
    pub fn store_kv(&mut self, context: Context<'_>, keys: &Keys, cache: &mut Cache, product: &Table) -> Result<()> {
        self.turns.prepare(context, &keys.rope)?;
        let (shape, format) = (cache.shape, cache.format);
        let (size, width) = (shape.head_size, shape.kv_heads * shape.head_size);
        let (tiles, bytes) = (cache.tiles, Divided::new(&mut cache.bytes));
        Ok(context.pool.run(shape.kv_heads, |task| {
            dispatch!(context.variant, |simd| for row in 0..context.rows() {
                let (pass, own_row) = context.owner(row);
                let cell = pass.start + pass.first_node() + own_row;
                let from = &product.row(row)[product.width - 2 * width + task.index * size..];
                let key = &mut [0.0; MAX_HEAD][..size];
                key.copy_from_slice(&from[..size]);
                place(simd, context.blueprint, &self.turns, row, keys.norm, &keys.rope, key);
                // SAFETY: each task has a head of its own, and heads share no tiles.
                let tile = unsafe { bytes.part(tiles.range(pass.place, task.index, cell)) };
                format.write(tile, cell, &format.encode(key, &from[width..][..size]));
            })
        })?)
    }

    pub fn attend(
        &mut self,
        context: Context<'_>,
        layer: &Attention,
        sights: &[Sight<'_>],
        cache: &mut Cache,
        product: &Table,
        operand: &mut Table,
    ) -> Result<()> {
        self.store_kv(context, &layer.keys, cache, product)?;
        self.prepare_queries(context, layer, cache.shape, product)?;
        let width = layer.heads * cache.shape.head_size;
        let operand = operand.reshape(context.rows(), width);
        for sight in sights {
            let rows = sight.pass.row_count();
            let end = (0..rows).map(|row| sight.positions(layer, row).end).max().unwrap_or(1);
            for (index, results) in
                operand[sight.first_row * width..][..rows * width].chunks_mut(SLAB * width).enumerate()
            {
                let slab = Slab {
                    rows: index * SLAB..index * SLAB + results.len() / width,
                    stripes: end.div_ceil(SEGMENT).min(STRIPES),
                    kv_heads: cache.shape.kv_heads,
                    sharing: layer.heads / cache.shape.kv_heads,
                    format: cache.format,
                };
                self.sweep(context, layer, sight, cache, &slab)?;
                context.pool.run_chunks(results, width, |task, result| {
                    let gates = layer.gated.then(|| product.row(sight.first_row + slab.rows.start + task.index));
                    dispatch!(context.variant, |simd| slab.merge(simd, &self.partials, task.index, gates, result));
                })?;
            }
        }
        Ok(())
    }

    fn prepare_queries(
        &mut self,
        context: Context<'_>,
        layer: &Attention,
        shape: KvCache,
        product: &Table,
    ) -> Result<()> {
        let (rows, size, sharing) = (context.rows(), shape.head_size, layer.heads / shape.kv_heads);
        let is_rotated = context.blueprint[shape.sequence].kv_type.is_rotated();
        let stride = if layer.gated { 2 * size } else { size };
        let queries = &mut self.queries[..rows * layer.heads * size];
        Ok(context.pool.run_chunks(queries, rows * sharing * size, |task, queries| {
            dispatch!(context.variant, |simd| for (at, query) in queries.chunks_exact_mut(size).enumerate() {
                let (row, head) = (at / sharing, task.index * sharing + at % sharing);
                query.copy_from_slice(&product.row(row)[head * stride..][..size]);
                place(simd, context.blueprint, &self.turns, row, layer.query_norm, &layer.keys.rope, query);
                math::scale(query, 1.0 / (size as f32).sqrt());
                if is_rotated {
                    rotate(query);
                }
            })
        })?)
    }

    fn sweep(
        &mut self,
        context: Context<'_>,
        layer: &Attention,
        sight: &Sight<'_>,
        cache: &Cache,
        slab: &Slab,
    ) -> Result<()> {
        let sweeps = slab.rows.len().div_ceil(BAND) * slab.kv_heads * slab.stripes;
        let partials = &mut self.partials[..sweeps * slab.sweep_width()];
        Ok(context.pool.run_chunks(partials, slab.sweep_width(), |task, partials| {
            let (stripe, rest) = (task.index % slab.stripes, task.index / slab.stripes);
            let (head, first) = (rest % slab.kv_heads, slab.rows.start + rest / slab.kv_heads * BAND);
            let rows = first..slab.rows.end.min(first + BAND);
            let queries = &self.queries
                [(head * context.rows() + sight.first_row + first) * slab.sharing * slab.format.head_size..];
            let sweep = Sweep { context, layer, sight, cache, head, stripe, rows };
            sweep.run(queries, partials, &mut lock(&self.scratch[task.thread]));
        })?)
    }
}

/// Norms a query or key, and turns it to its position.
#[inline(always)]
fn place<S: Simd>(
    simd: S,
    blueprint: &Blueprint,
    turns: &Turns,
    row: usize,
    norm: Option<Norm>,
    rope: &Rope,
    head: &mut [f32],
) {
    if let Some(norm) = norm {
        math::rms_norm(simd, head, &blueprint[norm.weight], norm.epsilon);
    }
    turns.apply(row, rope.pairing, blueprint[rope.frequencies].len(), head);
}

struct Slab {
    rows: Range<usize>,
    /// Those that the pass reaches.
    stripes: usize,
    kv_heads: usize,
    /// Query heads to a head of the cache.
    sharing: usize,
    format: TileFormat,
}

impl Slab {
    /// The floats that one sweep leaves.
    fn sweep_width(&self) -> usize {
        self.rows.len().min(BAND) * self.sharing * softmax::partial_width(self.format)
    }

    /// `row` counts from the slab's first. `gates` is that row of the product.
    #[inline(always)]
    fn merge<S: Simd>(&self, simd: S, partials: &[f32], row: usize, gates: Option<&[f32]>, result: &mut [f32]) {
        let (size, width) = (self.format.head_size, softmax::partial_width(self.format));
        for (head, result) in result.chunks_exact_mut(size).enumerate() {
            let sweep = (row / BAND * self.kv_heads + head / self.sharing) * self.stripes;
            let first = sweep * self.sweep_width() + (row % BAND * self.sharing + head % self.sharing) * width;
            let stripes = (0..self.stripes).map(|stripe| &partials[first + stripe * self.sweep_width()..][..width]);
            softmax::merge(simd, stripes, result);
            if self.format.kv_type.is_rotated() {
                rotate(result);
            }
            if let Some(gates) = gates {
                for (value, &gate) in result.iter_mut().zip(&gates[(2 * head + 1) * size..]) {
                    *value *= math::sigmoid(simd, gate);
                }
            }
        }
    }
}
