//! Turns a safetensors checkpoint into the Q8_0 GGUF file that llama.cpp's converter would write.
//! It may be a `llama`, `smollm3` or `granitemoe` model, or a DFlash or DSpark draft, in one file or in shards.

mod config;
mod draft;
mod draft_config;
mod files;
mod folder;
mod model;
mod refusal;
mod seal;
mod store;
mod vocabulary;
mod weights;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Error, Result};

use self::config::Config;
use self::draft_config::DraftConfig;
use self::files::{
    ADAPTER_CONFIG, CONFIG, INDEX, MASK_EMBEDDING, Metadata, TEMPLATE, TOKENIZER, TOKENIZER_CONFIG, WEIGHTS, keyed,
    shards,
};
pub use self::folder::{discard_damaged_of_folder, import_if_checkpoint, of_folder};
use self::refusal::{Unsupported, refusal};
use self::seal::Condition;
use self::store::{FORMAT_VERSION, store};
use self::weights::Safetensors;
use super::address::Repository;
use super::cache::Cache;
use super::conversion::Origin;
use crate::format::Value;
use crate::support::disk::Lock;
use crate::support::{Monitor, Refusal, dirs};

/// What a `config.json` describes.
enum Checkpoint {
    Model(Config),
    Draft(DraftConfig),
}

impl Checkpoint {
    fn read(folder: &Path) -> Result<Self> {
        Ok(if draft_config::is_in(folder)? {
            Self::Draft(DraftConfig::read(folder)?)
        } else {
            Self::Model(Config::read(folder)?)
        })
    }

    /// All that its import reads. The folder must hold the index and the template, if the checkpoint has them.
    fn files(&self, folder: &Path) -> Result<Vec<String>> {
        let mut names = vec![CONFIG];
        if let Self::Model(_) = self {
            names.extend([TOKENIZER, TOKENIZER_CONFIG]);
        }
        names.extend([INDEX, TEMPLATE].into_iter().filter(|name| folder.join(name).exists()));
        Ok(names.into_iter().map(str::to_owned).chain(shards(folder)?).collect())
    }

    fn open(self, folder: &Path) -> Result<(Metadata, Safetensors)> {
        let config = match self {
            Self::Model(config) => config,
            Self::Draft(config) => {
                return draft::open_weights(folder, &config).map(|weights| (config.metadata, weights));
            }
        };
        let mut metadata = config.metadata();
        metadata.extend(vocabulary::metadata(folder, config.vocab_size as usize)?);
        Ok((metadata, Safetensors::open(folder, |planner| model::claim_all(planner, &config))?))
    }
}

/// Whether all that the import reads is cached.
pub fn is_downloaded(repository: &Repository) -> bool {
    let Ok(cache) = Cache::of(repository) else { return false };
    let files =
        cache.find(&[CONFIG]).and_then(|folder| Checkpoint::read(&folder).and_then(|it| it.files(&folder)).ok());
    files.is_some_and(|files| cache.find(&files).is_some())
}

/// Where the import of a checkpoint is kept.
pub fn path(Repository { owner, name, revision }: &Repository) -> Result<PathBuf> {
    Ok(dirs::cache()?.join(format!("imports/v{FORMAT_VERSION}/{owner}--{name}/{revision}/{name}-Q8_0.gguf")))
}

/// Downloads and converts a checkpoint, unless that has been done.
pub fn import(repository: &Repository, monitor: &dyn Monitor) -> Result<PathBuf> {
    let path = path(repository)?;
    let _lock = lock(repository, &path, monitor)?;
    if !path.is_file() {
        make(repository, &path, monitor)?;
    }
    Ok(path)
}

fn lock(repository: &Repository, path: &Path, monitor: &dyn Monitor) -> Result<Lock> {
    Lock::acquire(&path.with_extension("lock"), &format!("importing {repository}"), monitor)
}

/// Writes the import, in place of any that is there. The caller holds its lock.
fn make(repository: &Repository, path: &Path, monitor: &dyn Monitor) -> Result<()> {
    let cache = Cache::of(repository)?;
    let refusal = |cause| refusal(Origin::Hub(repository), cause);
    // The import outlives the checkpoint, so damage to what was cached must not get into it.
    cache.discard_damaged(&[CONFIG, TOKENIZER, TOKENIZER_CONFIG, TEMPLATE, INDEX], monitor)?;
    let has = |name: &str| !dirs::offline() && cache.missing_bytes(&[name.to_owned()], monitor).is_ok();
    // A model of the wrong kind is refused before its weights are downloaded.
    let checkpoint = match cache.fetch(&[CONFIG], monitor) {
        Ok(folder) => Checkpoint::read(&folder).map_err(|cause| refusal(cause).into()),
        Err(error) if error.is::<Refusal>() && has(ADAPTER_CONFIG) => Err(refusal(Unsupported::Adapter.into()).into()),
        Err(error) => Err(error),
    };
    let checkpoint = checkpoint.map_err(|error| with_gguf_advice(error, repository))?;
    if matches!(checkpoint, Checkpoint::Draft(_)) && has(MASK_EMBEDDING) {
        return Err(refusal(Unsupported::MaskEmbedding.into()).into());
    }
    let folder = fetch_optional_files(&cache, &checkpoint, monitor)?;
    cache.discard_damaged(&shards(&folder).map_err(refusal)?, monitor)?;
    let folder = cache.fetch(&checkpoint.files(&folder).map_err(refusal)?, monitor)?;
    // Read again, since the repository may have moved on to another commit.
    let (mut metadata, weights) = Checkpoint::read(&folder).and_then(|it| it.open(&folder)).map_err(refusal)?;
    let commit = folder.file_name().unwrap_or_default().display();
    metadata.extend(keyed([
        ("general.name", Value::Text(repository.name.clone())),
        ("draftree.import.source", Value::Text(format!("hf:{}/{}@{commit}", repository.owner, repository.name))),
    ]));

    monitor.notice(&format!("importing {repository} as a Q8_0 GGUF file, once: {}", path.display()));
    store(path, &metadata, &weights, &format!("importing {}", repository.name), monitor)
}

/// Asks for the index and the template where they would be needed, and returns their folder.
fn fetch_optional_files(cache: &Cache<'_>, checkpoint: &Checkpoint, monitor: &dyn Monitor) -> Result<PathBuf> {
    let mut wanted = Vec::from_iter(cache.find(&[WEIGHTS]).is_none().then_some(INDEX));
    if let Checkpoint::Model(_) = checkpoint {
        let folder = cache.fetch(&[CONFIG, TOKENIZER_CONFIG], monitor)?;
        wanted.extend((!vocabulary::configures_template(&folder)).then_some(TEMPLATE));
    }
    for name in wanted {
        // A refusal means that there is no such file. Any other failure must not pass for that.
        if let Err(error) = cache.fetch(&[CONFIG, name], monitor)
            && !error.is::<Refusal>()
        {
            return Err(error);
        }
    }
    cache.fetch(&[CONFIG], monitor)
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

/// Removes an import that is damaged. One with no checksum is made again, if that needs no download.
pub fn discard_damaged(repository: &Repository, monitor: &dyn Monitor) -> Result<()> {
    let path = path(repository)?;
    if !path.is_file() {
        return Ok(());
    }
    match seal::examine(&path, monitor)? {
        Condition::Sound => {}
        Condition::Damaged(damage) => {
            monitor.notice(&format!("{damage}; it is discarded"));
            fs::remove_file(&path).with_context(|| format!("cannot remove {}", path.display()))?;
        }
        Condition::Unsealed if is_downloaded(repository) => {
            monitor.notice(&format!("{} has no checksum, so it is made again", path.display()));
            let _lock = lock(repository, &path, monitor)?;
            make(repository, &path, monitor)?;
        }
        Condition::Unsealed => monitor.notice(&format!(
            "{} has no checksum and its checkpoint is gone, so its weights are not checked. \
             To make it again, run `draftree rm {repository}` and pull it",
            path.display()
        )),
    }
    Ok(())
}
