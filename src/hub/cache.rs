//! A repository's place in the cache that all Hugging Face clients share:
//!
//! ```text
//! models--owner--name/blobs/HASH                the bytes; HASH.incomplete while they arrive
//! models--owner--name/snapshots/COMMIT/FILE     a relative link to the blob
//! models--owner--name/refs/REVISION             holds COMMIT
//! .locks/models--owner--name/HASH.lock
//! ```

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::address::Repository;
use super::checksum::{Blob, is_hash};
use super::client::{Client, Listing};
use super::download::download;
use super::retry::retry;
use crate::support::disk::{self, Lock};
use crate::support::{Monitor, dirs, refuse};

pub struct Cache<'a> {
    repository: &'a Repository,
    directory: PathBuf,
    locks: PathBuf,
}

impl<'a> Cache<'a> {
    pub fn of(repository: &'a Repository) -> Result<Self> {
        let root = dirs::huggingface_cache()?;
        let name = format!("models--{}--{}", repository.owner, repository.name);
        Ok(Self { repository, directory: root.join(&name), locks: root.join(".locks").join(name) })
    }

    /// The directory that holds all of `files`, if they are cached.
    pub fn find(&self, files: &[impl AsRef<str>]) -> Option<PathBuf> {
        self.snapshot().filter(|snapshot| files.iter().all(|file| snapshot.join(file.as_ref()).is_file()))
    }

    /// The paths, within the repository, of the files that are cached at this revision.
    pub fn files(&self) -> Vec<String> {
        let Some(snapshot) = self.snapshot() else { return Vec::new() };
        let name = |path: &PathBuf| Some(path.strip_prefix(&snapshot).ok()?.to_str()?.to_owned());
        disk::files_under(&snapshot).iter().filter_map(name).collect()
    }

    /// The size of those of `files` that are not cached, as the hub gives it.
    pub fn missing_bytes(&self, files: &[String], monitor: &dyn Monitor) -> Result<u64> {
        let client = Client::from_environment()?;
        files.iter().filter(|&file| self.find(&[file]).is_none()).try_fold(0_u64, |sum, file| {
            let listing = client.list(self.repository, file, monitor);
            Ok(sum.saturating_add(listing.with_context(|| format!("{}/{file}", self.repository))?.blob.bytes))
        })
    }

    /// The directory that holds all of `files`, from one commit. Goes online only if some are missing.
    pub fn fetch(&self, files: &[impl AsRef<str>], monitor: &dyn Monitor) -> Result<PathBuf> {
        if let Some(snapshot) = self.find(files) {
            return Ok(snapshot);
        }
        let address = |file: &str| format!("{}/{file}", self.repository);
        let files: Vec<&str> = files.iter().map(AsRef::as_ref).collect();
        if dirs::offline() {
            let missing = files.iter().find(|&file| self.find(&[file]).is_none()).unwrap_or(&files[0]);
            refuse!("{} is not cached, and HF_HUB_OFFLINE forbids downloads", address(missing));
        }
        let client = Client::from_environment()?;
        let list = |file| retry(monitor, |_| client.list(self.repository, file, monitor));
        let listings =
            files.iter().map(|file| list(file).with_context(|| address(file))).collect::<Result<Vec<_>>>()?;
        let commit = &listings[0].commit;
        ensure!(
            listings.iter().all(|listing| listing.commit == *commit),
            "{} just changed; try again",
            self.repository
        );
        for (file, listing) in files.iter().zip(&listings) {
            self.add(&client, file, listing, monitor).with_context(|| address(file))?;
        }
        // Last, so that a failed download hides none of the files of an earlier commit.
        if *commit != self.repository.revision {
            let reference = self.reference();
            disk::write_atomically(&reference, commit.as_bytes())
                .with_context(|| format!("cannot write {}", reference.display()))?;
        }
        Ok(self.snapshot_at(commit))
    }

    /// Hashes those of `files` that are cached, and removes the ones that no longer match their blob's name.
    pub fn discard_damaged(&self, files: &[impl AsRef<str>], monitor: &dyn Monitor) -> Result<()> {
        let Some(snapshot) = self.snapshot() else { return Ok(()) };
        for name in files.iter().map(AsRef::as_ref) {
            // Where the file system has no links there is no blob, and so no checksum.
            let Some(path) = blob_of(&snapshot.join(name), &self.directory).filter(|path| path.exists()) else {
                continue;
            };
            let file = File::open(&path).with_context(|| format!("cannot read {}", path.display()))?;
            let hash = path.file_name().unwrap_or_default().to_string_lossy();
            let Some(blob) = Blob::new(&hash, file.metadata()?.len()) else { continue };
            let mut hasher = blob.hasher();
            hasher.absorb(&file, name, monitor)?;
            if !hasher.matches(&blob) {
                monitor.notice(&format!("the cached {name} does not match its checksum, so it is discarded"));
                fs::remove_file(&path).with_context(|| format!("cannot remove {}", path.display()))?;
            }
        }
        Ok(())
    }

    fn reference(&self) -> PathBuf {
        self.directory.join("refs").join(&self.repository.revision)
    }

    fn blob(&self, blob: &Blob) -> PathBuf {
        self.directory.join("blobs").join(blob.hash())
    }

    fn snapshot_at(&self, commit: &str) -> PathBuf {
        self.directory.join("snapshots").join(commit)
    }

    /// The folder of the commit that the revision last stood for. It need not exist.
    pub fn snapshot(&self) -> Option<PathBuf> {
        let commit = fs::read_to_string(self.reference()).unwrap_or_else(|_| self.repository.revision.clone());
        is_hash(commit.trim(), 40).then(|| self.snapshot_at(commit.trim()))
    }

    fn add(
        &self,
        client: &Client,
        file: &str,
        Listing { commit, blob }: &Listing,
        monitor: &dyn Monitor,
    ) -> Result<()> {
        let lock = self.locks.join(format!("{}.lock", blob.hash()));
        let _lock = Lock::acquire(&lock, &format!("downloading {file}"), monitor)?;
        let (stored, pointer) = (self.blob(blob), self.snapshot_at(commit).join(file));
        let is_whole = |path: &Path| path.metadata().is_ok_and(|about| about.len() == blob.bytes);
        if !is_whole(&pointer) && !is_whole(&stored) {
            let name = format!("{}/{file}", self.repository.name);
            download(&name, blob, &stored, |offset| client.get(self.repository, file, offset, monitor), monitor)?;
        }
        if !is_whole(&pointer) {
            let relative = format!("{}blobs/{}", "../".repeat(file.split('/').count() + 1), blob.hash());
            link(&stored, &relative, &pointer).with_context(|| format!("cannot write {}", pointer.display()))?;
        }
        Ok(())
    }
}

/// The entry in the repository's `blobs` that a snapshot's link leads to. Only that one link is followed: the entry may
/// itself be a link into a store that names its files by another hash, as newer Python clients make it.
pub fn blob_of(pointer: &Path, repository: &Path) -> Option<PathBuf> {
    let (target, blobs) = (pointer.parent()?.join(pointer.read_link().ok()?), repository.join("blobs"));
    let is_in_blobs = target.parent()?.canonicalize().ok()? == blobs.canonicalize().ok()?;
    is_in_blobs.then_some(blobs.join(target.file_name()?))
}

/// On a file system without links, such as exFAT, the blob itself moves into the snapshot.
fn link(blob: &Path, relative: &str, pointer: &Path) -> std::io::Result<()> {
    disk::create_parent(pointer)?;
    if pointer.symlink_metadata().is_ok() {
        fs::remove_file(pointer)?;
    }
    symlink(relative, pointer).or_else(|_| fs::rename(blob, pointer))
}
