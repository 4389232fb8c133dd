//! A matrix as a prompt's matmul reads it: in bands of four strips of one type. See `kernels/gemm.cu`.

use std::array::from_fn;

use super::arguments::Strip;
use super::tiling::{CHUNK, Run, STRIP_ROWS, Tiling, fits_int8, record_bytes, stored_type};

pub const BAND_STRIPS: usize = 4;
const BAND_ROWS: usize = BAND_STRIPS * STRIP_ROWS;

type Band = [Strip; BAND_STRIPS];

pub struct Bands {
    /// Those that [fit int8](fits_int8) come first, and are so many.
    pub plain: Vec<Band>,
    pub narrow: usize,
    /// For a product of `[gate | up]`, one band of each in turn. Empty if those are interleaved, or if up does not start
    /// with a strip of its own.
    pub paired: Vec<Band>,
}

impl Bands {
    pub fn new(tiling: &Tiling, inputs: usize) -> Self {
        let (runs, chunks) = (&tiling.runs, inputs.div_ceil(CHUNK));
        let of_run =
            |run| (0..Run::strips(run)).step_by(BAND_STRIPS).map(move |first| band(run, first, run.rows, chunks));
        let outputs: usize = runs.iter().map(|run| run.rows).sum();
        let band_at = |column: usize, end: usize| {
            let end = end.min(column + BAND_ROWS);
            let run = runs.iter().find(|run| run.first_column <= column && end <= run.first_column + run.rows)?;
            let row = column - run.first_column;
            row.is_multiple_of(STRIP_ROWS).then(|| band(run, row / STRIP_ROWS, end - run.first_column, chunks))
        };
        let inner = outputs / 2;
        let pairs = (0..inner).step_by(BAND_ROWS).flat_map(|at| [band_at(at, inner), band_at(inner + at, outputs)]);
        let [narrow, wide] =
            [true, false].map(|fits| runs.iter().filter(move |run| fits_int8(run.kind) == fits).flat_map(of_run));
        Self {
            narrow: narrow.clone().count(),
            plain: narrow.chain(wide).collect(),
            paired: pairs.collect::<Option<_>>().filter(|_| !tiling.is_interleaved).unwrap_or_default(),
        }
    }

    /// The plain bands, and then the paired ones.
    pub fn table(&self) -> Vec<Strip> {
        self.plain.iter().chain(&self.paired).flatten().copied().collect()
    }

    pub fn bytes(count: usize) -> usize {
        count * size_of::<Band>()
    }
}

/// The strips of a run from `first` on, as far as its row `end`.
fn band(run: &Run, first: usize, end: usize, chunks: usize) -> Band {
    from_fn(|index| {
        let (strip, bytes) = ((first + index).min((end - 1) / STRIP_ROWS), record_bytes(run.kind));
        let tile_start = strip - strip % run.tile_strips;
        Strip {
            offset: (run.offset + (tile_start * chunks + strip - tile_start) * bytes) as u64,
            stride: (run.tile_strips.min(run.strips() - tile_start) * bytes) as u32,
            kind: stored_type(run.kind) as u32,
            record_bytes: bytes as u32,
            first_scale: (run.first_scale + strip * STRIP_ROWS) as u32,
            column: (run.first_column + strip * STRIP_ROWS) as u32,
            columns: end.saturating_sub((first + index) * STRIP_ROWS).min(STRIP_ROWS) as u32,
        }
    })
}
