//! Reads the header of one GGUF file, believing none of its counts and lengths.
//!
//! gguf-rs allocates whatever a header claims, panics on some tensor types, and is slow on a vocabulary. So a first
//! pass checks every length and type, and hands it a copy of the header without the arrays, which are read in place.

use std::collections::BTreeMap;
use std::io::Cursor;
use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use gguf_rs::{ByteOrder, GGMLType, GGUFContainer, GGUFModel, MetadataValueType as ValueType};

use super::{TensorType, quoted};

pub(super) const MAGIC: &[u8; 4] = b"GGUF";
pub(super) const DEFAULT_ALIGNMENT: usize = 32;

// Each limit is several times what the largest published model needs.
const MAX_HEADER_BYTES: usize = 64 << 20;
const MAX_BYTES_OUTSIDE_ARRAYS: usize = 12 << 20;
const MAX_KEYS: usize = 1 << 14;
const MAX_TENSORS: usize = 1 << 16;
const MAX_NAME_BYTES: usize = 1 << 10;
const MAX_ARRAY_ITEMS: usize = 1 << 21;
const MAX_DIMENSIONS: u32 = 4;

/// An array whose lengths have all been checked.
pub(super) struct Array {
    pub item: ValueType,
    pub items: usize,
    /// Where the items lie in the file.
    pub bytes: Range<usize>,
}

pub(super) struct Header {
    /// The tensor table, and the values that are not arrays.
    pub decoded: GGUFModel,
    pub arrays: BTreeMap<String, Array>,
    /// The place in the file from which the offsets of tensors count.
    pub data_start: usize,
}

impl Header {
    pub fn read(file: &[u8]) -> Result<Self> {
        let Some(rest) = file.strip_prefix(MAGIC) else { bail!("{}", describe_foreign(file)) };
        let mut reader = Reader { file, at: file.len() - rest.len() };
        let version = reader.version()?;
        let tensors = reader.count("the number of tensors", MAX_TENSORS)?;
        let keys = reader.count("the number of metadata keys", MAX_KEYS)?;

        let mut arrays = BTreeMap::new();
        let mut kept = Vec::new();
        for _ in 0..keys {
            let start = reader.at;
            let key = reader.name()?;
            match reader.value().with_context(|| format!("key {}", quoted(key)))? {
                Some(array) => {
                    ensure!(arrays.insert(key.to_owned(), array).is_none(), "key {} is repeated", quoted(key))
                }
                None => kept.push(&file[start..reader.at]),
            }
        }
        let counts = [tensors as u64, kept.len() as u64].map(u64::to_le_bytes);
        let table = reader.at;
        for _ in 0..tensors {
            let name = reader.name()?;
            reader.tensor(name).with_context(|| format!("tensor {}", quoted(name)))?;
        }
        kept.push(&file[table..reader.at]);
        let kept_bytes: usize = kept.iter().map(|bytes| bytes.len()).sum();
        ensure!(kept_bytes <= MAX_BYTES_OUTSIDE_ARRAYS, "the header has over 12 MiB of names and text");

        let slim = [&[&version.to_le_bytes()[..], counts.as_flattened()], &kept[..]].concat().concat();
        let decoded = GGUFContainer::new(ByteOrder::LE, Box::new(Cursor::new(slim)), 0).decode()?;
        let data_start = reader.at.next_multiple_of(alignment(&decoded)?);
        Ok(Self { decoded, arrays, data_start })
    }
}

fn alignment(decoded: &GGUFModel) -> Result<usize> {
    let Some(value) = decoded.metadata().get("general.alignment") else { return Ok(DEFAULT_ALIGNMENT) };
    let valid = value.as_u64().filter(|bytes| bytes.is_power_of_two() && (8..=1 << 30).contains(bytes));
    Ok(valid.context("general.alignment is not a power of two from 8 to 2^30")? as usize)
}

/// Says what a file without the magic is, where its first bytes tell.
fn describe_foreign(file: &[u8]) -> &'static str {
    let start = file.strip_prefix(b"\xEF\xBB\xBF").unwrap_or(file);
    match start[..start.len().min(4096)].trim_ascii_start() {
        _ if MAGIC.starts_with(file) => "the file is cut short within its first four bytes",
        text if text.starts_with(b"version https://git-lfs") => {
            "this is a Git LFS pointer, not the GGUF file it points to; fetch that with `git lfs pull`"
        }
        _ if file.get(8..10) == Some(b"{\"") => "this is a safetensors checkpoint, not a GGUF file",
        [b'<', ..] => "this is an HTML or XML page, not a GGUF file; download the file itself and not its web page",
        [b'{', ..] => "this is JSON, not a GGUF file",
        [b'P', b'K', 3, 4, ..] => "this is a zip archive or a PyTorch checkpoint, not a GGUF file",
        [b'l', b'm', b'g', b'g', ..] | [b'f', b'm', b'g', b'g', ..] | [b't', b'j', b'g', b'g', ..] => {
            "this is a GGML file, the format that came before GGUF"
        }
        _ => "this is not a GGUF file: it does not begin with the letters GGUF",
    }
}

/// The bytes of a number or a bool.
pub(super) fn width(kind: &ValueType) -> Option<usize> {
    match kind {
        ValueType::Uint8 | ValueType::Int8 | ValueType::Bool => Some(1),
        ValueType::Uint16 | ValueType::Int16 => Some(2),
        ValueType::Uint32 | ValueType::Int32 | ValueType::Float32 => Some(4),
        ValueType::Uint64 | ValueType::Int64 | ValueType::Float64 => Some(8),
        ValueType::String | ValueType::Array => None,
    }
}

/// A draft's map from output rows to tokens is the one tensor of integers that is read.
pub(super) fn holds_token_ids(name: &str, type_id: u32) -> bool {
    name == "d2t" && type_id == GGMLType::I64 as u32
}

pub(super) fn tensor_type(id: u32) -> Result<TensorType> {
    if let Some(kind) = TensorType::ALL.into_iter().find(|kind| kind.id() == id) {
        return Ok(kind);
    }
    let name = match GGMLType::try_from(id) {
        // gguf-rs ends its list with a marker, whose number has since gone to a real type.
        Ok(GGMLType::Count) => "NVFP4".to_owned(),
        Ok(known) => format!("{known:?}"),
        Err(_) => bail!("its type has the unknown number {id}"),
    };
    let supported = TensorType::ALL.map(|kind| format!("{kind:?}")).join(", ");
    bail!("its type {name} is not supported; the supported types are {supported}")
}

struct Reader<'a> {
    file: &'a [u8],
    at: usize,
}

impl<'a> Reader<'a> {
    fn take(&mut self, bytes: usize) -> Result<&'a [u8]> {
        let Some(taken) = self.file[self.at..].get(..bytes) else {
            bail!("the file is cut short or damaged: its header runs past its {} bytes", self.file.len())
        };
        self.at += bytes;
        ensure!(self.at <= MAX_HEADER_BYTES, "the header is longer than the limit of 64 MiB");
        Ok(taken)
    }

    fn word(&mut self) -> Result<u32> {
        Ok(u32::from_le_bytes(self.take(4)?.try_into()?))
    }

    fn count(&mut self, what: &str, limit: usize) -> Result<usize> {
        let count = u64::from_le_bytes(self.take(8)?.try_into()?);
        ensure!(count <= limit as u64, "the header is damaged: {what} is {count}, over the limit of {limit}");
        Ok(count as usize)
    }

    fn version(&mut self) -> Result<u32> {
        match self.word()? {
            version @ (2 | 3) => Ok(version),
            swapped if matches!(swapped.swap_bytes(), 1..=3) => bail!("big-endian GGUF files are not supported"),
            other => bail!("GGUF version {other} is not supported; versions 2 and 3 are"),
        }
    }

    fn name(&mut self) -> Result<&'a str> {
        let length = self.count("the length of a name", MAX_NAME_BYTES)?;
        str::from_utf8(self.take(length)?).ok().context("the header is damaged: a name is not UTF-8")
    }

    fn value_type(&mut self) -> Result<ValueType> {
        let id = self.word()?;
        ValueType::try_from(id).ok().with_context(|| format!("its value has the unknown type {id}"))
    }

    /// Steps over a value, and says where it was if it is an array.
    fn value(&mut self) -> Result<Option<Array>> {
        let kind = self.value_type()?;
        if !matches!(kind, ValueType::Array) {
            return self.skip(&kind, 1).map(|()| None);
        }
        let item = self.value_type()?;
        ensure!(!matches!(item, ValueType::Array), "arrays of arrays are not supported");
        let items = self.count("the length of the array", MAX_ARRAY_ITEMS)?;
        let start = self.at;
        self.skip(&item, items)?;
        Ok(Some(Array { item, items, bytes: start..self.at }))
    }

    fn skip(&mut self, kind: &ValueType, values: usize) -> Result<()> {
        if let Some(width) = width(kind) {
            return self.take(values * width).map(drop);
        }
        for _ in 0..values {
            let length = self.count("the length of a string", MAX_BYTES_OUTSIDE_ARRAYS)?;
            self.take(length)?;
        }
        Ok(())
    }

    fn tensor(&mut self, name: &str) -> Result<()> {
        let dimensions = self.word()?;
        ensure!(dimensions <= MAX_DIMENSIONS, "it has {dimensions} dimensions, over the limit of {MAX_DIMENSIONS}");
        let mut values = 1_u64;
        for _ in 0..dimensions {
            values = values.saturating_mul(self.count("a dimension", u32::MAX as usize)? as u64);
        }
        ensure!((1..1 << 40).contains(&values), "the header is damaged: its dimensions multiply to {values} values");
        let kind = self.word()?;
        if !holds_token_ids(name, kind) {
            tensor_type(kind)?;
        }
        self.take(size_of::<u64>()).map(drop)
    }
}
