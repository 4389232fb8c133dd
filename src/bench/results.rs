//! Result files. They only ever grow by whole lines, so a run that is killed or runs out of disk loses one row at most.

use std::fs::{File, TryLockError};
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use encoding_rs::{Encoding, UTF_8};
use serde::de::IgnoredAny;

use super::jsonl::{self, MAX_RESULT_BYTES};
use super::row::Row;
use crate::support::{Monitor, Refusal, disk, plain_text, refuse};

const ROW_START: &[u8] = br#"{"format":"#;

/// Hands each row of a file, which a run may still be writing, to `take`. Returns their number.
pub fn read(path: &Path, take: impl FnMut(Row) -> Result<()>, monitor: &dyn Monitor) -> Result<usize> {
    parse(path, &jsonl::read(path, MAX_RESULT_BYTES)?, take, monitor)
}

fn parse(path: &Path, bytes: &[u8], mut take: impl FnMut(Row) -> Result<()>, monitor: &dyn Monitor) -> Result<usize> {
    let whole = without_torn_row(bytes);
    let rows = jsonl::parse(&path.to_string_lossy(), whole, |object| take(Row::from_object(object)?))?.len();
    if whole.len() < bytes.len() {
        monitor.notice(&format!("{} ends in an unfinished row, which is left out", path.display()));
    }
    Ok(rows)
}

/// Drops a last line that begins as our rows do and breaks off. Anything else is not ours to drop.
fn without_torn_row(bytes: &[u8]) -> &[u8] {
    let start = bytes.iter().rposition(|&byte| byte == b'\n').map_or(0, |at| at + 1);
    let last = &bytes[start..];
    let ours = last.starts_with(ROW_START) || ROW_START.starts_with(last);
    let breaks_off = |text: &[u8]| serde_json::from_slice::<IgnoredAny>(text).is_err_and(|error| error.is_eof());
    // A number that was cut after its sign or its point reads as a wrong one, until it gets a digit.
    let torn = ours && (breaks_off(last) || breaks_off(&[last, b"0"].concat()));
    if torn { &bytes[..start] } else { bytes }
}

/// The one writer of a result file.
pub struct Writer {
    path: PathBuf,
    file: File,
    /// The bytes that hold whole rows. `None` for a pipe or a device, which can be neither read back nor cut.
    length: Option<u64>,
    /// The bytes after those, of a row that an earlier run left unfinished.
    torn_bytes: u64,
    lacks_newline: bool,
}

impl Writer {
    /// Locks the file, and hands the rows that it has to `take`. Nothing in it changes until a row is appended.
    pub fn open(path: &Path, take: impl FnMut(Row) -> Result<()>, monitor: &dyn Monitor) -> Result<Self> {
        let name = path.display();
        if path == "-" || path.extension().is_some_and(|extension| extension == "gz") {
            refuse!("--out takes a plain file, such as results.jsonl, and not {name}");
        }
        let is_file = !path.exists() || path.is_file();
        let file =
            disk::create_parent(path).and_then(|_| File::options().read(is_file).append(true).create(true).open(path));
        let file = file.map_err(|error| Refusal(format!("cannot write {name}: {error}")))?;
        let mut writer = Self { path: path.to_owned(), file, length: None, torn_bytes: 0, lacks_newline: false };
        if !is_file {
            return Ok(writer);
        }
        match writer.file.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => refuse!("another run is writing {name}; give each its own --out"),
            // Some cluster file systems have no locks.
            Err(TryLockError::Error(error)) => {
                monitor.notice(&format!("cannot lock {name} ({error}): take care that no other run writes it"));
            }
        }
        let bytes = plain_text::take_file(&writer.file, MAX_RESULT_BYTES);
        let bytes = bytes.map_err(|cause| Refusal(format!("{name} cannot be read: {cause:#}")))?;
        if Encoding::for_bom(&bytes).is_some_and(|(encoding, _)| encoding != UTF_8) {
            refuse!("{name} is UTF-16, so rows cannot be added to it; save it as UTF-8");
        }
        let whole = without_torn_row(&bytes);
        (writer.length, writer.torn_bytes) = (Some(whole.len() as u64), (bytes.len() - whole.len()) as u64);
        writer.lacks_newline = whole.last().is_some_and(|&byte| byte != b'\n');
        parse(path, &bytes, take, monitor).map(|_| writer)
    }

    /// The row is on the disk when this returns.
    pub fn append(&mut self, row: &Row) -> Result<()> {
        let line = format!("{}{}\n", if self.lacks_newline { "\n" } else { "" }, serde_json::to_string(row)?);
        let Some(length) = self.length else {
            return self
                .file
                .write_all(line.as_bytes())
                .with_context(|| format!("cannot write {}", self.path.display()));
        };
        self.ensure_untouched(length + self.torn_bytes)?;
        let written = self.file.set_len(length).and_then(|()| self.file.write_all(line.as_bytes()));
        if let Err(error) = written.and_then(|()| self.file.sync_data()) {
            // If this fails too, the next run drops the torn row.
            let _ = self.file.set_len(length);
            let path = self.path.display();
            return Err(error)
                .context(format!("cannot write {path} (its rows are kept, and the same command resumes)"));
        }
        let length = length + line.len() as u64;
        (self.length, self.torn_bytes, self.lacks_newline) = (Some(length), 0, false);
        self.ensure_untouched(length)
    }

    /// Editors and `sed -i` put a new file at the path, and would leave us writing to one that nobody can read.
    fn ensure_untouched(&self, length: u64) -> Result<()> {
        let (name, ours) = (self.path.display(), self.file.metadata()?);
        let change = match self.path.metadata() {
            Err(_) => "moved or removed",
            Ok(now) if (now.dev(), now.ino()) != (ours.dev(), ours.ino()) => "replaced",
            Ok(_) if ours.len() != length => "changed",
            Ok(_) => return Ok(()),
        };
        bail!("{name} was {change} by another program during the run; the same command resumes from what it now holds")
    }
}

#[cfg(test)]
mod tests {
    use super::without_torn_row;

    #[test]
    fn a_row_cut_at_any_byte_is_dropped_and_foreign_text_is_not() {
        let first = "{\"format\":1}\n";
        let file = format!(r#"{first}{{"format":1,"text":"é\u0007\n😀","a":[-1.5e-3,null,true],"b":{{}}}}"#);
        for end in first.len()..file.len() {
            assert_eq!(without_torn_row(&file.as_bytes()[..end]), first.as_bytes(), "cut at {end}");
        }
        for kept in [&file, "my notes", "{\"prompt\":\"cut"] {
            assert_eq!(without_torn_row(kept.as_bytes()), kept.as_bytes());
        }
    }
}
