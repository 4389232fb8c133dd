//! `--budget auto` and `tune`. What `auto` chooses depends on timings, so these tests ask only for what holds on any
//! machine. Its choices for given costs are tested in simulation, in `src/budget/auto`.

mod auto;
mod file;
mod tune;

use std::fs;
use std::path::PathBuf;

use serde_json::Value;

use crate::harness::Sandbox;

fn tuning_files(sandbox: &Sandbox) -> Vec<PathBuf> {
    fs::read_dir(sandbox.path("cache/tuning")).into_iter().flatten().map(|entry| entry.unwrap().path()).collect()
}

/// The one tuning file, and what it holds.
#[track_caller]
fn tuning_file(sandbox: &Sandbox) -> (PathBuf, Value) {
    let [path] = tuning_files(sandbox).try_into().expect("there is not just one tuning file");
    let document = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    (path, document)
}
