//! The import of a checkpoint that is on this machine, which follows the folder's changes.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha256};

use super::Checkpoint;
use super::files::{ADAPTER_CONFIG, CONFIG, MASK_EMBEDDING, shards};
use super::refusal::{Unsupported, refusal};
use super::seal::{Condition, examine};
use super::store::{FORMAT_VERSION, store};
use crate::format::{Gguf, Value};
use crate::hub::conversion::Origin;
use crate::support::disk::{self, Lock};
use crate::support::{Monitor, dirs};

/// The import of a checkpoint's folder, made if need be. Any other path is returned as it is.
pub fn import_if_checkpoint(folder: PathBuf, monitor: &dyn Monitor) -> Result<PathBuf> {
    if ![CONFIG, ADAPTER_CONFIG].iter().any(|name| folder.join(name).is_file()) {
        return Ok(folder);
    }
    let refusal = |cause| refusal(Origin::Folder(&folder), cause);
    let checkpoint = read(&folder).map_err(refusal)?;
    let stamp = stamp(&folder, &checkpoint).map_err(refusal)?;
    let kind = if let Checkpoint::Draft(_) = checkpoint { "draft" } else { "model" };
    let shelf = shelf(&folder, kind)?;
    let path = shelf.join(format!("{kind}-{stamp}-Q8_0.gguf"));
    if Gguf::open(&path).is_ok() {
        return Ok(path);
    }
    let task = format!("importing {}", folder.display());
    let _lock = Lock::acquire(&shelf.join("lock"), &task, monitor)?;
    if Gguf::open(&path).is_err() {
        let (mut metadata, weights) = checkpoint.open(&folder).map_err(refusal)?;
        let name = folder.canonicalize()?.file_name().unwrap_or_default().display().to_string();
        metadata.push(("general.name".to_owned(), Value::Text(name)));
        // What the folder held before will not be asked for again.
        of_folder(&folder).iter().for_each(|stale| drop(fs::remove_file(stale)));
        monitor.notice(&format!("{task} as a Q8_0 GGUF file, once: {}", path.display()));
        store(&path, &metadata, &weights, &task, monitor)?;
    }
    Ok(path)
}

/// The imports that have been made of a checkpoint's folder.
pub fn of_folder(folder: &Path) -> Vec<PathBuf> {
    let of_kind = |kind| Some(disk::entries_starting(&shelf(folder, kind).ok()?, &format!("{kind}-")));
    ["draft", "model"].into_iter().filter_map(of_kind).flatten().collect()
}

/// Removes the folder's imports that are not known to be sound, since the folder is there to make them again.
pub fn discard_damaged_of_folder(folder: &Path, monitor: &dyn Monitor) -> Result<()> {
    for path in of_folder(folder).iter().filter(|path| path.extension().is_some_and(|ending| ending == "gguf")) {
        let cause = match examine(path, monitor)? {
            Condition::Sound => continue,
            Condition::Unsealed => format!("{} has no checksum", path.display()),
            Condition::Damaged(damage) => damage,
        };
        monitor.notice(&format!("{cause}; it is discarded"));
        fs::remove_file(path).with_context(|| format!("cannot remove {}", path.display()))?;
    }
    Ok(())
}

fn read(folder: &Path) -> Result<Checkpoint> {
    // Beside a base model's files, an adapter's are what transformers would load. A merge may leave the config behind.
    let has_adapter = !disk::entries_starting(folder, "adapter_model.").is_empty();
    ensure!(!has_adapter && folder.join(CONFIG).is_file(), Unsupported::Adapter);
    ensure!(!folder.join(MASK_EMBEDDING).exists(), Unsupported::MaskEmbedding);
    let checkpoint = Checkpoint::read(folder)?;
    let is_pickled = !disk::entries_starting(folder, "pytorch_model").is_empty();
    if is_pickled && matches!(checkpoint, Checkpoint::Model(_)) && !folder.join(&shards(folder)?[0]).exists() {
        return Err(Unsupported::model("its weights are PyTorch's pickles, and only safetensors are read").into());
    }
    Ok(checkpoint)
}

fn short_hash(bytes: &[u8]) -> String {
    Sha256::digest(bytes)[..8].iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Where the import of a folder is kept.
fn shelf(folder: &Path, kind: &str) -> Result<PathBuf> {
    let name = short_hash(folder.canonicalize()?.as_os_str().as_encoded_bytes());
    Ok(dirs::cache()?.join(format!("imports/{kind}s-v{FORMAT_VERSION}/{name}")))
}

/// Changes when the checkpoint does: trainers and publishers replace weights under the same name.
fn stamp(folder: &Path, checkpoint: &Checkpoint) -> Result<String> {
    let (names, config) = match checkpoint {
        Checkpoint::Draft(config) => (shards(folder)?, config.text.as_str()),
        Checkpoint::Model(_) => (checkpoint.files(folder)?, ""),
    };
    let mut files = String::new();
    for name in names {
        let about = folder.join(&name).metadata().with_context(|| name.clone())?;
        ensure!(about.is_file(), "{name}: this is not a regular file");
        files += &format!("{:?} ", (about.len(), about.ino(), about.mtime(), about.mtime_nsec()));
    }
    Ok(short_hash((files + config).as_bytes()))
}
