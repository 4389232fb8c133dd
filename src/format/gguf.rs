//! A GGUF model on disk: one file, or the parts of a split one.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use memmap2::Mmap;

use super::header::{Header, holds_token_ids, tensor_type};
use super::metadata::Stored;
use super::tensor::Storage;
use super::{FromMetadata, Tensor, TensorType, in_use, quoted};
use crate::support::{Refusal, refuse};

const MAX_TOKEN_IDS: usize = 1 << 22;

/// A checked header, and tensors that lie wholly within their file. Every failure is a [`Refusal`] that names the file.
pub struct Gguf {
    path: PathBuf,
    storage: Arc<Storage>,
    header: Header,
    tensors: BTreeMap<String, Tensor>,
}

impl Gguf {
    /// Maps the file, and reads no weights. Any part of a split model opens all of it.
    pub fn open(path: &Path) -> Result<Self> {
        let part = Self::open_part(path)?;
        let gguf = match part.get::<usize>("split.count")? {
            Some(parts @ 2..) => join_parts(path, parts)?,
            _ => part,
        };
        gguf.require::<&str>("general.architecture")?;
        Ok(gguf)
    }

    fn open_part(path: &Path) -> Result<Self> {
        let read = || {
            let storage = Arc::new(map(path)?);
            in_use::register(path, &storage);
            let header = Header::read(storage.bytes())?;
            let tensors = locate_tensors(&header, &storage)?;
            anyhow::Ok(Self { path: path.to_owned(), storage, header, tensors })
        };
        read().map_err(|cause| Refusal(format!("{}: {cause:#}", path.display())).into())
    }

    /// The file, or the first part.
    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn architecture(&self) -> &str {
        self.require("general.architecture").expect("checked on opening")
    }

    /// The value of a key, if the file has it. An integer of any width will do, if it fits.
    pub fn get<'a, T: FromMetadata<'a>>(&'a self, key: &str) -> Result<Option<T>> {
        let scalar = || self.header.decoded.metadata().get(key).map(Stored::scalar);
        let array = self.header.arrays.get(key).map(|array| Stored::array(array, self.storage.bytes()));
        let Some(stored) = array.or_else(scalar) else { return Ok(None) };
        let Some(value) = T::from_stored(stored) else {
            let (path, key) = (self.path.display(), quoted(key));
            refuse!("{path}: key {key} is {}, but it should be {}", stored.describe(), T::expected())
        };
        Ok(Some(value))
    }

    /// The value of a key that the file must have.
    pub fn require<'a, T: FromMetadata<'a>>(&'a self, key: &str) -> Result<T> {
        let Some(value) = self.get(key)? else { refuse!("{}: key {} is missing", self.path.display(), quoted(key)) };
        Ok(value)
    }

    pub fn has_key(&self, key: &str) -> bool {
        self.is_array(key) || self.header.decoded.metadata().contains_key(key)
    }

    pub fn is_array(&self, key: &str) -> bool {
        self.header.arrays.contains_key(key)
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.header.decoded.metadata().keys().chain(self.header.arrays.keys()).map(String::as_str)
    }

    /// Dimensions beyond the first are folded into `rows`.
    pub fn tensor(&self, name: &str) -> Option<Tensor> {
        self.tensors.get(name).cloned()
    }

    /// In alphabetical order.
    pub fn tensor_names(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().map(String::as_str)
    }
}

fn map(path: &Path) -> Result<Storage> {
    // Asked before opening, which would wait for ever on a pipe that has no writer.
    let about = path.metadata().context("cannot open the file")?;
    ensure!(!about.is_dir(), "this is a folder, not a GGUF file");
    ensure!(about.is_file(), "this is a pipe, socket or device; a GGUF model must be a regular file");
    ensure!(about.len() > 0, "the file is empty");
    let file = File::open(path).context("cannot open the file")?;
    // SAFETY: the map is only read, and any bytes are valid. As in every program that maps its model, the file must
    // not be rewritten in place during the run; our own downloads and imports replace files by renaming.
    let map = unsafe { Mmap::map(&file) }.context("cannot map the file into memory")?;
    Ok(Storage::Mapped { file, map })
}

fn locate_tensors(header: &Header, storage: &Arc<Storage>) -> Result<BTreeMap<String, Tensor>> {
    let mut tensors = BTreeMap::new();
    for entry in header.decoded.tensors() {
        let tensor = locate(entry, header, storage).with_context(|| format!("tensor {}", quoted(&entry.name)))?;
        ensure!(tensors.insert(entry.name.clone(), tensor).is_none(), "tensor {} is repeated", quoted(&entry.name));
    }
    // Tensors that share their bytes would let a small file ask for any amount of memory.
    let (claimed, file_bytes) = (tensors.values().map(Tensor::byte_count).sum(), storage.bytes().len());
    ensure!(file_bytes >= claimed, "the header is damaged: its tensors overlap, with {claimed} bytes in {file_bytes}");
    Ok(tensors)
}

fn locate(entry: &gguf_rs::Tensor, header: &Header, storage: &Arc<Storage>) -> Result<Tensor> {
    if holds_token_ids(&entry.name, entry.kind) {
        return read_token_ids(entry, header, storage);
    }
    let kind = tensor_type(entry.kind)?;
    let columns = entry.shape.first().map_or(1, |&columns| columns as usize);
    let rows = entry.shape.iter().skip(1).product::<u64>() as usize;
    let block = kind.block().0;
    ensure!(columns.is_multiple_of(block), "its rows of {columns} values are not whole {kind:?} blocks of {block}");
    ensure!(entry.offset.is_multiple_of(header.decoded.alignment()), "its offset {} is not aligned", entry.offset);

    let offset = header.data_start.saturating_add(entry.offset as usize);
    let (end, file_bytes) = (offset.saturating_add(rows * kind.bytes(columns)), storage.bytes().len());
    if end > file_bytes {
        bail!("the file is cut short or damaged: it has {file_bytes} bytes, but this tensor ends at byte {end}");
    }
    Ok(Tensor { name: entry.name.clone(), kind, columns, rows, stored: kind, storage: Arc::clone(storage), offset })
}

/// An f32 holds any token's id exactly.
fn read_token_ids(entry: &gguf_rs::Tensor, header: &Header, storage: &Storage) -> Result<Tensor> {
    let count = entry.shape.iter().product::<u64>() as usize;
    ensure!((1..=MAX_TOKEN_IDS).contains(&count), "it has {count} values, not 1 to {MAX_TOKEN_IDS}");
    let rest = storage.bytes().get(header.data_start.saturating_add(entry.offset as usize)..);
    let bytes =
        rest.and_then(|rest| rest.get(..count * size_of::<i64>())).context("the file is cut short or damaged")?;
    let ids: Vec<f32> = bytes.as_chunks().0.iter().map(|&id| i64::from_le_bytes(id) as f32).collect();
    Ok(Tensor::from_bytes(&entry.name, TensorType::F32, count, TensorType::F32.encode(&ids)))
}

/// The first part's metadata, with the tensors of all parts.
fn join_parts(any_part: &Path, parts: usize) -> Result<Gguf> {
    let mut whole = open_numbered_part(any_part, 1, parts)?;
    for number in 2..=parts {
        let part = open_numbered_part(any_part, number, parts)?;
        for (name, tensor) in part.tensors {
            if let Some(earlier) = whole.tensors.insert(name, tensor) {
                refuse!("{}: tensor {} is also in an earlier part", part.path.display(), quoted(&earlier.name));
            }
        }
    }
    match (whole.get::<usize>("split.tensors.count")?, whole.tensors.len()) {
        (Some(declared), found) if declared != found => {
            refuse!("{}: the parts hold {found} tensors, but the model has {declared}", whole.path.display())
        }
        _ => Ok(whole),
    }
}

fn open_numbered_part(any_part: &Path, number: usize, parts: usize) -> Result<Gguf> {
    let ending = format!("-of-{parts:05}.gguf");
    let name = any_part.file_name().and_then(|name| name.to_str());
    let Some((stem, _)) = name.and_then(|name| name.strip_suffix(&ending)?.rsplit_once('-')) else {
        refuse!(
            "{}: this is one of {parts} parts of a model; to be found they must be named NAME-00001{ending} and so on",
            any_part.display()
        )
    };
    let path = any_part.with_file_name(format!("{stem}-{number:05}{ending}"));
    if !path.exists() {
        refuse!("{}: part {number} of {parts} is missing: {}", any_part.display(), path.display());
    }
    let part = Gguf::open_part(&path)?;
    if (part.get("split.no")?, part.get("split.count")?) != (Some(number - 1), Some(parts)) {
        refuse!("{}: despite its name, this is not part {number} of {parts}", path.display());
    }
    Ok(part)
}
