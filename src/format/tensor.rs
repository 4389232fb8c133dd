//! A tensor's bytes, shared without copying.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use memmap2::Mmap;

use super::TensorType;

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
    pub(super) storage: Arc<Storage>,
    pub(super) offset: usize,
}

impl Tensor {
    pub fn from_bytes(name: &str, kind: TensorType, columns: usize, bytes: Vec<u8>) -> Self {
        let rows = bytes.len() / kind.bytes(columns);
        assert_eq!(bytes.len(), rows * kind.bytes(columns));
        Self { name: name.to_owned(), kind, columns, rows, storage: Arc::new(Storage::Owned(bytes)), offset: 0 }
    }

    pub fn row_bytes(&self) -> usize {
        self.kind.bytes(self.columns)
    }

    pub fn bytes(&self) -> &[u8] {
        &self.storage.bytes()[self.offset..][..self.rows * self.row_bytes()]
    }

    /// Copies bytes from `at` on. For a file this is a read, which is quicker than faulting the map in page by page,
    /// and does not count against the process's memory.
    pub fn read_into(&self, at: usize, out: &mut [u8]) -> std::io::Result<()> {
        match &*self.storage {
            Storage::Mapped { file, .. } => file.read_exact_at(out, (self.offset + at) as u64),
            Storage::Owned(_) => {
                out.copy_from_slice(&self.bytes()[at..][..out.len()]);
                Ok(())
            }
        }
    }

    pub fn slice_rows(&self, rows: Range<usize>) -> Self {
        assert!(rows.end <= self.rows);
        Self { rows: rows.len(), offset: self.offset + rows.start * self.row_bytes(), ..self.clone() }
    }

    pub fn decode_row(&self, row: usize, values: &mut [f32]) {
        self.kind.decode(&self.bytes()[row * self.row_bytes()..][..self.row_bytes()], values);
    }

    pub fn to_f32(&self) -> Vec<f32> {
        let mut values = vec![0.0; self.rows * self.columns];
        self.kind.decode(self.bytes(), &mut values);
        values
    }
}
