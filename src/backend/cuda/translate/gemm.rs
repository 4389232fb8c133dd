//! A prompt's matmul (`kernels/gemm.cu`).

use super::translator::{Placed, Translator};
use crate::backend::cuda::arguments::{Gemm, Operand, Product, Relay};
use crate::backend::cuda::bands::{BAND_STRIPS, Bands};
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
const EXCHANGE_BYTES: usize = 32 * 256 * 4;

impl Translator<'_> {
    /// Multiplies by a matrix, and takes in a SwiGLU that follows if it can. Returns the operations that are left.
    pub fn gemm<'o>(&mut self, matrix: MatrixId, mut rest: &'o [Op]) -> &'o [Op] {
        let Placed { blueprint, map, hardware } = self.placed;
        let (placed, variant, blocks) = (&map.matrices[matrix.0], hardware.variant, hardware.multiprocessors);
        let (operand, Bands { plain, paired }) = (self.operand, &*placed.bands);
        self.product_width = blueprint[matrix].outputs();
        let (pitch, bias) = (self.product_width.next_multiple_of(32), blueprint[matrix].bias);
        let bias = bias.map_or(0, |bias| map.vectors[bias.0]);
        self.product = Product { bias, slices: 1, pitch: pitch as u32, ..Product::default() };
        let (mut strips, mut bands, mut hidden) = (placed.strips, plain.len(), Operand::default());
        match rest {
            [Op::SwiGlu, after @ ..] if !paired.is_empty() => {
                (strips, bands, rest) = (strips + Bands::bytes(bands) as u64, paired.len(), after);
                hidden = self.new_operand_in(Use::Mixed, self.product_width / 2, None);
            }
            _ => self.product.data = self.scratch.take(Use::Product, 4 * self.rows * pitch),
        }

        let sums = self.scratch.take(Use::Relay, blocks * (RELAY_SUM_BYTES + RELAY_FLAG_BYTES));
        // Every tile adds a row's products in the same order, so its size changes no bit.
        let rows = variant.gemm_tiles().iter().copied().find(|&rows| rows >= self.bucket).unwrap_or(GEMM_ROWS);
        let (division, shared_bytes) = divide_shared_memory(variant, &placed.tiling, rows);
        let gemm = Gemm {
            records: placed.weights.records,
            row_scales: placed.weights.row_scales,
            strips,
            codebooks: map.codebooks,
            relay: Relay { sums, flags: sums + (blocks * RELAY_SUM_BYTES) as u64 },
            bands: bands as u32,
            ..division
        };
        let grid = [blocks.min(bands * self.rows.div_ceil(rows)), 1, 1];
        let threads = if variant.mma == Mma::Warpgroup { 384 } else { 256 };
        let launch =
            self.placed.launch(ModuleKind::Gemm { rows, types: map.stored_types.clone() }, "gemm", grid, threads);
        let launch = launch.shared(shared_bytes).described(self.describe(matrix), placed.tiling.record_bytes);
        let launch = launch.with(gemm).with(operand).with(self.product).with(hidden);
        self.launches.push(Launch { turn: map.ring.turn_of(matrix), ..launch });
        rest
    }
}

/// The fields of a [`Gemm`] that divide shared memory, and its bytes in all.
fn divide_shared_memory(variant: &Variant, tiling: &Tiling, rows: usize) -> (Gemm, usize) {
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
    (Gemm { stages, band_bytes, codebook_bytes, ..Gemm::default() }, shared_bytes)
}
