//! A whole language model, read from a file and checked. It serves as a target, or as a small draft.

use std::collections::BTreeSet;

use anyhow::Result;

use super::architecture::{ARCHITECTURES, Architecture};
use super::keys::check_unread_keys;
use super::layer::{GatedDelta, Layer, Mixer, SelfAttention};
use super::rope::Rotation;
use super::source::{MAX_LAYERS, Source};
use super::weights::{Linear, RmsNorm};
use crate::backend::ExpertLayer;
use crate::format::{Gguf, Tensor, quoted};
use crate::support::setting::DRAFT;

const MAX_VOCABULARY: usize = 1 << 22;
/// Positions stay exact in an f32 well beyond this.
const MAX_CONTEXT: usize = 1 << 22;

/// Whether this is the side file of an MTP head.
pub fn is_lone_mtp_head(file: &Gguf) -> bool {
    file.tensor("blk.0.attn_norm.weight").is_none() && file.tensor_names().any(|name| name.contains(".nextn."))
}

pub struct Model {
    pub architecture: String,
    pub width: usize,
    pub context_limit: usize,
    /// One row per token. It stays in the file: the host decodes the rows that a pass needs.
    pub embedding: Tensor,
    /// What those rows are multiplied by.
    pub embedding_scale: f32,
    pub rotation: Rotation,
    pub layers: Vec<Layer>,
    pub output_norm: RmsNorm,
    pub output: Linear,
    /// What the user should hear about the file.
    pub notice: Option<String>,
}

impl Model {
    pub fn read(source: &Source<'_>) -> Result<Self> {
        let architecture = supported_architecture(source)?;
        let blocks = source.count("block_count", None, 1..=MAX_LAYERS)?;
        // The blocks after these are the MTP head.
        let depth = blocks - source.count("nextn_predict_layers", Some(0), 0..=blocks - 1)?;
        let width = source.width("embedding_length", 0)?;
        let rotation = Rotation::read(source, width, architecture.pairing)?;
        let embedding = read_embedding(source, width)?;
        let output = if source.has("output.weight") { "output" } else { "token_embd" };
        let mut output = source.linear(width, &[(output, embedding.rows)])?;
        if source.has("output.bias") {
            output.bias = Some(source.vector("output.bias", embedding.rows)?);
        }
        let layers = (0..depth).map(|layer| read_layer(source, layer, width, rotation.head_size));
        let mut model = Self {
            layers: layers.collect::<Result<_>>()?,
            output_norm: source.rms_norm("output_norm", width)?,
            context_limit: source.count("context_length", None, 2..=usize::MAX)?.min(MAX_CONTEXT),
            architecture: architecture.name.to_owned(),
            embedding_scale: 1.0,
            notice: None,
            width,
            embedding,
            rotation,
            output,
        };
        if architecture.scaled {
            model.fold_scales(source)?;
        }
        model.notice = check_unread_keys(source)?;
        source.finish(|name| is_spare(name, depth..blocks))?;
        Ok(model)
    }

    pub fn vocabulary(&self) -> usize {
        self.embedding.rows
    }

    fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        self.layers.iter().flat_map(Layer::tensors).chain(&self.output.parts)
    }

    pub fn experts(&self) -> impl Iterator<Item = &ExpertLayer> {
        self.layers.iter().filter_map(|layer| layer.feed_forward.experts())
    }

    /// The bytes of all matrices.
    pub fn weight_bytes(&self) -> usize {
        self.tensors().map(Tensor::byte_count).sum()
    }

    /// The bytes that a pass over one token reads.
    pub fn pass_bytes(&self) -> usize {
        let idle = |layer: &ExpertLayer| {
            let routed: usize = layer.stacks().iter().map(|stack| stack.byte_count()).sum();
            routed / layer.count() * (layer.count() - layer.used)
        };
        self.weight_bytes() - self.experts().map(idle).sum::<usize>()
    }

    /// Folds Granite's four factors into the norms, the embedding and RoPE, so that no back end needs to know of them.
    ///
    /// The stream is kept divided by the factor on the residuals. Only its norms read it, and they need only a new epsilon.
    fn fold_scales(&mut self, source: &Source<'_>) -> Result<()> {
        // As in llama.cpp, zero means none.
        let factor = |key| match source.get::<f32>(key)? {
            None | Some(0.0) => Ok(None),
            written => source.positive(key, written).map(Some),
        };
        let residual = factor("residual_scale")?.unwrap_or(1.0);
        self.embedding_scale = factor("embedding_scale")?.unwrap_or(1.0) / residual;
        let norms = self.layers.iter_mut().flat_map(|layer| [&mut layer.mixer_norm, &mut layer.feed_forward.norm]);
        norms.chain([&mut self.output_norm]).for_each(|norm| norm.epsilon /= residual * residual);
        let divisor = factor("logit_scale")?.unwrap_or(1.0);
        let biases = self.output.bias.iter_mut().flatten();
        self.output_norm.weight.iter_mut().chain(biases).for_each(|value| *value /= divisor);
        factor("attention.scale")?.map_or(Ok(()), |scale| self.rotation.scale_scores(source, scale))
    }

    pub fn describe(&self) -> String {
        let types: BTreeSet<_> = self.tensors().map(|tensor| tensor.kind).collect();
        let types: Vec<String> = types.iter().map(|kind| format!("{kind:?}")).collect();
        format!(
            "{}, {}, width {}, vocabulary {}, context {}, {}",
            self.architecture,
            Layer::describe(&self.layers),
            self.width,
            self.vocabulary(),
            self.context_limit,
            types.join(" ")
        )
    }
}

impl Layer {
    /// How many layers there are of each shape.
    pub fn describe(layers: &[Self]) -> String {
        let mut shapes: Vec<(String, usize)> = Vec::new();
        for layer in layers {
            let shape = match &layer.mixer {
                Mixer::Attention(SelfAttention { heads, kv_heads, head_size, window, .. }) => {
                    let window = window.map(|window| format!(" and a window of {window}")).unwrap_or_default();
                    format!("attention with {heads}/{kv_heads} heads of {head_size}{window}")
                }
                Mixer::DeltaNet(delta) => format!("delta-net with {}/{} heads", delta.value_heads, delta.key_heads),
            };
            match shapes.iter_mut().find(|(known, _)| *known == shape) {
                Some((_, count)) => *count += 1,
                None => shapes.push((shape, 1)),
            }
        }
        let shapes: Vec<String> = shapes.iter().map(|(shape, count)| format!("{count} {shape}")).collect();
        let experts = layers.iter().find_map(|layer| layer.feed_forward.experts()).map(|experts| {
            let shared = if experts.shared.is_some() { " and a shared one" } else { "" };
            format!(", {} of {} experts{shared}", experts.used, experts.count())
        });
        format!("{} layers ({}){}", layers.len(), shapes.join("; "), experts.unwrap_or_default())
    }
}

fn supported_architecture(source: &Source<'_>) -> Result<Architecture> {
    let name = source.file.architecture();
    let Some(architecture) = Architecture::named(name) else {
        let known = ARCHITECTURES.map(|known| known.name).join(", ");
        return Err(source.refusal(match name {
            "clip" => "this is a vision tower (an mmproj file), not a language model".to_owned(),
            "qwen4exp" => "architecture qwen4exp (Qwen4, Qwen3.8-Flash-Next) is not supported: it needs several \
                           residual streams, an n-gram table and sparse attention"
                .to_owned(),
            _ => format!("architecture {} is not supported; these are: {known}", quoted(name)),
        }));
    };
    let cause = if !architecture.experts && source.get::<usize>("expert_count")?.is_some_and(|count| count > 0) {
        format!("routed experts are not supported in a {name} model")
    } else if source.file.keys().any(|key| key.contains(".attention.indexer.")) {
        "sparse attention (the attention.indexer keys) is not supported".to_owned()
    } else if let Some(name) = source.file.tensor_names().find(|name| name.ends_with(".scale")) {
        format!("weights with a separate scale, as in NVFP4, are not supported: tensor {}", quoted(name))
    } else if is_lone_mtp_head(source.file) {
        format!("this file holds only an MTP head, which cannot run by itself: give it as {DRAFT}")
    } else {
        return Ok(architecture);
    };
    Err(source.refusal(cause))
}

fn read_embedding(source: &Source<'_>, width: usize) -> Result<Tensor> {
    let tokens = source.tensor("token_embd.weight")?.rows;
    if !(1..=MAX_VOCABULARY).contains(&tokens) {
        return Err(source.refusal(format_args!("a vocabulary of {tokens} is outside 1 to {MAX_VOCABULARY}")));
    }
    source.matrix("token_embd.weight", width, tokens)
}

fn read_layer(source: &Source<'_>, layer: usize, width: usize, head_size: usize) -> Result<Layer> {
    let mixer = if is_recurrent(source, layer)? {
        Mixer::DeltaNet(GatedDelta::read(source, layer, width)?)
    } else {
        Mixer::Attention(SelfAttention::read(source, layer, width, head_size)?)
    };
    Layer::read(source, layer, width, mixer)
}

fn is_recurrent(source: &Source<'_>, layer: usize) -> Result<bool> {
    if !Architecture::of_layers(source.file.architecture()).hybrid {
        return Ok(false);
    }
    let interval = source.count("full_attention_interval", Some(4), 1..=MAX_LAYERS)?;
    Ok(source.item("attention.recurrent_layers", layer)?.unwrap_or(!(layer + 1).is_multiple_of(interval)))
}

/// The MTP head, and the vision tower that Ollama keeps in the same file.
fn is_spare(name: &str, head_blocks: std::ops::Range<usize>) -> bool {
    let block = name.strip_prefix("blk.").and_then(|rest| rest.split('.').next()?.parse().ok());
    block.is_some_and(|block| head_blocks.contains(&block)) || name.starts_with("v.") || name.starts_with("mtp.")
}
