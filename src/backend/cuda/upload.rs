//! Streams weights to the card, where a kernel repacks them. Reading the next batch overlaps with both.

use std::ops::Range;
use std::rc::Rc;

use anyhow::{Context, Result};
use rayon::prelude::*;

use super::driver::{Address, Gpu};
use super::kernels::Kernels;
use super::launch::Launch;
use super::sources::ModuleKind;
use super::tiling::STRIP_ROWS;
use super::translate::Placed;
use crate::format::{CODEBOOKS, Tensor};
use crate::support::Monitor;

const BATCH_BYTES: usize = 32 << 20;
/// One thread's read.
const PIECE_BYTES: usize = 1 << 20;

/// Whole strips of one run of a matrix.
pub struct Batch {
    tensors: Vec<Tensor>,
    pub launch: Launch,
}

impl Batch {
    pub fn bytes(&self) -> usize {
        self.tensors.iter().map(|tensor| tensor.bytes().len()).sum()
    }

    fn read(&self, mut out: &mut [u8]) -> Result<()> {
        for tensor in &self.tensors {
            let own;
            (own, out) = out.split_at_mut(tensor.bytes().len());
            let pieces = own.par_chunks_mut(PIECE_BYTES).enumerate();
            let read = pieces.try_for_each(|(index, piece)| tensor.read_into(index * PIECE_BYTES, piece));
            read.with_context(|| format!("cannot read the tensor {}", tensor.name))?;
        }
        Ok(())
    }
}

/// Each batch passes through `landing` on the card.
pub fn batches(placed: Placed<'_>, landing: Address) -> Vec<Batch> {
    let mut batches = Vec::new();
    for (matrix, placed) in placed.blueprint.matrices.iter().zip(&placed.map.matrices) {
        for run in &placed.tiling.runs {
            let parts = &matrix.parts[run.parts.clone()];
            let batch_rows = (BATCH_BYTES / parts[0].row_bytes() / STRIP_ROWS).max(1) * STRIP_ROWS;
            for first in (0..run.rows).step_by(batch_rows) {
                let rows = batch_rows.min(run.rows - first);
                let launch =
                    Launch::new(ModuleKind::Repack(run.kind), "repack", [rows.div_ceil(STRIP_ROWS), 1, 1], 256)
                        .with(landing)
                        .with(placed.weights.records + run.offset as u64)
                        .with(placed.weights.row_scales + 4 * run.first_scale as u64);
                let launch = launch
                    .int(rows)
                    .int(matrix.inputs())
                    .int(first / STRIP_ROWS)
                    .int(run.strips())
                    .int(run.tile_strips);
                batches.push(Batch { tensors: stacked_rows(parts, first..first + rows), launch });
            }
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

    let batches = batches(placed, landing);
    let Some(largest) = batches.iter().map(Batch::bytes).max() else { return Ok(()) };
    let mut stagings = gpu.staging(largest).and_then(|first| Ok([first, gpu.staging(largest)?]));
    let mut ordinary = Vec::new();
    if let Err(error) = &stagings {
        monitor.notice(&format!("going on without pinned memory for loading, which is slower: {error:#}"));
    }
    let (mut done, total) = (0, batches.iter().map(Batch::bytes).sum::<usize>());
    for (index, batch) in batches.iter().enumerate() {
        monitor.check()?;
        if let Ok(stagings) = &mut stagings {
            let staging = &mut stagings[index % 2];
            batch.read(staging.bytes_mut()?)?;
            gpu.upload_staged(landing, staging, batch.bytes())?;
        } else {
            ordinary.resize(batch.bytes(), 0);
            batch.read(&mut ordinary)?;
            gpu.upload(landing, &ordinary)?;
        }
        kernels.launch(std::slice::from_ref(&batch.launch))?;
        done += batch.bytes();
        monitor.progress("loading weights", done as u64, total as u64);
    }
    gpu.synchronize()
}
