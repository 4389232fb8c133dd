//! Sparse GGUF files with the keys, tensor names, shapes and types of the published Qwen targets and drafts. Every weight
//! is a hole, so the files serve for plans and launches only.

use std::fs::File;
use std::path::PathBuf;

use crate::harness::{Sandbox, TARGET};
use crate::patch::{Patch, Tensor};

// These are ggml's numbers for the types.
const F32: u32 = 0;
const Q8_0: u32 = 8;
const Q4_K: u32 = 12;
const Q5_K: u32 = 13;
const Q6_K: u32 = 14;
const EVERY_TYPE: [u32; 23] = [0, 1, 30, 2, 3, 6, 7, 8, 10, 11, 12, 13, 14, 16, 17, 18, 19, 20, 21, 22, 23, 29, 39];

/// The rows of the embeddings of Qwen3.5 and later, and of Qwen3.
const LARGE_VOCABULARY: u64 = 248_320;
const SMALL_VOCABULARY: u64 = 151_936;

/// A file that is being described. It has the tiny target's tokenizer.
pub struct Shapes {
    architecture: &'static str,
    patch: Patch,
    width: u64,
    /// What the names of the next tensors start with.
    prefix: String,
}

impl Shapes {
    fn new(architecture: &'static str, layers: u64, width: u64, [heads, kv_heads, head_size]: [u64; 3]) -> Self {
        let mut patch = Patch::of(TARGET);
        patch.keep_only("tokenizer.").set("general.architecture", architecture);
        let mut shapes = Self { architecture, patch, width, prefix: String::new() };
        shapes.counts(&[("block_count", layers), ("context_length", 262_144), ("embedding_length", width)]);
        shapes.counts(&[("attention.head_count", heads), ("attention.head_count_kv", kv_heads)]);
        shapes.counts(&[("attention.key_length", head_size), ("attention.value_length", head_size)]);
        shapes.patch.set(&format!("{architecture}.rope.freq_base"), 1e7_f32);
        shapes.patch.set(&format!("{architecture}.attention.layer_norm_rms_epsilon"), 1e-6_f32);
        shapes.add("output_norm.weight", &[width], F32);
        shapes
    }

    fn counts(&mut self, counts: &[(&str, u64)]) {
        for &(key, count) in counts {
            self.patch.set(&format!("{}.{key}", self.architecture), count as u32);
        }
    }

    fn add(&mut self, name: &str, shape: &[u64], kind: u32) {
        self.patch.add(Tensor { name: format!("{}{name}", self.prefix), shape: shape.into(), kind, bytes: Vec::new() });
    }

    fn weight(&mut self, stem: &str, shape: &[u64], kind: u32) {
        self.add(&format!("{stem}.weight"), shape, kind);
    }

    fn begin_layer(&mut self, layer: u64, second_norm: &str) {
        self.prefix = format!("blk.{layer}.");
        self.weight("attn_norm", &[self.width], F32);
        self.weight(second_norm, &[self.width], F32);
    }

    fn attention(&mut self, [heads, kv_heads, size]: [u64; 3], is_gated: bool, [kind, wide]: [u32; 2]) {
        self.weight("attn_q", &[self.width, (heads * size) << u8::from(is_gated)], kind);
        self.weight("attn_k", &[self.width, kv_heads * size], kind);
        self.weight("attn_v", &[self.width, kv_heads * size], wide);
        self.weight("attn_output", &[heads * size, self.width], kind);
        self.weight("attn_q_norm", &[size], F32);
        self.weight("attn_k_norm", &[size], F32);
    }

    fn delta_net(&mut self, value_heads: u64, [kind, wide]: [u32; 2], [gates, output]: [u32; 2]) {
        let (values, channels) = (128 * value_heads, 128 * (32 + value_heads));
        self.weight("attn_qkv", &[self.width, channels], wide);
        self.weight("attn_gate", &[self.width, values], kind);
        self.weight("ssm_conv1d", &[4, channels], F32);
        self.add("ssm_dt.bias", &[value_heads], F32);
        self.add("ssm_a", &[value_heads], F32);
        self.weight("ssm_alpha", &[self.width, value_heads], gates);
        self.weight("ssm_beta", &[self.width, value_heads], gates);
        self.weight("ssm_norm", &[128], F32);
        self.weight("ssm_out", &[values, self.width], output);
    }

    /// `experts` is the last axis of routed experts' tensors, and otherwise empty.
    fn swiglu(&mut self, suffix: &str, inner: u64, experts: &[u64], [kind, wide]: [u32; 2]) {
        self.weight(&format!("ffn_gate{suffix}"), &[&[self.width, inner], experts].concat(), kind);
        self.weight(&format!("ffn_up{suffix}"), &[&[self.width, inner], experts].concat(), kind);
        self.weight(&format!("ffn_down{suffix}"), &[&[inner, self.width], experts].concat(), wide);
    }

    fn experts(&mut self, count: u64, inner: u64, kinds: [u32; 2]) {
        self.counts(&[("expert_count", count), ("expert_used_count", 8), ("expert_feed_forward_length", inner)]);
        self.weight("ffn_gate_inp", &[self.width, count], F32);
        self.swiglu("_exps", inner, &[count], kinds);
    }

    pub fn save(&self, sandbox: &Sandbox, name: &str) -> PathBuf {
        let (header, length) = self.patch.header(Tensor::byte_count);
        let path = sandbox.write(name, header);
        File::options().write(true).open(&path).unwrap().set_len(length as u64).unwrap();
        path
    }
}

/// The type that a Q4_K_M file gives a layer's more delicate matrices.
fn wide_type(layer: u64, layers: u64) -> u32 {
    if layer < layers / 8 || layer >= 7 * layers / 8 || (layer - layers / 8) % 3 == 2 { Q6_K } else { Q4_K }
}

/// Qwen3.5, 3.6 or 3.8.
#[derive(Clone, Copy)]
struct Hybrid {
    layers: u64,
    width: u64,
    /// Of the feed-forward network, or of one expert.
    inner: u64,
    heads: [u64; 2],
    value_heads: u64,
    /// The type of `ssm_alpha` and `ssm_beta`.
    gates: u32,
    is_tied: bool,
    has_experts: bool,
    has_mtp: bool,
}

impl Hybrid {
    fn shapes(self) -> Shapes {
        let Self { layers, width, inner, value_heads, has_experts, .. } = self;
        let (blocks, heads) = (layers + u64::from(self.has_mtp), [self.heads[0], self.heads[1], 256]);
        let mut file = Shapes::new(if has_experts { "qwen35moe" } else { "qwen35" }, blocks, width, heads);
        file.counts(&[("full_attention_interval", 4), ("rope.dimension_count", 64), ("feed_forward_length", inner)]);
        file.counts(&[("ssm.conv_kernel", 4), ("ssm.state_size", 128), ("ssm.group_count", 16)]);
        file.counts(&[("ssm.time_step_rank", value_heads), ("ssm.inner_size", 128 * value_heads)]);
        file.counts(&[("nextn_predict_layers", self.has_mtp.into())]);
        file.weight("token_embd", &[width, LARGE_VOCABULARY], if self.is_tied { Q6_K } else { Q4_K });
        if !self.is_tied {
            file.weight("output", &[width, LARGE_VOCABULARY], Q6_K);
        }
        for layer in 0..blocks {
            file.begin_layer(layer, "post_attention_norm");
            let kinds = if has_experts { [Q8_0; 2] } else { [Q4_K, wide_type(layer, layers)] };
            if layer % 4 == 3 || layer == layers {
                file.attention(heads, true, kinds);
            } else {
                file.delta_net(value_heads, kinds, [self.gates, if has_experts { Q8_0 } else { Q5_K }]);
            }
            if has_experts {
                file.experts(256, inner, [Q4_K, if layer + 2 >= layers { Q6_K } else { Q5_K }]);
                file.weight("ffn_gate_inp_shexp", &[width], F32);
            }
            file.swiglu(if has_experts { "_shexp" } else { "" }, inner, &[], kinds);
        }
        if self.has_mtp {
            file.weight("nextn.eh_proj", &[2 * width, width], Q8_0);
            for norm in ["enorm", "hnorm", "shared_head_norm"] {
                file.weight(&format!("nextn.{norm}"), &[width], F32);
            }
        }
        file
    }
}

fn qwen3_8b() -> Shapes {
    let (heads, mut file) = ([32, 8, 128], Shapes::new("qwen3", 36, 4096, [32, 8, 128]));
    file.counts(&[("feed_forward_length", 12288)]);
    file.weight("token_embd", &[4096, SMALL_VOCABULARY], Q8_0);
    file.weight("output", &[4096, SMALL_VOCABULARY], Q8_0);
    for layer in 0..36 {
        file.begin_layer(layer, "ffn_norm");
        file.attention(heads, false, [Q8_0; 2]);
        file.swiglu("", 12288, &[], [Q8_0; 2]);
    }
    file
}

fn qwen3_coder() -> Shapes {
    let (heads, mut file) = ([32, 4, 128], Shapes::new("qwen3moe", 48, 2048, [32, 4, 128]));
    file.weight("token_embd", &[2048, SMALL_VOCABULARY], Q4_K);
    file.weight("output", &[2048, SMALL_VOCABULARY], Q6_K);
    for layer in 0..48 {
        file.begin_layer(layer, "ffn_norm");
        file.attention(heads, false, [Q4_K; 2]);
        file.experts(128, 768, [Q4_K, wide_type(layer, 48)]);
    }
    file
}

/// A DFlash draft, whose `taps` count layers from one as its file does.
fn dflash([layers, width, inner, kv_heads]: [u64; 4], taps: &[i32], window: Option<u64>, kind: u32) -> Shapes {
    let mut file = Shapes::new("dflash", layers, width, [32, kv_heads, 128]);
    file.counts(&[("feed_forward_length", inner), ("block_size", 16)]);
    file.patch.set("dflash.target_layers", taps.to_vec()).set("tokenizer.ggml.mask_token_id", 4000_u32);
    if let Some(window) = window {
        file.counts(&[("attention.sliding_window", window)]);
        let pattern = Vec::from_iter((1..=layers).map(|layer| layer < layers));
        file.patch.set("dflash.attention.sliding_window_pattern", pattern);
    }
    file.weight("fc", &[taps.len() as u64 * width, width], kind);
    file.weight("enc.output_norm", &[width], F32);
    for layer in 0..layers {
        file.begin_layer(layer, "ffn_norm");
        file.attention([32, kv_heads, 128], false, [kind; 2]);
        file.swiglu("", inner, &[], [kind; 2]);
    }
    file
}

fn dflash2_27b() -> Shapes {
    let mut file = dflash([5, 5120, 17408, 8], &[6, 20, 34, 48, 62], Some(2048), Q4_K);
    file.counts(&[("block_size", 8), ("conv_kernel_size", 2), ("conv_group_size", 16)]);
    file.counts(&[("selector_rank", 256), ("selector_top_k", 16)]);
    file.patch.set("dflash.attention.causal", false).set("dflash.attention.sliding_window_pattern", [true; 5]);
    file.prefix.clear();
    for (layer, part) in (0..5).flat_map(|layer| [(layer, "attn"), (layer, "ffn")]) {
        file.add(&format!("blk.{layer}.{part}_conv_base"), &[5120, 2, 2], F32);
        file.weight(&format!("blk.{layer}.{part}_conv_proj"), &[5120, 1280], Q4_K);
    }
    file.weight("selector_hidden", &[5120, 256], Q4_K);
    file.weight("selector_predecessor", &[256, LARGE_VOCABULARY], Q4_K);
    file.weight("selector_successor", &[256, LARGE_VOCABULARY], Q4_K);
    file
}

const QWEN_27B: Hybrid = Hybrid {
    layers: 64,
    width: 5120,
    inner: 17408,
    heads: [24, 4],
    value_heads: 48,
    gates: Q8_0,
    is_tied: false,
    has_experts: false,
    has_mtp: false,
};

/// Qwen3.6-27B in Q4_K_M, and its draft.
pub fn qwen_27b() -> [Shapes; 2] {
    [Hybrid { gates: F32, ..QWEN_27B }.shapes(), dflash([5, 5120, 17408, 8], &[2, 17, 32, 47, 62], Some(2048), Q8_0)]
}

/// Each published target, with its draft unless that is its own MTP head.
pub fn published() -> Vec<(&'static str, Shapes, Option<Shapes>)> {
    let small = Hybrid { layers: 32, width: 4096, inner: 12288, heads: [16, 4], value_heads: 32, ..QWEN_27B };
    let sparse = Hybrid { layers: 40, width: 2048, inner: 512, heads: [16, 2], gates: F32, has_experts: true, ..small };
    let largest = Hybrid { layers: 48, width: 3072, inner: 1024, heads: [32, 2], value_heads: 64, ..sparse };
    let draft = |width, inner, taps: [i32; 8]| Some(dflash([6, width, inner, 8], &taps, Some(4096), Q8_0));
    let (even_taps, [target, its_draft]) = ([2, 6, 10, 14, 18, 22, 26, 30], qwen_27b());
    vec![
        ("3.5-4B", Hybrid { width: 2560, inner: 9216, is_tied: true, ..small }.shapes(), draft(2560, 9216, even_taps)),
        ("3.5-9B", small.shapes(), draft(4096, 12288, even_taps)),
        ("3.6-27B", target, Some(its_draft)),
        ("3.8-27B", Hybrid { has_mtp: true, ..QWEN_27B }.shapes(), Some(dflash2_27b())),
        ("3.8-27B-MTP", Hybrid { has_mtp: true, ..QWEN_27B }.shapes(), None),
        ("3.6-35B", sparse.shapes(), draft(2048, 6144, [2, 7, 12, 17, 23, 28, 33, 38])),
        ("3.6-35B-MTP", Hybrid { has_mtp: true, ..sparse }.shapes(), None),
        ("3.5-122B", largest.shapes(), draft(3072, 9216, [2, 8, 15, 21, 27, 33, 40, 46])),
        ("3-Coder-30B", qwen3_coder(), Some(dflash([8, 2048, 6144, 4], &[2, 13, 24, 35, 46], None, Q8_0))),
        ("3-8B", qwen3_8b(), Some(dflash([5, 4096, 12288, 8], &[2, 10, 18, 26, 34], None, Q8_0))),
    ]
}

/// A 27B's layers, one for each tensor type. Each type also shares a matrix with the next, as in the mixed files.
pub fn every_type() -> Shapes {
    let mut file = Hybrid { layers: EVERY_TYPE.len() as u64, ..QWEN_27B }.shapes();
    for tensor in file.patch.tensors.iter_mut().filter(|tensor| tensor.kind != F32) {
        let Some(layer) = tensor.name.split('.').nth(1).and_then(|layer| layer.parse::<usize>().ok()) else { continue };
        tensor.kind = EVERY_TYPE[(layer + usize::from(tensor.name.contains("ffn_up"))) % EVERY_TYPE.len()];
    }
    file
}

/// A draft for [`every_type`], which brings heads of a second size.
pub fn draft_for_every_type() -> Shapes {
    dflash([2, 5120, 17408, 8], &[2, 20], Some(2048), Q8_0)
}
