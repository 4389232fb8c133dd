//! A whole language model, read from a file and checked. It serves as a target, or as a small draft.

use std::collections::BTreeSet;

use anyhow::Result;

use super::layer::GatedDelta;
use super::{Layer, Linear, MAX_LAYERS, Mixer, RmsNorm, Rotation, SelfAttention, Source};
use crate::backend::Pairing;
use crate::format::{Gguf, Tensor, quoted};

const ARCHITECTURES: [&str; 4] = ["qwen35", "qwen3", "qwen2", "llama"];
const MAX_VOCABULARY: usize = 1 << 22;
/// Positions stay exact in an f32 well beyond this.
const MAX_CONTEXT: usize = 1 << 22;

pub fn is_target_architecture(name: &str) -> bool {
    ARCHITECTURES.contains(&name)
}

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
    pub rotation: Rotation,
    pub layers: Vec<Layer>,
    pub output_norm: RmsNorm,
    pub output: Linear,
}

impl Model {
    pub fn read(source: &Source<'_>) -> Result<Self> {
        refuse_unsupported(source)?;
        let architecture = source.file.architecture().to_owned();
        let blocks = source.count("block_count", None, 1..=MAX_LAYERS)?;
        // The blocks after these are the MTP head.
        let depth = blocks - source.count("nextn_predict_layers", Some(0), 0..=blocks - 1)?;
        let width = source.width("embedding_length", 0)?;
        let pairing = if architecture == "llama" { Pairing::Adjacent } else { Pairing::Halves };
        let rotation = Rotation::read(source, width, pairing)?;
        let embedding = read_embedding(source, width)?;
        let output = if source.has("output.weight") { "output" } else { "token_embd" };
        let mut output = source.linear(width, &[(output, embedding.rows)])?;
        if source.has("output.bias") {
            output.bias = Some(source.vector("output.bias", embedding.rows)?);
        }
        let layers = (0..depth).map(|layer| read_layer(source, layer, width, rotation.head_size));
        let model = Self {
            layers: layers.collect::<Result<_>>()?,
            output_norm: source.rms_norm("output_norm", width)?,
            context_limit: source.count("context_length", None, 2..=usize::MAX)?.min(MAX_CONTEXT),
            architecture,
            width,
            embedding,
            rotation,
            output,
        };
        source.finish(|name| is_spare(name, depth..blocks))?;
        Ok(model)
    }

    pub fn vocabulary(&self) -> usize {
        self.embedding.rows
    }

    fn matrices(&self) -> impl Iterator<Item = &Linear> {
        self.layers.iter().flat_map(Layer::matrices).chain([&self.output])
    }

    /// The bytes that one pass reads.
    pub fn pass_bytes(&self) -> usize {
        self.matrices().map(Linear::bytes).sum()
    }

    pub fn describe(&self) -> String {
        let types: BTreeSet<_> = self.matrices().flat_map(|matrix| &matrix.parts).map(|part| part.kind).collect();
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
        format!("{} layers ({})", layers.len(), shapes.join("; "))
    }
}

fn refuse_unsupported(source: &Source<'_>) -> Result<()> {
    let architecture = source.file.architecture();
    let cause = if architecture == "clip" {
        "this is a vision tower (an mmproj file), not a language model".to_owned()
    } else if architecture.ends_with("moe") || source.get::<usize>("expert_count")?.is_some_and(|count| count > 0) {
        format!("this {} model has routed experts, which are not supported", quoted(architecture))
    } else if !is_target_architecture(architecture) {
        format!("architecture {} is not supported; these are: {}", quoted(architecture), ARCHITECTURES.join(", "))
    } else if source.file.keys().any(|key| key.contains(".attention.indexer.")) {
        "sparse attention (the attention.indexer keys) is not supported".to_owned()
    } else if let Some(name) = source.file.tensor_names().find(|name| name.ends_with(".scale")) {
        format!("weights with a separate scale, as in NVFP4, are not supported: tensor {}", quoted(name))
    } else if is_lone_mtp_head(source.file) {
        "this file holds only an MTP head, which cannot run by itself: give it as --draft".to_owned()
    } else {
        return Ok(());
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
    if source.file.architecture() != "qwen35" {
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
