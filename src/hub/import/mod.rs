//! Turns a safetensors checkpoint of SmolLM2's kind into the Q8_0 GGUF file that llama.cpp's converter would write.

mod config;
mod draft;
mod vocabulary;
mod weights;

use std::fs::{self, File};
use std::io::BufWriter;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;

use self::config::Config;
pub use self::draft::import_if_checkpoint;
use self::weights::Weights;
use super::address::Repository;
use super::cache::Cache;
use crate::format::{Gguf, GgufWriter, Value};
use crate::support::disk::{self, Lock};
use crate::support::{Monitor, Refusal, dirs, plain_text};

/// Raise this whenever the same checkpoint would give another file.
const FORMAT_VERSION: u32 = 1;
const MOST_JSON_BYTES: u64 = 64 << 20;

const CONFIG: &str = "config.json";
const TOKENIZER: &str = "tokenizer.json";
const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
const WEIGHTS: &str = "model.safetensors";
/// All that an import reads.
pub const FILES: [&str; 4] = [CONFIG, TOKENIZER, TOKENIZER_CONFIG, WEIGHTS];

type Metadata = Vec<(&'static str, Value)>;

/// Where the import of a checkpoint is kept.
pub fn path(Repository { owner, name, revision }: &Repository) -> Result<PathBuf> {
    Ok(dirs::cache()?.join(format!("imports/v{FORMAT_VERSION}/{owner}--{name}/{revision}/{name}-Q8_0.gguf")))
}

/// Downloads and converts a checkpoint, unless that has been done.
pub fn import(repository: &Repository, monitor: &dyn Monitor) -> Result<PathBuf> {
    let path = path(repository)?;
    let _lock = Lock::acquire(&path.with_extension("lock"), &format!("importing {repository}"), monitor)?;
    if path.is_file() {
        return Ok(path);
    }
    let cache = Cache::of(repository)?;
    let refusal = |cause| Refusal(format!("cannot import {repository}: {cause:#}"));
    // The import outlives the checkpoint, so damage to what was cached must not get into it.
    cache.discard_damaged(&FILES, monitor)?;
    // A model of the wrong kind is refused before its weights are downloaded.
    Config::read(&cache.fetch(&[CONFIG], monitor)?).map_err(refusal)?;
    let (metadata, weights) = read_checkpoint(repository, &cache.fetch(&FILES, monitor)?).map_err(refusal)?;

    monitor.notice(&format!("importing {repository} as a Q8_0 GGUF file, once: {}", path.display()));
    store(&path, &metadata, &weights, &format!("importing {}", repository.name), monitor)?;
    Ok(path)
}

/// The file appears whole or not at all. The caller holds its lock.
fn store(path: &Path, metadata: &Metadata, weights: &Weights, task: &str, monitor: &dyn Monitor) -> Result<()> {
    let partial = path.with_extension("incomplete");
    let written = write(&partial, metadata, weights, task, monitor);
    if written.is_err() {
        let _ = fs::remove_file(&partial);
    }
    written.and_then(|()| Ok(fs::rename(&partial, path)?)).with_context(|| format!("cannot write {}", path.display()))
}

/// Removes an import that is cut short or has a damaged header.
pub fn discard_damaged(repository: &Repository, monitor: &dyn Monitor) -> Result<()> {
    let path = path(repository)?;
    if path.is_file()
        && let Err(damage) = Gguf::open(&path)
    {
        monitor.notice(&format!("{damage}; it is discarded"));
        fs::remove_file(&path).with_context(|| format!("cannot remove {}", path.display()))?;
    }
    Ok(())
}

fn read_checkpoint(repository: &Repository, folder: &Path) -> Result<(Metadata, Weights)> {
    let config = Config::read(folder)?;
    let mut metadata = config.metadata();
    let commit = folder.file_name().unwrap_or_default().display();
    metadata.extend([
        ("general.name", Value::Text(repository.name.clone())),
        ("draftree.import.version", Value::U32(FORMAT_VERSION)),
        ("draftree.import.source", Value::Text(format!("hf:{}/{}@{commit}", repository.owner, repository.name))),
    ]);
    metadata.extend(vocabulary::metadata(folder, config.vocab_size as usize)?);
    Ok((metadata, Weights::open(&folder.join(WEIGHTS), |planner| planner.claim_llama(&config)).context(WEIGHTS)?))
}

fn write(path: &Path, metadata: &Metadata, weights: &Weights, task: &str, monitor: &dyn Monitor) -> Result<()> {
    let file = File::create(path)?;
    disk::ensure_room(disk::create_parent(path)?, weights.bytes())?;
    let mut writer = GgufWriter::new(BufWriter::new(&file), metadata, &weights.entries())?;
    let mut done = 0;
    weights.convert(|bytes| {
        monitor.check()?;
        done += bytes.len() as u64;
        monitor.progress(task, done, weights.bytes());
        writer.write(bytes)
    })?;
    writer.finish()?;
    Ok(file.sync_all()?)
}

fn read_json<T: DeserializeOwned>(folder: &Path, name: &'static str) -> Result<T> {
    let path = folder.join(name);
    anyhow::ensure!(path.metadata().context(name)?.len() <= MOST_JSON_BYTES, "{name} is larger than 64 MiB");
    let text = plain_text::decode(&fs::read(path).context(name)?).context(name)?;
    serde_json::from_str(&text).context(name)
}
