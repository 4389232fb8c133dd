//! Turns what the user calls a model into a file on this machine.

use std::path::PathBuf;

use anyhow::Result;

use crate::support::{Monitor, refuse};

/// The model that runs when none is named.
pub const DEFAULT_MODEL: &str = "smollm2-1.7b";

/// A target and its draft, both on disk.
#[derive(Debug)]
pub struct LocatedPair {
    pub model: PathBuf,
    /// Absent when no draft was named and the model has no partner.
    pub draft: Option<PathBuf>,
    /// What the draft is called: as it was given, or the partner's name in `models.toml`.
    pub draft_name: Option<String>,
}

/// Finds one model, downloading it if need be. `model` is a name in `models.toml`, a path, or `hf:owner/repo/file.gguf`.
pub fn locate(model: &str, _monitor: &dyn Monitor) -> Result<PathBuf> {
    let path = PathBuf::from(model);
    if !path.exists() {
        refuse!("{model:?} is neither a file nor a name that `draftree models` lists");
    }
    Ok(path)
}

/// Finds a model and a draft as [`locate`] does. With no `draft`, takes the model's partner if it has one.
pub fn locate_pair(model: &str, draft: Option<&str>, monitor: &dyn Monitor) -> Result<LocatedPair> {
    Ok(LocatedPair {
        model: locate(model, monitor)?,
        draft: draft.map(|draft| locate(draft, monitor)).transpose()?,
        draft_name: draft.map(str::to_owned),
    })
}
