//! `bench`, `report` and `grade`. Tests of the public data take its folder from `DRAFTREE_TEST_DATA`.

mod code;
mod comparing;
mod maths;
mod merging;
mod parallel;
mod public;
mod remote;
mod reports;
mod resuming;
mod runs;
mod samples;
mod shards;
mod verdicts;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};

use crate::harness::{DFLASH, Sandbox, TARGET, device};

/// The flags for short answers from the tiny pair.
fn tiny_pair() -> Vec<String> {
    let [target, draft] = [TARGET, DFLASH].map(|path| std::path::absolute(path).unwrap().display().to_string());
    let flags = ["--device", &device(), "--threads", "1", "-n", "8", "--budget", "4", "-m", &target, "-d", &draft];
    flags.map(String::from).to_vec()
}

/// The binary in the sandbox's folder, with these words.
fn draftree(sandbox: &Sandbox, words: &str) -> Command {
    let mut command = sandbox.command();
    command.current_dir(sandbox.path("")).args(words.split_whitespace());
    command
}

fn bench(sandbox: &Sandbox, words: &str) -> Command {
    let mut command = draftree(sandbox, "bench");
    command.args(tiny_pair()).args(words.split_whitespace());
    command
}

fn lines(rows: impl IntoIterator<Item = Value>) -> String {
    rows.into_iter().map(|row| format!("{row}\n")).collect()
}

fn parse(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn rows(path: impl AsRef<Path>) -> Vec<Value> {
    parse(&fs::read_to_string(path).unwrap())
}

/// Nine rows: three prompts in three modes. The second prompt, `half`, is graded.
fn stored_rows() -> Vec<Value> {
    rows("tests/fixtures/released/0.1.0/results.jsonl")
}

/// Writes `p.jsonl`. Every other prompt has an answer.
fn prompts(sandbox: &Sandbox, count: usize) -> PathBuf {
    let row = |index| json!({"prompt": format!("def add_{index}(x):"), "answer": (index % 2 == 0).then_some(index)});
    sandbox.write("p.jsonl", lines((0..count).map(row)))
}

/// The tokens and the grade of each prompt, mode and sample, none of which may come twice.
fn answers(rows: &[Value]) -> BTreeMap<String, [Value; 2]> {
    let answer = |row: &Value| {
        (
            format!("{} {} {}", row["id"], row["mode"], row["sample"]),
            ["tokens", "correct"].map(|name| row[name].clone()),
        )
    };
    let answers: BTreeMap<_, _> = rows.iter().map(answer).collect();
    assert_eq!(answers.len(), rows.len());
    answers
}

#[track_caller]
fn assert_near(value: &Value, expected: f64) {
    assert!((value.as_f64().unwrap() / expected - 1.0).abs() < 1e-4, "{value} is not {expected}");
}

fn is_installed(program: &str) -> bool {
    let installed = Command::new(program).arg("--version").output().is_ok_and(|output| output.status.success());
    if !installed {
        crate::harness::skip(&format!("{program} is not installed"));
    }
    installed
}
