//! The threads that share out work on the host, such as importing, uploading and compiling. The CPU back end has its own.

use std::error::Error;
use std::num::NonZero;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use anyhow::{Result, anyhow};

/// Zero stands for the cores that we may use.
static LIMIT: AtomicUsize = AtomicUsize::new(0);

pub fn set_limit(threads: Option<usize>) {
    LIMIT.store(threads.unwrap_or(0), Relaxed);
}

pub fn count() -> usize {
    NonZero::new(LIMIT.load(Relaxed)).or_else(|| std::thread::available_parallelism().ok()).map_or(1, NonZero::get)
}

/// Starts rayon's pool, which must come before any parallel iterator: left to itself, rayon takes every core, and
/// panics if it cannot start a thread. The pool is the process's, so one that a host program has started is kept.
pub fn start() -> Result<()> {
    static STARTED: OnceLock<Result<(), String>> = OnceLock::new();
    let build = || match rayon::ThreadPoolBuilder::new().num_threads(count()).build_global() {
        // The only error without a source is that the pool exists.
        Err(error) if error.source().is_some() => Err(format!("cannot start {} threads: {error}", count())),
        _ => Ok(()),
    };
    STARTED.get_or_init(build).clone().map_err(|message| anyhow!(message))
}
