//! The matmul (`kernels/matmul.cu`).

use super::translator::{Placed, Translator};
use crate::backend::cuda::arguments::{Gated, Operand, Pacing, Product, Relay, RowRange, Weights};
use crate::backend::cuda::launch::Launch;
use crate::backend::cuda::memory_map::Use;
use crate::backend::cuda::sources::ModuleKind;
use crate::backend::cuda::tiling::{STRIP_ROWS, operand_chunk_bytes};
use crate::backend::{MAX_ROWS, MatrixId, Op};

/// Leaves room for the small kernels that run beside a matmul.
const RING_BYTES: usize = 176 << 10;
/// What a block keeps in flight once it has its operand. An H100 then gives 98% of its bandwidth.
const RUNNING_BYTES: usize = 60 << 10;
/// Mirrors `MAX_SLOTS` in `kernels/common/ring.cuh`.
const MAX_SLOTS: usize = 16;

/// Mirrors `Peaks` in `kernels/common/swiglu.cuh`.
fn peak_bytes(rows: usize) -> usize {
    4 * 9 * rows
}

fn next_matrix(ops: &[Op]) -> Option<MatrixId> {
    ops.iter().find_map(|op| if let Op::Project { matrix } = op { Some(*matrix) } else { None })
}

/// An operand to multiply with a matrix, and the matrix whose start to ask for meanwhile.
#[derive(Clone, Copy)]
struct Job {
    matrix: MatrixId,
    operand: Operand,
    next: Option<MatrixId>,
}

/// Where a launch's sums go.
#[derive(Clone, Copy)]
enum Results {
    Slices(Product),
    /// The hidden operand of a SwiGLU.
    Gated(Operand),
}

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
    /// Multiplies by a matrix, and takes in a SwiGLU that follows. Returns the operations that are left.
    pub fn project<'o>(&mut self, matrix: MatrixId, rest: &'o [Op]) -> &'o [Op] {
        let job = Job { matrix, operand: self.operand, next: next_matrix(rest) };
        let [Op::SwiGlu, after @ ..] = rest else {
            self.multiply_in_slices(job);
            return rest;
        };
        // The matmul may write this while it still reads its own operand.
        let hidden = self.new_operand_in(Use::Mixed, self.placed.blueprint[matrix].outputs() / 2, None);
        self.multiply_gated(job, hidden);
        after
    }

    /// Makes room for so many slices of so many rows.
    pub fn new_product(&mut self, matrix: MatrixId, slices: usize, rows: usize) {
        let Placed { blueprint, map, .. } = self.placed;
        self.product_width = blueprint[matrix].outputs();
        let pitch = self.product_width.next_multiple_of(STRIP_ROWS);
        self.product = Product {
            data: self.scratch.take(Use::Product, 4 * slices * rows * pitch),
            bias: blueprint[matrix].bias.map_or(0, |bias| map.vectors[bias.0]),
            slice_stride: (rows * pitch) as u64,
            slices: slices as u32,
            pitch: pitch as u32,
        };
    }

    /// Room for so many places of `kernels/common/relay.cuh`, with so many fours for each thread.
    pub fn relay(&mut self, places: usize, fours: usize) -> Relay {
        Relay {
            sums: self.scratch.take(Use::Relay, places * fours * 256 * 16),
            flags: self.scratch.take(Use::Flags, places * 8 * 4),
        }
    }

    /// Leaves the adding of the slices to the kernel that reads the product.
    fn multiply_in_slices(&mut self, job: Job) {
        self.new_product(job.matrix, self.placed.map.matrices[job.matrix.0].tiling.slices, self.rows);
        self.multiply(job, Results::Slices(self.product));
    }

    /// Gives the SwiGLU of the product. Both ways have the same bits.
    fn multiply_gated(&mut self, job: Job, hidden: Operand) {
        let (tiling, variant) = (&self.placed.map.matrices[job.matrix.0].tiling, self.placed.hardware.variant);
        let slot_bytes = tiling.slot_bytes(variant.slab_rows);
        let least_bytes = variant.least_slots() * slot_bytes + tiling.codebook_bytes + peak_bytes(variant.slab_rows);
        let fits = tiling.is_interleaved && tiling.runs[0].tile_strips == 8 && least_bytes <= variant.ring_bytes();
        if fits && variant.fuses_swiglu(self.bucket) {
            return self.multiply(job, Results::Gated(hidden));
        }
        self.multiply_in_slices(job);
        self.swiglu(hidden, tiling.is_interleaved);
    }

    fn multiply(&mut self, job: Job, results: Results) {
        let (mut first, slab_rows) = (0, self.placed.hardware.variant.slab_rows);
        while first < self.bucket {
            // The kernel for whole slabs reads the weights once for each, and one for fewer rows takes what is left over.
            let left = (self.bucket - first).min(MAX_ROWS);
            let count = if left < slab_rows { left } else { left / slab_rows * slab_rows };
            let next = if first + count == self.bucket { job.next } else { Some(job.matrix) };
            let results = match results {
                Results::Slices(product) => Results::Slices(product.skip_rows(first)),
                Results::Gated(hidden) => Results::Gated(hidden.skip_rows(first, slab_rows)),
            };
            let range = RowRange { first: first as u32, count: count as u32 };
            self.launch_matmul(Job { operand: job.operand.skip_rows(first, slab_rows), next, ..job }, range, results);
            first += count;
        }
    }

    /// For whole slabs, or for part of one.
    fn launch_matmul(&mut self, Job { matrix, operand, next }: Job, range: RowRange, results: Results) {
        let Placed { map, hardware, .. } = self.placed;
        let (placed, variant) = (&map.matrices[matrix.0], hardware.variant);
        let rows = (range.count as usize).min(variant.slab_rows);
        let slabs = range.count as usize / rows;
        let slot_bytes = placed.tiling.slot_bytes(rows);
        let ring_bytes = if self.bucket > 64 { variant.ring_bytes() } else { variant.ring_bytes().min(RING_BYTES) };
        let is_gated = matches!(results, Results::Gated(_));
        let table_bytes = placed.tiling.codebook_bytes + if is_gated { peak_bytes(rows) } else { 0 };
        let slots = ((ring_bytes - table_bytes) / slot_bytes)
            .min(placed.tiling.longest_share())
            .clamp(variant.least_slots(), MAX_SLOTS);
        let in_flight = |bytes: usize, least: usize| (bytes / placed.tiling.chunk_bytes()).max(least).min(slots) as u32;
        let pacing = Pacing {
            next: next
                .filter(|&next| map.ring.turn_of(next).is_none())
                .map_or(Weights::default(), |next| map.matrices[next.0].weights),
            // A twelfth of L2 in all. On an H100, both more and none at all are slower.
            prefetch_bytes: (hardware.l2_bytes / 12 / hardware.multiprocessors / 128 * 128) as u32,
            waiting: in_flight(variant.waiting_bytes(), 1),
            running: in_flight(RUNNING_BYTES, 2),
            padding: 0,
        };

        let module = ModuleKind::Matmul {
            rows,
            types: if is_gated { &map.interleaved_types } else { &map.stored_types }.clone(),
            is_gated,
        };
        let (shares, all) = (placed.tiling.shares.len(), hardware.multiprocessors);
        // On an H100 they take 0.1 ms off a step of 16 or 32 rows.
        let has_spare_blocks = variant.early_launch && 4 * shares >= 3 * all && self.bucket <= 32;
        let blocks = if has_spare_blocks { all } else { shares };
        let launch = self.placed.launch(module, "matmul", [blocks, 1, 1], variant.matmul_threads(rows));
        let launch =
            launch.shared(slots * slot_bytes + table_bytes).spread(shares, hardware).with(placed.weights).with(operand);
        let launch = match results {
            Results::Slices(product) => launch.with(product),
            Results::Gated(hidden) => {
                let peaks_at = (slots * slot_bytes + placed.tiling.codebook_bytes) as u32;
                launch.with(Gated {
                    hidden,
                    relay: self.relay(slabs * shares, rows / 4),
                    blocks: shares as u32,
                    peaks_at,
                })
            }
        };
        let launch = launch.described(self.describe(matrix), placed.tiling.record_bytes * slabs);
        let launch = launch.int(slots).int(slot_bytes).with(pacing).with(map.codebooks).with(range);
        self.launches.push(Launch { turn: map.ring.turn_of(matrix), ..launch });
    }

    /// A matrix's shape and types, for a profile.
    pub fn describe(&self, matrix: MatrixId) -> String {
        let runs = self.placed.map.matrices[matrix.0].tiling.runs.iter();
        let parts: Vec<_> = runs.map(|run| format!("{} {:?}", run.rows, run.kind)).collect();
        format!("{} → {}", self.placed.blueprint[matrix].inputs(), parts.join(" + "))
    }
}
