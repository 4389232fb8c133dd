//! A checkpoint's tensors, renamed, reordered and quantised as GGUF has them.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use memmap2::Mmap;
use rayon::prelude::*;
use safetensors::tensor::TensorInfo;
use safetensors::{Dtype, SafeTensors};

use super::config::Config;
use crate::format::{TensorEntry, TensorType, quoted};

/// About how much is converted at a time, which bounds both memory and the wait for an interruption.
const BATCH_BYTES: usize = 8 << 20;
/// Room for over 20,000 tensors. The crate's own limit of 100 MB would let a header take gigabytes to parse.
const MAX_HEADER_BYTES: u64 = 4 << 20;

pub struct Safetensors {
    file: File,
    tensors: Vec<Conversion>,
}

struct Conversion {
    entry: TensorEntry,
    /// `None` for a vector of I64 offsets from each one's own index, which is written as their sums.
    stored: Option<TensorType>,
    offset: usize,
    /// For queries and keys, the rows of a head. GGUF puts each rotated pair side by side, not half a head apart.
    rotary_head: Option<usize>,
}

/// Takes the tensors that the configuration calls for out of those that the file has.
pub struct Planner {
    unclaimed: BTreeMap<String, TensorInfo>,
    data_start: usize,
    tensors: Vec<Conversion>,
}

impl Planner {
    pub fn unclaimed(&self) -> Vec<String> {
        self.unclaimed.keys().cloned().collect()
    }

    fn take(&mut self, name: &str) -> Result<TensorInfo> {
        let info = self.unclaimed.remove(name).with_context(|| format!("tensor {name} is missing"))?;
        ensure!(!info.shape.is_empty() && !info.shape.contains(&0), "tensor {name} has shape {:?}", info.shape);
        Ok(info)
    }

    fn claim(&mut self, from: &str, to: &str, shape: &[usize], rotary_head: Option<usize>) -> Result<()> {
        let from = format!("{from}.weight");
        let info = self.take(&from)?;
        ensure!(info.shape == shape, "tensor {from} has shape {:?}, but config.json implies {shape:?}", info.shape);
        self.add(&from, &info, format!("{to}.weight"), rotary_head)
    }

    pub fn claim_as_it_is(&mut self, from: &str, name: String) -> Result<()> {
        let info = self.take(from)?;
        self.add(from, &info, name, None)
    }

    pub fn claim_offsets(&mut self, name: &str) -> Result<()> {
        let info = self.take(name)?;
        ensure!(info.dtype == Dtype::I64 && info.shape.len() == 1, "tensor {name} is not a vector of I64");
        let entry = TensorEntry { name: name.to_owned(), kind: TensorType::F32, columns: info.shape[0], rows: 1 };
        let offset = self.data_start + info.data_offsets.0;
        self.tensors.push(Conversion { entry, stored: None, offset, rotary_head: None });
        Ok(())
    }

    /// Matrices are quantised, and all else is kept as F32.
    fn add(&mut self, from: &str, info: &TensorInfo, name: String, rotary_head: Option<usize>) -> Result<()> {
        let stored = Some(match info.dtype {
            Dtype::F32 => TensorType::F32,
            Dtype::F16 => TensorType::F16,
            Dtype::BF16 => TensorType::BF16,
            other => bail!("tensor {from} is {other:?}, not F32, F16 or BF16"),
        });
        let kind = match *info.shape {
            [_, columns] if columns.is_multiple_of(TensorType::Q8_0.block().0) => TensorType::Q8_0,
            [_, _] => TensorType::F16,
            _ => TensorType::F32,
        };
        let (&columns, outer) = info.shape.split_last().expect("checked when taken");
        let entry = TensorEntry { name, kind, columns, rows: outer.iter().product() };
        self.tensors.push(Conversion { entry, stored, offset: self.data_start + info.data_offsets.0, rotary_head });
        Ok(())
    }

    pub fn claim_llama(&mut self, config: &Config) -> Result<()> {
        let [tokens, width, inner, head] =
            [config.vocab_size, config.hidden_size, config.intermediate_size, config.head_width()].map(|n| n as usize);
        let (queries, keys) = (config.num_attention_heads as usize * head, config.key_value_heads() as usize * head);
        self.claim("model.embed_tokens", "token_embd", &[tokens, width], None)?;
        for layer in 0..config.num_hidden_layers {
            let parts: [(_, _, &[usize], _); 9] = [
                ("input_layernorm", "attn_norm", &[width], None),
                ("self_attn.q_proj", "attn_q", &[queries, width], Some(head)),
                ("self_attn.k_proj", "attn_k", &[keys, width], Some(head)),
                ("self_attn.v_proj", "attn_v", &[keys, width], None),
                ("self_attn.o_proj", "attn_output", &[width, queries], None),
                ("post_attention_layernorm", "ffn_norm", &[width], None),
                ("mlp.gate_proj", "ffn_gate", &[inner, width], None),
                ("mlp.up_proj", "ffn_up", &[inner, width], None),
                ("mlp.down_proj", "ffn_down", &[width, inner], None),
            ];
            for (from, to, shape, rotary_head) in parts {
                self.claim(&format!("model.layers.{layer}.{from}"), &format!("blk.{layer}.{to}"), shape, rotary_head)?;
            }
        }
        self.claim("model.norm", "output_norm", &[width], None)?;
        if config.tie_word_embeddings {
            self.unclaimed.remove("lm_head.weight");
        } else {
            self.claim("lm_head", "output", &[tokens, width], None)?;
        }
        // Old checkpoints store the rotary frequencies, which follow from the base.
        match self.unclaimed.keys().find(|name| !name.ends_with("rotary_emb.inv_freq")) {
            Some(name) => bail!("tensor {} has no place in the import", quoted(name)),
            None => Ok(()),
        }
    }
}

impl Safetensors {
    pub fn open(path: &Path, claim: impl FnOnce(&mut Planner) -> Result<()>) -> Result<Self> {
        let file = File::open(path)?;
        // SAFETY: the map is only read, and the cache replaces files by renaming, never in place.
        let map = unsafe { Mmap::map(&file) }?;
        ensure!(!map.starts_with(b"version https://git-lfs"), "this is a Git LFS pointer; run `git lfs pull`");
        let claimed = map.first_chunk().map_or(0, |&length| u64::from_le_bytes(length));
        ensure!(claimed <= MAX_HEADER_BYTES, "this is not safetensors, or its header is over the limit of 4 MiB");
        let (header_bytes, header) = SafeTensors::read_metadata(&map)?;
        let unclaimed = header.tensors().into_iter().map(|(name, info)| (name, info.clone())).collect();
        let mut planner = Planner { unclaimed, data_start: size_of::<u64>() + header_bytes, tensors: Vec::new() };
        claim(&mut planner)?;
        Ok(Self { file, tensors: planner.tensors })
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
        for Conversion { entry, stored, offset, rotary_head } in &self.tensors {
            let Some(stored) = stored else {
                let mut offsets = vec![0; entry.columns * size_of::<i64>()];
                self.file.read_exact_at(&mut offsets, *offset as u64)?;
                let sum = |(index, &offset)| i64::from_le_bytes(offset).saturating_add(index) as f32;
                take(&entry.kind.encode(&Vec::from_iter((0..).zip(offsets.as_chunks().0).map(sum))))?;
                continue;
            };
            let row_bytes = stored.bytes(entry.columns);
            let batch_rows = BATCH_BYTES.div_ceil(row_bytes).next_multiple_of(rotary_head.unwrap_or(1));
            for first in (0..entry.rows).step_by(batch_rows) {
                let rows = batch_rows.min(entry.rows - first);
                let mut batch = vec![0; rows * row_bytes];
                self.file.read_exact_at(&mut batch, (offset + first * row_bytes) as u64)?;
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
