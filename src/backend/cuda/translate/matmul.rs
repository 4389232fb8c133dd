//! The matmul (`kernels/matmul.cu`).

use std::ops::Range;

use super::translator::{Placed, Translator};
use crate::backend::MatrixId;
use crate::backend::cuda::arguments::{Operand, Pacing, Product, Weights};
use crate::backend::cuda::launch::Launch;
use crate::backend::cuda::memory_map::Use;
use crate::backend::cuda::sources::ModuleKind;
use crate::backend::cuda::tiling::operand_chunk_bytes;

/// Leaves room for the small kernels that run beside a matmul.
const RING_BYTES: usize = 176 << 10;
/// What a block keeps in flight while the kernels before it run, and once it has its operand. An H100 then gives 83% and
/// 98% of its bandwidth, and a load from L2 takes 0.25 and 0.85 µs.
const WAITING_BYTES: usize = 20 << 10;
const RUNNING_BYTES: usize = 60 << 10;
/// Mirrors `MAX_SLOTS` in `kernels/common/ring.cuh`.
const MAX_SLOTS: usize = 16;

impl Operand {
    /// The same operand without its first rows, which must be whole slabs.
    fn skip_rows(self, row: usize, slab_rows: usize) -> Self {
        let skipped = row / slab_rows * self.chunks as usize * operand_chunk_bytes(slab_rows);
        let squares = if self.squares == 0 { 0 } else { self.squares + 4 * row as u64 };
        Self { data: self.data + skipped as u64, squares, ..self }
    }
}

impl Product {
    /// The same product without its first rows.
    fn skip_rows(self, row: usize) -> Self {
        Self { data: self.data + 4 * row as u64 * u64::from(self.pitch), ..self }
    }
}

impl Translator<'_> {
    pub fn project(&mut self, matrix: MatrixId, next: Option<MatrixId>) {
        let Placed { blueprint, map, hardware } = self.placed;
        let (placed, variant) = (&map.matrices[matrix.0], hardware.variant);
        self.product_width = blueprint[matrix].outputs();
        let pitch = self.product_width.next_multiple_of(32);
        self.product = Product {
            data: self.scratch.take(Use::Product, 4 * placed.tiling.slices * self.rows * pitch),
            bias: blueprint[matrix].bias.map_or(0, |bias| map.vectors[bias.0]),
            slice_stride: (self.rows * pitch) as u64,
            slices: placed.tiling.slices as u32,
            pitch: pitch as u32,
        };
        // The kernel for whole slabs reads the weights once for each, and one for fewer rows takes what is left over.
        let whole_slabs = self.bucket / variant.slab_rows * variant.slab_rows;
        for rows in [0..whole_slabs, whole_slabs..self.bucket].into_iter().filter(|rows| !rows.is_empty()) {
            self.multiply_rows(matrix, if rows.end == self.bucket { next } else { Some(matrix) }, rows);
        }
    }

    /// Multiplies a range of the bucket's rows, which starts at a slab, and asks for the start of the `next` matrix.
    fn multiply_rows(&mut self, matrix: MatrixId, next: Option<MatrixId>, range: Range<usize>) {
        let Placed { map, hardware, .. } = self.placed;
        let (placed, variant) = (&map.matrices[matrix.0], hardware.variant);
        let rows = range.len().min(variant.slab_rows);
        let slot_bytes = (operand_chunk_bytes(rows) + placed.tiling.chunk_bytes()).next_multiple_of(128);
        let ring_bytes = if self.bucket > 64 { variant.ring_bytes() } else { variant.ring_bytes().min(RING_BYTES) };
        let slots = ((ring_bytes - placed.tiling.codebook_bytes) / slot_bytes)
            .min(placed.tiling.longest_share())
            .clamp(variant.least_slots(), MAX_SLOTS);
        let in_flight = |bytes: usize, least: usize| (bytes / placed.tiling.chunk_bytes()).max(least).min(slots) as u32;
        let pacing = Pacing {
            next: next
                .filter(|&next| map.ring.turn_of(next).is_none())
                .map_or(Weights::default(), |next| map.matrices[next.0].weights),
            // A twelfth of L2 in all. On an H100, both more and none at all are slower.
            prefetch_bytes: (hardware.l2_bytes / 12 / hardware.multiprocessors / 128 * 128) as u32,
            waiting: in_flight(WAITING_BYTES, 1),
            running: in_flight(RUNNING_BYTES, 2),
            padding: 0,
        };

        let module = ModuleKind::Matmul { rows, types: map.stored_types.clone() };
        let (shares, all) = (placed.tiling.shares.len(), hardware.multiprocessors);
        // On an H100 they take 0.1 ms off a step of 16 or 32 rows.
        let has_spare_blocks = variant.early_launch && 4 * shares >= 3 * all && self.bucket <= 32;
        let blocks = if has_spare_blocks { all } else { shares };
        let launch = self.placed.launch(module, "matmul", [blocks, 1, 1], variant.matmul_threads(rows));
        let launch = launch
            .shared(slots * slot_bytes + placed.tiling.codebook_bytes)
            .spread(shares, hardware)
            .with(placed.weights)
            .with(self.operand.skip_rows(range.start, variant.slab_rows))
            .with(self.product.skip_rows(range.start));
        let launch = launch.described(self.describe(matrix), placed.tiling.record_bytes * (range.len() / rows));
        let launch =
            launch.int(slots).int(slot_bytes).with(pacing).with(map.codebooks).int(range.start).int(range.len());
        self.launches.push(Launch { turn: map.ring.turn_of(matrix), ..launch });
    }

    /// A matrix's shape and types, for a profile.
    pub fn describe(&self, matrix: MatrixId) -> String {
        let runs = self.placed.map.matrices[matrix.0].tiling.runs.iter();
        let parts: Vec<_> = runs.map(|run| format!("{} {:?}", run.rows, run.kind)).collect();
        format!("{} → {}", self.placed.blueprint[matrix].inputs(), parts.join(" + "))
    }
}
