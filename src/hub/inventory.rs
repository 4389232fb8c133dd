//! All that is cached on this machine: in the Hugging Face cache, in our own, and by Ollama.

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::Serialize;

use super::address::{self, DEFAULT_REVISION, HubGguf, PREFIX};
use super::catalog::Catalog;
use super::ollama::OllamaModel;
use crate::support::dirs;
use crate::support::disk::{entries_starting, files_under};

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Gguf,
    Checkpoint,
    Import,
    /// A download or an import that was cut short.
    Unfinished,
    Ollama,
    /// Compiled kernels, tunings and the like.
    Other,
}

#[derive(Serialize)]
pub struct Item {
    /// Its address, or its path if it has none.
    pub address: String,
    /// The entries of `models.toml` that it belongs to.
    pub names: Vec<String>,
    pub kind: Kind,
    pub bytes: u64,
    pub files: Vec<PathBuf>,
}

impl Item {
    fn new(address: String, kind: Kind, files: Vec<PathBuf>) -> Self {
        Self { address, names: Vec::new(), kind, bytes: bytes_on_disk(&files), files }
    }

    fn at(path: PathBuf, kind: Kind) -> Self {
        Self::new(path.display().to_string(), kind, vec![path])
    }
}

/// Never goes online.
pub fn inventory() -> Result<Vec<Item>> {
    let repositories = entries_starting(&dirs::huggingface_cache()?, "models--");
    let mut items: Vec<_> = repositories.iter().flat_map(|repository| downloads(repository)).collect();
    items.extend(imports(&dirs::cache()?.join("imports")));
    for entry in Catalog::load()?.entries() {
        let files = entry.cached_files();
        let own = items.iter_mut().filter(|item| item.files.iter().any(|file| files.contains(file)));
        own.for_each(|item| item.names.push(entry.name.clone()));
    }
    let of_ollama = |model: OllamaModel| Some(Item::new(model.name.clone(), Kind::Ollama, vec![model.weights().ok()?]));
    items.extend(OllamaModel::all().into_iter().filter_map(of_ollama));
    let folders = entries_starting(&dirs::cache()?, "").into_iter().filter(|folder| !folder.ends_with("imports"));
    items.extend(folders.map(|folder| Item::at(folder, Kind::Other)).filter(|item| item.bytes > 0));
    Ok(items)
}

/// The size of these files and folders, with links followed. A file that is reached in several ways counts once.
pub fn bytes_on_disk<'a>(paths: impl IntoIterator<Item = &'a PathBuf>) -> u64 {
    let mut seen = HashSet::new();
    let files = paths.into_iter().flat_map(|path| if path.is_dir() { files_under(path) } else { vec![path.clone()] });
    let found = files.filter_map(|file| file.metadata().ok());
    found.filter(|about| about.is_file() && seen.insert((about.dev(), about.ino()))).map(|about| about.len()).sum()
}

fn downloads(repository: &Path) -> Vec<Item> {
    let owner_and_name = file_name(repository).replacen("models--", "", 1);
    let main = fs::read_to_string(repository.join("refs").join(DEFAULT_REVISION)).unwrap_or_default();
    let mut items = Vec::new();
    for snapshot in entries_starting(&repository.join("snapshots"), "") {
        let commit = file_name(&snapshot);
        let base = address_of(&owner_and_name, if commit == main.trim() { DEFAULT_REVISION } else { &commit });
        let (mut models, mut checkpoint) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
        for path in files_under(&snapshot).into_iter().filter(|path| path.is_file()) {
            let file = path.strip_prefix(&snapshot).unwrap_or(&path).display().to_string();
            if let Ok(model) = HubGguf::parse(&format!("{base}/{file}")) {
                models.entry(format!("{base}/{}", model.files[0])).or_default().push(path);
            } else if address::is_checkpoint_file(&file) {
                checkpoint.push(path);
            }
        }
        items.extend(models.into_iter().map(|(address, parts)| Item::new(address, Kind::Gguf, parts)));
        if checkpoint.iter().any(|path| has_extension(path, "safetensors")) {
            items.push(Item::new(base, Kind::Checkpoint, checkpoint));
        }
    }
    let blobs = entries_starting(&repository.join("blobs"), "").into_iter();
    items.extend(blobs.filter(|blob| has_extension(blob, "incomplete")).map(|blob| Item::at(blob, Kind::Unfinished)));
    items
}

fn imports(folder: &Path) -> impl Iterator<Item = Item> {
    let item = move |path: PathBuf| {
        if !has_extension(&path, "gguf") {
            return has_extension(&path, "incomplete").then(|| Item::at(path, Kind::Unfinished));
        }
        let parts: Vec<_> = path.strip_prefix(folder).ok()?.iter().map(|part| part.to_string_lossy()).collect();
        Some(match &parts[..] {
            [_version, repository, revision, _file] => {
                Item::new(address_of(repository, revision), Kind::Import, vec![path.clone()])
            }
            // The import of a folder on this machine does not record which folder that was.
            _ => Item::at(path.clone(), Kind::Import),
        })
    };
    files_under(folder).into_iter().filter_map(item)
}

/// Both caches name a repository's folder `owner--name`.
fn address_of(owner_and_name: &str, revision: &str) -> String {
    let at = if revision == DEFAULT_REVISION { String::new() } else { format!("@{revision}") };
    format!("{PREFIX}{}{at}", owner_and_name.replacen("--", "/", 1))
}

fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().display().to_string()
}

fn has_extension(path: &Path, wanted: &str) -> bool {
    path.extension().is_some_and(|extension| extension == wanted)
}
