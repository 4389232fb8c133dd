//! Many runs in one process, since starting one on a GPU takes longer than most runs, and the checks that all must pass.

use std::process::Command;

use serde_json::Value;

use crate::harness::{Finish, Sandbox, integers};

/// The words that one run adds to a command.
pub type Line = Vec<String>;

/// The tiny target goes on from here for over 96 tokens, with guesses both right and wrong.
pub const CODE: &str = "def test_empty_frame():\n    df = DataFrame(";
/// It ends this one by itself, with the 41st token.
pub const FIBONACCI: &str = "def fibonacci(n):";
pub const SAMPLED: &str = "--temperature 0.9 --top-k 40 --top-p 0.95 --min-p 0.01 --seed 5";

/// A raw prompt, and flags separated by spaces.
pub fn line(prompt: &str, flags: &str) -> Line {
    with(&vec![prompt.to_owned(), "--raw".to_owned()], flags)
}

pub fn with(line: &Line, flags: &str) -> Line {
    line.iter().cloned().chain(flags.split_whitespace().map(str::to_owned)).collect()
}

/// A prompt of exactly so many of the tiny target's tokens: one for each character.
pub fn counting(tokens: usize) -> String {
    "1, 2, 3, 4, 5, 6, 7, 8, 9, ".chars().cycle().take(tokens).collect()
}

pub fn add_batch<'a>(sandbox: &Sandbox, command: &'a mut Command, lines: &[Line]) -> &'a mut Command {
    let text: String = lines.iter().map(|line| serde_json::to_string(line).unwrap() + "\n").collect();
    command.args(["--json", "--poison", "--batch"]).arg(sandbox.write("batch.jsonl", text))
}

/// One document for each line, run on poisoned memory.
#[track_caller]
pub fn run_batch(sandbox: &Sandbox, command: &mut Command, lines: &[Line]) -> Vec<Value> {
    let outcome = add_batch(sandbox, command, lines).arg("-q").finish().expect_code(0);
    let documents: Vec<Value> = outcome.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!(documents.len(), lines.len());
    documents.iter().for_each(check_sums);
    documents
}

/// Runs each line in each of the `ways`, and once in another process with `--draft none`. They must agree bit for bit.
/// Returns each line's documents, in the order of the ways.
#[track_caller]
pub fn expect_plain(
    sandbox: &Sandbox,
    command: impl Fn() -> Command,
    lines: &[Line],
    ways: &[impl AsRef<str>],
) -> Vec<Vec<Value>> {
    let plain = run_batch(sandbox, command().args(["--logprobs", "4", "-d", "none"]), lines);
    let all: Vec<Line> = lines.iter().flat_map(|line| ways.iter().map(|way| with(line, way.as_ref()))).collect();
    let documents = run_batch(sandbox, command().args(["--logprobs", "4"]), &all);
    for (index, (document, line)) in documents.iter().zip(&all).enumerate() {
        assert_eq!(count(&plain[index / ways.len()], "drafted"), 0);
        assert_same(document, &plain[index / ways.len()], &format!("{:.300}", format!("{:?}", &line[1..])));
    }
    documents.chunks(ways.len()).map(<[Value]>::to_vec).collect()
}

/// JSON holds the shortest digits that give an f32 back, so equal digits are equal bits.
#[track_caller]
pub fn assert_same(document: &Value, plain: &Value, what: &str) {
    let length = |field: &str| plain[field].as_array().unwrap().len();
    assert_eq!(length("logprobs"), length("tokens"), "{what} lists no log-probabilities");
    for at in 0..length("tokens") {
        let prompt = length("prompt_tokens");
        assert_eq!(document["logprobs"][at], plain["logprobs"][at], "token {at} after a prompt of {prompt}, {what}");
    }
    for field in ["tokens", "text", "finish_reason", "prompt_tokens"] {
        assert_eq!(document[field], plain[field], "{field} of {what}");
    }
}

#[track_caller]
pub fn count(document: &Value, statistic: &str) -> u64 {
    document["stats"][statistic].as_u64().unwrap()
}

/// The sums that the documentation promises on every exit.
pub fn check_sums(document: &Value) {
    let stats = &document["stats"];
    let (tokens, nodes) = (integers(&stats["step_tokens"]), integers(&stats["step_nodes"]));
    let [generated, steps, accepted] = ["generated", "steps", "accepted"].map(|name| count(document, name));
    let later = generated.saturating_sub(1);
    assert_eq!(generated as usize, integers(&document["tokens"]).len());
    assert_eq!([tokens.len(), nodes.len()], [steps as usize; 2], "{stats}");
    assert_eq!([tokens.iter().sum::<u64>(), nodes.iter().sum()], [later, count(document, "drafted")], "{stats}");
    assert!(nodes.iter().all(|&nodes| nodes <= document["settings"]["max_nodes"].as_u64().unwrap()), "{stats}");
    // Each step ends with the target's own token, but the last may be cut before it.
    assert!((accepted + steps).checked_sub(later).is_some_and(|cut| cut <= 1), "{stats}");

    let close = |left: f64, right: &Value| (left - right.as_f64().unwrap()).abs() <= 1e-9 * left.max(1.0);
    let decode_ms: f64 = stats["phases_ms"].as_object().unwrap().values().map(|time| time.as_f64().unwrap()).sum();
    assert!(close(decode_ms, &stats["decode_ms"]), "{stats}");
    if steps == 0 {
        assert!(stats["tokens_per_step"].is_null() && stats["tokens_per_second"].is_null(), "{stats}");
    } else {
        assert!(close(later as f64 / steps as f64, &stats["tokens_per_step"]), "{stats}");
        assert!(close(1000.0 * later as f64 / decode_ms, &stats["tokens_per_second"]), "{stats}");
    }
}
