//! DSpark, and the checkpoints of speculators, SpecForge and DeepSpec, against what speculators' own code computes.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::batch::{CODE, SAMPLED, count, counting, expect_plain, line, run_batch};
use crate::dialects::{save_checkpoint, token_ids, widened};
use crate::harness::{Finish, Sandbox, TARGET, integers, read_json};
use crate::hub_server::Hub;
use crate::patch::{Patch, Tensor};
use crate::steps::{Server, steps_of};

/// This file also holds a small output matrix and its `d2t`, which only one variant uses.
const FIXTURE: &str = "tests/fixtures/dspark-q8_0.gguf";
/// The target rounds its activations to 8 bits and the reference does not, which moves a probability by about 0.01.
const TOLERANCE: f64 = 0.04;

fn reference(variant: &str) -> Value {
    let records = read_json("tests/fixtures/dspark.json");
    records.as_array().unwrap().iter().find(|record| record["variant"] == variant).unwrap().clone()
}

/// The draft as llama.cpp's converter first wrote DSpark, with no key for its alignment.
fn gguf(variant: &str) -> Patch {
    let mut draft = Patch::of(FIXTURE);
    if variant == "d2t" {
        let tokens = tokens_of_output();
        return draft
            .edit("markov_w2.weight", |matrix| {
                let rows = Vec::from_iter(matrix.bytes.chunks(matrix.row_bytes()));
                matrix.bytes = tokens.iter().flat_map(|&token| rows[token as usize]).copied().collect();
                matrix.shape[1] = tokens.len() as u64;
            })
            .clone();
    }
    let is_left_out =
        |name: &str| matches!(name, "d2t" | "output.weight") || variant == "no_head" && name.starts_with("markov");
    draft.tensors.retain(|tensor| !is_left_out(&tensor.name));
    draft
}

fn tokens_of_output() -> Vec<i64> {
    Patch::of(FIXTURE).take("d2t").bytes.as_chunks().0.iter().map(|&id| i64::from_le_bytes(id)).collect()
}

fn merged(mut object: Value, more: Value) -> Value {
    object.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    object
}

/// DeepSpec adds its keys to the configuration of the layers.
fn deepspec(variant: &str) -> Value {
    let own = json!({
        "architectures": ["Qwen3DSparkModel"], "block_size": 7, "mask_token_id": 4067, "target_layer_ids": [1, 3, 5],
        "markov_rank": if variant == "no_head" { 0 } else { 32 }, "markov_head_type": "vanilla",
    });
    merged(reference(variant)["config"]["transformer_layer_config"].take(), own)
}

fn specforge(variant: &str) -> Value {
    let nested = json!({
        "projector_type": "dspark", "mask_token_id": 4067, "target_layer_ids": [1, 3, 5],
        "markov_rank": 32, "markov_head_type": "vanilla",
    });
    let own = json!({"architectures": ["DSparkDraftModel"], "block_size": 7, "dflash_config": nested});
    merged(reference(variant)["config"]["transformer_layer_config"].take(), own)
}

fn speculators(variant: &str) -> Value {
    reference(variant)["config"].take()
}

/// A checkpoint also holds what the draft can do without. The copies of the target's matrices are zeros, so that using
/// them would show.
fn checkpoint(sandbox: &Sandbox, variant: &str, config: &Value) -> PathBuf {
    let mut draft = gguf(variant);
    let copy = |name| Tensor::f32(name, &[256, 4096], &vec![0.0; 256 * 4096]);
    draft.add(copy("embed_tokens.weight"));
    draft.add(Tensor::f32("confidence_head.proj.weight", &[288, 1], &[0.0; 288]));
    draft.add(Tensor::f32("confidence_head.proj.bias", &[1], &[0.0]));
    if variant == "d2t" {
        draft.edit("d2t", |map| *map = token_ids((0..).zip(tokens_of_output()).map(|(row, token)| token - row)));
    } else {
        draft.add(copy("output.weight"));
    }
    save_checkpoint(sandbox, &draft.tensors, config)
}

/// Compares the first tree of each prompt with the reference's likeliest chain, and with the two runners-up at each depth.
#[track_caller]
fn expect_scores(sandbox: &Sandbox, draft: &Path, variant: &str) {
    let (server, runs) =
        (Server::start(sandbox, draft, "--budget 255 --lookup off"), read_json("tests/fixtures/expected.json"));
    let mut compared = 0;
    for (run, chain) in runs.as_array().unwrap().iter().zip(reference(variant)["first_chains"].as_array().unwrap()) {
        let chunks = server.stream(run["prompt"].as_str().unwrap(), 2, json!({"steps": true}));
        let nodes = steps_of(&chunks)[0]["nodes"].as_array().unwrap();
        let (mut parent, reach) = (Some(0), |node: usize| nodes[node]["probability"].as_f64().unwrap());
        for (depth, best) in chain.as_array().unwrap().iter().enumerate() {
            let Some(above) = parent else { break };
            let child =
                |guess: &Value| nodes.iter().position(|node| node["parent"] == above && node["token"] == guess[0]);
            for guess in best.as_array().unwrap() {
                let (expected, what) = (guess[1].as_f64().unwrap(), format!("{variant}: {guess} at depth {depth}"));
                match child(guess) {
                    Some(node) => {
                        let ours = reach(node) / reach(above);
                        assert!((ours - expected).abs() < TOLERANCE, "{what} has {ours}");
                        compared += 1;
                    }
                    None => assert!(reach(above) * expected < 2.0 * reach(255), "{what} is not in the tree"),
                }
            }
            parent = child(&best[0]);
        }
    }
    assert!(compared >= 20, "{variant}: only {compared} scores were compared");
}

#[test]
fn every_trainers_layout_gives_the_scores_of_the_reference() {
    let sandbox = Sandbox::new();
    let as_dflash = |change: fn(&mut Value)| {
        let mut config = speculators("as_dflash");
        change(&mut config);
        config
    };
    for (variant, config) in [
        ("dspark", speculators("dspark")),
        ("dspark", specforge("dspark")),
        ("dspark", deepspec("dspark")),
        ("no_head", deepspec("no_head")),
        ("no_head", merged(speculators("no_head"), json!({"architectures": ["DFlashDraftModel"]}))),
        ("as_dflash", as_dflash(|config| config["architectures"] = json!(["DSparkSpeculator"]))),
        ("as_dflash", as_dflash(|config| config["sample_from_anchor"] = Value::Null)),
        ("d2t", speculators("d2t")),
        ("sliding", speculators("sliding")),
        ("sliding", specforge("sliding")),
        ("sliding_non_causal", speculators("sliding_non_causal")),
        ("sliding_non_causal", deepspec("sliding")),
    ] {
        expect_scores(&sandbox, &checkpoint(&sandbox, variant, &config), variant);
    }
}

#[test]
fn a_gguf_file_obeys_its_alignment_and_without_one_goes_by_its_head() {
    let sandbox = Sandbox::new();
    for (variant, from_anchor) in [("dspark", None), ("d2t", None), ("as_dflash", Some(false)), ("no_head", Some(true))]
    {
        let mut draft = gguf(variant);
        if let Some(from_anchor) = from_anchor {
            draft.set("dflash.sample_from_anchor", from_anchor).set("dflash.has_confidence_head", true);
            draft.add(Tensor::f32("conf_proj.weight", &[288, 1], &[0.0; 288]));
        }
        expect_scores(&sandbox, &draft.save(&sandbox, &format!("{variant}.gguf")), variant);
    }
}

#[test]
fn dspark_has_the_references_steps_as_a_chain_and_fewer_as_a_tree() {
    let (sandbox, runs) = (Sandbox::new(), read_json("tests/fixtures/expected.json"));
    let draft = gguf("dspark").save(&sandbox, "dspark.gguf");
    let runs = runs.as_array().unwrap().iter().zip(integers(&reference("dspark")["chain_steps"]));
    let runs = Vec::from_iter(runs.filter(|(run, _)| run["chat"] == false));
    let ways = ["--chain --budget 7", "--budget 31"];
    let lines =
        Vec::from_iter(runs.iter().flat_map(|(run, _)| ways.map(|way| line(run["prompt"].as_str().unwrap(), way))));
    let mut command = sandbox.run(TARGET, draft);
    let documents = run_batch(&sandbox, command.args(["-n", "96", "--budget", "31", "--lookup", "off"]), &lines);
    // Where the target's own rounding has left the reference's text, the steps cannot be compared.
    let same = Vec::from_iter(
        runs.iter().zip(documents.chunks(2)).filter(|((run, _), ours)| run["tokens"] == ours[0]["tokens"]),
    );
    let expected: u64 = same.iter().map(|((_, steps), _)| steps).sum();
    let [chain, tree] = [0, 1].map(|way| same.iter().map(|(_, ours)| count(&ours[way], "steps")).sum::<u64>());
    let tokens: u64 = same.iter().map(|(_, ours)| count(&ours[0], "generated") - 1).sum();
    println!(
        "{} runs, {tokens} tokens: {expected} steps in the reference, {chain} as a chain, {tree} as a tree",
        same.len()
    );
    assert!(same.len() >= 8 && tokens > 2 * expected);
    assert!(chain.abs_diff(expected) * 50 <= expected && tree * 100 < chain * 95);
    assert_eq!(documents[0]["settings"]["draft_kind"], "dspark");
}

#[test]
fn dspark_gives_plain_bits_and_anticipates_sampling() {
    let sandbox = Sandbox::new();
    let draft = gguf("dspark").save(&sandbox, "dspark.gguf");
    let command = || {
        let mut command = sandbox.run(TARGET, &draft);
        command.args(["--budget", "63", "-n", "64"]);
        command
    };
    let hot = "--temperature 50 --seed 3 --ignore-eos";
    let lines = [line(CODE, ""), line(CODE, SAMPLED), line(&counting(90), "--presence-penalty 0.5"), line(CODE, hot)];
    let documents = expect_plain(&sandbox, command, &lines, &["--chain", "--lookup off", "", "--budget auto"]);
    // At that temperature, the noise decides, so a chain is mostly right if it has the noise of the right positions.
    assert!(count(&documents[3][0], "accepted") >= 32, "{}", documents[3][0]["stats"]);
}

#[test]
fn heads_of_any_type_draft_and_so_does_a_draft_beyond_its_own_context() {
    let sandbox = Sandbox::new();
    let steps = |draft: &Patch| {
        let mut command = sandbox.run(TARGET, draft.save(&sandbox, "draft.gguf"));
        command.args(line(CODE, "-n 96 --budget 15 --lookup off")).json()["stats"]["step_tokens"].take()
    };
    let expected = steps(&gguf("dspark"));
    assert!(integers(&expected).len() < 32);
    assert_eq!(steps(gguf("dspark").set("dflash.context_length", 16_u32)), expected);

    let mut bf16 = gguf("dspark");
    let (mut q4_k, mut target) = (gguf("dspark"), Patch::of(TARGET));
    let borrowed = target.take("token_embd.weight");
    assert_eq!(borrowed.kind, 12);
    for name in ["markov_w1.weight", "markov_w2.weight"] {
        bf16.edit(name, |head| *head = Tensor { kind: 0, bytes: widened(head), ..head.clone() }.into_bf16());
        q4_k.edit(name, |head| *head = Tensor { name: name.into(), ..borrowed.clone() });
    }
    assert!(integers(&steps(&bf16)).len().abs_diff(integers(&expected).len()) <= 1);
    // The target's embedding is a head in Q4_K that has not been trained: it changes the guesses, but the draft runs.
    let untrained = steps(&q4_k);
    assert!(untrained != expected && integers(&untrained).len() < 64, "{untrained}");
}

#[test]
fn a_draft_with_parts_that_we_lack_is_refused_by_name() {
    let sandbox = Sandbox::new();
    let refused = |draft: PathBuf, cause| sandbox.run(TARGET, draft).arg("hi").finish().expect_refusal(&[cause]);
    for (change, cause) in [
        (json!({"rope_is_neox_style": false}), "rope_is_neox_style"),
        (json!({"markov_head_type": "gated"}), "gated"),
        (json!({"architectures": ["Gemma4DSparkModel"]}), "Gemma4DSparkModel"),
        (json!({"architectures": ["Eagle3DraftModel"]}), "Eagle3DraftModel"),
        (json!({"dflash_config": {"selected_prefix_code_bridge": {}}}), "DSpine"),
        (json!({"dflash_config": {"projector_type": "domino"}}), "domino"),
        (json!({"target_layer_ids": [-1, 3, 5]}), "embedding"),
    ] {
        refused(save_checkpoint(&sandbox, &[], &merged(deepspec("dspark"), change)), cause);
    }
    let folder = save_checkpoint(&sandbox, &gguf("dspark").tensors, &deepspec("dspark"));
    sandbox.write("draft/mask_embedding.pt", "");
    refused(folder, "mask_embedding.pt");
    let hub = Hub::start();
    hub.publish("owner/draft/config.json", deepspec("dspark").to_string());
    hub.publish("owner/draft/mask_embedding.pt", "row");
    hub.pull(&sandbox, "hf:owner/draft").finish().expect_refusal(&["mask_embedding.pt"]);

    for key in ["dflash.hyper_connection.count", "dflash.attention.value_scale"] {
        refused(gguf("dspark").set(key, 4_u32).save(&sandbox, "key.gguf"), key);
    }
    for name in ["blk.0.attn_sinks.weight", "fc_norm.weight", "markov_gate.weight"] {
        refused(gguf("dspark").add(Tensor::f32(name, &[4], &[0.0; 4])).save(&sandbox, "tensor.gguf"), name);
    }
}
