//! A language model's tensors, by their names in a checkpoint and in GGUF.

use anyhow::{Result, bail};

use super::config::Config;
use super::refusal::Unsupported;
use super::weights::{Form, Planner};
use crate::format::quoted;

pub fn claim_all(planner: &mut Planner, config: &Config) -> Result<()> {
    let [tokens, width] = [config.vocab_size, config.hidden_size].map(|size| size as usize);
    planner.claim("model.embed_tokens", "token_embd", &[tokens, width], Form::Plain)?;
    for layer in 0..config.num_hidden_layers {
        for (from, to, shape, form) in layer_tensors(config) {
            planner.claim(&format!("model.layers.{layer}.{from}"), &format!("blk.{layer}.{to}"), &shape, form)?;
        }
    }
    planner.claim("model.norm", "output_norm", &[width], Form::Plain)?;
    if !config.is_tied() {
        planner.claim("lm_head", "output", &[tokens, width], Form::Plain)?;
    }
    // Old checkpoints store the rotary frequencies, which follow from the base.
    match planner.unclaimed().iter().find(|name| *name != "lm_head.weight" && !name.ends_with("rotary_emb.inv_freq")) {
        Some(name) => bail!(Unsupported::model(format!("tensor {} has no place in the import", quoted(name)))),
        None => Ok(()),
    }
}

fn layer_tensors(config: &Config) -> Vec<(&'static str, &'static str, Vec<usize>, Form)> {
    let [width, inner, head] = [config.hidden_size, config.intermediate_size, config.head_width()].map(|n| n as usize);
    let (queries, keys) = (config.num_attention_heads as usize * head, config.key_value_heads() as usize * head);
    let mut tensors = vec![
        ("input_layernorm", "attn_norm", vec![width], Form::Plain),
        ("self_attn.q_proj", "attn_q", vec![queries, width], Form::Rotary(head)),
        ("self_attn.k_proj", "attn_k", vec![keys, width], Form::Rotary(head)),
        ("self_attn.v_proj", "attn_v", vec![keys, width], Form::Plain),
        ("self_attn.o_proj", "attn_output", vec![width, queries], Form::Plain),
        ("post_attention_layernorm", "ffn_norm", vec![width], Form::Plain),
    ];
    match config.granite.as_ref().map(|granite| granite.num_local_experts as usize) {
        None => tensors.extend([
            ("mlp.gate_proj", "ffn_gate", vec![inner, width], Form::Plain),
            ("mlp.up_proj", "ffn_up", vec![inner, width], Form::Plain),
            ("mlp.down_proj", "ffn_down", vec![width, inner], Form::Plain),
        ]),
        Some(experts) => tensors.extend([
            ("block_sparse_moe.router.layer", "ffn_gate_inp", vec![experts, width], Form::Unquantised),
            ("block_sparse_moe.input_linear", "ffn_gate_exps", vec![experts, 2 * inner, width], Form::Half(0)),
            ("block_sparse_moe.input_linear", "ffn_up_exps", vec![experts, 2 * inner, width], Form::Half(1)),
            ("block_sparse_moe.output_linear", "ffn_down_exps", vec![experts, width, inner], Form::Plain),
        ]),
    }
    tensors
}
