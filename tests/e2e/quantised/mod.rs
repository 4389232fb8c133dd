//! Targets in every tensor type, and in every layout.
//!
//! `DRAFTREE_TEST_REQUANTISED` names a folder that `scripts/fixtures/requantised.py` wrote, or some of its files.

mod layouts;

use std::fs;
use std::path::{Path, PathBuf};

use crate::batch::{CODE, SAMPLED, assert_same, count, expect_plain, line, run_batch};
use crate::harness::{DFLASH, Finish, Sandbox, TARGET, on_gpu, skip, variable};
use crate::patch::Patch;
use crate::reference::{Case, expect_agreement, tolerance};

const TYPES: &str = "Q4_0 Q4_1 Q5_0 Q5_1 Q2_K Q3_K IQ4_NL IQ4_XS IQ3_S IQ3_XXS IQ2_S IQ2_XS IQ2_XXS IQ1_S IQ1_M MXFP4";

/// The tiny target, with the matrices that llama-quantize made in each of the types.
fn mixed() -> Patch {
    let mut patch = Patch::of(TARGET);
    for requantised in Patch::of("tests/fixtures/mixed.gguf").tensors {
        patch.edit(&requantised.name.clone(), |tensor| *tensor = requantised);
    }
    patch
}

fn expect_types(sandbox: &Sandbox, model: &Path, types: &str) {
    let said = sandbox.run(model, "none").args(["-v", "-n", "1", "a"]).finish().expect_code(0).stderr;
    for kind in types.split(' ') {
        assert!(said.split_whitespace().any(|word| word == kind), "{} has no {kind}:\n{said}", model.display());
    }
}

fn expect_llama_cpps_results(sandbox: &Sandbox, model: &Path, records: &str) {
    let cases = Case::read(records);
    let lines: Vec<_> = cases.iter().map(|case| case.arguments(&[])).collect();
    expect_agreement(records, &cases, &run_batch(sandbox, &mut sandbox.run(model, "none"), &lines), tolerance(0.01));
}

/// The scripted runs take long paths through wide trees even where the type has ruined the model for its draft.
fn expect_plain_bits(sandbox: &Sandbox, model: &Path, draft: &str) {
    let command = || {
        let mut command = sandbox.run(model, draft);
        command.args(["--budget", "64", "-n", "24", "--ignore-eos"]);
        command
    };
    let ways = ["--chain --budget 7", "--budget 31 --script 6/12x2+", "--script 9/9x3+"];
    for runs in expect_plain(sandbox, command, &[line(CODE, ""), line(CODE, SAMPLED)], &ways) {
        assert!(runs.iter().all(|run| count(run, "drafted") > 0) && count(&runs[2], "accepted") >= 18);
    }
}

#[test]
fn a_mix_of_all_types_agrees_with_llama_cpp() {
    let sandbox = Sandbox::new();
    let model = mixed().save(&sandbox, "mixed.gguf");
    expect_types(&sandbox, &model, TYPES);
    expect_llama_cpps_results(&sandbox, &model, "tests/fixtures/mixed.json");
}

#[test]
fn a_mix_of_all_types_gives_plain_bits() {
    let sandbox = Sandbox::new();
    let model = mixed().save(&sandbox, "mixed.gguf");
    expect_plain_bits(&sandbox, &model, DFLASH);
    expect_plain_bits(&sandbox, &model, "mtp");
}

#[test]
fn a_mix_of_all_types_streams_with_the_bits_of_the_whole_model() {
    if !on_gpu() {
        return skip("only a card streams, and the emulator is slow to build the kernels for every type");
    }
    let (sandbox, lines) = (Sandbox::new(), [line(CODE, "-n 12 --logprobs 2 --ignore-eos")]);
    let model = mixed().save(&sandbox, "mixed.gguf");
    let run = |flags: &str| run_batch(&sandbox, sandbox.run(&model, DFLASH).args(flags.split(' ')), &lines).remove(0);
    let whole = run("--budget 64");
    for flags in ["--budget 64 --resident-weights 0", "--budget 64 --resident-weights 1MiB --no-pinning"] {
        let streamed = run(flags);
        assert!(streamed["memory"][0]["streamed_bytes"].as_u64() > Some(0));
        assert_same(&streamed, &whole, flags);
    }
}

#[test]
fn the_target_in_each_type_agrees_with_llama_cpp_and_gives_plain_bits() {
    let Some(folder) = variable("DRAFTREE_TEST_REQUANTISED").map(PathBuf::from) else {
        return skip("DRAFTREE_TEST_REQUANTISED does not name a folder that scripts/fixtures/requantised.py wrote");
    };
    let (sandbox, file) = (Sandbox::new(), |kind: &str| folder.join(format!("{kind}.gguf")));
    let (present, absent): (Vec<_>, Vec<_>) = TYPES.split(' ').partition(|kind| fs::exists(file(kind)).unwrap());
    assert!(!present.is_empty(), "{} holds no TYPE.gguf", folder.display());
    for kind in present {
        let model = file(kind);
        expect_types(&sandbox, &model, kind);
        expect_llama_cpps_results(&sandbox, &model, model.with_extension("json").to_str().unwrap());
        expect_plain_bits(&sandbox, &model, DFLASH);
    }
    if !absent.is_empty() {
        skip(&format!("the folder lacks {}", absent.join(", ")));
    }
}
