//! Forests on a card, real or emulated, with each way of holding the weights. A request with several prompts starts them
//! all before its first pass, so they are sure to share their passes.

use std::io::{BufRead, BufReader};

use serde_json::{Value, json};

use crate::experts::models::qwen3moe;
use crate::harness::{Sandbox, TARGET, device, on_gpu};
use crate::placements::emulator::Emulator;

/// The choices that a new server gives for three prompts.
fn choices(sandbox: &Sandbox, model: &str, flags: &str) -> Option<Value> {
    let mut command = if on_gpu() { sandbox.command() } else { Emulator::get()?.command(sandbox, "8192") };
    let own = if on_gpu() { format!("--device {}", device()) } else { "--device cuda:0 --kernels hopper".to_owned() };
    let flags = format!("{own} --port 0 --ctx 256 --poison {flags}");
    let mut server = command.args(["serve", "-m", model]).args(flags.split(' ')).spawn().unwrap();
    let mut line = String::new();
    BufReader::new(server.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();

    let (prompts, max_tokens) = (["def f", "import os\nimport", "x"], if on_gpu() { 80 } else { 3 });
    let body = json!({ "prompt": prompts, "max_tokens": max_tokens, "ignore_eos": true, "logprobs": 2,
        "temperature": 0.8, "seed": 1, "presence_penalty": 1.0 });
    let client = ureq::Agent::config_builder().proxy(None).build().new_agent();
    let request = client.post(format!("{}/v1/completions", line.trim().trim_start_matches("listening on ")));
    let answer = request.content_type("application/json").send(body.to_string());
    let answer = answer.and_then(|mut answer| answer.body_mut().read_to_string());
    server.kill().unwrap();
    let log = server.wait_with_output().unwrap().stderr;
    let answer = answer.unwrap_or_else(|error| panic!("{error}: {}", String::from_utf8_lossy(&log)));
    let choices = serde_json::from_str::<Value>(&answer).unwrap()["choices"].take();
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
