//! The model files that this process has mapped, so that one which changes under it can be named.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::SystemTime;

use super::tensor::Storage;

struct Mapping {
    path: PathBuf,
    storage: Weak<Storage>,
    stamp: Option<(u64, SystemTime)>,
    was_reported: bool,
}

static MAPPINGS: Mutex<Vec<Mapping>> = Mutex::new(Vec::new());

/// Those that are still mapped.
fn mappings() -> MutexGuard<'static, Vec<Mapping>> {
    let mut mappings = MAPPINGS.lock().unwrap_or_else(PoisonError::into_inner);
    mappings.retain(|mapping| mapping.storage.strong_count() > 0);
    mappings
}

/// It is taken from the open file, so a new file that is renamed to the same path, which does no harm, does not change it.
fn stamp(storage: &Storage) -> Option<(u64, SystemTime)> {
    let Storage::Mapped { file, .. } = storage else { return None };
    let about = File::metadata(file).ok()?;
    Some((about.len(), about.modified().ok()?))
}

pub(super) fn register(path: &Path, storage: &Arc<Storage>) {
    let (path, stamp) = (path.to_owned(), stamp(storage));
    mappings().push(Mapping { path, storage: Arc::downgrade(storage), stamp, was_reported: false });
}

/// The file that is mapped at this address.
pub fn file_at(address: usize) -> Option<PathBuf> {
    let holds = |storage: Arc<Storage>| storage.bytes().as_ptr_range().contains(&std::ptr::without_provenance(address));
    mappings().iter().find(|mapping| mapping.storage.upgrade().is_some_and(holds)).map(|mapping| mapping.path.clone())
}

/// The files that have been written to since they were mapped. Each is returned only once.
pub fn newly_changed() -> Vec<PathBuf> {
    let mut changed = Vec::new();
    for mapping in mappings().iter_mut().filter(|mapping| !mapping.was_reported) {
        if mapping.storage.upgrade().is_some_and(|storage| stamp(&storage) != mapping.stamp) {
            mapping.was_reported = true;
            changed.push(mapping.path.clone());
        }
    }
    changed
}
