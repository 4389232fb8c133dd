//! Where our files live, and what the environment says about going online.

use std::env;
use std::path::PathBuf;

use anyhow::{Context, Result};

/// The value of a variable without surrounding white space. An empty variable counts as unset.
pub fn env_text(name: &str) -> Option<String> {
    Some(env::var(name).ok()?.trim().to_owned()).filter(|value| !value.is_empty())
}

/// Whether a variable says yes, in any of the ways that Hugging Face's clients take.
pub fn env_flag(name: &str) -> bool {
    env_text(name).is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()))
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

/// The Hugging Face cache of models. It need not exist yet.
pub fn huggingface_cache() -> Result<PathBuf> {
    (env_path("HF_HUB_CACHE").or_else(|| env_path("HUGGINGFACE_HUB_CACHE")))
        .or_else(|| Some(huggingface_home()?.join("hub")))
        .context("there is no home directory to keep models in; set HF_HOME")
}

/// Our own configuration. It need not exist.
pub fn config() -> Option<PathBuf> {
    Some(base_directory("XDG_CONFIG_HOME", ".config")?.join("draftree"))
}

/// Whether the user has asked that nothing be downloaded.
pub fn offline() -> bool {
    env_flag("HF_HUB_OFFLINE")
}
