//! Models across devices, and their memory.

mod automatic;
mod cards;
mod checkup;
mod doctor;
pub mod emulator;
mod failures;
mod first_run;
mod int8;
mod limits;
mod memory;
mod obeyed;
mod shapes;
mod streaming;

use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;

use crate::harness::{Sandbox, skip, variable};

/// Two layers, and so the quickest model to load, and to emulate.
const LLAMA: &str = "tests/fixtures/llama.gguf";

/// `draftree run` on the device under test, unless the flags name another.
fn command(sandbox: &Sandbox, [model, draft]: [&str; 2], flags: &str) -> Command {
    let mut command = sandbox.run(model, draft);
    command.args(flags.split_whitespace());
    command
}

/// The synthetic 27B target and its draft.
fn large_pair() -> Option<[String; 2]> {
    let Some(folder) = variable("DRAFTREE_TEST_27B").map(PathBuf::from) else {
        skip("DRAFTREE_TEST_27B does not name a folder with the synthetic 27B pair");
        return None;
    };
    Some(["q4_k_m", "dflash-q8_0"].map(|name| folder.join(format!("synthetic-27b-{name}.gguf")).display().to_string()))
}

/// One figure of each site's memory.
#[track_caller]
fn bytes(document: &Value, field: &str) -> Vec<u64> {
    document["memory"].as_array().unwrap().iter().map(|site| site[field].as_u64().unwrap()).collect()
}
