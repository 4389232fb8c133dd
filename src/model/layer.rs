//! The weights of one layer, in any of the spellings that converters use.

use anyhow::Result;

use super::architecture::Architecture;
use super::feed_forward::FeedForward;
use super::source::Source;
use super::weights::{Linear, RmsNorm};
use crate::backend::{CONV_TAPS, DELTA_HEAD};
use crate::format::Tensor;

const MAX_HEADS: usize = 1024;

pub struct Layer {
    pub mixer_norm: RmsNorm,
    pub mixer: Mixer,
    /// From the mixer's result back to the stream.
    pub mixer_output: Linear,
    pub feed_forward: FeedForward,
}

pub enum Mixer {
    Attention(SelfAttention),
    DeltaNet(GatedDelta),
}

pub struct SelfAttention {
    /// q | k | v.
    pub input: Linear,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    pub query_norm: Option<RmsNorm>,
    pub key_norm: Option<RmsNorm>,
    pub gated: bool,
    pub has_rope: bool,
    pub window: Option<usize>,
    pub causal: bool,
}

pub struct GatedDelta {
    /// q | k | v | z | beta | alpha.
    pub input: Linear,
    pub key_heads: usize,
    pub value_heads: usize,
    pub convolution: Vec<f32>,
    pub decay_rate: Vec<f32>,
    pub decay_bias: Vec<f32>,
    pub norm: RmsNorm,
}

fn name(layer: usize, stem: &str) -> String {
    format!("blk.{layer}.{stem}")
}

impl Layer {
    pub fn read(source: &Source<'_>, layer: usize, width: usize, mixer: Mixer) -> Result<Self> {
        let (output, mixed) = match &mixer {
            Mixer::Attention(attention) => ("attn_output", attention.heads * attention.head_size),
            Mixer::DeltaNet(delta) => ("ssm_out", delta.value_heads * DELTA_HEAD),
        };
        Ok(Self {
            mixer_norm: source.rms_norm(&name(layer, "attn_norm"), width)?,
            mixer,
            mixer_output: source.linear(mixed, &[(name(layer, output), width)])?,
            feed_forward: FeedForward::read(source, layer, width)?,
        })
    }

    /// All its matrices, routed experts included.
    pub fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        let input = match &self.mixer {
            Mixer::Attention(attention) => &attention.input,
            Mixer::DeltaNet(delta) => &delta.input,
        };
        input.parts.iter().chain(&self.mixer_output.parts).chain(self.feed_forward.tensors())
    }
}

impl SelfAttention {
    /// A causal layer with no window.
    pub fn read(source: &Source<'_>, layer: usize, width: usize, head_size: usize) -> Result<Self> {
        let heads = source.count_at("attention.head_count", layer, None, MAX_HEADS)?;
        let kv_heads = source.count_at("attention.head_count_kv", layer, Some(heads), heads)?;
        if !heads.is_multiple_of(kv_heads) {
            return Err(source.refusal(format_args!("{heads} query heads cannot share {kv_heads} key heads")));
        }
        let Architecture { hybrid: gated, head_norms, nope_interval, .. } =
            Architecture::of_layers(source.file.architecture());
        let (queries, keys) = (heads * head_size * (1 + usize::from(gated)), kv_heads * head_size);
        let input = if source.has(&name(layer, "attn_qkv.weight")) {
            source.linear(width, &[(name(layer, "attn_qkv"), queries + 2 * keys)])?
        } else {
            let parts = [("attn_q", queries), ("attn_k", keys), ("attn_v", keys)];
            source.linear(width, &parts.map(|(stem, rows)| (name(layer, stem), rows)))?
        };
        let norm = |stem| head_norms.then(|| source.rms_norm(&name(layer, stem), head_size)).transpose();
        let (query_norm, key_norm) = (norm("attn_q_norm")?, norm("attn_k_norm")?);
        let has_rope = nope_interval.is_none_or(|interval| !(layer + 1).is_multiple_of(interval));
        Ok(Self {
            input,
            heads,
            kv_heads,
            head_size,
            query_norm,
            key_norm,
            gated,
            has_rope,
            window: None,
            causal: true,
        })
    }

    /// The part of the input matrix that gives k | v.
    pub fn keys_and_values(&self) -> Linear {
        self.input.last_rows(2 * self.kv_heads * self.head_size)
    }
}

impl GatedDelta {
    pub fn read(source: &Source<'_>, layer: usize, width: usize) -> Result<Self> {
        let (key_heads, value_heads) = delta_heads(source)?;
        let (channels, values) = ((2 * key_heads + value_heads) * DELTA_HEAD, value_heads * DELTA_HEAD);
        let has = |stem| source.has(&name(layer, stem));
        let mut parts = if has("attn_qkv_gate.weight") {
            vec![("attn_qkv_gate", channels + values)]
        } else {
            vec![("attn_qkv", channels), ("attn_gate", values)]
        };
        if has("ssm_beta_alpha.weight") {
            parts.push(("ssm_beta_alpha", 2 * value_heads));
        } else {
            parts.extend([("ssm_beta", value_heads), ("ssm_alpha", value_heads)]);
        }
        let parts: Vec<_> = parts.into_iter().map(|(stem, rows)| (name(layer, stem), rows)).collect();
        Ok(Self {
            input: source.linear(width, &parts)?,
            key_heads,
            value_heads,
            convolution: source.matrix(&name(layer, "ssm_conv1d.weight"), CONV_TAPS, channels)?.to_f32(),
            decay_rate: source.vector(&name(layer, "ssm_a"), value_heads)?,
            // Ollama's files leave the suffix out.
            decay_bias: source
                .vector(&name(layer, if has("ssm_dt") { "ssm_dt" } else { "ssm_dt.bias" }), value_heads)?,
            norm: source.rms_norm(&name(layer, "ssm_norm"), DELTA_HEAD)?,
        })
    }
}

/// The numbers of key heads and value heads, which the keys borrowed from Mamba hold despite their names.
fn delta_heads(source: &Source<'_>) -> Result<(usize, usize)> {
    let value_heads = source.count("ssm.time_step_rank", None, 1..=MAX_HEADS)?;
    let key_heads = source.count("ssm.group_count", None, 1..=value_heads)?;
    let inner = value_heads * DELTA_HEAD;
    for (key, only) in [("ssm.state_size", DELTA_HEAD), ("ssm.conv_kernel", CONV_TAPS), ("ssm.inner_size", inner)] {
        source.count(key, Some(only), only..=only)?;
    }
    if !value_heads.is_multiple_of(key_heads) {
        return Err(source.refusal(format_args!("{value_heads} value heads cannot share {key_heads} key heads")));
    }
    if key_heads != value_heads && source.get("ssm.v_head_reordered")? == Some(false) {
        return Err(source.refusal("value heads that are grouped (ssm.v_head_reordered is false) are not supported"));
    }
    Ok((key_heads, value_heads))
}
