//! Models of the newer architectures, derived from the fixtures. `scripts/fixtures/derived.py` records llama.cpp's runs
//! of these very files, so a change here calls for a new record.

use crate::harness::TARGET;
use crate::patch::{Patch, Tensor};

pub const EXPERTS: u64 = 12;
pub const USED: u32 = 3;
const LLAMA: &str = "tests/fixtures/llama.gguf";

/// From -1 to 1. A library's generator might change with its version.
fn noise(seed: u64) -> f32 {
    let mixed =
        [31, 29].iter().fold(seed + 1, |bits, shift| (bits ^ bits >> shift).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    (mixed >> 40) as f32 / (1 << 23) as f32 - 1.0
}

fn random_matrix(name: &str, shape: &[u64], spread: f32, seed: u64) -> Tensor {
    let values = (0..shape.iter().product()).map(|at: u64| spread * noise(seed << 32 | at));
    Tensor::f32(name, shape, &Vec::from_iter(values))
}

/// Replaces each dense block by a router, and by experts whose bytes `vary` makes from a copy of the dense matrix.
fn route(model: &mut Patch, architecture: &str, layers: u64, vary: fn(&str, u64, &mut Tensor)) -> Vec<Tensor> {
    model.rename_architecture(architecture);
    model.set(&format!("{architecture}.expert_count"), EXPERTS as u32);
    model.set(&format!("{architecture}.expert_used_count"), USED);
    let mut dense = Vec::new();
    for layer in 0..layers {
        for role in ["gate", "up", "down"] {
            let whole = model.take(&format!("blk.{layer}.ffn_{role}.weight"));
            let experts = (0..EXPERTS).flat_map(|expert| {
                let mut copy = whole.clone();
                vary(role, layer * EXPERTS + expert, &mut copy);
                copy.bytes
            });
            let (name, shape) =
                (format!("blk.{layer}.ffn_{role}_exps.weight"), [&whole.shape[..], &[EXPERTS]].concat());
            model.add(Tensor { name, shape, kind: whole.kind, bytes: experts.collect() });
            dense.push(whole);
        }
        // With logits far apart the last expert chosen has little weight, so a near-tie for that place matters little.
        let width = dense[0].shape[0];
        let spread = 6.0 / (width as f32).sqrt();
        model.add(random_matrix(&format!("blk.{layer}.ffn_gate_inp.weight"), &[width, EXPERTS], spread, layer));
    }
    dense
}

/// Experts that have nothing in common.
fn rotate_rows(role: &str, expert: u64, matrix: &mut Tensor) {
    let rows = (expert * role.len() as u64 + u64::from(role == "gate")) % matrix.shape[1];
    let bytes = rows as usize * matrix.row_bytes();
    matrix.bytes.rotate_left(bytes);
}

/// The tiny target, MTP head included. Its dense block is the shared expert, under a gate of about a half. Each routed
/// expert is another half of that block's hidden units. So the sum is near the dense model's, and its drafts still guess well.
pub fn qwen35moe() -> Patch {
    let mut model = Patch::of(TARGET);
    let dense = route(&mut model, "qwen35moe", 9, |role, expert, matrix| {
        let row_bytes = matrix.row_bytes();
        for (unit, row) in (0..).zip(matrix.bytes.chunks_exact_mut(row_bytes)) {
            if role == "up" && noise(expert << 16 | unit) < 0.0 {
                row.fill(0);
            }
        }
    });
    for whole in dense {
        model.add(Tensor { name: whole.name.replace(".weight", "_shexp.weight"), ..whole });
    }
    for layer in 0..9 {
        model.add(random_matrix(&format!("blk.{layer}.ffn_gate_inp_shexp.weight"), &[256], 0.04, 100 + layer));
    }
    model.remove("qwen35moe.feed_forward_length").set("qwen35moe.expert_feed_forward_length", 512_u32);
    model.set("qwen35moe.expert_shared_feed_forward_length", 512_u32).clone()
}

/// Its gate, up and down experts are Q8_0, BF16 and F32.
pub fn qwen3moe() -> Patch {
    let mut model = Patch::of("tests/fixtures/qwen3.gguf");
    route(&mut model, "qwen3moe", 2, rotate_rows);
    model.set("qwen3moe.expert_feed_forward_length", 160_u32).set("qwen3moe.feed_forward_length", 4096_u32).clone()
}

/// Its experts are 100 wide, which is no whole strip or chunk.
pub fn granitemoe() -> Patch {
    let mut model = Patch::of(LLAMA);
    route(&mut model, "granitemoe", 2, rotate_rows);
    model.take("rope_freqs.weight");
    model.set("granitemoe.embedding_scale", 0.004_f32).set("granitemoe.residual_scale", 0.003_f32);
    model.set("granitemoe.attention.scale", 0.07_f32).set("granitemoe.logit_scale", 0.7_f32).clone()
}

/// Five layers, so that the one without RoPE has another after it.
pub fn smollm3() -> Patch {
    let mut model = Patch::of(LLAMA);
    model.rename_architecture("smollm3").set("smollm3.block_count", 5_u32).take("rope_freqs.weight");
    for layer in 2..5 {
        let from = format!("blk.{}.", layer % 2);
        for tensor in model.tensors.clone().into_iter().filter(|tensor| tensor.name.starts_with(&from)) {
            model.add(Tensor { name: tensor.name.replace(&from, &format!("blk.{layer}.")), ..tensor });
        }
    }
    model
}

/// A layer's gate and up experts in one tensor.
pub fn fuse(model: &mut Patch, layer: usize) {
    let [gate, up] = ["gate", "up"].map(|role| model.take(&format!("blk.{layer}.ffn_{role}_exps.weight")));
    let each = gate.bytes.len() / EXPERTS as usize;
    let bytes = gate.bytes.chunks(each).zip(up.bytes.chunks(each)).flat_map(|(gate, up)| [gate, up].concat()).collect();
    let (name, shape) =
        (format!("blk.{layer}.ffn_gate_up_exps.weight"), vec![gate.shape[0], 2 * gate.shape[1], EXPERTS]);
    model.add(Tensor { name, shape, kind: gate.kind, bytes });
}
