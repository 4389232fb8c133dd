//! A checkpoint's `config.json`. What we would not carry over is refused.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use super::{CONFIG, Metadata, read_json};
use crate::format::{Value, quoted};

/// llama.cpp's number for a file that is mostly Q8_0.
const MOSTLY_Q8_0: u32 = 7;
/// With this bound, no product of two sizes overflows.
const LARGEST_SIZE: u32 = 1 << 20;

#[derive(Deserialize)]
pub struct Config {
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
    #[serde(default)]
    pub tie_word_embeddings: bool,
}

#[derive(Deserialize)]
struct Rope {
    rope_type: Option<String>,
    rope_theta: Option<f32>,
}

#[derive(Deserialize)]
struct Kind {
    model_type: String,
}

impl Config {
    pub fn read(folder: &Path) -> Result<Self> {
        let Kind { model_type } = read_json(folder, CONFIG)?;
        ensure!(model_type == "llama", "its model type is {}, and only llama can be imported", quoted(&model_type));
        let config: Self = read_json(folder, CONFIG)?;
        config.check().context(CONFIG)?;
        Ok(config)
    }

    fn check(&self) -> Result<()> {
        let unscaled = self.rope_scaling.as_ref().is_none_or(|rope| rope.rope_type.as_deref() == Some("default"));
        ensure!(unscaled, "scaled rotary positions cannot be imported");
        ensure!(self.hidden_act.as_ref().is_none_or(|name| name == "silu"), "hidden_act is not silu");
        let in_range = |size: &u32| (1..=LARGEST_SIZE).contains(size);
        let widths = [self.vocab_size, self.hidden_size, self.intermediate_size];
        let counts = [self.num_hidden_layers, self.num_attention_heads, self.key_value_heads()];
        ensure!(
            widths.iter().chain(&counts).all(in_range) && in_range(&self.head_width()),
            "a size or a count is outside 1 to {LARGEST_SIZE}"
        );
        ensure!(self.head_width().is_multiple_of(2), "the width of a head is odd");
        Ok(())
    }

    pub fn key_value_heads(&self) -> u32 {
        self.num_key_value_heads.unwrap_or(self.num_attention_heads)
    }

    pub fn head_width(&self) -> u32 {
        self.head_dim.unwrap_or(self.hidden_size / self.num_attention_heads)
    }

    pub fn metadata(&self) -> Metadata {
        let rope_base = self.rope_scaling.as_ref().and_then(|rope| rope.rope_theta).or(self.rope_theta);
        vec![
            ("general.architecture", Value::Text("llama".to_owned())),
            ("general.file_type", Value::U32(MOSTLY_Q8_0)),
            ("general.quantization_version", Value::U32(2)),
            ("llama.vocab_size", Value::U32(self.vocab_size)),
            ("llama.block_count", Value::U32(self.num_hidden_layers)),
            ("llama.context_length", Value::U32(self.max_position_embeddings)),
            ("llama.embedding_length", Value::U32(self.hidden_size)),
            ("llama.feed_forward_length", Value::U32(self.intermediate_size)),
            ("llama.attention.head_count", Value::U32(self.num_attention_heads)),
            ("llama.attention.head_count_kv", Value::U32(self.key_value_heads())),
            ("llama.attention.key_length", Value::U32(self.head_width())),
            ("llama.attention.value_length", Value::U32(self.head_width())),
            ("llama.attention.layer_norm_rms_epsilon", Value::F32(self.rms_norm_eps)),
            ("llama.rope.dimension_count", Value::U32(self.head_width())),
            ("llama.rope.freq_base", Value::F32(rope_base.unwrap_or(10_000.0))),
        ]
    }
}
