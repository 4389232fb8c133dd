//! Turns a safetensors checkpoint into the Q8_0 GGUF file that llama.cpp's converter would write.
//! It may be a language model of SmolLM2's kind, or a DFlash draft.

mod config;
mod draft;
mod folder;
mod vocabulary;
mod weights;

use std::fs::{self, File};
use std::io::BufWriter;
use std::path::{Path, PathBuf};

use anyhow::{Context, Error, Result, ensure};
use serde::de::DeserializeOwned;

use self::config::Config;
use self::draft::DraftConfig;
pub use self::folder::{import_if_checkpoint, of_folder};
use self::weights::Safetensors;
use super::address::Repository;
use super::cache::Cache;
use crate::format::{Gguf, GgufWriter, Value};
use crate::support::disk::{self, Lock};
use crate::support::{Monitor, Refusal, dirs, plain_text};

/// Raise this whenever the same checkpoint would give another file.
const FORMAT_VERSION: u32 = 1;

const CONFIG: &str = "config.json";
const TOKENIZER: &str = "tokenizer.json";
const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
const WEIGHTS: &str = "model.safetensors";
const MODEL_FILES: [&str; 4] = [CONFIG, TOKENIZER, TOKENIZER_CONFIG, WEIGHTS];
const DRAFT_FILES: [&str; 2] = [CONFIG, WEIGHTS];

type Metadata = Vec<(&'static str, Value)>;

/// What a `config.json` describes.
enum Checkpoint {
    Model(Config),
    Draft(DraftConfig),
}

impl Checkpoint {
    fn read(folder: &Path) -> Result<Self> {
        Ok(if draft::is_in(folder)? {
            Self::Draft(DraftConfig::read(folder)?)
        } else {
            Self::Model(Config::read(folder)?)
        })
    }

    /// All that its import reads.
    fn files(&self) -> &'static [&'static str] {
        match self {
            Self::Model(_) => &MODEL_FILES,
            Self::Draft(_) => &DRAFT_FILES,
        }
    }

    fn open(self, folder: &Path) -> Result<(Metadata, Safetensors)> {
        let config = match self {
            Self::Model(config) => config,
            Self::Draft(config) => return Ok((config.metadata, draft::open_weights(folder)?)),
        };
        let mut metadata = config.metadata();
        metadata.extend(vocabulary::metadata(folder, config.vocab_size as usize)?);
        Ok((
            metadata,
            Safetensors::open(&folder.join(WEIGHTS), |planner| planner.claim_llama(&config)).context(WEIGHTS)?,
        ))
    }
}

/// Whether all that the import reads is cached.
pub fn is_downloaded(repository: &Repository) -> bool {
    let Ok(cache) = Cache::of(repository) else { return false };
    let checkpoint = cache.find(&[CONFIG]).and_then(|folder| Checkpoint::read(&folder).ok());
    checkpoint.is_some_and(|checkpoint| cache.find(checkpoint.files()).is_some())
}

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
    cache.discard_damaged(&MODEL_FILES, monitor)?;
    // A model of the wrong kind is refused before its weights are downloaded.
    let checkpoint = cache.fetch(&[CONFIG], monitor).and_then(|folder| Ok(Checkpoint::read(&folder).map_err(refusal)?));
    let files = checkpoint.map_err(|error| with_gguf_advice(error, repository))?.files();
    let folder = cache.fetch(files, monitor)?;
    // Read again, since the repository may have moved on to another commit.
    let (mut metadata, weights) = Checkpoint::read(&folder).and_then(|it| it.open(&folder)).map_err(refusal)?;
    let commit = folder.file_name().unwrap_or_default().display();
    metadata.extend([
        ("general.name", Value::Text(repository.name.clone())),
        ("draftree.import.source", Value::Text(format!("hf:{}/{}@{commit}", repository.owner, repository.name))),
    ]);

    monitor.notice(&format!("importing {repository} as a Q8_0 GGUF file, once: {}", path.display()));
    store(&path, &metadata, &weights, &format!("importing {}", repository.name), monitor)?;
    Ok(path)
}

/// A repository of GGUF files is more likely an address that lacks its file than a checkpoint.
fn with_gguf_advice(error: Error, repository: &Repository) -> Error {
    if error.is::<Refusal>() && repository.name.to_lowercase().contains("gguf") {
        return Refusal(format!("{error:#}. If you meant a GGUF file, name it: {repository}/FILE.gguf")).into();
    }
    error
}

/// Converts a folder of either kind, with no cache.
#[cfg(any(fuzzing, test))]
pub fn convert(folder: &Path, to: &Path, monitor: &dyn Monitor) -> Result<()> {
    let (metadata, weights) = Checkpoint::read(folder)?.open(folder)?;
    store(to, &metadata, &weights, "importing", monitor)
}

/// The file appears whole or not at all. The caller holds its lock.
fn store(path: &Path, metadata: &Metadata, weights: &Safetensors, task: &str, monitor: &dyn Monitor) -> Result<()> {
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

fn write(path: &Path, metadata: &Metadata, weights: &Safetensors, task: &str, monitor: &dyn Monitor) -> Result<()> {
    let file = File::create(path)?;
    disk::ensure_room(disk::create_parent(path)?, weights.bytes())?;
    let metadata = [metadata, &[("draftree.import.version", Value::U32(FORMAT_VERSION))][..]].concat();
    let mut writer = GgufWriter::new(BufWriter::new(&file), &metadata, &weights.entries())?;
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
    // Parsed, JSON can take 40 times its size.
    let mebibytes = if name == CONFIG { 1 } else { 64 };
    ensure!(path.metadata().context(name)?.len() <= mebibytes << 20, "{name} is larger than {mebibytes} MiB");
    let text = plain_text::decode(&fs::read(path).context(name)?).context(name)?;
    serde_json::from_str(&text).context(name)
}
