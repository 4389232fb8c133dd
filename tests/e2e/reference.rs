//! Our tokens, log-probabilities and acceptance against those that transformers and DFlash's authors' code recorded.
//! tests/fixtures/README.md says where the records and the tolerances come from.

use std::collections::BTreeMap;
use std::process::Command;

use serde::Deserialize;
use serde_json::Value;

use crate::batch::{Line, run_batch};
use crate::dialects::buun;
use crate::harness::{DFLASH, Finish, Sandbox, TARGET, integers, logprobs, on_gpu, read_json, skip, variable};
use crate::patch::Patch;

/// A run may leave the reference only for a token that trails the reference's choice by less than this.
const NEAR_TIE: f64 = 0.15;
const STEP_TOLERANCE: f64 = 0.03;

/// The bound on the mean error of the chosen token's log-probability.
/// The CPU rounds activations to 8 bits, and the GPU to 16.
pub fn tolerance(on_cpu: f64) -> f64 {
    if on_gpu() { 0.002 } else { on_cpu }
}

/// A greedy run of the reference.
#[derive(Deserialize)]
pub struct Case {
    prompt: String,
    chat: bool,
    prompt_tokens: Vec<u64>,
    tokens: Vec<u64>,
    /// For each token, the best three.
    top: Vec<Vec<(u64, f64)>>,
    /// Absent if the reference ran on past stop tokens.
    finish_reason: Option<String>,
    text: Option<String>,
    #[serde(default)]
    drafts: BTreeMap<String, Drafted>,
    model: Option<String>,
    scaling: Option<Scaling>,
}

#[derive(Deserialize)]
struct Drafted {
    first_chain: Vec<u64>,
    /// By `chain` or `tree_N`.
    steps: BTreeMap<String, u64>,
}

#[derive(Deserialize)]
struct Scaling {
    rope_type: String,
    factor: f32,
    original_max_position_embeddings: Option<u32>,
}

impl Case {
    fn all(file: &str) -> Vec<Self> {
        Self::read(&format!("tests/fixtures/{file}"))
    }

    pub fn read(path: &str) -> Vec<Self> {
        serde_json::from_str(&read_json(path).to_string()).unwrap()
    }

    pub fn arguments(&self, extra: &[&str]) -> Line {
        // A run that should end by itself gets room to fail to.
        let limit = (self.tokens.len() + usize::from(self.finish_reason.as_deref() == Some("eos"))).to_string();
        let mut words = [&["--logprobs", "3", "-n", &limit], extra].concat();
        words.extend((!self.chat).then_some("--raw"));
        words.extend(self.finish_reason.is_none().then_some("--ignore-eos"));
        words.into_iter().chain(["--", &self.prompt]).map(String::from).collect()
    }

    /// The error of each log-probability, for as long as the run has the reference's context.
    fn errors(&self, run: &Value) -> Vec<f64> {
        let prompt = format!("{:.40}", format!("{:?}", self.prompt));
        assert_eq!(integers(&run["prompt_tokens"]), self.prompt_tokens, "{prompt}");
        let mut errors = Vec::new();
        for ((token, ours), theirs) in
            integers(&run["tokens"]).into_iter().zip(logprobs(&run["logprobs"])).zip(&self.top)
        {
            let expected = theirs.iter().find(|&&(id, logprob)| id == token && theirs[0].1 - logprob < NEAR_TIE);
            let Some((_, expected)) = expected else {
                panic!("{prompt}, token {}: {ours:?} for {theirs:?}", errors.len())
            };
            errors.push((ours[0].1 - expected).abs());
            if token != theirs[0].0 {
                return errors;
            }
        }
        assert!(self.followed_by(run), "{prompt}: {} tokens for {}", run["stats"]["generated"], self.tokens.len());
        assert_eq!(run["finish_reason"], self.finish_reason.as_deref().unwrap_or("length"), "{prompt}");
        if let Some(text) = &self.text {
            assert_eq!(run["text"], **text, "{prompt}");
        }
        errors
    }

    fn followed_by(&self, run: &Value) -> bool {
        integers(&run["tokens"]) == self.tokens
    }
}

/// Runs every case with each set of flags, all in one process.
fn run_all(sandbox: &Sandbox, mut command: Command, cases: &[Case], flags: &[&[&str]]) -> Vec<Vec<Value>> {
    let lines: Vec<Line> = flags.iter().flat_map(|flags| cases.iter().map(|case| case.arguments(flags))).collect();
    // The references' drafts had no lookup beside them.
    let runs = run_batch(sandbox, command.args(["--lookup", "off"]), &lines);
    runs.chunks(cases.len()).map(<[_]>::to_vec).collect()
}

pub fn expect_agreement(name: &str, cases: &[Case], runs: &[Value], tolerance: f64) {
    let errors: Vec<f64> = cases.iter().zip(runs).flat_map(|(case, run)| case.errors(run)).collect();
    let recorded: usize = cases.iter().map(|case| case.tokens.len()).sum();
    let mean = errors.iter().sum::<f64>() / errors.len() as f64;
    println!("{name}: mean error {mean:.5} over {} of {recorded} tokens", errors.len());
    assert!(errors.len() * 2 >= recorded, "{name}: near-ties left too few tokens to compare");
    assert!(mean < tolerance, "{name}: the mean error is {mean}, over {tolerance}");
}

/// Steps can be compared only where the tokens are the same.
fn expect_steps<'a>(draft: &str, mode: &str, runs: impl Iterator<Item = (&'a Case, &'a Value)>) {
    let (same, other): (Vec<_>, Vec<_>) = runs.partition(|(case, run)| case.followed_by(run));
    assert!(same.len() > other.len(), "{} runs left the reference", other.len());
    let tokens = same.iter().map(|(case, _)| case.tokens.len() - 1).sum::<usize>() as f64;
    let ours = tokens / same.iter().map(|(_, run)| run["stats"]["steps"].as_f64().unwrap()).sum::<f64>();
    let theirs = tokens / same.iter().map(|(case, _)| case.drafts[draft].steps[mode]).sum::<u64>() as f64;
    println!("{draft} {mode}: {ours:.3} tokens a step for {theirs:.3}, over {} prompts", same.len());
    assert!((ours / theirs - 1.0).abs() < STEP_TOLERANCE, "{draft} {mode}: {ours} tokens a step for {theirs}");
}

#[test]
fn the_tiny_target_agrees_with_transformers() {
    let (sandbox, cases) = (Sandbox::new(), Case::all("expected.json"));
    let runs = run_all(&sandbox, sandbox.run(TARGET, "none"), &cases, &[&[]]);
    expect_agreement("qwen35", &cases, &runs[0], tolerance(0.01));
}

#[test]
fn dflash_gains_as_many_tokens_a_step_as_its_reference() {
    let (sandbox, cases) = (Sandbox::new(), Case::all("expected.json"));
    let modes: [(&str, &[&str]); 5] = [
        ("chain", &["--chain", "--budget", "15"]),
        ("tree_15", &["--budget", "15"]),
        ("tree_22", &["--budget", "22"]),
        ("tree_31", &["--budget", "31"]),
        ("tree_63", &["--budget", "63"]),
    ];
    let mut command = sandbox.run(TARGET, DFLASH);
    command.args(["--budget", "63"]);
    for ((mode, _), runs) in modes.iter().zip(run_all(&sandbox, command, &cases, &modes.map(|(_, flags)| flags))) {
        expect_steps("dflash", mode, cases.iter().zip(&runs));
    }
}

#[test]
fn the_other_dialects_gain_as_many_tokens_a_step() {
    let Some(folder) = variable("DRAFTREE_TEST_TINY") else {
        return skip("DRAFTREE_TEST_TINY does not name a folder with the tiny DFlash draft in other dialects");
    };
    let (sandbox, cases, folder) = (Sandbox::new(), Case::all("expected.json"), std::path::Path::new(&folder));
    for draft in [folder.join("dflash-lucebox-q8_0.gguf"), folder.join("dflash"), buun().save(&sandbox, "buun.gguf")] {
        if !draft.exists() {
            skip(&format!("there is no {}", draft.display()));
            continue;
        }
        let mut command = sandbox.run(TARGET, draft);
        command.args(["--chain", "--budget", "15"]);
        expect_steps("dflash", "chain", cases.iter().zip(&run_all(&sandbox, command, &cases, &[&[]])[0]));
    }
}

/// The chain must match the reference's, and a tree of 31 must gain a tenth more.
fn expect_chain_and_a_better_tree(name: &str, draft: &str, length: &str) {
    let (sandbox, cases) = (Sandbox::new(), Case::all("expected.json"));
    let mut command = sandbox.run(TARGET, draft);
    command.args(["--budget", "31"]);
    let runs = run_all(&sandbox, command, &cases, &[&["--chain", "--budget", length], &[]]);
    expect_steps(name, "chain", cases.iter().zip(&runs[0]));
    let steps = |runs: &[Value]| runs.iter().map(|run| run["stats"]["steps"].as_f64().unwrap()).sum::<f64>();
    let gain = steps(&runs[0]) / steps(&runs[1]);
    println!("{name}: a tree of 31 gains {gain:.3} times the chain's tokens a step");
    assert!(gain >= 1.1, "{name}: {gain}");
}

#[test]
fn the_mtp_head_gains_as_much_as_its_reference_and_its_tree_more() {
    expect_chain_and_a_better_tree("mtp", "mtp", "4");
}

#[test]
fn dflash2_gains_as_much_as_its_reference_and_its_tree_more() {
    let Some(folder) = variable("DRAFTREE_TEST_TINY") else {
        return skip("DRAFTREE_TEST_TINY does not name a folder with the tiny DFlash2 draft");
    };
    for draft in ["dflash2-q8_0.gguf", "dflash2"].map(|name| format!("{folder}/{name}")) {
        if std::path::Path::new(&draft).exists() {
            expect_chain_and_a_better_tree("dflash2", &draft, "7");
        } else {
            skip(&format!("there is no {draft}"));
        }
    }
}

#[test]
fn a_sliding_draft_keeps_to_its_window() {
    const WINDOW: usize = 24;
    let (sandbox, cases) = (Sandbox::new(), Case::all("expected.json"));
    let draft = Patch::of(DFLASH)
        .set("dflash.attention.sliding_window", WINDOW as u32)
        .set("dflash.attention.sliding_window_pattern", [true, true, false])
        .save(&sandbox, "sliding.gguf");
    let mut command = sandbox.run(TARGET, draft);
    command.args(["--chain", "--budget", "15"]);
    let runs = run_all(&sandbox, command, &cases, &[&[]]).remove(0);

    for starts_inside in [true, false] {
        let side = cases.iter().zip(&runs).filter(|(case, _)| (case.prompt_tokens.len() < WINDOW) == starts_inside);
        expect_steps("dflash_sliding", "chain", side);
    }
    // The first step keeps the reference's right proposals, and one token more. The draft has near-ties of its own.
    let unlike = cases.iter().zip(&runs).filter(|(case, run)| {
        let (proposals, tokens) = (&case.drafts["dflash_sliding"].first_chain, integers(&run["tokens"]));
        let right = proposals.iter().zip(&tokens[1..]).take_while(|(proposal, token)| proposal == token).count();
        run["stats"]["step_tokens"][0] != (right + 1).min(tokens.len() - 1)
    });
    assert!(unlike.count() <= 1);
}

/// The file as it is, and then with each recorded scaling of RoPE.
fn expect_dense_agreement(model: &str) {
    let (sandbox, original) = (Sandbox::new(), format!("tests/fixtures/{model}.gguf"));
    let own = Case::all("dense.json").into_iter().filter(|case| case.model.as_deref() == Some(model));
    let (mut cases, scaled): (Vec<_>, Vec<_>) = own.partition(|case| case.scaling.is_none());
    let mut runs = run_all(&sandbox, sandbox.run(&original, "none"), &cases, &[&[]]).remove(0);
    for case in scaled {
        let (scaling, mut patch) = (case.scaling.as_ref().unwrap(), Patch::of(&original));
        patch.set(&format!("{model}.rope.scaling.type"), scaling.rope_type.as_str());
        patch.set(&format!("{model}.rope.scaling.factor"), scaling.factor);
        if let Some(trained) = scaling.original_max_position_embeddings {
            patch.set(&format!("{model}.rope.scaling.original_context_length"), trained);
        }
        let mut command = sandbox.run(patch.save(&sandbox, "scaled.gguf"), "none");
        runs.push(command.args(case.arguments(&["--json"])).finish().expect_code(0).document());
        cases.push(case);
    }
    expect_agreement(model, &cases, &runs, tolerance(0.03));
}

#[test]
fn qwen2_with_biases_and_a_tied_output_agrees_with_transformers() {
    expect_dense_agreement("qwen2");
}

#[test]
fn qwen3_with_wide_normed_heads_agrees_with_transformers() {
    expect_dense_agreement("qwen3");
}

#[test]
fn llama_with_permuted_heads_and_rope_factors_agrees_with_transformers() {
    expect_dense_agreement("llama");
}

#[test]
fn smollm2_agrees_with_transformers() {
    let Some(model) = variable("DRAFTREE_TEST_SMOLLM2") else {
        return skip("set DRAFTREE_TEST_SMOLLM2 to smollm2-135m, which downloads up to 270 MB, or to its GGUF file");
    };
    let (sandbox, cases) = (Sandbox::new(), Case::all("smollm2-135m.json"));
    let mut command = sandbox.run(model, "none");
    command.env_remove("HF_HUB_OFFLINE").envs(variable("HF_ENDPOINT").map(|endpoint| ("HF_ENDPOINT", endpoint)));
    expect_agreement("smollm2-135m", &cases, &run_all(&sandbox, command, &cases, &[&[]])[0], tolerance(0.03));
}
