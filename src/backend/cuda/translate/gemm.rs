//! A prompt's matmul (`kernels/gemm.cu`).

use super::translator::{Placed, Translator};
use crate::backend::cuda::arguments::{Gemm, Operand, Product, Relay};
use crate::backend::cuda::bands::{BAND_STRIPS, Bands};
use crate::backend::cuda::extent::Positions;
use crate::backend::cuda::launch::Launch;
use crate::backend::cuda::memory_map::Use;
use crate::backend::cuda::sources::ModuleKind;
use crate::backend::cuda::tiling::{Run, Tiling, operand_chunk_bytes, record_bytes};
use crate::backend::cuda::variant::{Copying, GEMM_ROWS, Mma, Variant};
use crate::backend::{MatrixId, Op};
use crate::format::TensorType;

/// What one block hands on to the next: a tile's sums and their exponents, and a flag for each warp.
const RELAY_SUM_BYTES: usize = (GEMM_ROWS / 4 + 1) * 256 * 16;
const RELAY_FLAG_BYTES: usize = 8 * 4;
/// The shared memory in which the gates and ups of 32 rows meet. See `store_swiglu` in `kernels/gemm/epilogue.cuh`.
pub const EXCHANGE_BYTES: usize = 32 * 256 * 4;

/// Some bands of a matrix, what they are multiplied with, and whether only for the pass's early rows.
#[derive(Clone, Copy)]
pub struct Task {
    pub matrix: MatrixId,
    pub gemm: Gemm,
    pub operand: Operand,
    pub hidden: Operand,
    pub only_early: bool,
}

impl Task {
    /// The first so many bands, and the others.
    fn split_at(self, bands: usize) -> [Self; 2] {
        let (strips, bands) = (self.gemm.strips + Bands::bytes(bands) as u64, bands as u32);
        [Gemm { bands, ..self.gemm }, Gemm { strips, bands: self.gemm.bands - bands, ..self.gemm }]
            .map(|gemm| Self { gemm, ..self })
    }
}

impl Translator<'_> {
    /// Multiplies by a matrix, and takes in a SwiGLU that follows if it can. Returns the operations that are left.
    pub fn gemm<'o>(&mut self, matrix: MatrixId, mut rest: &'o [Op]) -> &'o [Op] {
        let Placed { blueprint, map, hardware } = self.placed;
        let (placed, blocks) = (&map.matrices[matrix.0], hardware.multiprocessors);
        let (operand, Bands { plain, narrow, paired }) = (self.operand, &*placed.bands);
        self.product_width = blueprint[matrix].outputs();
        let (pitch, bias) = (self.product_width.next_multiple_of(32), blueprint[matrix].bias);
        let bias = bias.map_or(0, |bias| map.vectors[bias.0]);
        self.product = Product { bias, slices: 1, pitch: pitch as u32, ..Product::default() };
        let (mut strips, mut bands, mut narrow, mut hidden) = (placed.strips, plain.len(), *narrow, Operand::default());
        match rest {
            [Op::SwiGlu, after @ ..] if !paired.is_empty() => {
                // A tile has one arithmetic for its gates and its ups.
                narrow = if narrow == bands { paired.len() } else { 0 };
                (strips, bands, rest) = (strips + Bands::bytes(bands) as u64, paired.len(), after);
                hidden = self.new_operand_in(Use::Mixed, self.product_width / 2, None);
            }
            _ => self.product.data = self.scratch.take(Use::Product, 4 * self.rows * pitch),
        }

        let sums = self.scratch.take(Use::Relay, blocks * (RELAY_SUM_BYTES + RELAY_FLAG_BYTES));
        let gemm = Gemm {
            records: placed.weights.records,
            row_scales: placed.weights.row_scales,
            strips,
            codebooks: map.codebooks,
            relay: Relay { sums, flags: sums + (blocks * RELAY_SUM_BYTES) as u64 },
            bands: bands as u32,
            ..Gemm::default()
        };
        let task = Task { matrix, gemm, operand, hidden, only_early: false };
        if self.extent.positions == Positions::Early || narrow == 0 || !self.placed.is_int8(matrix) {
            self.multiply_in_f16(task);
            return rest;
        }
        let ([narrow, wide], operand) = (task.split_at(narrow), self.round_operand(operand));
        if wide.gemm.bands > 0 {
            self.multiply_in_f16(wide);
        }
        // This also gives results to any late rows among the early ones, which those in int8 then replace.
        if self.extent.positions == Positions::Both {
            self.multiply_in_f16(Task { only_early: true, ..narrow });
        }
        self.multiply_in_int8(Task { operand, ..narrow });
        rest
    }

    fn multiply_in_f16(&mut self, task: Task) {
        let (map, variant) = (self.placed.map, self.placed.hardware.variant);
        // Every tile adds a row's products in the same order, so its size changes no bit.
        let rows = variant.gemm_tiles().iter().copied().find(|&rows| rows >= self.bucket).unwrap_or(GEMM_ROWS);
        let tiling = &map.matrices[task.matrix.0].tiling;
        let (gemm, shared_bytes) = divide_shared_memory(task.gemm, variant, tiling, rows);
        let module = ModuleKind::Gemm { rows, types: map.stored_types.clone() };
        let launch = self.launch_gemm(module, rows, Task { gemm, ..task }).shared(shared_bytes);
        let launch = launch.described(self.describe(task.matrix), tiling.record_bytes);
        self.launches.push(Launch { turn: map.ring.turn_of(task.matrix), ..launch });
    }

    /// A launch whose tiles have so many rows.
    pub fn launch_gemm(&self, module: ModuleKind, rows: usize, task: Task) -> Launch {
        let hardware = self.placed.hardware;
        let grid = [hardware.multiprocessors.min(task.gemm.bands as usize * self.rows.div_ceil(rows)), 1, 1];
        let threads = if hardware.variant.mma == Mma::Warpgroup { 384 } else { 256 };
        let launch = self.placed.launch(module, "gemm", grid, threads).with(task.gemm).with(task.operand);
        launch.with(self.product).with(task.hidden).int(task.only_early)
    }
}

/// Fills in the fields that divide shared memory, and also returns its bytes in all.
fn divide_shared_memory(gemm: Gemm, variant: &Variant, tiling: &Tiling, rows: usize) -> (Gemm, usize) {
    let operand_bytes = rows.div_ceil(variant.slab_rows) * operand_chunk_bytes(rows.min(variant.slab_rows));
    let largest = |bytes: &dyn Fn(&Run) -> usize| tiling.runs.iter().map(bytes).max().unwrap_or(0);
    let (stages, band_bytes, shared_bytes);
    if variant.mma == Mma::Warpgroup {
        // The epilogue works in one stage.
        band_bytes =
            largest(&|run| BAND_STRIPS * record_bytes(run.kind)).max(EXCHANGE_BYTES.saturating_sub(operand_bytes) / 2);
        let (stage_bytes, codebook_bytes) = (operand_bytes + 2 * band_bytes, 2 * tiling.codebook_bytes);
        stages = (variant.ring_bytes() - codebook_bytes) / stage_bytes;
        shared_bytes = stages * stage_bytes + codebook_bytes;
    } else {
        // Mirrors `LARGEST_STAGED_RECORD` in `kernels/gemm/warps.cuh`.
        let copies_ahead = variant.copying != Copying::Plain;
        let staged = |bytes| if copies_ahead && bytes <= record_bytes(TensorType::Q8_0) { bytes } else { 0 };
        band_bytes = largest(&|run| BAND_STRIPS * staged(record_bytes(run.kind)) + 4 * run.kind.codebook().len());
        stages = 1 + usize::from(copies_ahead);
        shared_bytes = EXCHANGE_BYTES.max(stages * operand_bytes + 2 * band_bytes);
    }
    let [stages, band_bytes, codebook_bytes] = [stages, band_bytes, tiling.codebook_bytes].map(|count| count as u32);
    (Gemm { stages, band_bytes, codebook_bytes, ..gemm }, shared_bytes)
}
