//! Downloads one blob. It takes its final name only once its checksum holds; until then its bytes are kept to resume.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use indicatif::DecimalBytes;

use super::checksum::{Blob, Hasher};
use super::http::Response;
use super::retry::{Transient, retry};
use crate::support::{Monitor, disk};

/// A smaller download is not announced.
const NOTABLE_BYTES: u64 = 1_000_000;

/// Puts `blob` at `destination`. `get` asks the server for it from an offset on. The caller holds the blob's lock.
pub fn download(
    name: &str,
    blob: &Blob,
    destination: &Path,
    get: impl Fn(u64) -> Result<Response>,
    monitor: &dyn Monitor,
) -> Result<()> {
    let mut partial = Partial::open(name, blob, destination.with_added_extension("incomplete"), monitor)?;
    let resumed = partial.length > 0;
    let from = if resumed { format!(", resuming after {}", DecimalBytes(partial.length)) } else { String::new() };
    if blob.bytes >= NOTABLE_BYTES {
        monitor.notice(&format!("downloading {name} ({}{from})", DecimalBytes(blob.bytes)));
    }
    partial.complete(&get)?;
    if resumed && !partial.is_right() {
        monitor.notice(&format!("the resumed {name} does not match its checksum; downloading all of it again"));
        partial.clear()?;
        partial.complete(&get)?;
    }
    if !partial.is_right() {
        // There is no telling which bytes are the bad ones.
        fs::remove_file(&partial.path)?;
        bail!("the download is corrupt: it does not match its checksum {}, and was discarded", blob.hash());
    }
    let finish = || partial.file.sync_all().and_then(|()| fs::rename(&partial.path, destination));
    finish().with_context(|| format!("cannot write {}", destination.display()))
}

/// The first `length` bytes of a blob, on disk and hashed.
struct Partial<'a> {
    name: &'a str,
    blob: &'a Blob,
    monitor: &'a dyn Monitor,
    path: PathBuf,
    file: File,
    length: u64,
    hasher: Hasher,
}

impl<'a> Partial<'a> {
    fn open(name: &'a str, blob: &'a Blob, path: PathBuf, monitor: &'a dyn Monitor) -> Result<Self> {
        let cannot_write = || format!("cannot write {}", path.display());
        let directory = disk::create_parent(&path).with_context(cannot_write)?;
        disk::ensure_room(directory, blob.bytes.saturating_sub(path.metadata().map_or(0, |about| about.len())))?;
        let file = File::options().read(true).append(true).create(true).open(&path).with_context(cannot_write)?;
        let mut hasher = blob.hasher();
        let length = hasher.absorb(&file, name, monitor)?;
        Ok(Self { name, blob, monitor, path, file, length, hasher })
    }

    fn clear(&mut self) -> Result<()> {
        (self.length, self.hasher) = (0, self.blob.hasher());
        Ok(self.file.set_len(0)?)
    }

    fn is_right(&self) -> bool {
        self.hasher.matches(self.blob)
    }

    fn complete(&mut self, get: impl Fn(u64) -> Result<Response>) -> Result<()> {
        if self.length >= self.blob.bytes {
            return Ok(());
        }
        let outcome = retry(self.monitor, |advanced| {
            let before = self.length;
            let outcome = get(before).and_then(|response| self.append(&response));
            *advanced = self.length > before;
            outcome
        });
        self.monitor.progress(self.name, self.blob.bytes, self.blob.bytes);
        match (self.length, self.blob.bytes) {
            (0, _) => outcome,
            (kept, all) => outcome.with_context(|| {
                format!("{} of {} are kept, and the same command will resume", DecimalBytes(kept), DecimalBytes(all))
            }),
        }
    }

    fn append(&mut self, response: &Response) -> Result<()> {
        let mut position = self.start_of(response)?;
        while self.length < self.blob.bytes {
            self.monitor.progress(self.name, position, self.blob.bytes);
            let chunk =
                response.chunk(self.monitor)?.ok_or_else(|| Transient::new("the connection was cut".to_owned()))?;
            // A server that ignores the range repeats bytes that we have.
            let fresh = chunk.get((self.length - position) as usize..).unwrap_or_default();
            position += chunk.len() as u64;
            ensure!(position <= self.blob.bytes, "the server sent more than the {} bytes it listed", self.blob.bytes);
            self.file.write_all(fresh).with_context(|| format!("cannot write {}", self.path.display()))?;
            self.hasher.update(fresh);
            self.length += fresh.len() as u64;
        }
        Ok(())
    }

    /// Where in the blob a response begins. Refuses one that is plainly something else, such as a proxy's login page.
    fn start_of(&self, response: &Response) -> Result<u64> {
        let range = || {
            let (start, rest) = response.header("content-range")?.strip_prefix("bytes ")?.split_once('-')?;
            Some((start.parse().ok()?, rest.split_once('/')?.1.parse().ok()))
        };
        let (start, total) = match response.status() {
            206 => range().filter(|&(start, _)| start <= self.length).context("the server sent the wrong range")?,
            _ => (0, response.number("content-length")),
        };
        if let Some(total) = total.filter(|&total| total != self.blob.bytes) {
            bail!("the server listed {} bytes, but then offered {total}", self.blob.bytes);
        }
        Ok(start)
    }
}
