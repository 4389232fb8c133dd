//! A checkpoint's tensors, renamed, reordered and quantised as GGUF has them.

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use memmap2::Mmap;
use rayon::prelude::*;
use safetensors::tensor::TensorInfo;
use safetensors::{Dtype, SafeTensors};

use super::files::{INDEX, WEIGHTS, shards};
use crate::format::{TensorEntry, TensorType, quoted};
use crate::support::workers;

/// About how much is converted at a time, which bounds both memory and the wait for an interruption.
const BATCH_BYTES: usize = 8 << 20;
/// Room for over 20,000 tensors. The crate's own limit of 100 MB would let a header take gigabytes to parse.
const MAX_HEADER_BYTES: u64 = 4 << 20;
const MAX_TENSORS: usize = 100_000;

pub struct Safetensors {
    shards: Vec<File>,
    tensors: Vec<Conversion>,
}

/// What becomes of a tensor. Unless this says otherwise, matrices are quantised and vectors are F32.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Form {
    Plain,
    Unquantised,
    /// Queries or keys, with heads of so many rows. GGUF puts each rotated pair side by side, not half a head apart.
    Rotary(usize),
    /// The first or the second half of the rows of each matrix in a stack.
    Half(usize),
}

struct Conversion {
    entry: TensorEntry,
    /// `None` for a vector of I64 offsets from each one's own index, which is written as their sums.
    stored: Option<TensorType>,
    shard: usize,
    offset: usize,
    form: Form,
}

/// A tensor of the checkpoint.
#[derive(Clone)]
struct Found {
    info: TensorInfo,
    shard: usize,
    offset: usize,
    is_claimed: bool,
}

/// Takes the tensors that the configuration calls for out of those that the files have.
#[derive(Default)]
pub struct Planner {
    found: BTreeMap<String, Found>,
    tensors: Vec<Conversion>,
}

impl Planner {
    pub fn unclaimed(&self) -> Vec<String> {
        self.found.iter().filter(|(_, found)| !found.is_claimed).map(|(name, _)| name.clone()).collect()
    }

    fn take(&mut self, name: &str) -> Result<Found> {
        let found = self.found.get_mut(name).with_context(|| format!("tensor {name} is missing"))?;
        let shape = &found.info.shape;
        ensure!(!shape.is_empty() && !shape.contains(&0), "tensor {name} has shape {shape:?}");
        found.is_claimed = true;
        Ok(found.clone())
    }

    pub fn claim(&mut self, from: &str, to: &str, shape: &[usize], form: Form) -> Result<()> {
        let from = format!("{from}.weight");
        let found = self.take(&from)?;
        let actual = &found.info.shape;
        ensure!(actual == shape, "tensor {from} has shape {actual:?}, but config.json implies {shape:?}");
        let matrices = if let [experts, _, _] = *shape { Some(experts) } else { None };
        self.add(&from, &found, format!("{to}.weight"), form, matrices)
    }

    pub fn claim_as_it_is(&mut self, from: &str, name: String) -> Result<()> {
        let found = self.take(from)?;
        self.add(from, &found, name, Form::Plain, None)
    }

    pub fn claim_offsets(&mut self, name: &str) -> Result<()> {
        let Found { info, shard, offset, .. } = self.take(name)?;
        ensure!(info.dtype == Dtype::I64 && info.shape.len() == 1, "tensor {name} is not a vector of I64");
        let entry =
            TensorEntry { name: name.to_owned(), kind: TensorType::F32, columns: info.shape[0], rows: 1, matrices: 1 };
        self.tensors.push(Conversion { entry, stored: None, shard, offset, form: Form::Plain });
        Ok(())
    }

    /// `matrices` is set for a stack of experts.
    fn add(&mut self, from: &str, found: &Found, name: String, form: Form, matrices: Option<usize>) -> Result<()> {
        let stored = Some(match found.info.dtype {
            Dtype::F32 => TensorType::F32,
            Dtype::F16 => TensorType::F16,
            Dtype::BF16 => TensorType::BF16,
            other => bail!("tensor {from} is {other:?}, not F32, F16 or BF16"),
        });
        let (&columns, outer) = found.info.shape.split_last().expect("checked when taken");
        let kind = match (outer.len() == 1 || matrices.is_some()) && form != Form::Unquantised {
            true if columns.is_multiple_of(TensorType::Q8_0.block().0) => TensorType::Q8_0,
            true => TensorType::F16,
            false => TensorType::F32,
        };
        let rows = outer.iter().product::<usize>() / if let Form::Half(_) = form { 2 } else { 1 };
        let entry = TensorEntry { name, kind, columns, rows, matrices: matrices.unwrap_or(1) };
        self.tensors.push(Conversion { entry, stored, shard: found.shard, offset: found.offset, form });
        Ok(())
    }

    fn open_shard(&mut self, path: &Path, shard: usize) -> Result<File> {
        let file = File::open(path)?;
        // SAFETY: the map is only read, and the cache replaces files by renaming, never in place.
        let map = unsafe { Mmap::map(&file) }?;
        ensure!(!map.starts_with(b"version https://git-lfs"), "this is a Git LFS pointer; run `git lfs pull`");
        let claimed = map.first_chunk().map_or(0, |&length| u64::from_le_bytes(length));
        ensure!(claimed <= MAX_HEADER_BYTES, "this is not safetensors, or its header is over the limit of 4 MiB");
        let (header_bytes, header) = SafeTensors::read_metadata(&map)?;
        for (name, info) in header.tensors() {
            ensure!(!self.found.contains_key(&name), "tensor {} is also in an earlier shard", quoted(&name));
            let offset = size_of::<u64>() + header_bytes + info.data_offsets.0;
            self.found.insert(name, Found { info: info.clone(), shard, offset, is_claimed: false });
        }
        ensure!(self.found.len() <= MAX_TENSORS, "the checkpoint has more than {MAX_TENSORS} tensors");
        Ok(file)
    }
}

impl Conversion {
    /// The ranges of stored rows that make up the tensor.
    fn spans(&self) -> Vec<Range<usize>> {
        let TensorEntry { rows, matrices, .. } = self.entry;
        let (each, step, first) = match self.form {
            Form::Half(half) => (rows / matrices, 2 * rows / matrices, half * rows / matrices),
            _ => (rows / matrices, rows / matrices, 0),
        };
        (0..matrices).map(|matrix| first + matrix * step..first + matrix * step + each).collect()
    }
}

impl Safetensors {
    pub fn open(folder: &Path, claim: impl FnOnce(&mut Planner) -> Result<()>) -> Result<Self> {
        let (mut planner, names) = (Planner::default(), shards(folder)?);
        let open =
            |(shard, name): (usize, &String)| planner.open_shard(&folder.join(name), shard).context(name.clone());
        let shards = names.iter().enumerate().map(open).collect::<Result<_>>()?;
        claim(&mut planner).context(if names == [WEIGHTS] { WEIGHTS } else { INDEX })?;
        Ok(Self { shards, tensors: planner.tensors })
    }

    pub fn entries(&self) -> Vec<TensorEntry> {
        self.tensors.iter().map(|tensor| tensor.entry.clone()).collect()
    }

    /// The bytes that [`convert`](Self::convert) yields in all.
    pub fn bytes(&self) -> u64 {
        self.tensors.iter().map(|Conversion { entry, .. }| entry.kind.bytes(entry.rows * entry.columns) as u64).sum()
    }

    /// Yields the bytes of each of the [`entries`](Self::entries) in turn, a batch of rows at a time.
    pub fn convert(&self, mut take: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        workers::start()?;
        for conversion in &self.tensors {
            let (Conversion { entry, stored, offset, form, .. }, file) = (conversion, &self.shards[conversion.shard]);
            let rotary_head = if let Form::Rotary(head) = *form { Some(head) } else { None };
            let Some(stored) = stored else {
                let mut offsets = vec![0; entry.columns * size_of::<i64>()];
                file.read_exact_at(&mut offsets, *offset as u64)?;
                let sum = |(index, &offset)| i64::from_le_bytes(offset).saturating_add(index) as f32;
                take(&entry.kind.encode(&Vec::from_iter((0..).zip(offsets.as_chunks().0).map(sum))))?;
                continue;
            };
            let row_bytes = stored.bytes(entry.columns);
            let batch_rows = BATCH_BYTES.div_ceil(row_bytes).next_multiple_of(rotary_head.unwrap_or(1));
            let batches = |span: Range<usize>| span.clone().step_by(batch_rows).map(move |first| (first, span.end));
            for (first, end) in conversion.spans().into_iter().flat_map(batches) {
                let rows = batch_rows.min(end - first);
                let mut batch = vec![0; rows * row_bytes];
                file.read_exact_at(&mut batch, (offset + first * row_bytes) as u64)?;
                let convert_row = |values: &mut Vec<f32>, row: usize| {
                    let from = rotary_head.map_or(row, |head| row / head * head + row % 2 * head / 2 + row % head / 2);
                    stored.decode(&batch[from * row_bytes..][..row_bytes], values);
                    entry.kind.encode(values)
                };
                let converted: Vec<_> =
                    (0..rows).into_par_iter().map_init(|| vec![0.0; entry.columns], convert_row).collect();
                take(&converted.concat())?;
            }
        }
        Ok(())
    }
}
