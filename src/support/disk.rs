//! Files that several processes share: they appear whole or not at all, and one process makes each.

use std::fs::{self, File, Permissions, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::thread;

use anyhow::{Context, Result, bail};
use indicatif::DecimalBytes;

use super::Monitor;
use super::waiting::POLL;

/// The kernel follows no more links than this either.
const MOST_LINKS: usize = 40;

/// Creates the directory that `path` lies in, and returns it.
pub fn create_parent(path: &Path) -> io::Result<&Path> {
    let parent = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
    fs::create_dir_all(parent)?;
    Ok(parent)
}

/// Replaces a file so that a reader sees the old bytes or the new, never a part.
pub fn write_atomically(path: &Path, bytes: &[u8]) -> io::Result<()> {
    // The umask decides who may read, as for any other file.
    let mut file =
        tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(create_parent(path)?)?;
    file.write_all(bytes)?;
    file.persist(path)?;
    Ok(())
}

/// An exclusive `flock`. It ends when dropped or when the process dies, so it is never stale.
pub struct Lock {
    _file: File,
}

impl Lock {
    /// Waits for the lock, saying so if another process is busy with `task`.
    pub fn acquire(path: &Path, task: &str, monitor: &dyn Monitor) -> Result<Self> {
        let mut announced = false;
        loop {
            if let Some(lock) = Self::attempt(path).with_context(|| format!("cannot lock {}", path.display()))? {
                return Ok(lock);
            }
            if !std::mem::replace(&mut announced, true) {
                monitor.notice(&format!("waiting for another process that is {task}"));
            }
            monitor.check()?;
            thread::sleep(POLL);
        }
    }

    fn attempt(path: &Path) -> io::Result<Option<Self>> {
        create_parent(path)?;
        let file = File::options().append(true).create(true).open(path)?;
        match file.try_lock() {
            Ok(()) => {
                // Other programs remove the file as they unlock it, and a lock on a removed file excludes nobody.
                let held = file.metadata()?.ino();
                Ok(fs::metadata(path).is_ok_and(|now| now.ino() == held).then_some(Self { _file: file }))
            }
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error),
        }
    }
}

/// The names in a directory that start with `prefix`, as full paths in order. Empty if it cannot be read.
pub fn entries_starting(directory: &Path, prefix: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let matching = entries.filter(|entry| entry.file_name().as_encoded_bytes().starts_with(prefix.as_bytes()));
    let mut paths: Vec<_> = matching.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

/// The files and links at any depth below a directory, in order. A link to a directory is listed and not entered.
pub fn files_under(directory: &Path) -> Vec<PathBuf> {
    let below = |path: PathBuf| if path.is_dir() && !path.is_symlink() { files_under(&path) } else { vec![path] };
    entries_starting(directory, "").into_iter().flat_map(below).collect()
}

/// Fails early if `directory` has no room for `bytes` more. A file system that will not say is taken to have room.
pub fn ensure_room(directory: &Path, bytes: u64) -> Result<()> {
    let about = fs4::statvfs(directory).ok().filter(|about| about.total_space() > 0);
    if let Some(free) = about.map(|about| about.available_space()).filter(|&free| free < bytes) {
        let (needed, free) = (DecimalBytes(bytes), DecimalBytes(free));
        bail!("the disk is too full: {needed} are needed in {}, and {free} are free", directory.display());
    }
    Ok(())
}

/// Replaces a file of the user's with what `fill` writes to the path that it is given. If that fails, the old file
/// stays. A link stays a link, and the file keeps its owner and its mode.
pub fn rewrite(path: &Path, fill: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    // A link may point at a file that does not exist yet, which `canonicalize` would not follow.
    let follow = |link: &PathBuf| Some(link.parent()?.join(fs::read_link(link).ok()?));
    let path = std::iter::successors(Some(path.to_owned()), follow).take(MOST_LINKS).last().unwrap_or_default();
    let old = match fs::metadata(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => None,
        about => Some(about?),
    };
    if old.as_ref().is_some_and(|old| old.permissions().readonly()) {
        bail!("it is read-only");
    }
    let mode = Permissions::from_mode(if old.is_some() { 0o600 } else { 0o666 });
    let file = tempfile::Builder::new().permissions(mode).tempfile_in(create_parent(&path)?)?;
    fill(file.path())?;
    if let Some(old) = old {
        // If the group cannot be kept, another one must not get its rights.
        let keeps_owner = std::os::unix::fs::fchown(&file, Some(old.uid()), Some(old.gid())).is_ok();
        file.as_file().set_permissions(Permissions::from_mode(old.mode() & if keeps_owner { 0o777 } else { 0o707 }))?;
    }
    file.as_file().sync_all()?;
    file.persist(path)?;
    Ok(())
}
