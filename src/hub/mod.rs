//! Turns what the user calls a model into a file on this machine.

mod address;
mod cache;
mod catalog;
mod checksum;
mod client;
mod conversion;
mod download;
mod entry;
mod fetch;
mod fit;
mod http;
mod import;
mod inventory;
mod lookup;
mod modelfile;
mod ollama;
mod quantisation;
mod removal;
mod retry;
mod sampling;
mod source;

use std::path::PathBuf;

use anyhow::Result;

pub use self::catalog::Catalog;
pub use self::conversion::refuse_adapter;
pub use self::entry::{Entry, Presence};
pub use self::fetch::fetch;
pub use self::fit::fitting_drafts;
pub use self::http::agent;
#[cfg(any(fuzzing, test))]
pub use self::import::convert;
pub use self::import::import_if_checkpoint;
pub use self::inventory::{bytes_on_disk, inventory};
pub use self::lookup::{look_up, look_up_draft};
pub use self::modelfile::Modelfile;
pub use self::removal::{Kept, Removal};
pub use self::sampling::{RecommendedSampling, SamplingSettings, draw_seed};
pub use self::source::Download;
use crate::support::setting::{DRAFT, MODEL};
use crate::support::{Monitor, dirs, refuse};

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

/// Whether a value of `--draft` names no file.
pub fn is_built_in_draft(name: &str) -> bool {
    catalog::RESERVED.contains(&name)
}

/// Finds a target alone, downloading it if need be. `model` is a name in `models.toml`, a path, an `hf:` address,
/// or the name of a model that Ollama has downloaded. A checkpoint's folder is imported.
pub fn locate(model: &str, monitor: &dyn Monitor) -> Result<PathBuf> {
    import_if_checkpoint(look_up_target(model)?.obtain(monitor)?, monitor)
}

/// Finds a target and a draft as [`locate`] does. With no `draft`, takes the model's partner if it has one.
pub fn locate_pair(model: &str, draft: Option<&str>, monitor: &dyn Monitor) -> Result<LocatedPair> {
    let model = look_up_target(model)?;
    let draft = draft.or(model.partner.as_deref()).map(look_up_draft).transpose()?;
    Ok(LocatedPair {
        model: import_if_checkpoint(model.obtain(monitor)?, monitor)?,
        draft: draft.as_ref().map(|draft| import_if_checkpoint(draft.obtain(monitor)?, monitor)).transpose()?,
        draft_name: draft.map(|draft| draft.name),
    })
}

/// What `locate_pair` would have to download. `draft` may also name a draft that has no file.
pub fn downloads(model: &str, draft: Option<&str>, monitor: &dyn Monitor) -> Result<Vec<Download>> {
    if dirs::offline() {
        return Ok(Vec::new());
    }
    let model = look_up_target(model)?;
    let draft = draft.or(model.partner.as_deref()).filter(|draft| !is_built_in_draft(draft));
    let draft = draft.map(look_up_draft).transpose()?;
    [Some(model), draft].iter().flatten().filter_map(|entry| entry.download(monitor).transpose()).collect()
}

fn look_up_target(text: &str) -> Result<Entry> {
    let entry = look_up(text)?;
    if entry.draft_only {
        refuse!("{text} is a draft and cannot run alone; give it to {DRAFT}, and its target to {MODEL}");
    }
    Ok(entry)
}
