//! Tells models apart, for figures that hold only for the same one.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result};
use sha2::{Digest, Sha256};

use crate::support::disk;

/// Identifies a model by its length and by samples from all through it. Hashing it whole could take a minute.
pub fn fingerprint(path: &Path) -> Result<String> {
    const SAMPLES: u64 = 256;
    const SAMPLE_BYTES: u64 = 16 << 10;
    let mut hasher = Sha256::new();
    let files = if path.is_dir() { disk::entries_starting(path, "") } else { vec![path.to_owned()] };
    for path in files.iter().filter(|path| path.is_file()) {
        let mut absorb = || {
            let file = File::open(path)?;
            let length = file.metadata()?.len();
            let mut sample = vec![0; SAMPLE_BYTES.min(length) as usize];
            hasher.update(length.to_le_bytes());
            for index in 0..SAMPLES {
                file.read_exact_at(&mut sample, length.saturating_sub(SAMPLE_BYTES) * index / (SAMPLES - 1))?;
                hasher.update(&sample);
            }
            std::io::Result::Ok(())
        };
        absorb().with_context(|| format!("cannot read {}", path.display()))?;
    }
    Ok(format!("{:.16x}", hasher.finalize()))
}
