//! Takes some rows' queries through their tiles, by logical position.
//!
//! A row whose ancestors are not in the slots of their positions gets a copy of the tile in which they are. So every
//! row meets the very tiles that it would meet in plain decoding.

use std::ops::Range;

use anyhow::Result;
use half::f16;

use super::cache::{Cache, TILE};
use super::softmax::{self, Queries};
use crate::backend::cpu::context::Context;
use crate::backend::cpu::memory::{Account, Allocator, Array};
use crate::backend::cpu::simd::dispatch;
use crate::backend::{Attention, Pass, Rows, with_first_rows};
use crate::tree::Mask;

/// Positions are dealt to stripes in segments, and each stripe has a running softmax of its own, so that threads can
/// share even one head of one row.
pub const STRIPES: usize = 8;
pub const SEGMENT: usize = 4 * TILE;

/// The most rows in a sweep. They all go through a tile while it is at hand.
pub const BAND: usize = 16;

/// Where the rows of a pass find the tokens before them.
pub struct Sight<'a> {
    pub pass: &'a Pass<'a>,
    /// The pass's first row in the batch.
    pub first_row: usize,
    mask: Option<Mask>,
}

impl<'a> Sight<'a> {
    pub fn of(batch: &'a [Pass<'a>]) -> Vec<Self> {
        let mask = |rows| if let Rows::Nodes { tree, first } = rows { Some(Mask::new(tree, first)) } else { None };
        with_first_rows(batch).map(|(first_row, pass)| Self { pass, first_row, mask: mask(pass.rows) }).collect()
    }

    pub fn positions(&self, layer: &Attention, row: usize) -> Range<usize> {
        let own = self.pass.position(row);
        let end = if layer.causal { own + 1 } else { self.pass.start + self.pass.row_count() };
        layer.window.map_or(0, |window| (own + 1).saturating_sub(window))..end
    }

    /// The slot of the token that a row sees at a position.
    fn slot(&self, row: usize, position: usize) -> usize {
        match (&self.mask, position.checked_sub(self.pass.start)) {
            (Some(mask), Some(depth)) => self.pass.start + mask.node(row, depth),
            _ => position,
        }
    }
}

/// One thread's room for a tile.
pub struct Scratch {
    gathered: Array<u8>,
    expanded: Array<f32>,
}

impl Scratch {
    pub fn new(tile_bytes: usize, expanded_cells: usize, allocator: &mut Allocator) -> Result<Self> {
        Ok(Self {
            gathered: allocator.fresh(Account::Work, &[tile_bytes])?,
            expanded: allocator.fresh(Account::Work, &[expanded_cells])?,
        })
    }
}

/// One stripe of one head of the cache, for some rows.
pub struct Sweep<'a> {
    pub context: Context<'a>,
    pub layer: &'a Attention,
    pub sight: &'a Sight<'a>,
    pub cache: &'a Cache,
    pub head: usize,
    pub stripe: usize,
    pub rows: Range<usize>,
}

impl Sweep<'_> {
    /// `queries` and `partials` are by row, then by the query heads that share this head.
    pub fn run(&self, queries: &[f32], partials: &mut [f32], scratch: &mut Scratch) {
        let format = self.cache.format;
        let sharing = self.layer.heads / self.cache.shape.kv_heads;
        let (query_width, partial_width) = (sharing * format.head_size, sharing * softmax::partial_width(format));
        partials[..self.rows.len() * partial_width].chunks_exact_mut(partial_width / sharing).for_each(softmax::clear);
        let seen: Vec<_> = self.rows.clone().map(|row| self.sight.positions(self.layer, row)).collect();
        let (low, high) =
            seen.iter().fold((usize::MAX, 0), |(low, high), seen| (seen.start.min(low), seen.end.max(high)));
        let own = |first: &usize| first / SEGMENT % STRIPES == self.stripe;
        let mut firsts = (low / TILE * TILE..high).step_by(TILE).filter(own).peekable();
        while let Some(first) = firsts.next() {
            let stored = self.tile(first);
            let next = firsts.peek().map_or(stored, |&next| self.tile(next));
            let mut visible = [const { 0..0 }; BAND];
            for (visible, seen) in visible.iter_mut().zip(&seen) {
                *visible = seen.start.clamp(first, first + TILE) - first..seen.end.clamp(first, first + TILE) - first;
            }
            // An ancestor that is out of place puts all that follow it out of place, so the last tells for all.
            let in_place = |at: usize| {
                let last = seen[at].end.min(first + TILE) - 1;
                self.sight.slot(self.rows.start + at, last) == last
            };
            let (mut at, mut copied) = (0, false);
            while let Some(lead) = (at..seen.len()).find(|&at| !visible[at].is_empty()) {
                let joins = |&other: &usize| {
                    !visible[other].is_empty() && visible[other].start == visible[lead].start && in_place(other)
                };
                let sharers = (lead..seen.len()).take_while(joins).count();
                at = lead + sharers.max(1);
                let mut tile = stored;
                if sharers == 0 {
                    let gathered = &mut scratch.gathered[..stored.len()];
                    if !std::mem::replace(&mut copied, true) {
                        gathered.copy_from_slice(stored);
                    }
                    self.gather(self.rows.start + lead, first..first + visible[lead].end, gathered);
                    tile = gathered;
                }
                let queries = Queries {
                    values: &queries[lead * query_width..at * query_width],
                    partials: &mut partials[lead * partial_width..at * partial_width],
                    visible: &visible[lead..at],
                };
                self.absorb(tile, next, queries, &mut scratch.expanded);
            }
        }
    }

    fn tile(&self, cell: usize) -> &[u8] {
        self.cache.tile(self.sight.pass.place, self.head, cell)
    }

    fn gather(&self, row: usize, positions: Range<usize>, tile: &mut [u8]) {
        for position in positions.start.max(self.sight.pass.start)..positions.end {
            let slot = self.sight.slot(row, position);
            let entry = self.cache.format.read(self.tile(slot), slot);
            self.cache.format.write(tile, position, &entry);
        }
    }

    /// `next` is fetched meanwhile.
    fn absorb(&self, tile: &[u8], next: &[u8], queries: Queries<'_>, expanded: &mut [f32]) {
        let (format, variant) = (self.cache.format, self.context.variant);
        let lookahead = next.as_ptr().addr().wrapping_sub(tile.as_ptr().addr());
        if format.kv_type.is_quantized() {
            dispatch!(variant, |simd| {
                format.expand(simd, tile, lookahead, expanded);
                softmax::absorb(simd, format, expanded, 0, queries)
            })
        } else {
            let tile: &[f16] = bytemuck::cast_slice(tile);
            dispatch!(variant, |simd| softmax::absorb(simd, format, tile, lookahead, queries))
        }
    }
}
