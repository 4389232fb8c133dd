//! An import holds its own checksum, since no hub knows it and the checkpoint may be gone.
//!
//! The checksum is the first key of the file. It is the SHA-256 of the whole file with zeros in place of its digits.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result};
use sha2::{Digest, Sha256};

use crate::format::{Gguf, Value};
use crate::hub::checksum::read_rest;
use crate::support::Monitor;

const KEY: &str = "draftree.import.sha256";
const DIGITS: usize = 64;
/// The key follows the magic, the version, two counts and its own length. Its value follows a type and a length.
const DIGITS_AT: usize = 4 + 4 + 8 + 8 + 8 + KEY.len() + 4 + 8;

pub enum Condition {
    Sound,
    /// Releases before 0.3.0 wrote no checksum.
    Unsealed,
    Damaged(String),
}

/// This must be the first entry of the metadata.
pub fn blank() -> (String, Value) {
    (KEY.to_owned(), Value::Text("0".repeat(DIGITS)))
}

/// Fills in the [`blank`] of a file that is otherwise finished.
pub fn seal(path: &Path, monitor: &dyn Monitor) -> Result<()> {
    let file = File::options().read(true).write(true).open(path)?;
    file.write_all_at(checksum(&file, monitor)?.as_bytes(), DIGITS_AT as u64)?;
    Ok(file.sync_all()?)
}

/// Reads the whole file.
pub fn examine(path: &Path, monitor: &dyn Monitor) -> Result<Condition> {
    let stored = match Gguf::open(path).and_then(|file| Ok(file.get::<&str>(KEY)?.map(str::to_owned))) {
        Ok(Some(stored)) => stored,
        Ok(None) => return Ok(Condition::Unsealed),
        Err(damage) => return Ok(Condition::Damaged(damage.to_string())),
    };
    let file = File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(match checksum(&file, monitor)? == stored {
        true => Condition::Sound,
        false => Condition::Damaged(format!("{} does not match its checksum", path.display())),
    })
}

fn checksum(mut file: &File, monitor: &dyn Monitor) -> Result<String> {
    let mut start = [0; DIGITS_AT + DIGITS];
    file.read_exact(&mut start)?;
    start[DIGITS_AT..].fill(b'0');
    let mut hasher = Sha256::new_with_prefix(start);
    read_rest(file, "the import", monitor, |chunk| hasher.update(chunk))?;
    Ok(format!("{:x}", hasher.finalize()))
}
