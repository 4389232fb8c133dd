//! A DFlash or DFlash2 checkpoint's keys and tensors, in llama.cpp's dialect.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value as Json;

use super::files::{CONFIG, Metadata, keyed, read_json};
use super::weights::{Planner, Safetensors};
use crate::format::{Value, quoted};

/// Keys of the configuration, and of the file. The draft's reader checks the values, and the tensors' shapes.
const COUNTS: [(&str, &str); 14] = [
    ("num_hidden_layers", "dflash.block_count"),
    ("max_position_embeddings", "dflash.context_length"),
    ("hidden_size", "dflash.embedding_length"),
    ("intermediate_size", "dflash.feed_forward_length"),
    ("num_attention_heads", "dflash.attention.head_count"),
    ("num_key_value_heads", "dflash.attention.head_count_kv"),
    ("head_dim", "dflash.attention.key_length"),
    ("original_max_position_embeddings", "dflash.rope.scaling.original_context_length"),
    ("block_size", "dflash.block_size"),
    ("mask_token_id", "tokenizer.ggml.mask_token_id"),
    ("conv_kernel_size", "dflash.conv_kernel_size"),
    ("conv_group_size", "dflash.conv_group_size"),
    ("selector_rank", "dflash.selector_rank"),
    ("selector_top_k", "dflash.selector_top_k"),
];
const NUMBERS: [(&str, &str); 6] = [
    ("rms_norm_eps", "dflash.attention.layer_norm_rms_epsilon"),
    ("rope_theta", "dflash.rope.freq_base"),
    ("factor", "dflash.rope.scaling.factor"),
    ("input_embedding_scale", "dflash.embedding_scale"),
    ("output_multiplier", "dflash.logit_scale"),
    ("final_logit_softcapping", "dflash.final_logit_softcapping"),
];
const TENSORS: [(&str, &str); 8] = [
    ("fc.weight", "fc.weight"),
    ("hidden_norm.weight", "enc.output_norm.weight"),
    ("norm.weight", "output_norm.weight"),
    ("embed_tokens.weight", "token_embd.weight"),
    ("lm_head.weight", "output.weight"),
    ("candidate_selector.hidden_projection.weight", "selector_hidden.weight"),
    ("candidate_selector.predecessor_codebook", "selector_predecessor.weight"),
    ("candidate_selector.successor_codebook", "selector_successor.weight"),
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

/// Whether the folder's configuration is that of a draft, supported or not.
pub fn is_in(folder: &Path) -> Result<bool> {
    let names = read_json::<Json>(folder, CONFIG)?["architectures"].to_string();
    Ok(names.contains("DFlash") || names.contains("DSpark"))
}

pub struct DraftConfig {
    /// As written, apart from white space.
    pub text: String,
    pub metadata: Metadata,
}

impl DraftConfig {
    pub fn read(folder: &Path) -> Result<Self> {
        let config = Config(read_json(folder, CONFIG)?);
        Ok(Self { text: config.0.to_string(), metadata: config.metadata().context(CONFIG)? })
    }
}

pub fn open_weights(folder: &Path) -> Result<Safetensors> {
    Safetensors::open(folder, claim_all)
}

fn claim_all(planner: &mut Planner) -> Result<()> {
    let find = |names: &[(&str, &'static str)], name: &str| Some(names.iter().find(|pair| pair.0 == name)?.1);
    let in_layer = |name: &str| {
        let (layer, rest) = name.strip_prefix("layers.")?.split_once('.')?;
        Some(format!("blk.{}.{}", layer.parse::<u16>().ok()?, find(&LAYER_TENSORS, rest)?))
    };
    for name in planner.unclaimed() {
        match find(&TENSORS, &name).map(str::to_owned).or_else(|| in_layer(&name)) {
            Some(renamed) => planner.claim_as_it_is(&name, renamed)?,
            None if name == "d2t" => planner.claim_offsets(&name)?,
            // The inverse of d2t, and frequencies that follow from the base.
            None if name == "t2d" || name.ends_with("rotary_emb.inv_freq") => {}
            None => bail!("tensor {} has no place in a DFlash draft", quoted(&name)),
        }
    }
    Ok(())
}

struct Config(Json);

impl Config {
    /// Releases differ in which keys they nest.
    fn get<T: serde::de::DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let nests = ["dflash_config", "rope_parameters", "rope_scaling"].map(|nest| &self.0[nest]);
        let value = nests.into_iter().chain([&self.0]).map(|nest| &nest[key]).find(|value| !value.is_null());
        value.map(|value| T::deserialize(value).with_context(|| key.to_owned())).transpose()
    }

    fn metadata(&self) -> Result<Metadata> {
        let kind = self.get::<Vec<String>>("architectures")?.unwrap_or_default().join(", ");
        ensure!(!kind.contains("DSpark"), "DSpark drafts are not supported");
        ensure!(
            matches!(kind.as_str(), "DFlashDraftModel" | "DFlash2DraftModel"),
            "its architecture is {}, but a draft's folder must hold DFlashDraftModel or DFlash2DraftModel",
            quoted(&kind)
        );
        ensure!(self.get::<String>("hidden_act")?.is_none_or(|name| name == "silu"), "hidden_act is not silu");
        let mut metadata = vec![("general.architecture", Value::Text("dflash".to_owned()))];
        for (from, to) in COUNTS {
            metadata.extend(self.get(from)?.map(|count| (to, Value::U32(count))));
        }
        for (from, to) in NUMBERS {
            metadata.extend(self.get(from)?.map(|number| (to, Value::F32(number))));
        }
        if let Some(taps) = self.get::<Vec<u16>>("target_layer_ids")? {
            metadata.push(("dflash.target_layers", Value::I32s(taps.iter().map(|&tap| i32::from(tap) + 1).collect())));
        }
        let scaling = self.get::<String>("rope_type")?.or(self.get("type")?).filter(|kind| kind != "default");
        metadata.extend(scaling.map(|kind| ("dflash.rope.scaling.type", Value::Text(kind))));
        let causal = self.get("is_causal")?.or(self.get("causal")?);
        metadata.extend(causal.map(|causal| ("dflash.attention.causal", Value::Bool(causal))));
        let window = self.get("sliding_window")?.filter(|_| self.0["use_sliding_window"] != false);
        if let (Some(window), Some(kinds)) = (window, self.get::<Vec<String>>("layer_types")?) {
            let pattern = kinds.iter().map(|kind| i32::from(kind == "sliding_attention")).collect();
            metadata.push(("dflash.attention.sliding_window", Value::U32(window)));
            metadata.push(("dflash.attention.sliding_window_pattern", Value::I32s(pattern)));
        }
        Ok(keyed(metadata))
    }
}
