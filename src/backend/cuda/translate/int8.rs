//! A long prompt's matmul in int8 (`kernels/int8.cu`, and `kernels/gemm.cu` with `INT8`).

use super::gemm::{EXCHANGE_BYTES, Task};
use super::translator::{Placed, Translator};
use crate::backend::cuda::arguments::{Gemm, Operand};
use crate::backend::cuda::bands::BAND_STRIPS;
use crate::backend::cuda::launch::Launch;
use crate::backend::cuda::memory_map::Use;
use crate::backend::cuda::sources::ModuleKind;
use crate::backend::cuda::tiling::{CHUNK, fits_int8};
use crate::backend::cuda::variant::{Copying, GEMM_ROWS, Mma, Variant};
use crate::backend::{MatrixId, Op, Program, ProgramKind};

/// Mirrors `INT8_SLAB_BYTES` in `kernels/int8/slab.cuh`.
const SLAB_BYTES: usize = GEMM_ROWS * (CHUNK + 4);
/// What the threads of `kernels/int8/warps.cuh` stage of the next weights.
const STAGED_WEIGHT_BYTES: usize = 9 * 256 * 16;
/// The chunks that one block rounds. With few, the last wave of blocks is short.
const BLOCK_CHUNKS: usize = 8;

/// Mirrors `SCALE_CHUNKS` in `kernels/int8/slab.cuh`.
fn scale_chunks(variant: &Variant) -> usize {
    if variant.mma == Mma::Warpgroup { 2 } else { 1 }
}

impl Placed<'_> {
    /// Whether a long prompt's rows meet any part of this matrix in int8.
    pub fn is_int8(self, matrix: MatrixId) -> bool {
        self.hardware.variant.has_gemm()
            && self.blueprint.int8_matrices.contains(&matrix.0)
            && self.blueprint[matrix].parts.iter().any(|part| fits_int8(part.kind))
    }

    pub fn uses_int8(self, program: &Program) -> bool {
        program.kind == ProgramKind::Prefill
            && program.ops.iter().any(|op| matches!(*op, Op::Project { matrix } if self.is_int8(matrix)))
    }
}

impl Translator<'_> {
    /// Makes slabs of int8 from an operand.
    pub fn round_operand(&mut self, operand: Operand) -> Operand {
        let chunks = (operand.chunks as usize).next_multiple_of(scale_chunks(self.placed.hardware.variant));
        let data = self.scratch.take(Use::Queries, chunks * self.rows.div_ceil(GEMM_ROWS) * SLAB_BYTES);
        let grid = [chunks.div_ceil(2), self.rows.div_ceil(64), 1];
        self.launches.push(self.placed.launch(self.rounding(), "round_operand", grid, 256).with(operand).with(data));
        Operand { data, chunks: chunks as u32, ..operand }
    }

    /// Rounds the task's bands to int8, and multiplies them with its operand, which has been rounded. If this
    /// `follows_gemm`, the latest launch is the matmul in f16 of the same matrix.
    pub fn multiply_in_int8(&mut self, task: Task, follows_gemm: bool) {
        let Placed { map, hardware, .. } = self.placed;
        let (bands, chunks) = (task.gemm.bands as usize, task.operand.chunks as usize);
        let (tiling, records) =
            (&map.matrices[task.matrix.0].tiling, self.scratch.take(Use::Prepared, bands * chunks * SLAB_BYTES));
        let grid = [chunks.div_ceil(BLOCK_CHUNKS), bands, 1];
        let launch = self.placed.launch(self.rounding(), "round_weights", grid, 256).shared(tiling.codebook_bytes);
        let launch = launch.described(self.describe(task.matrix), tiling.record_bytes + bands * chunks * SLAB_BYTES);
        let launch = launch.with(task.gemm).int(self.chunks_of(task.matrix)).int(BLOCK_CHUNKS);
        let launch = launch.int(follows_gemm).with(records);
        self.launches.push(Launch { turn: map.ring.turn_of(task.matrix), ..launch });

        let (stages, shared_bytes) = divide_shared_memory(hardware.variant);
        let task = Task { gemm: Gemm { records, stages: stages as u32, ..task.gemm }, ..task };
        let launch = self.launch_gemm(ModuleKind::Int8Gemm, GEMM_ROWS, task).shared(shared_bytes);
        self.launches.push(launch.described(format!("in int8, {}", self.describe(task.matrix)), 0));
    }

    /// The same with no slabs of weights, for a pass of few rows.
    pub fn multiply_few(&mut self, task: Task) {
        let map = self.placed.map;
        let tiling = &map.matrices[task.matrix.0].tiling;
        self.new_product(task.matrix, 1, self.rows);
        let grid = [task.gemm.bands as usize * BAND_STRIPS, 1, 1];
        let launch = self.placed.launch(self.rounding(), "multiply_few", grid, 256).shared(tiling.codebook_bytes);
        let launch = launch.described(self.describe(task.matrix), tiling.record_bytes);
        let launch = launch.with(task.gemm).with(task.operand).with(self.product).int(self.chunks_of(task.matrix));
        self.launches.push(Launch { turn: map.ring.turn_of(task.matrix), ..launch });
        if let Some(hidden) = task.hidden {
            self.swiglu(hidden, tiling.is_interleaved);
        }
    }

    fn chunks_of(&self, matrix: MatrixId) -> usize {
        self.placed.blueprint[matrix].inputs().div_ceil(CHUNK)
    }

    fn rounding(&self) -> ModuleKind {
        ModuleKind::Int8 { types: self.placed.map.stored_types.clone() }
    }
}

/// The stages of a ring, and the bytes of shared memory in all.
fn divide_shared_memory(variant: &Variant) -> (usize, usize) {
    let stages = variant.ring_bytes() / (3 * SLAB_BYTES);
    match (variant.mma, variant.copying) {
        (Mma::Warpgroup, _) => (stages, stages * 3 * SLAB_BYTES),
        (_, Copying::Plain) => (0, EXCHANGE_BYTES.max(SLAB_BYTES)),
        _ => (0, 2 * SLAB_BYTES + STAGED_WEIGHT_BYTES),
    }
}
