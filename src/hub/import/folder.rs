//! The import of a draft checkpoint that is on this machine, which follows the folder's changes.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha256};

use super::draft::{DraftConfig, open_weights};
use super::files::{CONFIG, shards};
use super::store::{FORMAT_VERSION, store};
use crate::format::Gguf;
use crate::support::disk::{self, Lock};
use crate::support::{Monitor, Refusal, dirs};

/// The import of a checkpoint's folder, made if need be. Any other path is returned as it is.
pub fn import_if_checkpoint(folder: PathBuf, monitor: &dyn Monitor) -> Result<PathBuf> {
    if !folder.join(CONFIG).is_file() {
        return Ok(folder);
    }
    let refusal = |cause| Refusal(format!("cannot import {}: {cause:#}", folder.display()));
    let config = DraftConfig::read(&folder).map_err(refusal)?;
    let stamp = stamp(&folder, &config).map_err(refusal)?;
    let shelf = shelf(&folder)?;
    let path = shelf.join(format!("draft-{stamp}-Q8_0.gguf"));
    if Gguf::open(&path).is_ok() {
        return Ok(path);
    }
    let task = format!("importing {}", folder.display());
    let _lock = Lock::acquire(&shelf.join("lock"), &task, monitor)?;
    if Gguf::open(&path).is_err() {
        let weights = open_weights(&folder).map_err(refusal)?;
        // What the folder held before will not be asked for again.
        disk::entries_starting(&shelf, "draft-").iter().for_each(|stale| drop(fs::remove_file(stale)));
        monitor.notice(&format!("{task} as a Q8_0 GGUF file, once: {}", path.display()));
        store(&path, &config.metadata, &weights, &task, monitor)?;
    }
    Ok(path)
}

/// The imports that have been made of a checkpoint's folder.
pub fn of_folder(folder: &Path) -> Vec<PathBuf> {
    shelf(folder).map(|shelf| disk::entries_starting(&shelf, "draft-")).unwrap_or_default()
}

fn short_hash(bytes: &[u8]) -> String {
    Sha256::digest(bytes)[..8].iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Where the import of a folder is kept.
fn shelf(folder: &Path) -> Result<PathBuf> {
    let name = short_hash(folder.canonicalize()?.as_os_str().as_encoded_bytes());
    Ok(dirs::cache()?.join(format!("imports/drafts-v{FORMAT_VERSION}/{name}")))
}

/// Changes when the checkpoint does: publishers replace weights under the same name.
fn stamp(folder: &Path, config: &DraftConfig) -> Result<String> {
    let mut files = String::new();
    for name in shards(folder)? {
        let about = folder.join(&name).metadata().with_context(|| name.clone())?;
        ensure!(about.is_file(), "{name}: this is not a regular file");
        files += &format!("{:?} ", (about.len(), about.ino(), about.mtime(), about.mtime_nsec()));
    }
    Ok(short_hash((files + &config.text).as_bytes()))
}
