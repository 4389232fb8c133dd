//! `doctor -m` passes a sound pair, and names what is wrong with a damaged one.

use std::path::Path;
use std::process::Command;

use rand::prelude::*;
use serde_json::Value;

use super::LLAMA;
use super::emulator::Emulator;
use crate::harness::{DFLASH, Finish, Sandbox, TARGET, device};
use crate::patch::Patch;

fn doctor(sandbox: &Sandbox, model: impl AsRef<Path>, draft: impl AsRef<Path>) -> Command {
    let mut command = sandbox.command();
    command.args(["doctor", "--device", &device(), "--budget", "15", "-m"]).arg(model.as_ref());
    command.arg("-d").arg(draft.as_ref());
    command
}

fn with_status<'a>(document: &'a Value, status: &str) -> Vec<&'a str> {
    let checks = document["checks"].as_array().unwrap().iter().filter(|check| check["status"] == status);
    checks.map(|check| check["name"].as_str().unwrap()).collect()
}

#[track_caller]
fn expect_failure(command: &mut Command, check: &str, phrases: &[&str]) -> Value {
    let outcome = command.arg("--json").finish().expect_code(1).expect_says(&[&format!("the {check} check failed")]);
    assert!(phrases.iter().all(|phrase| outcome.stdout.contains(phrase)), "{}", outcome.stdout);
    assert_eq!(outcome.document()["passed"], false);
    outcome.document()
}

#[test]
fn a_sound_pair_passes_every_check_and_is_timed() {
    let sandbox = Sandbox::new();
    let document = doctor(&sandbox, TARGET, DFLASH).json();
    assert_eq!(with_status(&document, "passed"), ["file", "kernels", "reference", "prediction", "exactness", "draft"]);
    for name in ["prefill_tokens_per_second", "plain_tokens_per_second", "tokens_per_second", "tokens_per_step"] {
        assert!(document[name].as_f64().unwrap() > 1.0, "{document}");
    }
    assert!(document["hardware"][0].as_str().unwrap().ends_with(" kernels"));
    sandbox.command().args(["doctor", "--markdown"]).finish().expect_refusal(&["--model"]);
    doctor(&sandbox, "absent.gguf", "none").finish().expect_refusal(&["absent.gguf"]);
}

#[test]
fn a_damaged_target_fails_with_its_likely_cause() {
    let sandbox = Sandbox::new();
    let examine = |patch: &Patch| doctor(&sandbox, patch.save(&sandbox, "damaged.gguf"), "none");
    expect_failure(
        &mut examine(Patch::of(TARGET).set("qwen35.rope.dimension_count", 128_u32)),
        "file",
        &["RoPE turns 128"],
    );
    let mut zeroed = Patch::of(TARGET);
    zeroed.edit("blk.5.ffn_down.weight", |tensor| tensor.bytes.fill(0));
    expect_failure(&mut examine(&zeroed), "file", &["blk.5.ffn_down.weight is all zeros", "download"]);

    // Another model's tokenizer has much the same words, under other numbers.
    let mut foreign = Patch::of(TARGET);
    let mut tokens = foreign.strings("tokenizer.ggml.tokens");
    tokens[256..4000].shuffle(&mut StdRng::seed_from_u64(1));
    foreign.set("tokenizer.ggml.tokens", Vec::from_iter(tokens.iter().map(String::as_str)));
    let document = expect_failure(&mut examine(&foreign), "prediction", &["tokenizer"]);
    assert_eq!(with_status(&document, "failed"), ["prediction"]);
}

#[test]
fn a_draft_for_another_target_fails_and_the_markdown_holds_no_path() {
    let sandbox = Sandbox::new();
    // This draft fits in every dimension, but reads a stream that its target does not have.
    let mut foreign = Patch::of(DFLASH);
    foreign.edit("fc.weight", |tensor| {
        let row_bytes = tensor.row_bytes();
        tensor.bytes.rotate_left(row_bytes);
    });
    let document =
        expect_failure(&mut doctor(&sandbox, TARGET, foreign.save(&sandbox, "d.gguf")), "draft", &["another target"]);
    assert_eq!(with_status(&document, "failed"), ["draft"]);

    let [model, draft] =
        [TARGET, LLAMA].map(|file| sandbox.write(&format!("my models/{file}"), std::fs::read(file).unwrap()));
    let markdown = doctor(&sandbox, model, draft).arg("--markdown").finish().expect_code(1).stdout;
    for phrase in ["model: target-q4\\_k\\_m.gguf (qwen35", "| draft | FAILED | llama.gguf", "| prediction | ok |"] {
        assert!(markdown.contains(phrase), "no {phrase:?} in:\n{markdown}");
    }
    assert!(["draftree-test", "my models", "fixtures"].iter().all(|part| !markdown.contains(part)), "{markdown}");
}

/// The model's weights are random and predict nothing, but the built-in text is too long for it.
fn on_emulated_card(sandbox: &Sandbox, draft: &str, flags: &str) -> Option<Command> {
    let mut command = Emulator::get()?.command(sandbox, "8192");
    command.args(["doctor", "-m", LLAMA, "-d", draft]).args(flags.split_whitespace());
    Some(command)
}

#[test]
fn a_card_that_fell_back_from_a_broken_kernel_fails() {
    let sandbox = Sandbox::new();
    let Some(mut command) = on_emulated_card(&sandbox, "none", "--break-kernels results") else { return };
    let document = expect_failure(&mut command, "kernels", &["portable kernels"]);
    assert_eq!(
        [with_status(&document, "failed"), with_status(&document, "passed")],
        [vec!["kernels"], vec!["file", "reference"]]
    );
}

#[test]
#[ignore = "it takes minutes on the emulator"]
fn a_sound_card_passes_and_a_broken_kernel_that_is_forced_fails() {
    let sandbox = Sandbox::new();
    let Some(mut sound) = on_emulated_card(&sandbox, LLAMA, "--budget 15") else { return };
    assert_eq!(with_status(&sound.json(), "passed"), ["file", "kernels", "reference", "exactness", "draft"]);
    let forced = sound.args(["--kernels", "hopper", "--break-kernels", "results"]).finish().expect_code(1);
    assert!(with_status(&forced.expect_says(&["a kernel gives wrong"]).document(), "failed").contains(&"exactness"));
}
