//! How attention's work is cut into blocks. See `kernels/attention.cu`.

use super::arguments::AttentionBlock;
use super::variant::{Mma, Variant};

/// Positions are dealt to the segments so many at a time. Mirrors `STRETCH` in `kernels/attention/tiles.cuh`.
pub const STRETCH: usize = 128;
/// The places that a row of a tree takes in a block.
pub const TREE_ROW_PLACES: usize = 8;

const WARP_PLACES: usize = 16;
const PANEL_ROW_BYTES: usize = 128;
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
    /// The places in a block are a multiple of this.
    unit: usize,
    vector_bytes: usize,
    shared_bytes: usize,
}

impl AttentionShape {
    pub fn new(variant: &Variant, width: usize) -> Self {
        let (vector_bytes, shared_bytes) = (2 * width, variant.shared_bytes - STATIC_BYTES);
        if variant.mma == Mma::Warpgroup {
            return Self { tile: 64, consumer_warps: 8, unit: 4 * WARP_PLACES, vector_bytes, shared_bytes };
        }
        // Only warpgroups can take registers from the producers, so wide heads leave room for fewer warps.
        let consumer_warps = if width > 128 { 4 } else { 8 };
        let tile = if (consumer_warps * WARP_PLACES + 2 * 32) * vector_bytes <= shared_bytes { 32 } else { 16 };
        Self { tile, consumer_warps, unit: WARP_PLACES, vector_bytes, shared_bytes }
    }

    pub fn threads(self) -> usize {
        32 * self.consumer_warps + 128
    }

    /// `tree_nodes` is zero for consecutive rows.
    pub fn block(self, rows: usize, row_places: usize, tree_nodes: usize) -> AttentionBlock {
        let (stage_bytes, tail) = (self.tile * self.vector_bytes, self.tile - 1 + tree_nodes);
        let least_room = (2 * stage_bytes).max(tail * PANEL_ROW_BYTES);
        let fitting = (self.shared_bytes - least_room) / self.vector_bytes / self.unit * self.unit;
        let places =
            (rows * row_places).next_multiple_of(self.unit).min(self.consumer_warps * WARP_PLACES).min(fitting);
        let wanted = (MAX_STAGES * stage_bytes).max(2 * tail * self.vector_bytes);
        let room = wanted.min(self.shared_bytes - places * self.vector_bytes);
        AttentionBlock { row_places: row_places as u32, places: places as u32, room: room as u32 }
    }

    pub fn shared_bytes(self, block: AttentionBlock) -> usize {
        block.places as usize * self.vector_bytes + block.room as usize
    }
}

#[cfg(test)]
mod tests {
    use super::super::variant::VARIANTS;
    use super::*;
    use crate::backend::MAX_HEAD;
    use crate::tree::MAX_NODES;

    #[test]
    fn every_head_and_tree_fits_every_cards_shared_memory() {
        for (variant, width) in
            VARIANTS.iter().flat_map(|variant| (64..=MAX_HEAD).step_by(64).map(move |width| (variant, width)))
        {
            let shape = AttentionShape::new(variant, width);
            for (rows, nodes) in [(1, 0), (8, 1), (8, MAX_NODES), (32, 32), (1024, 0), (256, MAX_NODES)] {
                let block = shape.block(rows, TREE_ROW_PLACES, nodes);
                let fits = shape.shared_bytes(block) + STATIC_BYTES <= variant.shared_bytes;
                assert!(block.places > 0 && fits, "{}, {width}, {nodes}", variant.name);
            }
        }
    }
}
