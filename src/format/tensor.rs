//! A tensor's bytes, shared without copying.

use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use memmap2::Mmap;

use super::TensorType;
use super::quants::narrow;

/// The type that [`Tensor::narrowed`] gives. Most targets hold it too, so it seldom adds a type to the kernels.
const NARROW: TensorType = TensorType::Q4_K;
const NARROW_VALUES: usize = NARROW.block().0;
/// The type that [`Tensor::coarsened`] gives. Its blocks have as many values.
const COARSE: TensorType = TensorType::Q3_K;
/// A narrowed tensor is read so many blocks at a time, which stay in the processor's cache.
const BLOCKS_A_READ: usize = 256;

/// Where the bytes of one or more tensors live.
pub(super) enum Storage {
    Mapped { file: File, map: Mmap },
    Owned(Vec<u8>),
}

impl Storage {
    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::Mapped { map, .. } => map,
            Self::Owned(bytes) => bytes,
        }
    }
}

/// `rows` rows of `columns` values, quantised along the row. Cloning is cheap.
#[derive(Clone)]
pub struct Tensor {
    pub name: String,
    pub kind: TensorType,
    pub columns: usize,
    pub rows: usize,
    /// The type of the bytes in the storage. It differs from `kind` only in a narrowed tensor.
    pub(super) stored: TensorType,
    pub(super) storage: Arc<Storage>,
    pub(super) offset: usize,
}

impl Tensor {
    pub fn from_bytes(name: &str, kind: TensorType, columns: usize, bytes: Vec<u8>) -> Self {
        let rows = bytes.len() / kind.bytes(columns);
        assert_eq!(bytes.len(), rows * kind.bytes(columns));
        Self {
            name: name.to_owned(),
            kind,
            columns,
            rows,
            stored: kind,
            storage: Arc::new(Storage::Owned(bytes)),
            offset: 0,
        }
    }

    /// The same tensor in four bits, if it has eight or more and its rows are whole blocks. Its values are rounded as they
    /// are read, so this takes no time and no memory.
    pub fn narrowed(&self) -> Self {
        let is_wide = self.columns.is_multiple_of(NARROW_VALUES) && self.row_bytes() >= self.columns;
        Self { kind: if is_wide { NARROW } else { self.kind }, ..self.clone() }
    }

    /// The same in three bits, if it has five or more and its rows are whole blocks.
    pub fn coarsened(&self) -> Option<Self> {
        let is_wide = self.columns.is_multiple_of(NARROW_VALUES) && 8 * self.row_bytes() > 5 * self.columns;
        is_wide.then(|| Self { kind: COARSE, ..self.clone() })
    }

    pub fn row_bytes(&self) -> usize {
        self.kind.bytes(self.columns)
    }

    pub fn byte_count(&self) -> usize {
        self.rows * self.row_bytes()
    }

    /// The bytes as they are stored, which for a narrowed tensor are not of its `kind`.
    pub fn bytes(&self) -> &[u8] {
        &self.storage.bytes()[self.offset..][..self.stored.bytes(self.rows * self.columns)]
    }

    /// Copies bytes of the tensor's `kind` from `at` on. For a file this is a read, which is quicker than faulting the map
    /// in page by page, and does not count against the process's memory.
    pub fn read_into(&self, at: usize, mut out: &mut [u8]) -> std::io::Result<()> {
        if self.stored == self.kind {
            return self.read_stored(at, out);
        }
        let (stored_bytes, mut stored) = (self.stored.bytes(NARROW_VALUES), Vec::new());
        let block_bytes = self.kind.block().1;
        let (blocks, mut skipped) = (at / block_bytes..(at + out.len()).div_ceil(block_bytes), at % block_bytes);
        for first in blocks.clone().step_by(BLOCKS_A_READ) {
            stored.resize(BLOCKS_A_READ.min(blocks.end - first) * stored_bytes, 0);
            self.read_stored(first * stored_bytes, &mut stored)?;
            // Writing to a slice moves its start on, and stops at its end.
            let _ = out.write(&self.narrow_blocks(&stored)[std::mem::take(&mut skipped)..])?;
        }
        Ok(())
    }

    fn read_stored(&self, at: usize, out: &mut [u8]) -> std::io::Result<()> {
        match &*self.storage {
            Storage::Mapped { file, .. } => file.read_exact_at(out, (self.offset + at) as u64),
            Storage::Owned(_) => {
                out.copy_from_slice(&self.bytes()[at..][..out.len()]);
                Ok(())
            }
        }
    }

    fn narrow_blocks(&self, stored: &[u8]) -> Vec<u8> {
        let (mut values, mut blocks) = ([0.0; NARROW_VALUES], Vec::new());
        for bytes in stored.chunks_exact(self.stored.bytes(NARROW_VALUES)) {
            self.stored.decode(bytes, &mut values);
            match self.kind {
                NARROW => blocks.extend(narrow::q4_k(&values)),
                _ => blocks.extend(narrow::q3_k(&values)),
            }
        }
        blocks
    }

    pub fn slice_rows(&self, rows: Range<usize>) -> Self {
        assert!(rows.end <= self.rows);
        Self { rows: rows.len(), offset: self.offset + self.stored.bytes(rows.start * self.columns), ..self.clone() }
    }

    fn decode(&self, stored: &[u8], values: &mut [f32]) {
        if self.stored == self.kind {
            self.kind.decode(stored, values);
        } else {
            self.kind.decode(&self.narrow_blocks(stored), values);
        }
    }

    /// The bytes of one row, in a tensor that has not been narrowed.
    pub fn row(&self, row: usize) -> &[u8] {
        assert!(self.stored == self.kind);
        self.stored_row(row)
    }

    pub fn decode_row(&self, row: usize, values: &mut [f32]) {
        self.decode(self.stored_row(row), values);
    }

    fn stored_row(&self, row: usize) -> &[u8] {
        let row_bytes = self.stored.bytes(self.columns);
        &self.bytes()[row * row_bytes..][..row_bytes]
    }

    pub fn to_f32(&self) -> Vec<f32> {
        let mut values = vec![0.0; self.rows * self.columns];
        self.decode(self.bytes(), &mut values);
        values
    }
}
