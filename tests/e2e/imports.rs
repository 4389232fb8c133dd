//! The import of a tiny checkpoint, published under the names of the default pair.

use std::collections::BTreeMap;
use std::fs;
use std::io::Cursor;
use std::path::PathBuf;

use gguf_rs::{ByteOrder, GGUFContainer, GGUFModel};
use half::{bf16, f16};
use rand::prelude::*;
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};

use crate::harness::{Finish, Outcome, Sandbox, TARGET};
use crate::hub_server::{Fault, Hub};

const OFFICIAL: &str = "HuggingFaceTB/SmolLM2-1.7B-Instruct-GGUF";
const LARGE: &str = "HuggingFaceTB/SmolLM2-1.7B-Instruct";
const SMALL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
const TEMPLATE: &str = "{{ messages[0].content }}";
const WIDTH: usize = 128;
const HEAD: usize = 64;

/// Each tensor's name in the checkpoint and in GGUF, and its shape.
const TENSORS: [(&str, &str, &[usize]); 12] = [
    ("model.embed_tokens", "token_embd", &[8, WIDTH]),
    ("model.layers.0.input_layernorm", "blk.0.attn_norm", &[WIDTH]),
    ("model.layers.0.self_attn.q_proj", "blk.0.attn_q", &[2 * HEAD, WIDTH]),
    ("model.layers.0.self_attn.k_proj", "blk.0.attn_k", &[HEAD, WIDTH]),
    ("model.layers.0.self_attn.v_proj", "blk.0.attn_v", &[HEAD, WIDTH]),
    ("model.layers.0.self_attn.o_proj", "blk.0.attn_output", &[WIDTH, 2 * HEAD]),
    ("model.layers.0.post_attention_layernorm", "blk.0.ffn_norm", &[WIDTH]),
    ("model.layers.0.mlp.gate_proj", "blk.0.ffn_gate", &[192, WIDTH]),
    ("model.layers.0.mlp.up_proj", "blk.0.ffn_up", &[192, WIDTH]),
    ("model.layers.0.mlp.down_proj", "blk.0.ffn_down", &[WIDTH, 192]),
    ("model.norm", "output_norm", &[WIDTH]),
    ("lm_head", "output", &[8, WIDTH]),
];

pub struct Checkpoint {
    pub config: Value,
    pub tokenizer: Value,
    tensors: BTreeMap<String, (&'static [usize], Vec<bf16>)>,
}

impl Checkpoint {
    pub fn new() -> Self {
        let mut random = StdRng::seed_from_u64(3);
        let tensors = TENSORS.map(|(name, _, shape)| {
            let values = (0..shape.iter().product()).map(|_| bf16::from_f32(random.random_range(-1.0..1.0)));
            (format!("{name}.weight"), (shape, values.collect()))
        });
        let config = json!({
            "model_type": "llama", "vocab_size": 8, "hidden_size": WIDTH, "intermediate_size": 192,
            "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "rope_scaling": null,
            "max_position_embeddings": 512, "rms_norm_eps": 1e-5, "rope_theta": 130_000,
        });
        let tokenizer = json!({
            "added_tokens": [{"id": 0, "content": "<end>", "special": true}, {"id": 6, "content": "<x>", "special": false}],
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [
                {"type": "Digits", "individual_digits": true}, {"type": "ByteLevel", "add_prefix_space": false},
            ]},
            "model": {"vocab": {"<end>": 0, "a": 1, "b": 2, "Ġ": 3, "ab": 4, "Ġab": 5}, "merges": ["a b", ["Ġ", "ab"]]},
        });
        Self { config, tokenizer, tensors: tensors.into() }
    }

    fn weights(&self) -> Vec<u8> {
        let views = self.tensors.iter().map(|(name, (shape, values))| {
            (name, shape.to_vec(), values.iter().flat_map(|value| value.to_le_bytes()).collect::<Vec<_>>())
        });
        let views: Vec<_> = views.collect();
        let views = views
            .iter()
            .map(|(name, shape, bytes)| (name, TensorView::new(Dtype::BF16, shape.clone(), bytes).unwrap()));
        safetensors::serialize(views, None).unwrap()
    }

    fn files(&self) -> [(&str, Vec<u8>); 4] {
        let settings = json!({"eos_token": {"content": "<end>"}, "pad_token": "b", "chat_template": TEMPLATE});
        [
            ("model.safetensors", self.weights()),
            ("config.json", self.config.to_string().into()),
            ("tokenizer.json", self.tokenizer.to_string().into()),
            ("tokenizer_config.json", settings.to_string().into()),
        ]
    }

    /// A hub that has this checkpoint as both models of the default pair, and refuses the official GGUF file.
    pub fn publish(&self) -> Hub {
        let hub = Hub::start();
        hub.state().refusals.insert(OFFICIAL, 403);
        for repository in [LARGE, SMALL] {
            self.files().into_iter().for_each(|(name, bytes)| hub.publish(&format!("{repository}/{name}"), bytes));
        }
        hub
    }

    pub fn save(&self, sandbox: &Sandbox, folder: &str) -> PathBuf {
        self.files().into_iter().for_each(|(name, bytes)| drop(sandbox.write(&format!("{folder}/{name}"), bytes)));
        sandbox.path(folder)
    }
}

fn parse(file: &[u8]) -> GGUFModel {
    let after_magic = Cursor::new(file[4..].to_vec());
    GGUFContainer::new(ByteOrder::LE, Box::new(after_magic), u64::MAX).decode().unwrap()
}

/// A matrix must be Q8_0, and a vector F32.
fn values(file: &[u8], header: &GGUFModel, name: &str, shape: &[usize]) -> Vec<f32> {
    let tensor = header.tensors().iter().find(|tensor| tensor.name == name).expect(name);
    assert!(tensor.shape.iter().zip(shape.iter().rev()).all(|(&stored, &size)| stored == size as u64), "{name}");
    assert_eq!(tensor.kind, if shape.len() > 1 { 8 } else { 0 }, "{name}");
    let bytes = &file[(header.data_offset() + tensor.offset) as usize..];
    let count = shape.iter().product();
    if shape.len() == 1 {
        return bytes.as_chunks().0.iter().take(count).map(|&value| f32::from_le_bytes(value)).collect();
    }
    let expand = |&[low, high, ref quants @ ..]: &[u8; 34]| {
        quants.map(|quant| f16::from_le_bytes([low, high]).to_f32() * f32::from(quant as i8))
    };
    bytes.as_chunks().0.iter().flat_map(expand).take(count).collect()
}

fn imported_files(sandbox: &Sandbox) -> Vec<String> {
    let folder = sandbox.path("cache/imports/v1/HuggingFaceTB--SmolLM2-135M-Instruct/main");
    let names = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    names.filter(|name| !name.ends_with(".lock")).collect()
}

#[test]
fn an_import_holds_the_checkpoint_in_the_layout_of_llama_cpp() {
    let (checkpoint, sandbox) = (Checkpoint::new(), Sandbox::new());
    let outcome = checkpoint.publish().pull(&sandbox, "smollm2-135m").finish().expect_code(0);
    let file = fs::read(outcome.stdout.trim_end()).unwrap();
    let header = parse(&file);
    for (key, expected) in [
        ("llama.attention.head_count_kv", json!(1)),
        ("llama.rope.dimension_count", json!(HEAD)),
        ("llama.rope.freq_base", json!(130_000.0)),
        ("tokenizer.ggml.tokens", json!(["<end>", "a", "b", "Ġ", "ab", "Ġab", "<x>", "[PAD7]"])),
        ("tokenizer.ggml.token_type", json!([3, 1, 1, 1, 1, 1, 4, 5])),
        ("tokenizer.ggml.merges", json!(["a b", "Ġ ab"])),
        ("tokenizer.ggml.eos_token_id", json!(0)),
        ("tokenizer.ggml.padding_token_id", json!(2)),
        ("tokenizer.chat_template", json!(TEMPLATE)),
    ] {
        assert_eq!(header.metadata()[key], expected, "{key}");
    }
    assert_eq!(header.tensors().len(), TENSORS.len());
    for (from, to, shape) in TENSORS {
        let imported = values(&file, &header, &format!("{to}.weight"), shape);
        let (columns, rotated) = (shape[shape.len() - 1], to.ends_with("attn_q") || to.ends_with("attn_k"));
        for (index, original) in checkpoint.tensors[&format!("{from}.weight")].1.iter().enumerate() {
            let (row, column) = (index / columns, index % columns);
            // Within a head, row j goes to 2j, and row j + HEAD/2 to 2j + 1.
            let j = row % HEAD;
            let row = if rotated { row - j + j % (HEAD / 2) * 2 + j / (HEAD / 2) } else { row };
            // Half of Q8_0's step of 1/127, and the rounding of its scale to f16.
            let error = (imported[row * columns + column] - original.to_f32()).abs();
            assert!(error <= 0.5 / 127.0 + 1.0 / 2048.0, "{to} is off by {error} in row {row}");
        }
    }
}

#[test]
fn shards_and_a_template_of_its_own_give_the_same_import() {
    let (checkpoint, whole, sharded) = (Checkpoint::new(), Sandbox::new(), Sandbox::new());
    let expected =
        fs::read(checkpoint.publish().pull(&whole, "smollm2-135m").finish().expect_code(0).stdout.trim_end());
    let expected = expected.unwrap();
    let publish = |second: &str| {
        let (hub, mut places) = (Hub::start(), BTreeMap::new());
        for (parity, shard) in ["model-1.safetensors", second].into_iter().enumerate() {
            let mut part = Checkpoint::new();
            part.tensors = part.tensors.into_iter().skip(parity).step_by(2).collect();
            places.extend(part.tensors.keys().map(|name| (name.clone(), shard)));
            hub.publish(&format!("{SMALL}/{shard}"), part.weights());
        }
        let settings = json!({"eos_token": "<end>", "pad_token": "b"});
        hub.publish(&format!("{SMALL}/model.safetensors.index.json"), json!({"weight_map": places}).to_string());
        hub.publish(&format!("{SMALL}/config.json"), checkpoint.config.to_string());
        hub.publish(&format!("{SMALL}/tokenizer.json"), checkpoint.tokenizer.to_string());
        hub.publish(&format!("{SMALL}/tokenizer_config.json"), settings.to_string());
        hub.publish(&format!("{SMALL}/chat_template.jinja"), TEMPLATE);
        hub
    };
    let pulled = publish("model-2.safetensors").pull(&sharded, "smollm2-135m").finish().expect_code(0);
    assert!(fs::read(pulled.stdout.trim_end()).unwrap() == expected);
    publish("../x.safetensors").pull(&Sandbox::new(), "smollm2-135m").finish().expect_refusal(&["which is no shard"]);
}

#[test]
fn granites_experts_are_split_into_gate_and_up() {
    let (mut checkpoint, sandbox) = (Checkpoint::new(), Sandbox::new());
    let mut random = StdRng::seed_from_u64(4);
    checkpoint.tensors.retain(|name, _| !name.contains(".mlp."));
    let shapes: [(_, &[usize]); 3] =
        [("router.layer", &[3, WIDTH]), ("input_linear", &[3, 384, WIDTH]), ("output_linear", &[3, WIDTH, 192])];
    for (name, shape) in shapes {
        let values = (0..shape.iter().product()).map(|_| bf16::from_f32(random.random_range(-1.0..1.0))).collect();
        checkpoint.tensors.insert(format!("model.layers.0.block_sparse_moe.{name}.weight"), (shape, values));
    }
    let granite = json!({
        "model_type": "granitemoe", "num_local_experts": 3, "num_experts_per_tok": 2, "embedding_multiplier": 12.0,
        "attention_multiplier": 0.25, "residual_multiplier": 0.5, "logits_scaling": 6.0,
    });
    checkpoint.config.as_object_mut().unwrap().extend(granite.as_object().unwrap().clone());
    let path = checkpoint.publish().pull(&sandbox, "smollm2-135m").finish().expect_code(0).stdout;
    let file = fs::read(path.trim_end()).unwrap();
    let header = parse(&file);
    for (key, expected) in
        [("embedding_scale", 12.0), ("attention.scale", 0.25), ("residual_scale", 0.5), ("logit_scale", 6.0)]
    {
        assert_eq!(header.metadata()[&format!("granitemoe.{key}")], expected, "{key}");
    }
    let stored = &checkpoint.tensors["model.layers.0.block_sparse_moe.input_linear.weight"].1;
    for (half, name) in ["blk.0.ffn_gate_exps.weight", "blk.0.ffn_up_exps.weight"].into_iter().enumerate() {
        let expected = stored.chunks(192 * WIDTH).skip(half).step_by(2).flatten();
        let imported = values(&file, &header, name, &[3, 192, WIDTH]);
        assert!(imported.iter().zip(expected).all(|(ours, theirs)| (ours - theirs.to_f32()).abs() < 0.005), "{name}");
    }
    sandbox.run(path.trim_end(), "none").args(["--raw", "ab", "-n", "2"]).finish().expect_code(0);
}

#[test]
fn the_default_pair_prefers_the_official_file() {
    let (hub, sandbox) = (Checkpoint::new().publish(), Sandbox::new());
    hub.state().refusals.clear();
    hub.publish(&format!("{OFFICIAL}/smollm2-1.7b-instruct-q4_k_m.gguf"), fs::read(TARGET).unwrap());
    let outcome = hub.pull(&sandbox, "smollm2-1.7b").args(["-d", "none"]).finish().expect_code(0);
    assert!(outcome.stdout.trim_end().ends_with("q4_k_m.gguf") && hub.offsets("safetensors").is_empty());
}

#[test]
fn four_cold_starts_fall_back_and_import_once() {
    let (hub, sandbox) = (Checkpoint::new().publish(), Sandbox::new());
    let children = [(); 4].map(|()| hub.pull(&sandbox, "smollm2-1.7b").spawn().unwrap());
    let outcomes = children.map(|child| Outcome::new(child.wait_with_output().unwrap(), " pull").expect_code(0));
    let said: String = outcomes.iter().map(|outcome| outcome.stderr.as_str()).collect();
    assert!(said.contains("HTTP 403") && said.contains(&format!("from the checkpoint hf:{LARGE} instead")), "{said}");
    assert_eq!(said.matches("as a Q8_0 GGUF").count(), 2, "{said}");
    assert_eq!(hub.offsets(""), [0; 8]);
    assert!(outcomes.iter().all(|outcome| outcome.stdout == outcomes[0].stdout && outcome.stdout.lines().count() == 2));

    // The imports stand alone.
    fs::remove_dir_all(sandbox.path("hf")).unwrap();
    hub.state().requests.clear();
    assert_eq!(hub.pull(&sandbox, "smollm2-1.7b").finish().expect_code(0).stderr, "");
    assert!(hub.state().requests.is_empty());
}

#[test]
fn a_cut_import_is_made_again_without_the_network() {
    let (hub, sandbox) = (Checkpoint::new().publish(), Sandbox::new());
    let path = hub.pull(&sandbox, "smollm2-135m").finish().expect_code(0).stdout;
    let whole = fs::read(path.trim_end()).unwrap();
    fs::write(path.trim_end(), &whole[..whole.len() / 2]).unwrap();
    sandbox.command().args(["pull", "smollm2-135m"]).finish().expect_code(0).expect_says(&["cut short"]);
    assert!(fs::read(path.trim_end()).unwrap() == whole);
    assert_eq!(imported_files(&sandbox), ["SmolLM2-135M-Instruct-Q8_0.gguf"]);
}

#[test]
fn small_files_are_checked_too() {
    let (hub, sandbox) = (Checkpoint::new().publish(), Sandbox::new());
    hub.state().lasting_fault = Some(Fault::Corrupt);
    hub.pull(&sandbox, "smollm2-135m").finish().expect_code(1).expect_says(&["config.json", "checksum"]);
    assert!(imported_files(&sandbox).is_empty());
}

#[test]
fn a_checkpoint_that_would_be_imported_wrongly_is_refused() {
    let refused = |spoil: fn(&mut Checkpoint), phrase| {
        let (mut checkpoint, sandbox) = (Checkpoint::new(), Sandbox::new());
        spoil(&mut checkpoint);
        let hub = checkpoint.publish();
        hub.pull(&sandbox, "smollm2-135m").finish().expect_refusal(&["cannot import", phrase]);
        assert!(imported_files(&sandbox).is_empty());
        hub
    };
    assert!(refused(|it| it.config["model_type"] = json!("gemma"), "gemma").offsets("safetensors").is_empty());
    refused(|it| it.config["rope_scaling"] = json!({"type": "linear", "factor": 2}), "rotary");
    refused(|it| it.config["num_attention_heads"] = json!(0), "outside 1 to");
    refused(|it| it.config["num_hidden_layers"] = json!(1_000_000), "model.layers.1.input_layernorm.weight is missing");
    refused(|it| it.config["intermediate_size"] = json!(96), "gate_proj.weight has shape [192, 128]");
    refused(|it| it.tokenizer["normalizer"] = json!({"type": "NFC"}), "tokenizer");
    refused(|it| it.tokenizer["model"]["vocab"]["c"] = json!(8), "has id 8");
    refused(|it| drop(it.tensors.insert("model.norm.bias".to_owned(), (&[1], vec![bf16::ONE]))), "model.norm.bias");
}
