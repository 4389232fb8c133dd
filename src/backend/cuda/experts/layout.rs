//! The bytes of an expert on the card. The plan, the slots and the counters all take them from here.

use anyhow::Result;

use crate::backend::cuda::arguments::{ExpertMatrix, ExpertShape};
use crate::backend::cuda::driver::Address;
use crate::backend::cuda::memory_map::{Allocator, Purpose};
use crate::backend::cuda::tiling::{CHUNK, STRIP_ROWS, record_bytes, stored_type};
use crate::backend::{Blueprint, Expert, ExpertCache, ExpertShare};
use crate::format::TensorType;
use crate::support::refuse;

/// A slot's number takes 16 bits, and one value stands for none.
const MOST_SLOTS: usize = u16::MAX as usize;
const WARPS: usize = 8;

/// One of an expert's matrices, with its offsets as the card keeps it and as it is read from the file.
#[derive(Clone, Copy)]
pub struct MatrixLayout {
    pub kind: TensorType,
    pub columns: usize,
    pub rows: usize,
    pub records: usize,
    pub scales: usize,
    pub source: usize,
}

/// Gate, up and down, one after another.
#[derive(Clone, Copy)]
pub struct ExpertLayout {
    pub matrices: [MatrixLayout; 3],
    pub bytes: usize,
    pub source_bytes: usize,
}

impl ExpertLayout {
    pub fn of(expert: &Expert) -> Self {
        let (mut bytes, mut source_bytes) = (0, 0);
        let matrices = expert.tensors().map(|tensor| {
            let (strips, source) = (tensor.rows.div_ceil(STRIP_ROWS), source_bytes);
            let (records, scales) =
                (bytes, bytes + strips * tensor.columns.div_ceil(CHUNK) * record_bytes(tensor.kind));
            bytes = (scales + 4 * strips * STRIP_ROWS).next_multiple_of(128);
            source_bytes += tensor.byte_count().next_multiple_of(16);
            MatrixLayout { kind: tensor.kind, columns: tensor.columns, rows: tensor.rows, records, scales, source }
        });
        Self { matrices, bytes, source_bytes }
    }

    /// Gate and up, and then down. `in_parts` cuts their sums among a block's warps, for the few rows of a step.
    pub fn shapes(&self, in_parts: bool) -> [ExpertShape; 2] {
        let described = |matrix: MatrixLayout| ExpertMatrix {
            records: matrix.records as u32,
            scales: matrix.scales as u32,
            kind: stored_type(matrix.kind) as u32,
            record_bytes: record_bytes(matrix.kind) as u32,
        };
        let [gate, up, down] = self.matrices;
        [(gate, up, 2), (down, down, 1)].map(|(first, second, matrices)| {
            let (strips, chunks) = (first.rows.div_ceil(STRIP_ROWS), first.columns.div_ceil(CHUNK));
            let parts = if in_parts { 1 << (chunks / 2).clamp(1, WARPS).ilog2() } else { 1 };
            let [width, strips, parts, tiles] =
                [first.columns, strips, parts, strips.div_ceil(WARPS / parts)].map(|count| count as u32);
            ExpertShape { first: described(first), second: described(second), matrices, width, strips, parts, tiles }
        })
    }
}

pub struct PlacedLayer {
    pub count: usize,
    pub routed: ExpertLayout,
    pub shared: Option<(ExpertLayout, Address)>,
    pub router: Address,
    /// With a cache, all layers have the same slots.
    pub slots: Address,
    pub slot_bytes: usize,
}

#[derive(Default)]
pub struct PlacedExperts {
    pub layers: Vec<PlacedLayer>,
    /// The cache's slots, and where an expert that comes from the file lands. `None` if all experts are resident.
    pub cache: Option<(usize, Address)>,
    /// The types that their matmul must decode.
    pub stored_types: Vec<TensorType>,
}

impl PlacedExperts {
    pub fn new(blueprint: &Blueprint, allocator: &mut dyn Allocator) -> Result<Self> {
        let layouts = Vec::from_iter(blueprint.experts.iter().map(|layer| ExpertLayout::of(&layer.routed(0))));
        let counts = || blueprint.experts.iter().map(|layer| layer.count());
        let all_bytes: usize = layouts.iter().zip(counts()).map(|(layout, count)| count * layout.bytes).sum();
        let Some(slot_bytes) = layouts.iter().map(|layout| layout.bytes).max() else { return Ok(Self::default()) };
        let room = match blueprint.expert_cache {
            ExpertCache::All => all_bytes,
            ExpertCache::OneLayer => counts().max().unwrap_or(0) * slot_bytes,
            ExpertCache::Bytes(bytes) => usize::try_from(bytes).unwrap_or(usize::MAX),
        };
        if room < slot_bytes {
            refuse!("an expert cache of {room} bytes is too small: one expert takes {slot_bytes}");
        }
        let (mut placed, mut pool) = (Self::default(), None);
        if room < all_bytes {
            let (slots, landing) =
                (MOST_SLOTS.min(room / slot_bytes), layouts.iter().map(|layout| layout.source_bytes).max());
            pool = Some(allocator.allocate(Purpose::Weights, slots * slot_bytes)?);
            placed.cache = Some((slots, allocator.allocate(Purpose::Work, landing.unwrap_or(0))?));
        }
        for (layer, routed) in blueprint.experts.iter().zip(layouts) {
            let mut allocate = |bytes| allocator.allocate(Purpose::Weights, bytes);
            let (count, shared) = (layer.count(), layer.shared.as_ref().map(ExpertLayout::of));
            let matrices = shared.iter().chain([&routed]).flat_map(|layout| layout.matrices);
            placed.stored_types.extend(matrices.map(|matrix| stored_type(matrix.kind)));
            placed.layers.push(PlacedLayer {
                count,
                routed,
                shared: shared.map(|layout| allocate(layout.bytes).map(|address| (layout, address))).transpose()?,
                router: allocate(4 * layer.router_outputs() * layer.width())?,
                slots: pool.map_or_else(|| allocate(count * routed.bytes), Ok)?,
                slot_bytes: if pool.is_some() { slot_bytes } else { routed.bytes },
            });
        }
        placed.stored_types.sort_unstable();
        placed.stored_types.dedup();
        Ok(placed)
    }

    pub fn share(&self) -> Option<ExpertShare> {
        let (first, experts) = (self.layers.first()?, self.layers.iter().map(|layer| layer.count).sum());
        let all_bytes = self.layers.iter().map(|layer| (layer.count * layer.routed.bytes) as u64).sum();
        Some(match self.cache {
            None => ExpertShare { experts, on_card: experts, card_bytes: all_bytes, host_bytes: 0 },
            Some((slots, _)) => {
                let card_bytes = (slots * first.slot_bytes) as u64;
                ExpertShare { experts, on_card: slots, card_bytes, host_bytes: all_bytes }
            }
        })
    }
}
