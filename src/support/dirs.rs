//! Where our files live, and what the environment says about going online.

use std::env;
use std::path::PathBuf;

use anyhow::{Context, Result};

/// The value of a variable without surrounding white space. An empty variable counts as unset.
pub fn env_text(name: &str) -> Option<String> {
    Some(env::var(name).ok()?.trim().to_owned()).filter(|value| !value.is_empty())
}

/// The path in a variable. `~` is expanded, because service files and `.env` files do not do that.
pub fn env_path(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(|value| expand_home(value.into()))
}

/// Replaces a leading `~` with the home directory.
pub fn expand_home(path: PathBuf) -> PathBuf {
    match (path.strip_prefix("~"), env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => path,
    }
}

fn base_directory(variable: &str, under_home: &str) -> Option<PathBuf> {
    // The XDG specification has relative paths ignored.
    env_path(variable).filter(|path| path.is_absolute()).or_else(|| Some(env::home_dir()?.join(under_home)))
}

/// The user's directory for all caches.
pub fn user_cache() -> Option<PathBuf> {
    base_directory("XDG_CACHE_HOME", ".cache")
}

/// Our own cache. It need not exist yet.
pub fn cache() -> Result<PathBuf> {
    env_path("DRAFTREE_CACHE")
        .or_else(|| Some(user_cache()?.join("draftree")))
        .context("there is no home directory to keep a cache in; set DRAFTREE_CACHE")
}

/// The directory that all Hugging Face clients share.
pub fn huggingface_home() -> Option<PathBuf> {
    env_path("HF_HOME").or_else(|| Some(user_cache()?.join("huggingface")))
}

/// Our own configuration. It need not exist.
pub fn config() -> Option<PathBuf> {
    Some(base_directory("XDG_CONFIG_HOME", ".config")?.join("draftree"))
}

/// Whether the user has asked that nothing be downloaded.
pub fn offline() -> bool {
    env_text("HF_HUB_OFFLINE").is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()))
}
