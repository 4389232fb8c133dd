//! A DFlash draft in llama.cpp's GGUF dialect, checked against its target.

use anyhow::Result;

use crate::backend::{MAX_ROWS, Pairing};
use crate::format::Tensor;
use crate::model::{Layer, Linear, MAX_LAYERS, Mixer, Model, Rotation, Scale, SelfAttention, Source};

const MAX_TAPS: usize = 64;

pub struct Weights {
    /// The target's layers whose outgoing stream is joined, counted from zero.
    pub taps: Vec<usize>,
    pub block_size: usize,
    pub mask_token: u32,
    /// From the joined taps to the context.
    pub fuse: Linear,
    pub context_norm: Scale,
    pub rotation: Rotation,
    pub layers: Vec<Layer>,
    pub output_norm: Scale,
    /// The target's, unless the file has its own.
    pub embedding: Tensor,
    pub embedding_scale: f32,
    pub own_output: Option<Linear>,
}

impl Weights {
    pub fn read(source: &Source<'_>, target: &Model) -> Result<Self> {
        refuse_relatives(source)?;
        let width = source.width("embedding_length", 0)?;
        if width != target.width {
            return Err(source.refusal(format_args!(
                "this draft is for a target of width {width}, but the target's width is {}",
                target.width
            )));
        }
        let taps = read_taps(source, target.layers.len())?;
        let rotation = Rotation::read(source, width, Pairing::Halves)?;
        let depth = source.count("block_count", None, 1..=MAX_LAYERS)?;
        let layers = (0..depth).map(|layer| read_layer(source, layer, width, rotation.head_size));
        let mut output_norm = source.scale("output_norm", width)?;
        let logit_scale = source.positive("logit_scale", Some(1.0))?;
        output_norm.weight.iter_mut().for_each(|weight| *weight *= logit_scale);
        let vocabulary = target.vocabulary();
        let own_embedding =
            source.has("token_embd.weight").then(|| source.matrix("token_embd.weight", width, vocabulary));
        let weights = Self {
            layers: layers.collect::<Result<_>>()?,
            block_size: source.count("block_size", Some(16), 2..=MAX_ROWS)?,
            mask_token: source.count("mask_token_id", None, 0..=vocabulary - 1)? as u32,
            fuse: source.linear(taps.len() * width, &[("fc", width)])?,
            context_norm: source.scale("enc.output_norm", width)?,
            embedding: own_embedding.transpose()?.unwrap_or_else(|| target.embedding.clone()),
            embedding_scale: source.positive("embedding_scale", Some(1.0))?,
            own_output: source
                .has("output.weight")
                .then(|| source.linear(width, &[("output", vocabulary)]))
                .transpose()?,
            taps,
            rotation,
            output_norm,
        };
        source.finish(|_| false)?;
        Ok(weights)
    }

    pub fn describe(&self) -> String {
        format!(
            "dflash, {}, width {}, blocks of {}, taps after layers {:?}, mask token {}",
            Layer::describe(&self.layers),
            self.embedding.columns,
            self.block_size,
            self.taps,
            self.mask_token
        )
    }
}

/// Other drafts have this architecture too, and would load and guess badly if their extra parts were left out.
fn refuse_relatives(source: &Source<'_>) -> Result<()> {
    let relatives =
        [("selector_hidden.weight", "DFlash2"), ("markov_w1.weight", "DSpark"), ("d2t", "reduced-vocabulary")];
    if let Some((tensor, kind)) = relatives.iter().find(|(tensor, _)| source.has(tensor)) {
        return Err(source.refusal(format_args!("{kind} drafts are not supported (this one has tensor {tensor})")));
    }
    if source.get::<f32>("final_logit_softcapping")?.is_some_and(|cap| cap != 0.0) {
        return Err(source.refusal("final_logit_softcapping is not supported; --draft-set it to 0 to do without"));
    }
    Ok(())
}

/// This dialect counts layers from one.
fn read_taps(source: &Source<'_>, target_layers: usize) -> Result<Vec<usize>> {
    let listed: Vec<usize> = source.require("target_layers")?;
    if !(1..=MAX_TAPS).contains(&listed.len()) {
        return Err(source.refusal(format_args!("target_layers lists {} taps, not 1 to {MAX_TAPS}", listed.len())));
    }
    if let Some(tap) = listed.iter().find(|tap| !(1..=target_layers).contains(tap)) {
        return Err(source.refusal(format_args!(
            "this draft taps layer {tap} (target_layers), but the target has layers 1 to {target_layers}"
        )));
    }
    Ok(listed.iter().map(|tap| tap - 1).collect())
}

/// As in the reference implementation, sliding layers are causal and the others are not, unless the file says.
fn read_layer(source: &Source<'_>, layer: usize, width: usize, head_size: usize) -> Result<Layer> {
    let window = source.count("attention.sliding_window", Some(0), 0..=i32::MAX as usize)?;
    let listed = source.item("attention.sliding_window_pattern", layer)?;
    let sliding = window > 0 && listed.unwrap_or(true);
    let attention = SelfAttention {
        window: sliding.then_some(window),
        causal: source.get("attention.causal")?.unwrap_or(sliding),
        ..SelfAttention::read(source, layer, width, head_size)?
    };
    Layer::read(source, layer, width, Mixer::Attention(attention))
}
