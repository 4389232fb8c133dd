//! Sends weights to the card, where a kernel repacks them. Reading the next batch overlaps with both.

use std::ops::Range;
use std::rc::Rc;

use anyhow::{Context, Result};
use rayon::prelude::*;

use super::driver::{Address, Gpu, Staging};
use super::kernels::Kernels;
use super::launch::Launch;
use super::sources::ModuleKind;
use super::tiling::{INTERLEAVED_ROWS, STRIP_ROWS};
use super::translate::Placed;
use crate::backend::{Matrix, MatrixId};
use crate::format::{CODEBOOKS, Tensor};
use crate::support::{Monitor, workers};

pub const BATCH_BYTES: usize = 32 << 20;
/// One thread's read.
const PIECE_BYTES: usize = 256 << 10;

/// Whole strips of one run of a matrix.
pub struct Batch {
    tensors: Vec<Tensor>,
    landing: Address,
    pub launch: Launch,
}

impl Batch {
    pub fn bytes(&self) -> usize {
        self.tensors.iter().map(Tensor::byte_count).sum()
    }

    /// Reads the batch from the file and has the card repack it, on the feeder's stream.
    pub fn deliver(&self, feeder: &mut Feeder, kernels: &Kernels) -> Result<()> {
        feeder.send(self.landing, self.bytes(), |bytes| self.read(bytes))?;
        kernels.launch_on(&feeder.gpu, [&self.launch])
    }

    fn read(&self, mut out: &mut [u8]) -> Result<()> {
        let places =
            self.tensors.iter().map(|tensor| (tensor, out.split_off_mut(..tensor.byte_count()).expect("it fits")));
        read_tensors(places.collect())
    }
}

/// Reads each tensor into the start of its place.
pub fn read_tensors(places: Vec<(&Tensor, &mut [u8])>) -> Result<()> {
    workers::start()?;
    places.into_par_iter().try_for_each(|(tensor, place)| {
        let pieces = place[..tensor.byte_count()].par_chunks_mut(PIECE_BYTES).enumerate();
        let read = pieces.try_for_each(|(index, piece)| tensor.read_into(index * PIECE_BYTES, piece));
        read.with_context(|| format!("cannot read the tensor {}", tensor.name))
    })
}

/// Host memory that weights pass through on their way to the card. With two pinned buffers, one is filled while the
/// other is sent.
pub struct Feeder {
    pub gpu: Rc<Gpu>,
    stagings: Option<[Staging; 2]>,
    ordinary: Vec<u8>,
}

impl Feeder {
    /// For up to so many bytes at a time.
    pub fn new(gpu: &Rc<Gpu>, bytes: usize, monitor: &dyn Monitor) -> Self {
        let stagings = gpu.staging(bytes).and_then(|first| Ok([first, gpu.staging(bytes)?]));
        let notice = |error: &_| format!("going on without pinned memory for loading, which is slower: {error:#}");
        let stagings = stagings.inspect_err(|error| monitor.notice(&notice(error))).ok();
        Self { gpu: Rc::clone(gpu), stagings, ordinary: Vec::new() }
    }

    pub fn send(&mut self, address: Address, bytes: usize, fill: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<()> {
        let Some(stagings) = &mut self.stagings else {
            self.ordinary.resize(bytes, 0);
            return fill(&mut self.ordinary).and_then(|()| self.gpu.upload(address, &self.ordinary));
        };
        stagings.swap(0, 1);
        fill(&mut stagings[0].bytes_mut()?[..bytes])?;
        self.gpu.upload_staged(address, &stagings[0], bytes)
    }
}

fn batch_rows(part: &Tensor) -> usize {
    (BATCH_BYTES / part.row_bytes() / INTERLEAVED_ROWS).max(1) * INTERLEAVED_ROWS
}

/// The most bytes in any of a matrix's [`batches`].
pub fn largest_batch(matrix: &Matrix) -> usize {
    let runs = matrix.parts.chunk_by(|a, b| a.kind == b.kind);
    let bytes = |run: &[Tensor]| batch_rows(&run[0]).min(run.iter().map(|part| part.rows).sum()) * run[0].row_bytes();
    runs.map(bytes).max().unwrap_or(0)
}

/// The batches of one matrix, each of which passes through `landing` on the card.
pub fn batches(placed: Placed<'_>, id: MatrixId, landing: Address) -> Vec<Batch> {
    let (matrix, placed, mut batches) = (&placed.blueprint[id], &placed.map.matrices[id.0], Vec::new());
    for run in &placed.tiling.runs {
        let parts = &matrix.parts[run.parts.clone()];
        for first in (0..run.rows).step_by(batch_rows(&parts[0])) {
            let rows = batch_rows(&parts[0]).min(run.rows - first);
            let launch = Launch::new(ModuleKind::Repack(run.kind), "repack", [rows.div_ceil(STRIP_ROWS), 1, 1], 256)
                .with(landing)
                .with(placed.weights.records + run.offset as u64)
                .with(placed.weights.row_scales + 4 * run.first_scale as u64);
            let launch = launch.int(rows).int(matrix.inputs()).int(first / STRIP_ROWS).int(run.strips());
            let launch = launch.int(run.tile_strips).with(0_u32).with(0_u32).int(placed.tiling.is_interleaved);
            let tensors = if placed.tiling.is_interleaved {
                parts.iter().map(|part| part.slice_rows(first / 2..(first + rows) / 2)).collect()
            } else {
                stacked_rows(parts, first..first + rows)
            };
            batches.push(Batch { tensors, landing, launch });
        }
    }
    batches
}

/// A range of the rows of a stack of tensors.
fn stacked_rows(parts: &[Tensor], mut rows: Range<usize>) -> Vec<Tensor> {
    let slices = parts.iter().map(|part| {
        let own = rows.start.min(part.rows)..rows.end.min(part.rows);
        rows = rows.start.saturating_sub(part.rows)..rows.end.saturating_sub(part.rows);
        part.slice_rows(own)
    });
    slices.collect()
}

/// Uploads all weights but the experts and the matrices that stream.
pub fn upload(
    placed: Placed<'_>,
    landing: Address,
    gpu: &Rc<Gpu>,
    kernels: &Kernels,
    monitor: &dyn Monitor,
) -> Result<()> {
    for (vector, &address) in placed.blueprint.vectors.iter().zip(&placed.map.vectors) {
        let mut padded = vector.clone();
        padded.resize(vector.len().next_multiple_of(4), 0.0);
        gpu.upload(address, bytemuck::cast_slice(&padded))?;
    }
    if placed.map.codebooks != 0 {
        gpu.upload(placed.map.codebooks, CODEBOOKS.as_flattened())?;
    }
    for placed in &placed.map.matrices {
        gpu.upload(placed.weights.spans, bytemuck::cast_slice(&placed.tiling.span_table()))?;
        gpu.upload(placed.strips, bytemuck::cast_slice(&placed.bands.table()))?;
    }

    let resident = (0..placed.map.matrices.len()).map(MatrixId).filter(|&id| placed.map.ring.turn_of(id).is_none());
    let batches = Vec::from_iter(resident.flat_map(|id| batches(placed, id, landing)));
    let Some(largest) = batches.iter().map(Batch::bytes).max() else { return Ok(()) };
    let mut feeder = Feeder::new(gpu, largest, monitor);
    let (mut done, total) = (0, batches.iter().map(Batch::bytes).sum::<usize>());
    for batch in &batches {
        monitor.check()?;
        batch.deliver(&mut feeder, kernels)?;
        done += batch.bytes();
        monitor.progress("loading weights", done as u64, total as u64);
    }
    gpu.synchronize()
}
