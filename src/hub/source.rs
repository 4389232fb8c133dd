//! The places that a model can come from.

use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::Serialize;

use super::address::{self, HubGguf, Repository};
use super::cache::Cache;
use super::client::Client;
use super::import;
use super::quantisation::Quantisation;
use crate::format::quoted;
use crate::support::{Monitor, dirs, refuse};

#[derive(Clone, Debug)]
pub enum Source {
    Local(PathBuf),
    /// The file of a model that Ollama has downloaded.
    Ollama(PathBuf),
    Hub(HubGguf),
    /// A file on the hub that is named by its quantisation alone.
    Quantisation(Quantisation),
    /// A safetensors checkpoint, which becomes a GGUF file in our own cache.
    Import(Repository),
}

/// A download that has not been made.
#[derive(Serialize)]
pub struct Download {
    pub source: String,
    /// Absent if neither the hub nor `models.toml` says.
    pub bytes: Option<u64>,
}

impl Source {
    /// An `hf:` address, or a path. A relative path starts at `base`.
    pub fn parse(text: &str, base: &Path) -> Result<Self> {
        if text.starts_with("https://") || text.starts_with("http://") {
            let form = address::of_web_page(text).unwrap_or("a file on the hub as hf:owner/repo/file.gguf".to_owned());
            refuse!("{} is a web address; write {form}", quoted(text));
        }
        if text.is_empty() {
            refuse!("the name of a model is empty");
        }
        Ok(if let Ok(repository) = Repository::parse(text) {
            Self::Import(repository)
        } else if let Some(quantisation) = Quantisation::parse(text) {
            Self::Quantisation(quantisation)
        } else if text.starts_with(address::PREFIX) {
            Self::Hub(HubGguf::parse(text)?)
        } else {
            Self::Local(base.join(dirs::expand_home(text.into())))
        })
    }

    /// What [`parse`](Self::parse) turns back into this source.
    pub fn address(&self) -> String {
        if let Self::Import(repository) = self { repository.to_string() } else { self.to_string() }
    }

    /// Its files, if they are ready to load.
    pub fn ready(&self) -> Option<Vec<PathBuf>> {
        match self {
            Self::Local(path) | Self::Ollama(path) => path.exists().then(|| vec![path.clone()]),
            Self::Hub(HubGguf { repository, files }) => {
                let snapshot = Cache::of(repository).ok()?.find(files)?;
                Some(files.iter().map(|file| snapshot.join(file)).collect())
            }
            Self::Quantisation(quantisation) => Self::Hub(quantisation.cached()?).ready(),
            Self::Import(repository) => {
                import::path(repository).ok().filter(|path| path.is_file()).map(|path| vec![path])
            }
        }
    }

    /// Its files in the caches, even if some are missing. The user's own files and Ollama's are never among them.
    pub fn cached_files(&self) -> Vec<PathBuf> {
        let in_snapshot = |repository, is_wanted: &dyn Fn(&str) -> bool| {
            let cache = Cache::of(repository).ok()?;
            let snapshot = cache.snapshot()?;
            Some(Vec::from_iter(cache.files().iter().filter(|file| is_wanted(file)).map(|file| snapshot.join(file))))
        };
        let files = match self {
            Self::Ollama(_) => None,
            Self::Local(folder) => Some(import::of_folder(folder)),
            Self::Hub(model) => in_snapshot(&model.repository, &|file| model.files.iter().any(|own| own == file)),
            Self::Quantisation(quantisation) => quantisation.cached().map(|model| Self::Hub(model).cached_files()),
            Self::Import(repository) => {
                let checkpoint = in_snapshot(repository, &address::is_checkpoint_file);
                Some([checkpoint, self.ready()].into_iter().flatten().flatten().collect())
            }
        };
        files.unwrap_or_default()
    }

    /// Whether it could be made ready without the network.
    pub fn is_downloaded(&self) -> bool {
        match self {
            Self::Import(repository) => import::is_downloaded(repository),
            _ => self.ready().is_some(),
        }
    }

    /// Makes it ready, and returns its file or first part.
    pub fn obtain(&self, monitor: &dyn Monitor) -> Result<PathBuf> {
        match self {
            Self::Local(path) | Self::Ollama(path) => ensure_exists(path).map(|()| path.clone()),
            Self::Hub(HubGguf { repository, files }) => {
                Ok(Cache::of(repository)?.fetch(files, monitor)?.join(&files[0]))
            }
            Self::Quantisation(quantisation) => Self::Hub(quantisation.resolve(monitor)?).obtain(monitor),
            Self::Import(repository) => import::import(repository, monitor),
        }
    }

    /// What [`obtain`](Self::obtain) would download, if anything. Asks the hub, but for no bytes of a file.
    pub fn download(&self, monitor: &dyn Monitor) -> Result<Option<Download>> {
        let bytes = match self {
            _ if self.is_downloaded() => return Ok(None),
            Self::Local(path) | Self::Ollama(path) => return ensure_exists(path).map(|()| None),
            Self::Quantisation(quantisation) => return Self::Hub(quantisation.resolve(monitor)?).download(monitor),
            Self::Hub(HubGguf { repository, files }) => Some(Cache::of(repository)?.missing_bytes(files, monitor)?),
            Self::Import(repository) => Some(checkpoint_bytes(repository, monitor)?),
        };
        Ok(Some(Download { source: self.address(), bytes }))
    }

    /// Removes cached files that are damaged, so that they are obtained again. Never touches the user's own files.
    pub fn discard_damaged(&self, monitor: &dyn Monitor) -> Result<()> {
        match self {
            Self::Ollama(_) => Ok(()),
            Self::Local(folder) => import::discard_damaged_of_folder(folder, monitor),
            Self::Hub(HubGguf { repository, files }) => Cache::of(repository)?.discard_damaged(files, monitor),
            Self::Quantisation(quantisation) => {
                quantisation.best_cached().map_or(Ok(()), |model| Self::Hub(model).discard_damaged(monitor))
            }
            Self::Import(repository) => import::discard_damaged(repository, monitor),
        }
    }
}

fn checkpoint_bytes(repository: &Repository, monitor: &dyn Monitor) -> Result<u64> {
    let mut files = Client::from_environment()?.files(repository, monitor).with_context(|| repository.to_string())?;
    files.retain(|file| address::is_checkpoint_file(file));
    Cache::of(repository)?.missing_bytes(&files, monitor)
}

pub fn ensure_exists(path: &Path) -> Result<()> {
    if let Err(error) = path.metadata() {
        refuse!("{}: cannot open the file: {error}", path.display());
    }
    Ok(())
}

impl fmt::Display for Source {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Local(path) | Self::Ollama(path) => path.display().fmt(formatter),
            Self::Hub(HubGguf { repository, files }) => write!(formatter, "{repository}/{}", files[0]),
            Self::Quantisation(quantisation) => quantisation.fmt(formatter),
            Self::Import(repository) => write!(formatter, "the checkpoint {repository}"),
        }
    }
}
