//! Mixtures of experts, and the other architectures whose test models are derived from the fixtures.

mod cache;
pub mod models;

use std::path::Path;

use self::models::{fuse, granitemoe, qwen3moe, qwen35moe, smollm3};
use crate::batch::{CODE, SAMPLED, assert_same, count, counting, expect_plain, line, run_batch};
use crate::harness::{DFLASH, Finish, Sandbox, variable};
use crate::patch::Patch;
use crate::reference::{Case, expect_agreement, tolerance};

#[test]
fn each_derived_architecture_agrees_with_llama_cpp() {
    let sandbox = Sandbox::new();
    let models = [("qwen35moe", qwen35moe(), 0.01), ("qwen3moe", qwen3moe(), 0.04), ("granitemoe", granitemoe(), 0.03)];
    for (name, model, bound) in models.into_iter().chain([("smollm3", smollm3(), 0.03)]) {
        if let Some(folder) = variable("DRAFTREE_TEST_DERIVED") {
            std::fs::write(Path::new(&folder).join(format!("{name}.gguf")), model.to_bytes()).unwrap();
            continue;
        }
        let cases = Case::read(&format!("tests/fixtures/derived/{name}.json"));
        let lines = Vec::from_iter(cases.iter().map(|case| case.arguments(&[])));
        let runs = run_batch(&sandbox, &mut sandbox.run(model.save(&sandbox, "model.gguf"), "none"), &lines);
        expect_agreement(name, &cases, &runs, tolerance(bound));
    }
}

#[test]
fn dflash_and_the_head_with_experts_guess_well_and_change_no_bit() {
    let sandbox = Sandbox::new();
    let model = qwen35moe().save(&sandbox, "model.gguf");
    let lines = [line(CODE, "-n 32"), line(&counting(270), &format!("-n 12 {SAMPLED}"))];
    for draft in [DFLASH, "mtp"] {
        let command = || {
            let mut command = sandbox.run(&model, draft);
            command.args(["--budget", "24"]);
            command
        };
        let runs = expect_plain(&sandbox, command, &lines, &["--budget 24", "--budget 3 --chain"]);
        assert!(count(&runs[0][0], "steps") < 24, "{draft}: {}", runs[0][0]["stats"]);
    }
}

#[test]
fn fused_tensors_split_files_and_placements_give_the_same_bits() {
    let (sandbox, lines) = (Sandbox::new(), [line(CODE, "-n 8 --logprobs 3")]);
    let run = |model: &Path, flags: &[&str]| run_batch(&sandbox, sandbox.run(model, "none").args(flags), &lines);
    let (mut model, device) = (qwen35moe(), crate::harness::device());
    let plain = run(&model.save(&sandbox, "model.gguf"), &[]).remove(0);
    (0..5).for_each(|layer| fuse(&mut model, layer));
    let parts = model.save_split(&sandbox);
    assert_same(&run(&parts[0], &[])[0], &plain, "fused and split");
    assert_same(
        &run(&parts[0], &["--device", &format!("{device},{device}"), "--split", "3,5"])[0],
        &plain,
        "two sites",
    );
}

#[test]
fn experts_that_do_not_match_the_header_are_refused() {
    let (sandbox, model) = (Sandbox::new(), qwen3moe());
    let refused = |spoil: fn(&mut Patch) -> &mut Patch, phrase| {
        let path = spoil(&mut model.clone()).save(&sandbox, "bad.gguf");
        sandbox.run(path, "none").args(["--raw", "a"]).finish().expect_refusal(&[phrase]);
    };
    refused(|it| it.set("qwen3moe.expert_used_count", 13_u32), "expert_used_count is 13");
    refused(|it| it.set("qwen3moe.expert_count", 11_u32), "blk.0.ffn_gate_exps.weight is 96 x 1920");
    refused(|it| it.set("qwen3moe.expert_count", 513_u32), "only 1 to 512");
    refused(|it| it.set("qwen3moe.expert_gating_func", 2_u32), "expert_gating_func");
    refused(|it| it.set("qwen3moe.expert_weights_norm", false), "expert_weights_norm");
    refused(|it| it.rename_architecture("qwen4exp"), "qwen4exp (Qwen4");
}
