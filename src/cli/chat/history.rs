//! The file of typed lines, which several chats may share.

use std::path::Path;

use anyhow::Result;
use rustyline::Config;
use rustyline::history::{FileHistory, History};

use crate::support::{Monitor, disk};

/// Adds a line to what the file holds by now. The editor's own way empties a full file before it writes it anew, and so
/// loses the lines if the disk is full.
pub fn append(path: &Path, line: &str, config: &Config, monitor: &dyn Monitor) -> Result<()> {
    let _lock = disk::Lock::acquire(&path.with_extension("lock"), "storing a typed line", monitor)?;
    let mut history = FileHistory::with_config(config);
    if path.exists() {
        history.load(path)?;
    }
    if history.add(line)? {
        disk::rewrite(path, |replacement| Ok(history.save(replacement)?))?;
    }
    Ok(())
}
