//! The files of a checkpoint.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::format::{Value, quoted};
use crate::support::plain_text;

pub const CONFIG: &str = "config.json";
/// A LoRA adapter has this in place of a model's configuration.
pub const ADAPTER_CONFIG: &str = "adapter_config.json";
/// Some drafts keep a trained row here, in place of the mask token's embedding.
pub const MASK_EMBEDDING: &str = "mask_embedding.pt";
pub const TOKENIZER: &str = "tokenizer.json";
pub const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
/// Newer checkpoints keep their template here, and not in the tokenizer's configuration.
pub const TEMPLATE: &str = "chat_template.jinja";
pub const WEIGHTS: &str = "model.safetensors";
/// Names the shards of a checkpoint that has no single file of weights.
pub const INDEX: &str = "model.safetensors.index.json";

const MAX_SHARDS: usize = 512;

pub type Metadata = Vec<(String, Value)>;

pub fn keyed(pairs: impl IntoIterator<Item = (&'static str, Value)>) -> Metadata {
    pairs.into_iter().map(|(key, value)| (key.to_owned(), value)).collect()
}

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

/// The names of the files that hold the weights.
pub fn shards(folder: &Path) -> Result<Vec<String>> {
    if folder.join(WEIGHTS).exists() || !folder.join(INDEX).exists() {
        return Ok(vec![WEIGHTS.to_owned()]);
    }
    let names: BTreeSet<String> = read_json::<Index>(folder, INDEX)?.weight_map.into_values().collect();
    ensure!((1..=MAX_SHARDS).contains(&names.len()), "{INDEX} names {} files, not 1 to {MAX_SHARDS}", names.len());
    for name in &names {
        let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
        ensure!(is_plain && name.ends_with(".safetensors"), "{INDEX} names {}, which is no shard", quoted(name));
    }
    Ok(names.into_iter().collect())
}

pub fn read_text(folder: &Path, name: &'static str) -> Result<String> {
    let path = folder.join(name);
    // Parsed, JSON can take 40 times its size.
    let mebibytes = if matches!(name, CONFIG | TEMPLATE) { 1 } else { 64 };
    ensure!(path.metadata().context(name)?.len() <= mebibytes << 20, "{name} is larger than {mebibytes} MiB");
    plain_text::decode(&fs::read(path).context(name)?).context(name)
}

pub fn read_json<T: DeserializeOwned>(folder: &Path, name: &'static str) -> Result<T> {
    serde_json::from_str(&read_text(folder, name)?).context(name)
}
