//! A checkpoint's `config.json`. What we would not carry over is refused.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::files::{CONFIG, Metadata, read_json};
use super::refusal::Unsupported;
use crate::format::{Value, quoted};
use crate::model::is_target_architecture;

/// Each has the same name as an architecture in GGUF.
const MODEL_TYPES: [&str; 3] = ["llama", "smollm3", "granitemoe"];
/// A `smollm3` file has no RoPE in each fourth layer, and no key to say otherwise.
const NOPE_INTERVAL: u32 = 4;
/// llama.cpp's number for a file that is mostly Q8_0.
const MOSTLY_Q8_0: u32 = 7;
/// With this bound, no product of two sizes overflows.
const LARGEST_SIZE: u32 = 1 << 20;

#[derive(Deserialize)]
pub struct Config {
    model_type: String,
    pub vocab_size: u32,
    pub hidden_size: u32,
    pub intermediate_size: u32,
    pub num_hidden_layers: u32,
    pub num_attention_heads: u32,
    num_key_value_heads: Option<u32>,
    head_dim: Option<u32>,
    max_position_embeddings: u32,
    rms_norm_eps: f32,
    rope_theta: Option<f32>,
    /// transformers 5 keeps the base here too, under the second name.
    #[serde(alias = "rope_parameters")]
    rope_scaling: Option<Rope>,
    hidden_act: Option<String>,
    tie_word_embeddings: Option<bool>,
    use_sliding_window: Option<bool>,
    /// Despite the name, SmolLM3 has a one here for each layer that has RoPE.
    no_rope_layers: Option<Vec<u8>>,
    no_rope_layer_interval: Option<u32>,
    #[serde(skip)]
    pub granite: Option<Granite>,
}

#[derive(Deserialize)]
pub struct Granite {
    pub num_local_experts: u32,
    num_experts_per_tok: u32,
    embedding_multiplier: f32,
    attention_multiplier: f32,
    residual_multiplier: f32,
    logits_scaling: f32,
}

#[derive(Deserialize)]
struct Rope {
    rope_type: Option<String>,
    rope_theta: Option<f32>,
}

#[derive(Deserialize)]
struct Kind {
    model_type: String,
    quantization_config: Option<IgnoredAny>,
}

fn other_type(model_type: &str) -> Unsupported {
    // GGUF's names have no underscores, and its `llama` stands for Mistral too.
    let architecture = model_type.trim_end_matches("_text").replace('_', "").replace("mistral", "llama");
    let runs = is_target_architecture(&architecture);
    let doubt = if runs { "" } else { ". draftree may not run that architecture from a GGUF file either" };
    let (name, types) = (quoted(model_type), MODEL_TYPES.join(", "));
    Unsupported::model(format!("its model type is {name}, and only these can be imported: {types}{doubt}"))
}

impl Config {
    pub fn read(folder: &Path) -> Result<Self> {
        let Kind { model_type, quantization_config } = read_json(folder, CONFIG)?;
        ensure!(MODEL_TYPES.contains(&&*model_type), other_type(&model_type));
        ensure!(quantization_config.is_none(), Unsupported::model("its weights are quantised"));
        let mut config: Self = read_json(folder, CONFIG)?;
        config.granite = (model_type == "granitemoe").then(|| read_json(folder, CONFIG)).transpose()?;
        config.check().context(CONFIG)?;
        Ok(config)
    }

    fn check(&self) -> Result<()> {
        let unscaled = self.rope_scaling.as_ref().is_none_or(|rope| rope.rope_type.as_deref() == Some("default"));
        ensure!(unscaled, Unsupported::model("scaled rotary positions cannot be imported"));
        ensure!(self.hidden_act.as_ref().is_none_or(|name| name == "silu"), "hidden_act is not silu");
        let in_range = |size: &u32| (1..=LARGEST_SIZE).contains(size);
        let widths = [self.vocab_size, self.hidden_size, self.intermediate_size];
        let counts = [self.num_hidden_layers, self.num_attention_heads, self.key_value_heads()];
        ensure!(
            widths.iter().chain(&counts).all(in_range) && in_range(&self.head_width()),
            "a size or a count is outside 1 to {LARGEST_SIZE}"
        );
        ensure!(self.head_width().is_multiple_of(2), "the width of a head is odd");
        ensure!(self.use_sliding_window != Some(true), "a sliding window cannot be imported");
        let is_usual = match &self.no_rope_layers {
            Some(flags) => (1..).zip(flags).all(|(layer, &flag)| (flag == 0) == (layer % NOPE_INTERVAL == 0)),
            None => self.no_rope_layer_interval.is_none_or(|interval| interval == NOPE_INTERVAL),
        };
        ensure!(is_usual, "only each fourth layer can be without rotary positions");
        Ok(())
    }

    /// Where the configuration is silent, transformers ties the output of SmolLM3 alone.
    pub fn is_tied(&self) -> bool {
        self.tie_word_embeddings.unwrap_or(self.model_type == "smollm3")
    }

    pub fn key_value_heads(&self) -> u32 {
        self.num_key_value_heads.unwrap_or(self.num_attention_heads)
    }

    pub fn head_width(&self) -> u32 {
        self.head_dim.unwrap_or(self.hidden_size / self.num_attention_heads)
    }

    pub fn metadata(&self) -> Metadata {
        let rope_base = self.rope_scaling.as_ref().and_then(|rope| rope.rope_theta).or(self.rope_theta);
        let usual_base = if self.model_type == "smollm3" { 2e6 } else { 1e4 };
        let mut own = vec![
            ("vocab_size", Value::U32(self.vocab_size)),
            ("block_count", Value::U32(self.num_hidden_layers)),
            ("context_length", Value::U32(self.max_position_embeddings)),
            ("embedding_length", Value::U32(self.hidden_size)),
            ("feed_forward_length", Value::U32(self.intermediate_size)),
            ("attention.head_count", Value::U32(self.num_attention_heads)),
            ("attention.head_count_kv", Value::U32(self.key_value_heads())),
            ("attention.key_length", Value::U32(self.head_width())),
            ("attention.value_length", Value::U32(self.head_width())),
            ("attention.layer_norm_rms_epsilon", Value::F32(self.rms_norm_eps)),
            ("rope.dimension_count", Value::U32(self.head_width())),
            ("rope.freq_base", Value::F32(rope_base.unwrap_or(usual_base))),
        ];
        if let Some(granite) = &self.granite {
            own.extend([
                ("expert_count", Value::U32(granite.num_local_experts)),
                ("expert_used_count", Value::U32(granite.num_experts_per_tok)),
                ("embedding_scale", Value::F32(granite.embedding_multiplier)),
                ("attention.scale", Value::F32(granite.attention_multiplier)),
                ("residual_scale", Value::F32(granite.residual_multiplier)),
                ("logit_scale", Value::F32(granite.logits_scaling)),
            ]);
        }
        let mut metadata = vec![
            ("general.architecture".into(), Value::Text(self.model_type.clone())),
            ("general.file_type".into(), Value::U32(MOSTLY_Q8_0)),
            ("general.quantization_version".into(), Value::U32(2)),
        ];
        metadata.extend(own.into_iter().map(|(key, value)| (format!("{}.{key}", self.model_type), value)));
        metadata
    }
}
