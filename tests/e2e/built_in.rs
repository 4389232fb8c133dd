//! The drafts that need no partner: the MTP head and n-gram lookup.

use std::path::Path;

use serde_json::Value;

use crate::batch::{CODE, count, counting, line, run_batch};
use crate::harness::{Finish, Outcome, Sandbox, TARGET, integers};
use crate::patch::{Patch, Tensor};

/// Only the choice of a draft is looked at, so these runs spare a GPU the cost of starting.
fn plan(sandbox: &Sandbox, model: &Path, flags: &[&str]) -> Outcome {
    sandbox.command().args(["run", "--device", "cpu", "--dry-run", "--json", "-m"]).arg(model).args(flags).finish()
}

fn without_head() -> Patch {
    let mut patch = Patch::of(TARGET);
    patch.tensors.retain(|tensor| !tensor.name.starts_with("blk.8."));
    patch
}

fn side_file() -> Patch {
    let mut patch = Patch::of(TARGET);
    patch.tensors.retain(|tensor| tensor.name.starts_with("blk.8.") || !tensor.name.starts_with("blk."));
    patch
}

#[test]
fn the_default_is_the_head_if_it_is_there_and_otherwise_lookup() {
    let sandbox = Sandbox::new();
    let expect = |model: &Path, flags, kind: &str, phrases| {
        let settings = &plan(&sandbox, model, flags).expect_code(0).expect_says(phrases).document()["settings"];
        assert_eq!([&settings["draft"], &settings["draft_kind"]], [kind; 2]);
        assert_eq!(settings["draft_device"].is_null(), kind == "ngram");
    };
    let (headless, mut broken) = (without_head().save(&sandbox, "headless.gguf"), Patch::of(TARGET));
    broken.take("blk.8.nextn.hnorm.weight");
    let broken = broken.save(&sandbox, "broken.gguf");
    expect(TARGET.as_ref(), &[], "mtp", &[]);
    expect(TARGET.as_ref(), &["-d", "ngram", "--draft-set", "a=b"], "ngram", &["--draft-set has no effect"]);
    expect("tests/fixtures/qwen2.gguf".as_ref(), &["--draft-device", "cpu"], "ngram", &["--draft-device has no"]);
    expect(&headless, &[], "ngram", &[]);
    expect(&broken, &[], "ngram", &["MTP head cannot be run", "hnorm"]);
    plan(&sandbox, &headless, &["-d", "mtp"]).expect_refusal(&["headless.gguf has no MTP head", "side file"]);
    plan(&sandbox, &broken, &["-d", "mtp"]).expect_refusal(&["hnorm.weight is missing"]);

    let side = side_file().save(&sandbox, "mtp-tiny.gguf");
    plan(&sandbox, &side, &[]).expect_refusal(&["only an MTP head", "--draft"]);
    let shallow = without_head().set("qwen35.nextn_predict_layers", 2_u32).save(&sandbox, "shallow.gguf");
    plan(&sandbox, &shallow, &["-d", side.to_str().unwrap()]).expect_refusal(&["another target", "blk.7."]);
}

#[test]
fn a_head_guesses_alike_from_a_side_file_with_its_own_matrices_and_after_another_prompt() {
    let sandbox = Sandbox::new();
    let first = line(CODE, "-n 48");
    let lines = [first.clone(), line(&counting(257), "-n 21 --ignore-eos --chain --budget 4"), first];
    let steps = |model: &Path, draft: &Path| -> Vec<Value> {
        let documents = run_batch(&sandbox, sandbox.run(model, draft).args(["--budget", "15"]), &lines);
        documents.into_iter().map(|mut document| document["stats"]["step_tokens"].take()).collect()
    };
    let expected = steps(TARGET.as_ref(), "mtp".as_ref());
    assert_eq!(expected[0], expected[2]);

    let mut side = side_file();
    for (copy, own) in [("token_embd.weight", "embed_tokens"), ("output.weight", "shared_head_head")] {
        let tensor = side.clone().take(copy);
        side.add(Tensor { name: format!("blk.8.nextn.{own}.weight"), ..tensor });
    }
    assert_eq!(steps(&without_head().save(&sandbox, "headless.gguf"), &side.save(&sandbox, "mtp-tiny.gguf")), expected);
}

#[test]
fn lookup_follows_a_text_that_repeats_and_does_not_complain_of_one_that_does_not() {
    let sandbox = Sandbox::new();
    let mut command = sandbox.run(TARGET, "ngram");
    let repeating = "import os\nimport sys\n".repeat(12);
    let document = command.args(line(&repeating, "-n 60 --budget 15 --chain --ignore-eos")).json();
    assert!(integers(&document["stats"]["step_tokens"]).contains(&16), "{document}");

    let outcome = sandbox.run(TARGET, "ngram").args(line(CODE, "-n 30 --temperature 50 --seed 1 --json")).finish();
    assert_eq!(count(&outcome.document(), "accepted"), 0);
    assert!(!outcome.stderr.contains("the draft"), "{}", outcome.stderr);
}
