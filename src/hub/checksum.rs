//! The hub names a file's bytes by their hash: SHA-256 for a large file, and git's blob id for a small one.

use std::fs::File;
use std::io::{Read, Seek};

use anyhow::Result;
use sha1::Sha1;
use sha2::{Digest, Sha256};

use crate::support::Monitor;

/// Whether `text` is exactly `digits` lower-case hexadecimal digits, and so also safe as a file name.
pub fn is_hash(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f'))
}

/// What a file's bytes must come to.
#[derive(Clone, Debug)]
pub struct Blob {
    hash: String,
    pub bytes: u64,
}

impl Blob {
    pub fn new(hash: &str, bytes: u64) -> Option<Self> {
        (is_hash(hash, 64) || is_hash(hash, 40)).then(|| Self { hash: hash.to_owned(), bytes })
    }

    pub fn hash(&self) -> &str {
        &self.hash
    }

    pub fn hasher(&self) -> Hasher {
        match self.hash.len() {
            64 => Hasher::Large(Sha256::new()),
            _ => Hasher::Small(Sha1::new_with_prefix(format!("blob {}\0", self.bytes))),
        }
    }
}

/// Hands over a file in chunks, from its position to its end, and returns its length.
pub fn read_rest(mut file: &File, name: &str, monitor: &dyn Monitor, mut take: impl FnMut(&[u8])) -> Result<u64> {
    let (task, total) = (format!("checking {name}"), file.metadata()?.len());
    let mut buffer = vec![0; 1 << 20];
    let mut done = file.stream_position()?;
    while done < total {
        monitor.check()?;
        let chunk = &mut buffer[..(total - done).min(1 << 20) as usize];
        file.read_exact(chunk)?;
        take(chunk);
        done += chunk.len() as u64;
        monitor.progress(&task, done, total);
    }
    Ok(total)
}

#[derive(Clone)]
pub enum Hasher {
    Large(Sha256),
    Small(Sha1),
}

impl Hasher {
    pub fn update(&mut self, bytes: &[u8]) {
        match self {
            Self::Large(hasher) => hasher.update(bytes),
            Self::Small(hasher) => hasher.update(bytes),
        }
    }

    /// Takes in a file that was just opened, and returns its length.
    pub fn absorb(&mut self, file: &File, name: &str, monitor: &dyn Monitor) -> Result<u64> {
        read_rest(file, name, monitor, |chunk| self.update(chunk))
    }

    pub fn matches(&self, blob: &Blob) -> bool {
        blob.hash
            == match self.clone() {
                Self::Large(hasher) => format!("{:x}", hasher.finalize()),
                Self::Small(hasher) => format!("{:x}", hasher.finalize()),
            }
    }
}
