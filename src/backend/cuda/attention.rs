//! How attention's work is cut into blocks. See `kernels/attention.cu`.

use super::arguments::{AttentionBlock, Partition};
use super::head_layout::HeadLayout;
use super::variant::{Mma, Variant};

/// Positions are dealt to the segments so many at a time. These mirror `kernels/attention/tiles.cuh`.
pub const STRETCH: usize = 128;
const RAMP_ROUNDS: usize = 6;

pub const WARP_PLACES: usize = 16;
/// Mirrors `MAX_STAGES` in `kernels/attention/tiles.cuh`.
const MAX_STAGES: usize = 12;
/// The ring's barriers, and the alignment of what follows them.
const STATIC_BYTES: usize = 1024;

/// The constants that attention is compiled with, for heads of one width.
#[derive(Clone, Copy)]
pub struct AttentionShape {
    /// The keys that the online softmax takes at a time. It is the only one that results depend on.
    pub tile: usize,
    pub consumer_warps: usize,
    /// So many places are multiplied as one.
    unit: usize,
    vector_bytes: usize,
    shared_bytes: usize,
    /// For one tile's quants, where `STAGES_QUANTS` in `kernels/attention/producer.cuh` holds. Otherwise zero.
    staging_bytes: usize,
}

impl AttentionShape {
    pub fn new(variant: &Variant, head: HeadLayout) -> Self {
        let (vector_bytes, shared_bytes) = (2 * head.width, variant.shared_bytes - STATIC_BYTES);
        if variant.mma == Mma::Warpgroup {
            let (tile, unit) = (64, 4 * WARP_PLACES);
            let stages_quants = head.kv_type.keys.bits().max(head.kv_type.values.bits()) < 16;
            let staging_bytes = if stages_quants { tile * head.cell_bytes() } else { 0 };
            return Self { tile, consumer_warps: 8, unit, vector_bytes, shared_bytes, staging_bytes };
        }
        // Only warpgroups can take registers from the producers, so wide heads leave room for fewer warps.
        let consumer_warps = if head.width > 128 { 4 } else { 8 };
        let tile = if (consumer_warps * WARP_PLACES + 2 * 32) * vector_bytes <= shared_bytes { 32 } else { 16 };
        Self { tile, consumer_warps, unit: WARP_PLACES, vector_bytes, shared_bytes, staging_bytes: 0 }
    }

    pub fn threads(self) -> usize {
        32 * self.consumer_warps + 128
    }

    /// For so many queries of one KV head. Blocks of one size that run side by side keep in step, and so read an f16 cache
    /// from memory only once. Staged quants are cheap to read twice and dear to work on, so their blocks are filled in turn,
    /// and the last one may be short.
    pub fn block(self, queries: usize) -> AttentionBlock {
        let stage_bytes = self.tile * self.vector_bytes;
        let fitting = (self.shared_bytes - 2 * stage_bytes) / self.vector_bytes / self.unit * self.unit;
        let most = fitting.min(self.consumer_warps * WARP_PLACES);
        let is_uneven = self.staging_bytes > 0 && queries > most && !queries.is_multiple_of(most);
        let places = if is_uneven { most } else { queries.div_ceil(queries.div_ceil(most)) };
        let places = places.next_multiple_of(WARP_PLACES);
        let query_bytes = places.next_multiple_of(self.unit) * self.vector_bytes;
        let stages = ((self.shared_bytes - query_bytes - self.staging_bytes) / stage_bytes).min(MAX_STAGES);
        let [places, query_bytes, stages] = [places, query_bytes, stages].map(|count| count as u32);
        AttentionBlock { places, query_bytes, stages, is_uneven: is_uneven.into() }
    }

    /// The shared memory of `attend`.
    pub fn block_bytes(self, block: AttentionBlock) -> usize {
        block.query_bytes as usize + block.stages as usize * self.tile * self.vector_bytes + self.staging_bytes
    }

    /// The shared memory of `attend_tail`. See `kernels/attention/tail.cuh`.
    pub fn tail_bytes(self) -> usize {
        (WARP_PLACES + self.tile) * self.vector_bytes
    }
}

impl Partition {
    /// For so many stretches at most. Leaving out the segments that none of them reaches changes nothing.
    pub fn new(segments: usize, has_ramp: bool, stretches: usize) -> Self {
        let first = if has_ramp { segments / 2 } else { segments }.max(1);
        let others = segments.saturating_sub(first).min(stretches.saturating_sub(RAMP_ROUNDS * first));
        let first = first.min(stretches);
        Self { segments: (first + others) as u32, first: first as u32 }
    }
}

impl AttentionBlock {
    pub fn grid(self, place_blocks: usize, kv_heads: usize, segments: usize) -> [usize; 3] {
        if self.is_uneven != 0 { [segments, kv_heads, place_blocks] } else { [place_blocks, kv_heads, segments] }
    }
}

#[cfg(test)]
mod tests {
    use super::super::variant::VARIANTS;
    use super::*;
    use crate::backend::{CacheType, MAX_HEAD};

    #[test]
    fn every_head_and_tree_fits_every_cards_shared_memory() {
        for (variant, width) in
            VARIANTS.iter().flat_map(|variant| (64..=MAX_HEAD).step_by(64).map(move |width| (variant, width)))
        {
            for (queries, kv_type) in [1, 48, 192, 8192]
                .into_iter()
                .flat_map(|queries| [(queries, CacheType::F16), (queries, CacheType::Q8_0)])
            {
                let shape = AttentionShape::new(variant, HeadLayout { width, kv_type });
                let block = shape.block(queries);
                let fits = shape.block_bytes(block).max(shape.tail_bytes()) + STATIC_BYTES <= variant.shared_bytes;
                assert!(block.places > 0 && block.stages >= 2 && fits, "{}, {width}, {queries}", variant.name);
            }
        }
    }
}
