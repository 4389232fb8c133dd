//! A long prompt's matmul (`kernels/gemm.cu`).

use super::translator::{Placed, Translator};
use crate::backend::cuda::arguments::{Gemm, Operand};
use crate::backend::cuda::bands::{BAND_STRIPS, Bands};
use crate::backend::cuda::launch::Launch;
use crate::backend::cuda::memory_map::Use;
use crate::backend::cuda::sources::ModuleKind;
use crate::backend::cuda::tiling::{Run, Tiling, operand_chunk_bytes, record_bytes};
use crate::backend::cuda::variant::{Copying, GEMM_ROWS, Mma, Variant};
use crate::backend::{MatrixId, Op};
use crate::format::TensorType;

/// Mirrors `FEW_ROWS` in `kernels/int8/few.cuh`.
const FEW_ROWS: usize = 96;
/// Mirrors `RELAYED_FOURS` in `kernels/gemm/schedule.cuh`.
const RELAYED_FOURS: usize = GEMM_ROWS / 4 + 1;
/// The shared memory in which the gates and ups of 32 rows meet. See `store_swiglu` in `kernels/gemm/epilogue.cuh`.
pub const EXCHANGE_BYTES: usize = 32 * 256 * 4;

/// Some bands of a matrix, and what they are multiplied with. The results go to `hidden` if it is there.
#[derive(Clone, Copy)]
pub struct Task {
    pub matrix: MatrixId,
    pub gemm: Gemm,
    pub operand: Operand,
    pub hidden: Option<Operand>,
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
    pub fn gemm<'o>(&mut self, matrix: MatrixId, rest: &'o [Op]) -> &'o [Op] {
        let (placed, operand, first) = (&self.placed.map.matrices[matrix.0], self.operand, self.launches.len());
        let is_gated =
            matches!(rest, [Op::SwiGlu, ..]) && (placed.tiling.is_interleaved || !placed.bands.paired.is_empty());
        let hidden =
            is_gated.then(|| self.new_operand_in(Use::Mixed, self.placed.blueprint[matrix].outputs() / 2, None));
        self.new_product(matrix, 1, if is_gated { 0 } else { self.rows });
        self.multiply_bands(matrix, operand, hidden);
        // A streamed matrix keeps its place in the ring from the first launch that reads it to the last.
        let end = self.launches[first..].iter().rposition(|launch| launch.turn.is_some()).map_or(0, |last| last + 1);
        self.launches[first..][..end].iter_mut().for_each(|launch| launch.turn = self.placed.map.ring.turn_of(matrix));
        &rest[usize::from(is_gated)..]
    }

    fn multiply_bands(&mut self, matrix: MatrixId, operand: Operand, hidden: Option<Operand>) {
        let Placed { map, hardware, .. } = self.placed;
        let placed = &map.matrices[matrix.0];
        let Bands { plain, narrow, paired } = &*placed.bands;
        let gemm = Gemm {
            records: placed.weights.records,
            row_scales: placed.weights.row_scales,
            strips: placed.strips,
            codebooks: map.codebooks,
            relay: self.relay(hardware.multiprocessors, RELAYED_FOURS),
            bands: plain.len() as u32,
            ..Gemm::default()
        };
        let task = Task { matrix, gemm, operand, hidden };
        // A tile has one arithmetic for its gates and its ups.
        let narrow =
            if self.placed.is_int8(matrix) && (hidden.is_none() || *narrow == plain.len()) { *narrow } else { 0 };
        let paired =
            Gemm { strips: placed.strips + Bands::bytes(plain.len()) as u64, bands: paired.len() as u32, ..gemm };
        let tiled =
            if hidden.is_some() && !placed.tiling.is_interleaved { Task { gemm: paired, ..task } } else { task };
        if narrow == 0 {
            return self.multiply_in_f16(tiled);
        }
        let ([narrow, wide], operand) = (task.split_at(narrow), self.round_operand(operand));
        let has_wide = wide.gemm.bands > 0;
        if has_wide {
            self.multiply_in_f16(wide);
        }
        if self.bucket <= FEW_ROWS {
            return self.multiply_few(Task { operand, ..narrow });
        }
        self.multiply_in_int8(Task { operand, ..if hidden.is_some() { tiled } else { narrow } }, has_wide);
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
        let Placed { map, hardware, .. } = self.placed;
        let grid = [hardware.multiprocessors.min(task.gemm.bands as usize * self.rows.div_ceil(rows)), 1, 1];
        let threads = if hardware.variant.mma == Mma::Warpgroup { 384 } else { 256 };
        let launch = self.placed.launch(module, "gemm", grid, threads).with(task.gemm).with(task.operand);
        let launch = launch.with(self.product).with(task.hidden.unwrap_or_default());
        launch.int(map.matrices[task.matrix.0].tiling.is_interleaved)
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
