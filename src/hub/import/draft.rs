//! The tensors of a DFlash, DFlash2 or DSpark checkpoint, by their names there and in llama.cpp's dialect.

use std::path::Path;

use anyhow::{Result, bail};

use super::draft_config::DraftConfig;
use super::weights::{Planner, Safetensors};
use crate::format::quoted;

const TENSORS: [(&str, &str); 10] = [
    ("fc.weight", "fc.weight"),
    ("hidden_norm.weight", "enc.output_norm.weight"),
    ("norm.weight", "output_norm.weight"),
    ("embed_tokens.weight", "token_embd.weight"),
    ("lm_head.weight", "output.weight"),
    ("candidate_selector.hidden_projection.weight", "selector_hidden.weight"),
    ("candidate_selector.predecessor_codebook", "selector_predecessor.weight"),
    ("candidate_selector.successor_codebook", "selector_successor.weight"),
    ("markov_head.markov_w1.weight", "markov_w1.weight"),
    ("markov_head.markov_w2.weight", "markov_w2.weight"),
];
const LAYER_TENSORS: [(&str, &str); 15] = [
    ("input_layernorm.weight", "attn_norm.weight"),
    ("self_attn.q_proj.weight", "attn_q.weight"),
    ("self_attn.k_proj.weight", "attn_k.weight"),
    ("self_attn.v_proj.weight", "attn_v.weight"),
    ("self_attn.o_proj.weight", "attn_output.weight"),
    ("self_attn.q_norm.weight", "attn_q_norm.weight"),
    ("self_attn.k_norm.weight", "attn_k_norm.weight"),
    ("post_attention_layernorm.weight", "ffn_norm.weight"),
    ("mlp.gate_proj.weight", "ffn_gate.weight"),
    ("mlp.up_proj.weight", "ffn_up.weight"),
    ("mlp.down_proj.weight", "ffn_down.weight"),
    ("attention_conv.base_kernel", "attn_conv_base"),
    ("attention_conv.kernel_projection.weight", "attn_conv_proj.weight"),
    ("mlp_conv.base_kernel", "ffn_conv_base"),
    ("mlp_conv.kernel_projection.weight", "ffn_conv_proj.weight"),
];

pub fn open_weights(folder: &Path, config: &DraftConfig) -> Result<Safetensors> {
    Safetensors::open(folder, |planner| claim_all(planner, config))
}

fn claim_all(planner: &mut Planner, config: &DraftConfig) -> Result<()> {
    let find = |names: &[(&str, &'static str)], name: &str| Some(names.iter().find(|pair| pair.0 == name)?.1);
    let in_layer = |name: &str| {
        let (layer, rest) = name.strip_prefix("layers.")?.split_once('.')?;
        Some(format!("blk.{}.{}", layer.parse::<u16>().ok()?, find(&LAYER_TENSORS, rest)?))
    };
    let names = planner.unclaimed();
    let is_reduced = names.iter().any(|name| name == "d2t");
    let is_copy = |name: &str| name == "embed_tokens.weight" || name == "lm_head.weight" && !is_reduced;
    for stored in &names {
        // SpecForge once kept both heads under this name.
        let name = stored.strip_prefix("logit_head.").unwrap_or(stored);
        match find(&TENSORS, name).map(str::to_owned).or_else(|| in_layer(name)) {
            _ if config.copies_target && is_copy(name) || is_spare(name) => {}
            Some(renamed) => planner.claim_as_it_is(stored, renamed)?,
            None if name == "d2t" => planner.claim_offsets(name)?,
            None => bail!("tensor {} has no place in a DFlash or DSpark draft", quoted(name)),
        }
    }
    Ok(())
}

/// The inverse of `d2t` and the rotary frequencies follow from the rest, and the verifier's tensors serve only training.
/// The confidence head cannot rank siblings, and the automatic budget learns what it would tell.
fn is_spare(name: &str) -> bool {
    name == "t2d"
        || name.ends_with("rotary_emb.inv_freq")
        || name.starts_with("verifier_")
        || name.starts_with("confidence_head.")
}
