//! One DFlash draft, written in every dialect and as a checkpoint, must make the same guesses.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value, json};

use crate::batch::{CODE, SAMPLED, add_batch, count, counting, expect_plain, line};
use crate::harness::{DFLASH, Finish, Outcome, Sandbox, TARGET};
use crate::hub_server::Hub;
use crate::patch::{Encode, Patch, Tensor};

const WIDTH: usize = 256;
const VOCABULARY: usize = 4096;
const I64: u32 = 27;

/// The tokens of each step of a chain and of a tree, and what was said.
fn guesses(sandbox: &Sandbox, draft: impl AsRef<Path>, flags: &str) -> (Vec<Value>, Outcome) {
    let mut command = sandbox.run(TARGET, draft.as_ref());
    command.args(["-q", "-n", "64", "--budget", "15"]).args(flags.split_whitespace());
    let outcome = add_batch(sandbox, &mut command, &[line(CODE, "--chain"), line(CODE, "")]).finish().expect_code(0);
    let steps = |line| serde_json::from_str::<Value>(line).unwrap()["stats"]["step_tokens"].take();
    (outcome.stdout.lines().map(steps).collect(), outcome)
}

/// The draft under another architecture, with no tokenizer and no list of taps.
fn respelled(architecture: &str, fuse: &str, context_norm: &str) -> Patch {
    let (mut patch, key) = (Patch::default(), |key: &str| format!("{architecture}.{key}"));
    patch.tensors = Patch::of(DFLASH).tensors;
    patch.set("general.architecture", architecture).set(&key("rope.freq_base"), 1e6_f32);
    patch.set(&key("attention.layer_norm_rms_epsilon"), 1e-6_f32);
    let sizes = [
        ("block_count", 3_u32),
        ("embedding_length", 256),
        ("feed_forward_length", 512),
        ("attention.head_count", 4),
        ("attention.head_count_kv", 2),
        ("attention.key_length", 128),
        ("dflash.block_size", 16),
        ("dflash.mask_token_id", 4067),
    ];
    for (name, size) in sizes {
        patch.set(&key(name), size);
    }
    patch.edit("fc.weight", |tensor| tensor.name = fuse.into());
    patch.edit("enc.output_norm.weight", |tensor| tensor.name = context_norm.into());
    patch
}

fn lucebox() -> Patch {
    respelled("qwen35-dflash-draft", "dflash.fc.weight", "dflash.hidden_norm.weight")
}

pub fn buun() -> Patch {
    let mut patch = respelled("dflash-draft", "dflash_fc.weight", "dflash_hidden_norm.weight");
    patch.set("dflash-draft.dflash.target_layer_ids", [1, 3, 5]).set("dflash-draft.attention.causal", false);
    patch.tensors.iter_mut().for_each(|tensor| tensor.name = tensor.name.replace("ffn_norm", "post_attention_norm"));
    patch
}

pub fn widened(tensor: &Tensor) -> Vec<u8> {
    if tensor.kind != 8 {
        return tensor.bytes.clone();
    }
    let block = |block: &[u8]| {
        let scale = half::f16::from_le_bytes([block[0], block[1]]).to_f32();
        block[2..].iter().flat_map(|&quant| (scale * f32::from(quant as i8)).to_le_bytes()).collect::<Vec<u8>>()
    };
    tensor.bytes.chunks(34).flat_map(block).collect()
}

/// Writes the tensors, which are F32, Q8_0 or I64, as a checkpoint would have them.
pub fn save_checkpoint(sandbox: &Sandbox, tensors: &[Tensor], config: &Value) -> PathBuf {
    let names = [
        ("enc.output_norm", "hidden_norm"),
        ("output_norm", "norm"),
        ("blk.", "layers."),
        ("attn_norm", "input_layernorm"),
        ("ffn_norm", "post_attention_layernorm"),
        ("attn_output", "self_attn.o_proj"),
        ("attn_q.", "self_attn.q_proj."),
        ("attn_k.", "self_attn.k_proj."),
        ("attn_v.", "self_attn.v_proj."),
        ("attn_q_", "self_attn.q_"),
        ("attn_k_", "self_attn.k_"),
        ("ffn_gate", "mlp.gate_proj"),
        ("ffn_up", "mlp.up_proj"),
        ("ffn_down", "mlp.down_proj"),
        ("output.", "lm_head."),
        ("markov_w", "markov_head.markov_w"),
    ];
    let (mut header, mut data) = (Map::new(), Vec::new());
    for tensor in tensors {
        let name = names.iter().fold(tensor.name.clone(), |name, (from, to)| name.replace(from, to));
        let (start, shape) = (data.len(), Vec::from_iter(tensor.shape.iter().rev()));
        data.extend(widened(tensor));
        let dtype = if tensor.kind == I64 { "I64" } else { "F32" };
        header.insert(name, json!({"dtype": dtype, "shape": shape, "data_offsets": [start, data.len()]}));
    }
    sandbox.write("draft/model.safetensors", [Value::from(header).to_string().as_str().encode(), data].concat());
    sandbox.write("draft/config.json", format!("\u{feff}{config}\r\n"));
    sandbox.path("draft")
}

/// The same with z-lab's configuration.
fn checkpoint(sandbox: &Sandbox, tensors: &[Tensor], changes: Value) -> PathBuf {
    let mut config = json!({
        "architectures": ["DFlashDraftModel"], "block_size": 16, "num_target_layers": 8,
        "dflash_config": {"mask_token_id": 4067, "target_layer_ids": [1, 3, 5]},
        "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 3, "rms_norm_eps": 1e-6,
        "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 128,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1_000_000}, "sliding_window": null,
    });
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    save_checkpoint(sandbox, tensors, &config)
}

#[test]
fn every_dialect_guesses_alike_and_says_what_it_assumed() {
    let sandbox = Sandbox::new();
    let (expected, outcome) = guesses(&sandbox, DFLASH, "");
    assert!(!outcome.stderr.contains("--draft-set"), "{}", outcome.stderr);
    let mut early = Patch::of(DFLASH);
    early.remove("dflash.target_layers").set("dflash.target_layer_ids", [2, 4, 6]);
    early.remove("tokenizer.ggml.mask_token_id").set("dflash.mask_token_id", 4067_u32);
    let mut miscounted = buun();
    miscounted.set("dflash-draft.dflash.target_layer_ids", [2, 4, 6]);
    let cases = [
        (buun(), "", None),
        (lucebox(), "", Some("--draft-set target_layer_ids=1,3,5")),
        (early, "", Some("--draft-set target_layer_ids=2,4,6")),
        (miscounted, "--draft-set target_layer_ids=1,3,5", None),
    ];
    for (patch, flags, advice) in cases {
        let (steps, outcome) = guesses(&sandbox, patch.save(&sandbox, "dialect.gguf"), flags);
        assert_eq!(steps, expected, "{flags} {advice:?}");
        assert_eq!(outcome.stderr.contains("--draft-set"), advice.is_some(), "{}", outcome.stderr);
        outcome.expect_says(advice.as_slice());
    }
}

/// The runs of a draft without a setting and with it, which must have the same tokens and log-probabilities.
#[track_caller]
fn same_answers(sandbox: &Sandbox, draft: &str, flags: &str, setting: &str) -> [Vec<Value>; 2] {
    let [without, with] = ["", &format!("--draft-set {setting}")].map(|set| {
        let (_, outcome) = guesses(sandbox, draft, &format!("--logprobs 2 {flags} {set}"));
        Vec::from_iter(outcome.stdout.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()))
    });
    for (without, with) in without.iter().zip(&with) {
        assert_eq!([&with["tokens"], &with["logprobs"]], [&without["tokens"], &without["logprobs"]]);
    }
    [without, with]
}

#[test]
fn a_draft_that_is_narrowed_takes_less_memory_and_changes_no_answer() {
    let sandbox = Sandbox::new();
    let [stored, narrowed] = same_answers(&sandbox, DFLASH, "", "narrow=true");
    for (stored, narrowed) in stored.iter().zip(&narrowed) {
        assert!(count(narrowed, "steps") <= count(stored, "steps") + 2, "{narrowed}");
    }
    // The draft's matrices hold 2.4 million weights, and each gives up half a byte.
    let weights = |runs: &[Value]| runs[0]["memory"][0]["weights_bytes"].as_u64().unwrap();
    assert!(weights(&stored) - weights(&narrowed) > 1_200_000, "{}", narrowed[0]["memory"]);
}

#[test]
fn a_draft_that_scans_a_copy_of_the_output_matrix_guesses_as_well_and_changes_no_answer() {
    let sandbox = Sandbox::new();
    for (draft, sampling) in [(DFLASH, ""), (DFLASH, SAMPLED), ("mtp", "")] {
        let [whole, scanned] = same_answers(&sandbox, draft, sampling, "scan=true");
        for (whole, scanned) in whole.iter().zip(&scanned) {
            assert!(count(scanned, "steps") <= count(whole, "steps") + 1, "{draft} {sampling}: {scanned}");
        }
        let weights = |runs: &[Value]| runs[0]["memory"][0]["weights_bytes"].as_u64().unwrap() as usize;
        let bits = 8 * (weights(&scanned) - weights(&whole)) / (WIDTH * VOCABULARY);
        assert!((3..5).contains(&bits), "the copy has {bits} bits a weight");
    }
}

#[test]
fn a_checkpoint_is_imported_once_and_again_when_it_changes_or_the_import_is_damaged() {
    let (sandbox, tensors) = (Sandbox::new(), Patch::of(DFLASH).tensors);
    let folder = checkpoint(&sandbox, &tensors, json!({}));
    let (steps, outcome) = guesses(&sandbox, &folder, "");
    assert_eq!(steps, guesses(&sandbox, DFLASH, "").0);
    let import = PathBuf::from(outcome.stderr.split("once: ").nth(1).unwrap().lines().next().unwrap());
    let imports = || {
        let outcome = sandbox.run(TARGET, &folder).args(["--device", "cpu", "--dry-run"]).finish();
        outcome.expect_code(0).stderr.contains("importing")
    };
    assert!(!imports());
    fs::File::options().write(true).open(&import).unwrap().set_len(100_000).unwrap();
    assert!(imports());

    let kinds = ["sliding_attention", "sliding_attention", "full_attention"];
    checkpoint(&sandbox, &tensors, json!({"use_sliding_window": true, "sliding_window": 24, "layer_types": kinds}));
    let sliding = "--draft-set attention.sliding_window=24 --draft-set attention.sliding_window_pattern=1,1,0";
    let (expected, _) = guesses(&sandbox, DFLASH, sliding);
    assert_ne!(expected, steps);
    assert_eq!(guesses(&sandbox, &folder, "").0, expected);
    assert!(!import.exists());

    // That converter's flag does not make the sliding layers see ahead.
    let (steps, outcome) = guesses(&sandbox, buun().save(&sandbox, "buun.gguf"), sliding);
    assert_eq!(steps, expected);
    outcome.expect_says(&["--draft-set attention.causal=false"]);
}

fn publish(hub: &Hub, repository: &str, folder: &Path) {
    for name in ["config.json", "model.safetensors"] {
        hub.publish(&format!("{repository}/{name}"), fs::read(folder.join(name)).unwrap());
    }
}

#[test]
fn a_checkpoint_on_the_hub_is_imported_once_and_then_stands_alone() {
    let (hub, sandbox) = (Hub::start(), Sandbox::new());
    let folder = checkpoint(&sandbox, &Patch::of(DFLASH).tensors, json!({}));
    publish(&hub, "owner/draft", &folder);
    let target = std::path::absolute(TARGET).unwrap();
    let pair = format!("[[model]]\nname = 'pair'\ndraft = 'hf:owner/draft'\nsources = [{target:?}]");
    sandbox.write("config/draftree/models.toml", pair);
    let pulled = hub.pull(&sandbox, "pair").finish().expect_code(0).expect_says(&["importing hf:owner/draft"]).stdout;
    assert_eq!(hub.offsets(""), [0, 0]);

    // From here on the binary is offline. The checkpoint mends a cut import, and after that is not needed.
    fs::File::options().write(true).open(pulled.lines().nth(1).unwrap()).unwrap().set_len(100_000).unwrap();
    sandbox.command().args(["pull", "pair"]).finish().expect_code(0).expect_says(&["cut short", "importing"]);
    fs::remove_dir_all(sandbox.path("hf")).unwrap();
    assert_eq!(guesses(&sandbox, "hf:owner/draft", "").0, guesses(&sandbox, DFLASH, "").0);

    let pulled = sandbox.command().args(["pull", TARGET, "-d"]).arg(folder).finish().expect_code(0).stdout;
    assert!(pulled.ends_with("Q8_0.gguf\n"), "{pulled}");
}

#[test]
fn a_repository_that_is_no_draft_is_refused_before_its_weights_are_fetched() {
    let (hub, sandbox) = (Hub::start(), Sandbox::new());
    publish(&hub, "owner/eagle", &checkpoint(&sandbox, &[], json!({"architectures": ["Eagle3Speculator"]})));
    hub.pull(&sandbox, "hf:owner/eagle").finish().expect_refusal(&["hf:owner/eagle", "Eagle3"]);
    hub.pull(&sandbox, "hf:owner/some-GGUF").finish().expect_refusal(&["config.json", "hf:owner/some-GGUF/FILE.gguf"]);
    assert!(hub.offsets("safetensors").is_empty());
}

#[test]
fn a_checkpoint_that_is_wrong_is_refused_with_the_cause() {
    let (sandbox, tensors) = (Sandbox::new(), [Tensor::f32("fc.weight", &[4, 4], &[0.0; 16])]);
    let refused =
        |folder: PathBuf, causes: &[&str]| sandbox.run(TARGET, folder).arg("hi").finish().expect_refusal(causes);
    refused(checkpoint(&sandbox, &tensors, json!({"architectures": ["DFlash9DraftModel"]})), &["DFlash9DraftModel"]);
    refused(checkpoint(&sandbox, &tensors, json!({"hidden_size": -1})), &["config.json", "hidden_size"]);
    refused(checkpoint(&sandbox, &tensors, json!({"note": vec![0; 1 << 20]})), &["config.json", "1 MiB"]);
    refused(checkpoint(&sandbox, &[Tensor::f32("novel", &[1], &[0.0])], json!({})), &["novel", "no place"]);
    sandbox.write("draft/model.safetensors", "version https://git-lfs.github.com/spec/v1\n");
    refused(sandbox.path("draft"), &["model.safetensors", "Git LFS pointer"]);
    sandbox.write("draft/model.safetensors", format!("{{{}}}", " ".repeat(4 << 20)).as_str().encode());
    refused(sandbox.path("draft"), &["model.safetensors", "4 MiB"]);
    fs::remove_file(sandbox.path("draft/model.safetensors")).unwrap();
    refused(sandbox.path("draft"), &["model.safetensors", "No such file"]);
}

#[test]
fn a_converters_rope_base_is_doubted_for_qwen35s_vocabulary_until_it_is_set() {
    let (sandbox, mut target) = (Sandbox::new(), Patch::of(TARGET));
    target.take("output.weight");
    target.edit("token_embd.weight", |rows| {
        rows.shape[1] = 248_320;
        rows.bytes.resize(248_320 * rows.row_bytes(), 0);
    });
    let target = target.save(&sandbox, "wide.gguf");
    let plan = |flags: &[&str]| {
        sandbox.run(&target, DFLASH).args(["--device", "cpu", "--dry-run"]).args(flags).finish().expect_code(0)
    };
    plan(&[]).expect_says(&["dflash-q8_0.gguf", "--draft-set rope.freq_base=1e7"]);
    assert!(!plan(&["--draft-set", "rope.freq_base=1e6"]).stderr.contains("--draft-set"));
}

pub fn token_ids(ids: impl Iterator<Item = i64>) -> Tensor {
    let bytes: Vec<u8> = ids.flat_map(i64::to_le_bytes).collect();
    Tensor { name: "d2t".into(), shape: vec![bytes.len() as u64 / 8], kind: I64, bytes }
}

#[test]
fn a_drafts_own_embedding_output_and_token_map_are_used() {
    const KEPT: usize = 4000;
    let (sandbox, mut target) = (Sandbox::new(), Patch::of(TARGET));
    let (mut embedding, mut output) = (target.take("token_embd.weight"), target.take("output.weight"));
    // The mask moves to a row that the target's embedding has another token in, and the output is cut and reversed.
    embedding.copy_row(4067, 4090);
    output.bytes = output.bytes.chunks(output.row_bytes()).take(KEPT).rev().flatten().copied().collect();
    output.shape[1] = KEPT as u64;
    let mut draft = Patch::of(DFLASH);
    draft.set("tokenizer.ggml.mask_token_id", 4090_u32).add(embedding).add(output);
    let own = draft.clone().add(token_ids((0..KEPT as i64).rev())).save(&sandbox, "own.gguf");
    assert_eq!(guesses(&sandbox, &own, "").0[0], guesses(&sandbox, DFLASH, "").0[0]);
    for ids in [1000..5000, -1..3999] {
        let wrong = draft.clone().add(token_ids(ids)).save(&sandbox, "wrong.gguf");
        sandbox.run(TARGET, wrong).arg("hi").finish().expect_refusal(&["d2t holds", "4096"]);
    }

    // A checkpoint's map holds offsets. Its second row is the space, which the answer has several of.
    let mut tensors = Patch::of(DFLASH).tensors;
    tensors
        .extend([Tensor::f32("output.weight", &[WIDTH as u64, 2], &[0.0; 2 * WIDTH]), token_ids([7, 219].into_iter())]);
    let mut command = sandbox.run(TARGET, checkpoint(&sandbox, &tensors, json!({})));
    let document = command.args(line(&counting(40), "-n 24 --budget 2")).json();
    assert!(count(&document, "accepted") > 2, "{}", document["tokens"]);
}

/// DFlash2 in lucebox's spelling, whose convolutions pass each row on as it is. Its selector adds `bonus` to the space.
fn as_dflash2(bonus: f32) -> Patch {
    let mut patch = lucebox();
    for stem in (0..3).flat_map(|layer| ["attn", "ffn"].map(|kind| format!("blk.{layer}.{kind}_conv"))) {
        let base = [[1.0; WIDTH], [0.0; WIDTH]].repeat(2).concat();
        patch.add(Tensor::f32(&format!("{stem}.base"), &[WIDTH as u64, 2, 2], &base));
        patch.add(Tensor::f32(&format!("{stem}.proj.weight"), &[WIDTH as u64, 32], &vec![0.0; 32 * WIDTH]));
    }
    let mut successors = vec![0.0; 4 * VOCABULARY];
    successors[4 * 220] = bonus;
    patch.set("qwen35-dflash-draft.dflash.dflash2.conv_group_size", 32_u32);
    patch.add(Tensor::f32("dflash.selector.hproj.weight", &[WIDTH as u64, 4], &[1.0; 4 * WIDTH]));
    patch.add(Tensor::f32("dflash.selector.pred_cb", &[4, VOCABULARY as u64], &vec![1.0; 4 * VOCABULARY]));
    patch.add(Tensor::f32("dflash.selector.succ_cb", &[4, VOCABULARY as u64], &successors));
    patch
}

#[test]
fn dflash2_with_neutral_parts_guesses_as_dflash_and_any_selector_gives_plain_bits() {
    let sandbox = Sandbox::new();
    let (neutral, _) = guesses(&sandbox, as_dflash2(0.0).save(&sandbox, "neutral.gguf"), "");
    let steps = |guesses: &[Value]| guesses[0].as_array().unwrap().len();
    // A GPU rounds a norm differently when it is kept in a buffer.
    assert!(steps(&neutral).abs_diff(steps(&guesses(&sandbox, DFLASH, "").0)) <= 1);

    let skewed = as_dflash2(100.0).save(&sandbox, "skewed.gguf");
    let command = || {
        let mut command = sandbox.run(TARGET, &skewed);
        command.args(["--budget", "64", "-n", "64"]);
        command
    };
    let documents = expect_plain(&sandbox, command, &[line(CODE, ""), line(CODE, SAMPLED)], &["--chain", ""]);
    assert_eq!(documents[0][0]["settings"]["draft_kind"], "dflash2");
    assert!(count(&documents[0][0], "steps") > steps(&neutral) as u64);
}
