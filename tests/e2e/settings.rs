//! Every flag is obeyed, refused, or said to have no effect; and so is every pair of models.

use serde_json::json;

use crate::batch::{CODE, FIBONACCI, assert_same, count, line};
use crate::harness::{DFLASH, Finish, Sandbox, TARGET, device, on_gpu, skip};
use crate::patch::{Patch, Tensor};

#[test]
fn numbers_out_of_range_and_contradictions_are_refused_in_text_and_in_json() {
    let cases: &[(&str, &[&str])] = &[
        ("--system hello", &["--raw", "--system"]),
        ("--think", &["--raw", "--think"]),
        ("-v -q", &["--verbose", "--quiet"]),
        ("-d none --chain", &["--chain", "--draft none"]),
        ("--budget 0 --chain", &["--chain", "--budget 0"]),
        ("--budget 256", &["0 to 255"]),
        ("--budget -1", &["0 to 255"]),
        ("-n 0", &["--max-tokens"]),
        ("--ctx 40000", &["40000", "32768"]),
        ("--temperature -1", &["--temperature"]),
        ("--temperature nan", &["--temperature"]),
        ("--temperature 1 --top-p 0", &["--top-p"]),
        ("--top-p 1.5", &["--top-p"]),
        ("--min-p 2", &["--min-p"]),
        ("--top-k -3", &["--top-k"]),
        ("--logprobs 257", &["--logprobs", "256"]),
        ("--stop=", &["--stop"]),
        ("--threads 0", &["--threads"]),
        ("--threads 1025", &["--threads", "1024"]),
        ("--prefill-rows 300", &["--prefill-rows", "power of two from 256"]),
        ("--prefill-rows 0", &["--prefill-rows"]),
        ("--prefill-rows 64", &["--prefill-rows"]),
        ("--prefill-rows 32768", &["--prefill-rows"]),
        ("--kv-type q5_1", &["f16", "q8_0", "q4_0"]),
        ("--max-memory lots", &["7.5GiB"]),
        ("--device tpu", &["cuda:N"]),
        ("--device auto,cpu", &["auto by itself"]),
        ("--device cuda:99", &["cuda:99"]),
        ("--draft-device cuda:99", &["cuda:99"]),
        ("--device cpu --split 4,4", &["--split 4,4", "--device lists 1"]),
        (&format!("--device {0},{0} --split 3,3", device()), &["6 layers", "has 8"]),
        ("--device cpu,cpu --split 0,8", &["no layers"]),
        ("--draft-set block_size", &["KEY=VALUE"]),
        ("--draft-set block_size=many", &["block_size=many", "whole number"]),
        ("--draft-set block_size=300", &["block_size is 300", "256"]),
        ("--draft-set rope.base=1e7", &["rope.base", "rope.freq_base"]),
    ];
    let sandbox = Sandbox::new();
    for (flags, phrases) in cases {
        let outcome =
            sandbox.run(TARGET, DFLASH).args(line(CODE, flags)).arg("--json").finish().expect_refusal(phrases);
        let document = outcome.document();
        assert_eq!(document.as_object().unwrap().len(), 1);
        assert!(phrases.iter().all(|phrase| document["error"].as_str().unwrap().contains(phrase)), "{document}");
    }
}

#[test]
fn flags_without_effect_get_a_notice_and_others_do_not() {
    let sandbox = Sandbox::new();
    let run =
        |flags| sandbox.run(TARGET, DFLASH).args(line(CODE, flags)).args(["-n", "4", "-q"]).finish().expect_code(0);
    let idle = run(
        "--top-k 3 --top-p 0.5 --min-p 0.1 --seed 1 --logprobs 2 -d none --budget 4 --draft-set a=b --draft-device cpu",
    );
    for flag in ["--top-k", "--top-p", "--min-p", "--seed", "--logprobs", "--budget", "--draft-set", "--draft-device"] {
        assert!(idle.stderr.contains(&format!("note: {flag} has no effect")), "{flag}: {}", idle.stderr);
    }
    run("--budget 0").expect_says(&["the draft is not loaded"]);
    if !on_gpu() {
        run("--max-memory 1GiB").expect_says(&["has no effect"]);
    }
    let heeded = run("--temperature 1 --top-k 3 --seed 1 --budget 4").stderr;
    assert!(!heeded.contains("no effect") && !heeded.contains("tokens/s"), "{heeded}");
}

#[test]
fn only_a_model_and_a_draft_are_needed() {
    let sandbox = Sandbox::new();
    let outcome = sandbox.run(TARGET, DFLASH).args(line(FIBONACCI, "--json")).finish().expect_code(0);
    let document = outcome.document();
    assert!(count(&document, "accepted") > 0);
    for (name, value) in
        [("draft_kind", json!("dflash")), ("budget", json!("auto")), ("split", json!([8])), ("ctx", json!(2064))]
    {
        assert_eq!(document["settings"][name], value);
    }
    assert_eq!(document["settings"]["draft_device"], device());
    let said = outcome.expect_says(&["tokens/s", "tokens per step", "(eos)"]).stderr;
    assert_eq!(said.lines().filter(|line| !line.starts_with("note: ")).count(), 3, "{said}");
}

#[test]
fn with_no_gpu_auto_says_so_and_a_named_card_is_refused() {
    let sandbox = Sandbox::new();
    let run = |name| {
        sandbox
            .command()
            .env("CUDA_VISIBLE_DEVICES", "")
            .args(["run", "-m", TARGET, "-n2", "--json", "hi", "--device", name])
            .finish()
    };
    let document = run("auto").expect_code(0).expect_says(&["using the CPU: "]).document();
    assert_eq!(document["settings"]["device"], json!(["cpu"]));
    run("cuda:0").expect_refusal(&["cuda:0 cannot be used: "]);
}

#[test]
fn verbose_shows_shapes_logits_and_phases() {
    let sandbox = Sandbox::new();
    sandbox.run(TARGET, DFLASH).args(line(FIBONACCI, "-v")).finish().expect_code(0).expect_says(&[
        "qwen35, 8 layers (6 delta-net with 6/2 heads; 2 attention with 4/2 heads of 256), width 256, vocabulary 4096",
        "dflash, 3 layers (3 attention with 4/2 heads of 128), width 256, blocks of 16, taps after layers [1, 3, 5]",
        "first logits: -",
        "\ndraft  ",
        "\nverify  ",
        "\ncommit  ",
    ]);
}

#[test]
fn a_dry_run_plans_what_a_real_one_takes() {
    let (sandbox, one) = (Sandbox::new(), device());
    let command = |flags: &str| {
        let mut command = sandbox.run(TARGET, DFLASH);
        command.args(line(CODE, flags)).args(["-n", "5", "--device", &format!("{one},{one}")]);
        command
    };
    let (dry, real) = (command("--dry-run").json(), command("").json());
    assert_eq!(dry.as_object().unwrap().keys().collect::<Vec<_>>(), ["prompt_tokens", "settings", "memory"]);
    assert_eq!(dry["settings"], real["settings"]);
    for site in 0..2 {
        assert_eq!(dry["memory"][site]["planned_bytes"], real["memory"][site]["peak_bytes"]);
    }
    let text = sandbox.run(TARGET, DFLASH).arg("--dry-run").finish().expect_code(0).stdout;
    assert!(text.contains("draft_kind") && text.contains("weights"), "{text}");
}

#[test]
fn a_pair_that_cannot_fit_is_refused_with_what_would() {
    let cap = if on_gpu() { "--max-memory" } else { "--host-memory" };
    let sandbox = Sandbox::new();
    let plan = |flags: &str| sandbox.run(TARGET, DFLASH).args(line(CODE, flags)).args(["--dry-run", "--json"]).finish();
    let bytes = |flags| plan(flags).expect_code(0).document()["memory"][0]["planned_bytes"].as_u64().unwrap();
    // These are the least that fit, as a GPU that is short of room takes smaller passes.
    let (small, plain) = (bytes("--ctx 5000 --prefill-rows 256"), bytes("--ctx 5000 -d none --prefill-rows 256"));

    let outcome = plan(&format!("--ctx 30000 {cap} {small}"));
    let message = outcome.expect_refusal(&["needs", "caches", "would fit with --ctx "]).stderr;
    let advised: String = message.split("--ctx ").nth(1).unwrap().chars().take_while(char::is_ascii_digit).collect();
    assert!(advised.parse::<u64>().unwrap() >= 5000, "{message}");
    plan(&format!("--ctx {advised} {cap} {small}")).expect_code(0);
    plan(&format!("--ctx 5000 {cap} {plain}")).expect_refusal(&["--draft none"]);
    plan(&format!("{cap} 1MiB")).expect_refusal(&["1.00 MiB", "smaller file"]);

    if !on_gpu() {
        return skip("only a GPU spills layers to the CPU");
    }
    let spilled = plan(&format!("--ctx 5000 -d none --device {},cpu --max-memory {}", device(), plain * 2 / 3));
    assert!(spilled.expect_code(0).expect_says(&["--split"]).document()["settings"]["split"][1].as_u64() > Some(1));
}

#[test]
fn a_wrong_pair_is_refused_with_both_values() {
    let sandbox = Sandbox::new();
    let refused = |draft: &mut Patch, phrases: &[&str]| {
        sandbox.run(TARGET, draft.save(&sandbox, "draft.gguf")).arg("hi").finish().expect_refusal(phrases);
    };
    refused(Patch::of(DFLASH).set("dflash.embedding_length", 512_u32), &["draft.gguf", "512", "256"]);
    refused(Patch::of(DFLASH).set("dflash.target_layers", [2, 4, 9]), &["layer 9", "1 to 8"]);
    refused(Patch::of(DFLASH).set("dflash.target_layers", [2, 4]), &["fc.weight", "768", "512"]);
    refused(Patch::of(DFLASH).set("tokenizer.ggml.mask_token_id", 248_070_u32), &["248070", "4095"]);
    refused(Patch::of(DFLASH).set("general.architecture", "dflash-next"), &["dflash-next", "dialect"]);
    refused(Patch::of(DFLASH).add(Tensor::f32("markov_w1.weight", &[4], &[0.0; 4])), &["markov_w1.weight", "4096"]);
    for file in [DFLASH, TARGET] {
        let mut tokens = Patch::of(file).strings("tokenizer.ggml.tokens");
        tokens.swap(0, 1);
        let tokens: Vec<&str> = tokens.iter().map(String::as_str).collect();
        refused(Patch::of(file).set("tokenizer.ggml.tokens", tokens), &["vocabulary", "token 0", "\"!\""]);
    }
    sandbox.run(DFLASH, TARGET).arg("hi").finish().expect_refusal(&["dflash", "qwen35", "swap"]);
    sandbox.run(DFLASH, "none").arg("hi").finish().expect_refusal(&["cannot run by itself"]);
}

#[test]
fn a_draft_that_accepts_almost_nothing_earns_a_warning_and_draft_set_mends_it() {
    let sandbox = Sandbox::new();
    let mut patch = Patch::of(DFLASH);
    let negate = |norm: &mut Tensor| norm.bytes.iter_mut().skip(3).step_by(4).for_each(|sign| *sign ^= 0x80);
    let useless = patch.clone().edit("output_norm.weight", negate).save(&sandbox, "useless.gguf");
    let arguments = line(CODE, "-n 48 --budget 7 --json");
    sandbox.run(TARGET, useless).args(&arguments).finish().expect_code(0).expect_says(&["accepted almost nothing"]);

    let wrong =
        patch.set("dflash.target_layers", [6, 2, 4]).set("dflash.rope.freq_base", 50_f32).save(&sandbox, "wrong.gguf");
    let steps = |draft, set: &[&str]| {
        sandbox.run(TARGET, draft).args(&arguments).args(set).json()["stats"]["step_tokens"].clone()
    };
    let good = steps(DFLASH.into(), &[]);
    assert_ne!(steps(wrong.clone(), &[]), good);
    assert_eq!(steps(wrong, &["--draft-set", "target_layers=2,4,6", "--draft-set", "dflash.rope.freq_base=1e6"]), good);
}

#[test]
fn a_model_that_cannot_be_run_is_refused_by_name() {
    let sandbox = Sandbox::new();
    let tiny = Patch::of(TARGET);
    let refused = |model: &mut Patch, phrases: &[&str]| {
        sandbox.run(model.save(&sandbox, "model.gguf"), "none").arg("hi").finish().expect_refusal(phrases);
    };
    for (architecture, cause) in [("qwen4exp", "Qwen4"), ("clip", "vision tower"), ("mamba", "not supported")] {
        refused(tiny.clone().set("general.architecture", architecture), &["model.gguf", cause]);
    }
    refused(tiny.clone().set("qwen35.rope.scaling.type", "longrope"), &["longrope"]);
    refused(tiny.clone().set("qwen35.attention.indexer.top_k", 4_u32), &["sparse attention"]);
    refused(tiny.clone().add(Tensor::f32("blk.0.ffn_up.scale", &[1], &[1.0])), &["NVFP4"]);
    refused(tiny.clone().set("qwen35.attention.head_count_kv", 3_u32), &["4 query heads", "3 key heads"]);
    let sizes =
        ["block_count", "embedding_length", "feed_forward_length", "attention.head_count", "attention.key_length"];
    for key in
        sizes.into_iter().chain(["rope.dimension_count", "ssm.time_step_rank", "ssm.group_count", "ssm.state_size"])
    {
        for value in [0, u64::MAX] {
            refused(tiny.clone().set(&format!("qwen35.{key}"), value), &[&format!("{key} is {value}")]);
        }
    }
}

#[test]
fn fused_tensors_and_ollamas_spellings_give_the_same_bits() {
    let sandbox = Sandbox::new();
    let mut patch = Patch::of(TARGET);
    let mut fuse = |layer: usize, fused: &str, parts: [&str; 2]| {
        let [mut whole, rest] = parts.map(|part| patch.take(&format!("blk.{layer}.{part}.weight")));
        assert_eq!(whole.kind, rest.kind);
        whole.shape[1] += rest.shape[1];
        whole.bytes.extend(rest.bytes);
        patch.add(Tensor { name: format!("blk.{layer}.{fused}.weight"), ..whole });
    };
    fuse(1, "attn_qkv_gate", ["attn_qkv", "attn_gate"]);
    fuse(2, "ssm_beta_alpha", ["ssm_beta", "ssm_alpha"]);
    patch.edit("blk.0.ssm_dt.bias", |bias| bias.name = "blk.0.ssm_dt".to_owned());
    patch.set("qwen35.attention.head_count_kv", [0, 0, 0, 2, 0, 0, 0, 2, 2]).set("qwen35.ssm.v_head_reordered", true);
    patch
        .add(Tensor::f32("v.patch_embd.weight", &[4], &[0.0; 4]))
        .tensors
        .retain(|tensor| !tensor.name.starts_with("blk.8."));
    let run = |model| sandbox.run(model, "none").args(line(CODE, "-n 12 --logprobs 4")).json();
    assert_same(&run(patch.save(&sandbox, "fused.gguf")), &run(TARGET.into()), "the fused file");
}
