//! The kernel cache: one file per entry, named by a hash of all that its bytes depend on.
//!
//! A file is [`MAGIC`], then the SHA-256 of its name and payload, then the payload. The driver does not survive a
//! damaged cubin, so nothing leaves here unchecked.

use std::collections::HashMap;
use std::fs::{self, File, TryLockError};
use std::io::ErrorKind;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use sha2::{Digest, Sha256};

use crate::support::{Monitor, disk};

/// Ends in the format's version. It is hashed into each name too, so that versions can share a directory.
const MAGIC: &str = "draftree kernel cache 1\n";

/// A process that holds the lock for longer may have been stopped, and compiling a module twice does no harm.
const PATIENCE: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(20);

/// The name of an entry's file.
pub struct Key(String);

impl Key {
    pub fn new(extension: &str, parts: &[&str]) -> Self {
        let mut hash = Sha256::new_with_prefix(MAGIC);
        for part in parts {
            hash.update((part.len() as u64).to_le_bytes());
            hash.update(part);
        }
        Self(format!("{:x}.{extension}", hash.finalize()))
    }

    fn checksum(&self, payload: &[u8]) -> [u8; 32] {
        Sha256::new_with_prefix(&self.0).chain_update(payload).finalize().into()
    }
}

pub struct Store {
    directory: Option<PathBuf>,
    /// Entries that could not be written, so that at least this process makes each only once.
    unsaved: Mutex<HashMap<String, Vec<u8>>>,
}

impl Store {
    /// With no directory, nothing outlasts the process.
    pub fn new(directory: Option<PathBuf>) -> Self {
        Self { directory, unsaved: Mutex::default() }
    }

    fn unsaved(&self) -> MutexGuard<'_, HashMap<String, Vec<u8>>> {
        self.unsaved.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Whether another process would find all that this one has written.
    pub fn is_all_saved(&self) -> bool {
        self.unsaved().is_empty()
    }

    pub fn path(&self, key: &Key) -> Option<PathBuf> {
        Some(self.directory.as_ref()?.join(&key.0))
    }

    /// Waits until no other process compiles into this directory, and keeps others waiting while the result lives. Processes
    /// that start together need the same modules, and each would use every core for them.
    pub fn take_turn(&self, monitor: &dyn Monitor) -> Result<Option<File>> {
        let opened = self.directory.as_ref().map(|path| fs::create_dir_all(path).and_then(|()| File::open(path)));
        let (Some(Ok(directory)), started) = (opened, Instant::now()) else { return Ok(None) };
        while matches!(directory.try_lock(), Err(TryLockError::WouldBlock)) && started.elapsed() < PATIENCE {
            monitor.check()?;
            thread::sleep(POLL);
        }
        Ok(Some(directory))
    }

    /// The entry's payload if there is one, or an error if it is damaged.
    pub fn read(&self, key: &Key) -> Result<Option<Vec<u8>>> {
        if let Some(payload) = self.unsaved().get(&key.0) {
            return Ok(Some(payload.clone()));
        }
        let Some(path) = self.path(key) else { return Ok(None) };
        let bytes = match fs::read(&path) {
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => return Ok(None),
            result => result.with_context(|| format!("cannot read {}", path.display()))?,
        };
        let (_, payload) = (bytes.strip_prefix(MAGIC.as_bytes()).and_then(<[u8]>::split_first_chunk))
            .filter(|(checksum, payload)| **checksum == key.checksum(payload))
            .with_context(|| format!("{} does not match its checksum", path.display()))?;
        Ok(Some(payload.to_vec()))
    }

    pub fn write(&self, key: &Key, payload: &[u8]) -> Result<()> {
        self.save(key, payload).inspect_err(|_| drop(self.unsaved().insert(key.0.clone(), payload.to_vec())))
    }

    fn save(&self, key: &Key, payload: &[u8]) -> Result<()> {
        let directory = self.directory.as_ref().context("there is no home directory; set DRAFTREE_CACHE")?;
        disk::write_atomically(&directory.join(&key.0), &[MAGIC.as_bytes(), &key.checksum(payload), payload].concat())
            .with_context(|| format!("cannot write to {}", directory.display()))
    }
}
