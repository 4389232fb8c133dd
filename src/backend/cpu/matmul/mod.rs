//! Matrices: how they are loaded, and how a product is shared among threads.

mod expanded;
mod formats;
mod kernel;
mod panel;

use std::ops::Range;
use std::sync::Mutex;

use anyhow::{Context as _, Result, ensure};

use self::expanded::Stretch;
use self::formats::{Format, by_type};
use self::kernel::{GROUP, Rounded, add_products, float_products};
use super::context::Context;
use super::math;
use super::memory::{Account, Allocator, Array};
use super::pool::{Divided, Pool, lock};
use super::simd::{LANES, Portable, Simd, Variant, dispatch};
use super::table::Table;
use crate::backend::{Matrix, MatrixId};
use crate::format::Tensor;
use crate::support::Monitor;

/// The most weights in one task: they stay in the second-level cache while all rows pass over them.
const TASK_BYTES: usize = 256 << 10;
/// The fewest tasks to a thread, so that all finish at about the same time.
const TASKS_PER_THREAD: usize = 4;
/// The most rows that share one decoding of a panel. Each panel reads them all, so they should stay in the cache.
const SLAB_ROWS: usize = 64;
const CACHE_LINE: usize = 64;

pub struct PackedWeights {
    /// The panels of all parts. The reference has none: it reads the tensors as they are.
    panels: Option<Array<u8>>,
    /// Where each part of each matrix lies among the panels.
    places: Vec<Vec<Range<usize>>>,
}

/// Neighbouring rows of an operand, and the matrix that multiplies them.
pub struct Group<'a> {
    /// The matrix's place in the list that was packed.
    pub index: usize,
    pub matrix: &'a Matrix,
    pub rows: Range<usize>,
}

pub struct Work {
    /// The operand: by batch, group and row.
    rounded: Array<Rounded>,
}

impl Work {
    pub fn new(operand_values: usize, allocator: &mut Allocator) -> Result<Self> {
        Ok(Self { rounded: allocator.fresh(Account::Work, &[operand_values / GROUP])? })
    }

    fn round(&mut self, context: Context<'_>, operand: &Table, batches: &[Range<usize>]) -> Result<()> {
        let (groups, rounded) = (operand.width / GROUP, Divided::new(&mut self.rounded));
        Ok(context.pool.run(batches.len(), |task| {
            let batch = &batches[task.index];
            // SAFETY: each task has a batch of its own.
            let rounded = unsafe { rounded.part(batch.start * groups..batch.end * groups) };
            dispatch!(context.variant, |_simd| for (at, row) in batch.clone().enumerate() {
                for (rounded, values) in rounded.chunks_exact_mut(batch.len()).zip(operand.row(row).as_chunks().0) {
                    rounded[at] = Rounded::new(values);
                }
            })
        })?)
    }
}

impl PackedWeights {
    pub fn new(matrices: &[Matrix], reference: bool, allocator: &mut Allocator) -> Result<Self> {
        let mut end = 0usize;
        let mut place = |part: &Tensor| {
            let rows = if reference { part.rows } else { part.rows.next_multiple_of(LANES) };
            let start = end.next_multiple_of(CACHE_LINE);
            end = start + rows * part.row_bytes();
            start..end
        };
        let places = matrices.iter().map(|matrix| matrix.parts.iter().map(&mut place).collect()).collect();
        if reference {
            allocator.charge(Account::Weights, end);
            return Ok(Self { panels: None, places });
        }
        let panels = allocator.zeroed(Account::Weights, &[end])?;
        panels.prefer_huge_pages();
        Ok(Self { panels: Some(panels), places })
    }

    /// Reads the tensors rather than mapping them, so that they are not resident twice.
    pub fn fill(&mut self, matrices: &[Matrix], task: &str, pool: &Pool, monitor: &dyn Monitor) -> Result<()> {
        let Some(panels) = &mut self.panels else { return Ok(()) };
        let staging: Vec<Mutex<Vec<u8>>> = (0..pool.threads()).map(|_| Mutex::default()).collect();
        let (failure, total) = (Mutex::new(Ok(())), panels.len() as u64);
        let parts = matrices.iter().flat_map(|matrix| &matrix.parts);
        for (part, place) in parts.zip(self.places.iter().flatten()) {
            let panel_bytes = LANES * part.row_bytes();
            let chunk = TASK_BYTES.next_multiple_of(panel_bytes);
            pool.run_chunks(&mut panels[place.clone()], chunk, |task, panels| {
                let (mut rows, first) = (lock(&staging[task.thread]), task.index * chunk);
                let present = panels.len().min(part.byte_count() - first);
                rows.truncate(present);
                rows.resize(panels.len(), 0);
                if let Err(error) = part.read_into(first, &mut rows[..present]) {
                    *lock(&failure) = Err(error);
                }
                for (rows, panel) in rows.chunks_exact(panel_bytes).zip(panels.chunks_exact_mut(panel_bytes)) {
                    panel::pack(part.kind, rows, panel);
                }
            })?;
            std::mem::replace(&mut *lock(&failure), Ok(())).with_context(|| format!("cannot read {:?}", part.name))?;
            monitor.progress(task, place.end as u64, total);
        }
        Ok(())
    }

    pub fn project(
        &self,
        context: Context<'_>,
        id: MatrixId,
        operand: &Table,
        product: &mut Table,
        work: &mut Work,
    ) -> Result<()> {
        let (matrix, rows) = (&context.blueprint[id], context.rows());
        let width = matrix.outputs();
        self.project_groups(context, &[Group { index: id.0, matrix, rows: 0..rows }], operand, product, work)?;
        if let Some(bias) = matrix.bias {
            for row in product.rows_mut(rows).chunks_exact_mut(width) {
                row.iter_mut().zip(&context.blueprint[bias]).for_each(|(value, bias)| *value += bias);
            }
        }
        Ok(())
    }

    /// Multiplies each group's rows by its own matrix, without a bias. The groups are in order, and of one shape.
    pub fn project_groups(
        &self,
        context: Context<'_>,
        groups: &[Group<'_>],
        operand: &Table,
        product: &mut Table,
        work: &mut Work,
    ) -> Result<()> {
        let Group { matrix, rows, .. } = groups.last().context("there is no matrix")?;
        let (inputs, width) = (matrix.inputs(), matrix.outputs());
        ensure!(operand.width == inputs, "{} values for a matrix that takes {inputs}", operand.width);
        let batches: Vec<_> = groups.iter().map(|group| batches(context.variant, group.rows.clone())).collect();
        if self.panels.is_some() && matrix.parts.iter().any(|part| part.kind.block().0 > 1) {
            work.round(context, operand, &batches.concat())?;
        }
        let pieces = self.pieces(groups, context.pool.threads());
        let outputs = Outputs { values: Divided::new(product.reshape(rows.end, width)), width };
        Ok(context.pool.run(pieces.len(), |task| match (&pieces[task.index], &self.panels) {
            (piece, Some(panels)) => {
                let factors = Factors { piece, panels, operand, rounded: &work.rounded, outputs: &outputs };
                dispatch!(context.variant, |simd| factors.multiply(simd, &batches[piece.group]));
            }
            (piece, None) => piece.multiply_plainly(operand, groups[piece.group].rows.clone(), &outputs),
        })?)
    }

    fn pieces<'a>(&self, groups: &[Group<'a>], threads: usize) -> Vec<Piece<'a>> {
        let bytes: usize = groups.iter().flat_map(|group| &self.places[group.index]).map(Range::len).sum();
        let task_bytes = TASK_BYTES.min(bytes / (TASKS_PER_THREAD * threads));
        let mut pieces = Vec::new();
        for (group, Group { index, matrix, .. }) in groups.iter().enumerate() {
            let mut column = 0;
            for (part, place) in matrix.parts.iter().zip(&self.places[*index]) {
                let step = (task_bytes / (LANES * part.row_bytes())).max(1) * LANES;
                let spans = (0..part.rows).step_by(step).map(|first| first..part.rows.min(first + step));
                pieces.extend(spans.map(|span| Piece { part, group, place: place.start, column, span }));
                column += part.rows;
            }
        }
        pieces
    }
}

/// Each row of a batch keeps two vectors in registers, and the weights need some too.
fn most_rows<S: Simd>(_: S) -> usize {
    (S::REGISTERS / 2).min(8)
}

/// Cuts the rows of a pass into the sizes that there are kernels for.
fn batches(variant: Variant, rows: Range<usize>) -> Vec<Range<usize>> {
    let most = dispatch!(variant, |simd| most_rows(simd));
    let (mut batches, mut first) = (Vec::new(), rows.start);
    while let Some(size) = [8, 6, 4, 3, 2, 1].into_iter().find(|&size| size <= most.min(rows.end - first)) {
        batches.push(first..first + size);
        first += size;
    }
    batches
}

struct Outputs<'a> {
    values: Divided<'a, f32>,
    width: usize,
}

/// One task: some rows of one part of a matrix.
struct Piece<'a> {
    part: &'a Tensor,
    group: usize,
    /// Where the part starts among the panels, and among the product's columns.
    place: usize,
    column: usize,
    span: Range<usize>,
}

impl Piece<'_> {
    /// Writes the results of the part's rows from `first` on, as far as they are this piece's.
    #[inline(always)]
    fn store(&self, outputs: &Outputs<'_>, row: usize, first: usize, results: &[f32]) {
        let (start, count) = (row * outputs.width + self.column + first, results.len().min(self.span.end - first));
        // SAFETY: these columns of this row are in this piece, which only one task has.
        unsafe { outputs.values.part(start..start + count) }.copy_from_slice(&results[..count]);
    }

    fn multiply_plainly(&self, operand: &Table, rows: Range<usize>, outputs: &Outputs<'_>) {
        let mut weights = vec![0.0; self.part.columns];
        for output in self.span.clone() {
            self.part.decode_row(output, &mut weights);
            for row in rows.clone() {
                self.store(outputs, row, output, &[math::dot(Portable, &weights, operand.row(row))]);
            }
        }
    }
}

type PanelKernel<'a> = dyn FnMut(&[u8], &mut [[f32; LANES]]) + 'a;

struct Factors<'a> {
    piece: &'a Piece<'a>,
    panels: &'a [u8],
    operand: &'a Table,
    rounded: &'a [Rounded],
    outputs: &'a Outputs<'a>,
}

impl Factors<'_> {
    fn multiply<S: Simd>(&self, simd: S, batches: &[Range<usize>]) {
        by_type!(self.piece.part.kind, |F| self.multiply_quantized::<S, F>(simd, batches), |N| {
            for batch in batches {
                let exact = &self.operand.rows(batch.end)[batch.start * self.operand.width..];
                self.each_panel(batch.clone(), &mut |panel, results| {
                    float_products::<S, N>(simd, panel, exact, results)
                });
            }
        })
    }

    fn multiply_quantized<S: Simd, F: Format>(&self, simd: S, batches: &[Range<usize>]) {
        for slab in batches.chunks(SLAB_ROWS / most_rows(simd)) {
            if const { F::EXPAND_FROM < usize::MAX } && slab.len() >= F::EXPAND_FROM {
                let mut stretch = Stretch::new();
                self.each_panel(slab[0].start..slab[slab.len() - 1].end, &mut |panel, results| {
                    expanded::multiply::<S, F>(simd, panel, self.rounded, slab, &mut stretch, results)
                });
                continue;
            }
            for batch in slab {
                let rounded = &self.rounded[batch.start * self.operand.width / GROUP..];
                self.each_panel(batch.clone(), &mut |panel, results| {
                    add_products::<S, F>(simd, panel, rounded, results)
                });
            }
        }
    }

    /// Gives `kernel` each panel of the piece, and zeros to add the products of `rows` to.
    fn each_panel(&self, rows: Range<usize>, kernel: &mut PanelKernel<'_>) {
        let (piece, row_bytes) = (self.piece, self.piece.part.row_bytes());
        let results = &mut [[0.0; LANES]; SLAB_ROWS][..rows.len()];
        for first in piece.span.clone().step_by(LANES) {
            results.fill([0.0; LANES]);
            kernel(&self.panels[piece.place + first * row_bytes..][..LANES * row_bytes], results);
            for (row, results) in rows.clone().zip(&*results) {
                piece.store(self.outputs, row, first, results);
            }
        }
    }
}
