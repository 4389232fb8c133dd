//! Writes an import.

use std::fs::{self, File};
use std::io::BufWriter;
use std::path::Path;

use anyhow::{Context, Result};

use super::files::Metadata;
use super::seal;
use super::weights::Safetensors;
use crate::format::{GgufWriter, Value};
use crate::support::{Monitor, disk};

/// Raise this whenever the same checkpoint would give other weights or settings.
pub const FORMAT_VERSION: u32 = 1;

/// The file appears whole or not at all. The caller holds its lock.
pub fn store(path: &Path, metadata: &Metadata, weights: &Safetensors, task: &str, monitor: &dyn Monitor) -> Result<()> {
    let partial = path.with_extension("incomplete");
    let written = write(&partial, metadata, weights, task, monitor);
    if written.is_err() {
        let _ = fs::remove_file(&partial);
    }
    written.and_then(|()| Ok(fs::rename(&partial, path)?)).with_context(|| format!("cannot write {}", path.display()))
}

fn write(path: &Path, metadata: &Metadata, weights: &Safetensors, task: &str, monitor: &dyn Monitor) -> Result<()> {
    let file = File::create(path)?;
    disk::ensure_room(disk::create_parent(path)?, weights.bytes())?;
    let version = ("draftree.import.version".to_owned(), Value::U32(FORMAT_VERSION));
    let metadata = [&[seal::blank()], &metadata[..], &[version]].concat();
    let mut writer = GgufWriter::new(BufWriter::new(&file), &metadata, &weights.entries())?;
    let mut done = 0;
    weights.convert(|bytes| {
        monitor.check()?;
        done += bytes.len() as u64;
        monitor.progress(task, done, weights.bytes());
        writer.write(bytes)
    })?;
    writer.finish()?;
    seal::seal(path, monitor)
}
