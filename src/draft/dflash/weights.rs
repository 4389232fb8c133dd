//! A DFlash, DFlash2 or DSpark draft, checked against its target.

use anyhow::Result;

use super::convolution::Wrapper;
use super::dialect::Dialect;
use super::markov::MarkovHead;
use super::selector::Selector;
use super::taps::{TAP_KEYS, read_taps};
use super::warnings::{Facts, MetadataWarning, warnings};
use crate::backend::{MAX_ROWS, Pairing};
use crate::draft::output::Output;
use crate::format::Tensor;
use crate::model::{Layer, Linear, MAX_LAYERS, Mixer, Model, RmsNorm, Rotation, SelfAttention, Source};
use crate::support::Monitor;
use crate::support::setting::DRAFT_SET;

const CAUSAL: &str = "attention.causal";
const FROM_ANCHOR: &str = "sample_from_anchor";
/// Narrowing costs a draft up to 2% of its tokens per step, which a smaller saving would not repay.
const LEAST_BYTES_TO_SAVE: usize = 128 << 20;

pub struct DflashWeights {
    /// The target's layers whose outgoing stream is joined, counted from zero.
    pub taps: Vec<usize>,
    pub block_size: usize,
    /// Whether the user has set the block's size, which `auto` then leaves alone.
    pub is_block_given: bool,
    /// The first row of a block that guesses. It is 0 if each row predicts the next position, and 1 if it predicts its own.
    pub first_row: usize,
    pub mask_token: u32,
    /// From the joined taps to the context.
    pub fuse: Linear,
    pub context_norm: RmsNorm,
    pub rotation: Rotation,
    pub layers: Vec<Layer>,
    pub output_norm: RmsNorm,
    /// The target's, unless the file has its own.
    pub embedding: Tensor,
    pub embedding_scale: f32,
    pub output: Output,
    /// The token of each row of that, if it covers only some of the vocabulary.
    pub output_tokens: Option<Vec<u32>>,
    /// Whether the matrices of the layers and of the context are loaded in four bits.
    pub is_narrowed: bool,
    /// Only DFlash2 has these.
    pub(super) wrappers: Vec<Wrapper>,
    pub(super) selector: Option<Selector>,
    /// Only DSpark has this.
    pub(super) markov_head: Option<MarkovHead>,
}

impl DflashWeights {
    pub fn read(source: &Source<'_>, dialect: Dialect, target: &Model, monitor: &dyn Monitor) -> Result<Self> {
        refuse_relatives(source)?;
        let (width, vocabulary) = (source.width("embedding_length", 0)?, target.vocabulary());
        if width != target.width {
            return Err(source.refusal(format_args!(
                "this draft is for a target of width {width}, but the target's width is {}",
                target.width
            )));
        }
        let (taps, guessed_taps) = read_taps(dialect, source, width, target.layers.len())?;
        let rotation = Rotation::read(source, width, Pairing::Halves)?;
        let depth = source.count("block_count", None, 1..=MAX_LAYERS)?;
        let mut selector = Selector::read(source, width, vocabulary)?;
        // Buun's converter writes false into every file.
        let stated = |causal: &bool| *causal || dialect != Dialect::Buun || source.is_overridden(CAUSAL);
        let causal = source.get(CAUSAL)?.filter(stated).or(selector.as_ref().map(|_| false));
        let layers = (0..depth).map(|layer| read_layer(source, layer, width, rotation.head_size, causal));
        let mut output_norm = source.rms_norm("output_norm", width)?;
        let logit_scale = source.positive("logit_scale", Some(1.0))?;
        output_norm.weight.iter_mut().for_each(|weight| *weight *= logit_scale);
        selector.iter_mut().for_each(|selector| selector.hidden_scale = logit_scale);
        let own_embedding =
            source.has("token_embd.weight").then(|| source.matrix("token_embd.weight", width, vocabulary));
        let output_tokens = source.has("d2t").then(|| read_output_tokens(source, vocabulary)).transpose()?;
        let output_rows = output_tokens.as_ref().map(Vec::len).or(source.has("output.weight").then_some(vocabulary));
        let markov_head = MarkovHead::read(source, vocabulary, output_rows.unwrap_or(vocabulary))?;
        if markov_head.is_some() && selector.is_some() {
            return Err(source.refusal("it has both DFlash2's selector and DSpark's Markov head"));
        }
        // llama.cpp's converter writes true for DFlash2 too, where it means nothing.
        let is_meant = selector.is_none() || is_import(source) || source.is_overridden(FROM_ANCHOR);
        let from_anchor = source.get(FROM_ANCHOR)?.filter(|_| is_meant).unwrap_or(markov_head.is_some());
        let (fuse, context_norm) = dialect.context_tensors();
        let layers: Vec<Layer> = layers.collect::<Result<_>>()?;
        let saved = layers.iter().flat_map(Layer::tensors).map(|part| part.byte_count() - part.narrowed().byte_count());
        let weights = Self {
            is_narrowed: source.get("narrow")?.unwrap_or(saved.sum::<usize>() >= LEAST_BYTES_TO_SAVE),
            layers,
            block_size: source.count("block_size", Some(16), 2..=MAX_ROWS)?,
            is_block_given: source.is_overridden("block_size"),
            first_row: usize::from(!from_anchor),
            mask_token: source.count("mask_token_id", None, 0..=vocabulary - 1)? as u32,
            fuse: source.linear(taps.len() * width, &[(fuse, width)])?,
            context_norm: source.rms_norm(context_norm, width)?,
            embedding: own_embedding.transpose()?.unwrap_or_else(|| target.embedding.clone()),
            embedding_scale: source.positive("embedding_scale", Some(1.0))?,
            output: Output::read(
                source,
                output_rows.map(|rows| source.linear(width, &[("output", rows)])).transpose()?,
            )?,
            wrappers: if selector.is_some() { Wrapper::read_all(source, depth, width)? } else { Vec::new() },
            output_tokens,
            selector,
            markov_head,
            taps,
            rotation,
            output_norm,
        };
        // The confidence head is not used.
        source.finish(|name| name.starts_with("conf_proj."))?;
        for warning in guessed_taps.into_iter().chain(weights.warnings(source, dialect, target)?) {
            monitor.notice(&format!("{}: {}", source.file.path().display(), warning.message()));
        }
        Ok(weights)
    }

    /// What the user has set gets no warning.
    fn warnings(&self, source: &Source<'_>, dialect: Dialect, target: &Model) -> Result<Vec<MetadataWarning>> {
        // An import has its trainer's own values, and the warnings know only the published DFlash drafts.
        if is_import(source) || self.markov_head.is_some() {
            return Ok(Vec::new());
        }
        let slides = |layer: &Layer| matches!(layer.mixer, Mixer::Attention(SelfAttention { window: Some(_), .. }));
        let mut warnings = warnings(Facts {
            dialect,
            is_dflash2: self.selector.is_some(),
            vocabulary: target.vocabulary(),
            width: target.width,
            target_layers: target.layers.len(),
            layers: self.layers.len(),
            taps: &self.taps,
            rope_base: source.get("rope.freq_base")?.unwrap_or_default(),
            mask_token: self.mask_token,
            slides: self.layers.iter().any(slides),
            causal: source.get(CAUSAL)?,
        });
        let is_tap_key = |key| TAP_KEYS.iter().any(|&(known, _)| known == key);
        let taps_are_set = TAP_KEYS.iter().any(|(key, _)| source.is_overridden(key));
        warnings.retain(|warning| {
            !(source.is_overridden(warning.fix[0].0) || taps_are_set && is_tap_key(warning.fix[0].0))
        });
        Ok(warnings)
    }

    pub fn kind(&self) -> &'static str {
        match (&self.selector, &self.markov_head) {
            (Some(_), _) => "dflash2",
            (_, Some(_)) => "dspark",
            _ => "dflash",
        }
    }

    pub fn describe(&self) -> String {
        format!(
            "{}, {}, width {}, blocks of {}{}, taps after layers {:?}, mask token {}{}",
            self.kind(),
            Layer::describe(&self.layers),
            self.embedding.columns,
            self.block_size,
            if self.first_row == 0 { " from the anchor" } else { "" },
            self.taps,
            self.mask_token,
            if self.is_narrowed { ", narrowed to Q4_K" } else { "" }
        )
    }
}

fn is_import(source: &Source<'_>) -> bool {
    source.file.has_key("draftree.import.version")
}

/// Other drafts have this architecture too, and would load and guess badly if their extra parts were left out.
fn refuse_relatives(source: &Source<'_>) -> Result<()> {
    for key in ["dflash.hyper_connection.count", "dflash.attention.value_scale"] {
        if source.file.get::<f32>(key)?.is_some_and(|value| value != 0.0 && value != 1.0) {
            return Err(source.refusal(format_args!("key {key} changes the arithmetic in a way that is not supported")));
        }
    }
    if source.get::<f32>("final_logit_softcapping")?.is_some_and(|cap| cap != 0.0) {
        return Err(
            source.refusal(format!("final_logit_softcapping is not supported; {DRAFT_SET} it to 0 to do without"))
        );
    }
    Ok(())
}

fn read_output_tokens(source: &Source<'_>, vocabulary: usize) -> Result<Vec<u32>> {
    let rows = source.tensor("output.weight")?.rows.min(vocabulary);
    let mut seen = vec![false; vocabulary];
    let token = |id: f32| match seen.get_mut(id as usize).filter(|seen| id >= 0.0 && !**seen) {
        Some(seen) => {
            *seen = true;
            Ok(id as u32)
        }
        None => Err(source.refusal(format_args!("d2t holds {id}, which is repeated or not below {vocabulary}"))),
    };
    source.vector("d2t", rows)?.into_iter().map(token).collect()
}

/// As in the reference implementation, sliding layers are causal and the others are not, unless `causal` says.
fn read_layer(
    source: &Source<'_>,
    layer: usize,
    width: usize,
    head_size: usize,
    causal: Option<bool>,
) -> Result<Layer> {
    let window = source.count("attention.sliding_window", Some(0), 0..=i32::MAX as usize)?;
    let listed = source.item("attention.sliding_window_pattern", layer)?;
    let sliding = window > 0 && listed.unwrap_or(true);
    let attention = SelfAttention {
        window: sliding.then_some(window),
        causal: causal.unwrap_or(sliding),
        ..SelfAttention::read(source, layer, width, head_size)?
    };
    Layer::read(source, layer, width, Mixer::Attention(attention))
}
