//! Removes a model from the caches. Other programs share the Hugging Face cache, so only what is the model's alone goes.

use std::collections::{BTreeSet, HashSet};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result};
use serde::Serialize;

use super::cache::blob_of;
use super::checksum::is_hash;
use super::inventory::{Item, Kind, inventory};
use super::lookup::look_up;
use super::source::Source;
use crate::support::disk::{entries_starting, files_under};
use crate::support::{Monitor, dirs, refuse};

/// The kernel follows no longer chain of links either.
const MOST_LINKS: usize = 40;

/// What is to go. Making one changes nothing on the disk.
#[derive(Default, Serialize)]
pub struct Removal {
    /// Links come before the blobs that they lead to, so that an interruption leaves no broken link.
    pub removed: Vec<PathBuf>,
    pub freed_bytes: u64,
    pub kept: Vec<Kept>,
}

#[derive(Serialize)]
pub struct Kept {
    pub path: PathBuf,
    pub reason: &'static str,
}

impl Removal {
    /// Refuses all of `names` if one of them has nothing in the caches.
    pub fn plan(names: &[String], monitor: &dyn Monitor) -> Result<Self> {
        let (items, mut files) = (inventory()?, BTreeSet::new());
        for name in names {
            files.extend(files_of(name, &items, monitor)?);
        }
        let affected = items.iter().filter(|item| item.files.iter().any(|file| files.contains(file)));
        for other in BTreeSet::from_iter(affected.flat_map(|item| &item.names)) {
            if !names.iter().any(|name| name.eq_ignore_ascii_case(other)) {
                monitor.notice(&format!("these are also the files of {other}"));
            }
        }
        let (root, mut removal, mut blobs) = (dirs::huggingface_cache()?, Self::default(), BTreeSet::new());
        let in_use = link_targets(&root, &files);
        for file in &files {
            let repository = repository_of(file, &root);
            let blob = repository.as_ref().and_then(|repository| blob_of(file, repository));
            if removal.add(file, repository.as_deref(), &in_use) {
                blobs.extend(blob.zip(repository));
            }
        }
        for (blob, repository) in blobs.iter().filter(|(blob, _)| blob.symlink_metadata().is_ok()) {
            // A snapshot that cannot be read may link to the blob.
            let snapshots = repository.join("snapshots");
            for folder in entries_starting(&snapshots, "").into_iter().filter(|it| it.is_dir()).chain([snapshots]) {
                folder.read_dir().with_context(|| format!("cannot read {}", folder.display()))?;
            }
            if removal.add(blob, Some(repository), &in_use)
                && let Ok(stored) = blob.read_link().and_then(|_| blob.canonicalize())
            {
                removal.kept.push(Kept { path: stored, reason: "it is in a store that other repositories may share" });
            }
        }
        Ok(removal)
    }

    /// Returns whether the file is to go.
    fn add(&mut self, file: &Path, repository: Option<&Path>, in_use: &HashSet<PathBuf>) -> bool {
        let real = real_name(file).unwrap_or_default();
        let is_outside = |repository: &Path| !repository.canonicalize().is_ok_and(|folder| real.starts_with(folder));
        let reason = if repository.is_some_and(is_outside) {
            "its folder is a link that leads out of the repository"
        } else if in_use.contains(&real) {
            "another snapshot uses it"
        } else {
            // A link frees nothing, and neither does one of several names of a file.
            let about = file.symlink_metadata().ok().filter(|about| about.is_file() && about.nlink() == 1);
            self.freed_bytes += about.map_or(0, |about| about.len());
            self.removed.push(file.to_owned());
            return true;
        };
        self.kept.push(Kept { path: file.to_owned(), reason });
        false
    }

    pub fn carry_out(&self) -> Result<()> {
        for file in &self.removed {
            fs::remove_file(file).with_context(|| format!("cannot remove {}", file.display()))?;
        }
        let (root, imports) = (dirs::huggingface_cache()?, dirs::cache()?.join("imports"));
        for file in &self.removed {
            if file.starts_with(&imports) {
                // The lock of an import is empty, and is made again when it is needed.
                let _ = fs::remove_file(file.with_extension("lock"));
                remove_empty_folders(file, &imports);
            } else if let Some(repository) = repository_of(file, &root) {
                remove_empty_folders(file, &root);
                remove_stale_references(&repository, &root);
            }
        }
        Ok(())
    }
}

/// The cached files of a name, of an address, or of a path that `models --cached` or `pull` has shown.
fn files_of(name: &str, items: &[Item], monitor: &dyn Monitor) -> Result<Vec<PathBuf>> {
    let entry = look_up(name)?;
    let mut files = entry.cached_files();
    for (source, _) in &entry.sources {
        match source {
            Source::Ollama(_) => refuse!("{name} belongs to Ollama; remove it with `ollama rm`"),
            Source::Local(path) if path == &dirs::expand_home(name.into()) => {
                let is_at_path = |file: &PathBuf| real_name(file).is_some() && real_name(file) == real_name(path);
                let ours = items.iter().filter(|item| !matches!(item.kind, Kind::Ollama | Kind::Other));
                files.extend(ours.filter(|item| item.files.iter().any(is_at_path)).flat_map(|item| item.files.clone()));
            }
            // Only the hub knows whether the tag stands for this inexact match or for a better one.
            Source::Quantisation(tagged) if tagged.cached().is_none() && tagged.best_cached().is_some() => {
                files.extend(Source::Hub(tagged.resolve(monitor)?).cached_files());
            }
            _ => {}
        }
    }
    if files.is_empty() && entry.sources.iter().all(|(source, _)| matches!(source, Source::Local(_))) {
        refuse!("{name} is not a download or an import, and `rm` never removes your own files");
    }
    if files.is_empty() {
        refuse!("nothing of {name} is cached. `draftree models --cached` lists what is, with unfinished downloads");
    }
    Ok(files)
}

/// The folder of the repository that a file of the Hugging Face cache is in.
fn repository_of(file: &Path, root: &Path) -> Option<PathBuf> {
    let name = file.strip_prefix(root).ok()?.iter().next()?;
    name.as_encoded_bytes().starts_with(b"models--").then(|| root.join(name))
}

/// A file's path with all links resolved but the file itself.
fn real_name(file: &Path) -> Option<PathBuf> {
    Some(path::absolute(file).ok()?.parent()?.canonicalize().ok()?.join(file.file_name()?))
}

/// All that the snapshots of any repository lead to or through, apart from the links that are `leaving`.
fn link_targets(root: &Path, leaving: &BTreeSet<PathBuf>) -> HashSet<PathBuf> {
    let repositories = entries_starting(root, "").into_iter();
    let snapshots = repositories.flat_map(|repository| entries_starting(&repository.join("snapshots"), ""));
    let staying = snapshots.flat_map(|snapshot| files_under(&snapshot)).filter(|file| !leaving.contains(file));
    let follow = |link: &PathBuf| real_name(&link.parent()?.join(link.read_link().ok()?));
    staying.flat_map(|link| std::iter::successors(follow(&link), follow).take(MOST_LINKS)).collect()
}

/// `remove_dir` takes only an empty folder, so this cannot lose a file.
fn remove_empty_folders(file: &Path, top: &Path) {
    for folder in file.ancestors().skip(1).take_while(|folder| folder.starts_with(top) && *folder != top) {
        let _ = fs::remove_dir(folder);
    }
}

/// The Python client calls a repository corrupt if a reference names a snapshot that is gone.
fn remove_stale_references(repository: &Path, root: &Path) {
    for reference in files_under(&repository.join("refs")) {
        let commit = fs::read_to_string(&reference).unwrap_or_default();
        if is_hash(commit.trim(), 40) && !repository.join("snapshots").join(commit.trim()).exists() {
            let _ = fs::remove_file(&reference);
            remove_empty_folders(&reference, root);
        }
    }
}
