//! Forests on a card, real or emulated, with each way of holding the weights. A request with several prompts starts them
//! all before its first pass, so they are sure to share their passes.

use std::io::{BufRead, BufReader};

use serde_json::{Value, json};

use crate::experts::models::qwen3moe;
use crate::harness::{Sandbox, TARGET, device, on_gpu};
use crate::patch::Patch;
use crate::placements::emulator::Emulator;

/// What a new server answers to each request in turn, and its log.
fn answers(sandbox: &Sandbox, model: &str, flags: &str, bodies: &[Value]) -> Option<(Vec<Value>, String)> {
    let mut command = if on_gpu() { sandbox.command() } else { Emulator::get()?.command(sandbox, "8192") };
    let own = if on_gpu() { format!("--device {}", device()) } else { "--device cuda:0 --kernels hopper".to_owned() };
    let flags = format!("{own} --port 0 --poison {flags}");
    let mut server = command.args(["serve", "-m", model]).args(flags.split(' ')).spawn().unwrap();
    let mut line = String::new();
    BufReader::new(server.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();

    let client = ureq::Agent::config_builder().proxy(None).build().new_agent();
    let answers = Result::<Vec<_>, _>::from_iter(bodies.iter().map(|body| {
        let request = client.post(format!("{}/v1/completions", line.trim().trim_start_matches("listening on ")));
        request.content_type("application/json").send(body.to_string())?.body_mut().read_to_string()
    }));
    server.kill().unwrap();
    let log = String::from_utf8(server.wait_with_output().unwrap().stderr).unwrap();
    let answers = answers.unwrap_or_else(|error| panic!("{error}: {log}"));
    Some((answers.iter().map(|answer| serde_json::from_str(answer).unwrap()).collect(), log))
}

/// The choices that a new server gives for three prompts.
fn choices(sandbox: &Sandbox, model: &str, flags: &str) -> Option<Value> {
    let (prompts, max_tokens) = (["def f", "import os\nimport", "x"], if on_gpu() { 80 } else { 3 });
    let body = json!({ "prompt": prompts, "max_tokens": max_tokens, "ignore_eos": true, "logprobs": 2,
        "temperature": 0.8, "seed": 1, "presence_penalty": 1.0 });
    let choices = answers(sandbox, model, &format!("--ctx 256 {flags}"), &[body])?.0[0]["choices"].take();
    assert_eq!(choices[2]["logprobs"]["tokens"].as_array().unwrap().len(), max_tokens);
    Some(choices)
}

#[track_caller]
fn expect_plain_choices(sandbox: &Sandbox, model: &str, flags: &str) {
    let Some(plain) = choices(sandbox, model, "--parallel 1 -d none") else { return };
    assert_eq!(choices(sandbox, model, &format!("--parallel 3 {flags}")).unwrap(), plain);
}

#[test]
fn a_forest_over_streamed_weights_gives_the_plain_bits() {
    expect_plain_choices(&Sandbox::new(), TARGET, "-d mtp --budget 2 --resident-weights 1MiB");
}

#[test]
fn a_forest_over_a_small_cache_of_experts_gives_the_plain_bits() {
    let sandbox = Sandbox::new();
    let model = qwen3moe().save(&sandbox, "model.gguf");
    expect_plain_choices(&sandbox, model.to_str().unwrap(), "-d ngram --budget 2 --expert-cache 256KiB");
}

#[test]
fn short_and_long_prompts_share_neither_a_pass_nor_a_block_and_keep_their_cold_bits() {
    let sandbox = Sandbox::new();
    let tiny = Patch::of("tests/fixtures/qwen3.gguf").set("qwen3.context_length", 2048_u32).save(&sandbox, "long.gguf");
    let model = if on_gpu() { TARGET } else { tiny.to_str().unwrap() };
    let prompt = |length: usize| Vec::from_iter((0..length).map(|at| 40 + at * at % 47));
    let bodies = [&[220][..], &[540], &[250, 600, 230, 560]].map(|lengths| {
        let prompts = Vec::from_iter(lengths.iter().copied().map(prompt));
        json!({ "prompt": prompts, "max_tokens": 2, "ignore_eos": true, "logprobs": 2, "temperature": 0 })
    });
    let serve = |flags: &str| answers(&sandbox, model, &format!("--ctx 2048 -d none {flags}"), &bodies);
    let Some((warm, log)) = serve("--parallel 4") else { return };
    let (cold, _) = serve("--parallel 1 --cache-memory 0").unwrap();
    warm.iter().zip(&cold).for_each(|(warm, cold)| assert_eq!(warm["choices"], cold["choices"]));

    // Some kernels read all prompts alike.
    let has_one_matmul = ["portable kernels", "volta kernels"].iter().any(|kernels| log.contains(kernels));
    let cached = Vec::from_iter(warm.iter().map(|answer| &answer["usage"]["prompt_tokens_details"]["cached_tokens"]));
    assert_eq!(cached, [0, if has_one_matmul { 192 } else { 0 }, 2 * 192 + 2 * 512], "{log}");
    assert_eq!(log.contains("no longer short"), !has_one_matmul, "{log}");
}
