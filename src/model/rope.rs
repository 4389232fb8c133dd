//! Rotary position embeddings, with any scaling folded into one table of frequencies.

use std::f64::consts::TAU;

use anyhow::Result;

use super::source::Source;
use crate::backend::{Blueprint, MAX_HEAD, Pairing, Rope};
use crate::format::quoted;

/// What all attention layers of a model share: the size of a head, and how it turns.
pub struct Rotation {
    pub head_size: usize,
    frequencies: Vec<f32>,
    pairing: Pairing,
    magnitude: f32,
}

impl Rotation {
    pub fn read(source: &Source<'_>, width: usize, pairing: Pairing) -> Result<Self> {
        let head_size = read_head_size(source, width)?;
        let turned = source.count("rope.dimension_count", Some(head_size), 2..=head_size)?;
        if !turned.is_multiple_of(2) {
            return Err(source.refusal(format_args!("rope.dimension_count is {turned}, but it must be even")));
        }
        let base = f64::from(source.positive("rope.freq_base", Some(10_000.0))?);
        let mut frequencies: Vec<f64> =
            (0..turned / 2).map(|pair| base.powf(-2.0 * pair as f64 / turned as f64)).collect();
        if source.has("rope_freqs.weight") {
            for (frequency, divisor) in frequencies.iter_mut().zip(source.vector("rope_freqs.weight", turned / 2)?) {
                *frequency /= f64::from(divisor);
            }
        }
        let attention_factor = source.positive("rope.scaling.attn_factor", Some(1.0))?;
        let magnitude = apply_scaling(source, base, &mut frequencies)? as f32 * attention_factor;
        Ok(Self { head_size, frequencies: frequencies.iter().map(|&wide| wide as f32).collect(), pairing, magnitude })
    }

    /// Makes the attention scores `scale` times q·k, and not 1/√D times. Queries and keys each take the root of the ratio.
    pub fn scale_scores(&mut self, source: &Source<'_>, scale: f32) -> Result<()> {
        if self.dimensions() != self.head_size {
            return Err(source.refusal("attention.scale is supported only where RoPE turns the whole head"));
        }
        self.magnitude *= (scale * (self.head_size as f32).sqrt()).sqrt();
        Ok(())
    }

    /// How many of a head's dimensions turn.
    pub fn dimensions(&self) -> usize {
        2 * self.frequencies.len()
    }

    pub fn install(&self, blueprint: &mut Blueprint) -> Rope {
        let frequencies = blueprint.add_vector(self.frequencies.clone());
        Rope { frequencies, pairing: self.pairing, magnitude: self.magnitude }
    }
}

fn read_head_size(source: &Source<'_>, width: usize) -> Result<usize> {
    let size = match source.get::<usize>("attention.key_length")? {
        Some(size) => size,
        None => width / source.count_at("attention.head_count", 0, None, width)?,
    };
    let size = source.count("attention.key_length", Some(size), 1..=MAX_HEAD)?;
    source.count("attention.value_length", Some(size), size..=size)?;
    source.whole_units("attention.key_length", size)
}

/// Returns the factor on cosine and sine.
fn apply_scaling(source: &Source<'_>, base: f64, frequencies: &mut [f64]) -> Result<f64> {
    let old_spelling = source.get::<f32>("rope.scale_linear")?;
    // Some converters write a factor of zero for none.
    let factor = match source.get::<f32>("rope.scaling.factor")?.or(old_spelling) {
        None | Some(0.0) => 1.0,
        written => f64::from(source.positive("rope.scaling.factor", written)?),
    };
    match source.text("rope.scaling.type")?.unwrap_or("linear") {
        "none" => Ok(1.0),
        "linear" => {
            frequencies.iter_mut().for_each(|frequency| *frequency /= factor);
            Ok(1.0)
        }
        "yarn" => {
            let trained =
                source.count("rope.scaling.original_context_length", source.get("context_length")?, 1..=1 << 32)?;
            yarn(frequencies, base, factor, trained as f64);
            Ok(1.0 + 0.1 * factor.ln())
        }
        other => Err(source.refusal(format_args!("RoPE scaling of type {} is not supported", quoted(other)))),
    }
}

/// Slows the pairs that turn less than once in the trained context, and leaves those that turn over 32 times.
fn yarn(frequencies: &mut [f64], base: f64, factor: f64, trained: f64) {
    let turned = 2.0 * frequencies.len() as f64;
    let pair_with = |turns: f64| turned * (trained / (TAU * turns)).ln() / (2.0 * base.ln());
    let (low, high) = (pair_with(32.0).floor().max(0.0), pair_with(1.0).ceil().min(turned - 1.0));
    for (pair, frequency) in frequencies.iter_mut().enumerate() {
        let ramp = ((pair as f64 - low) / (high - low).max(0.001)).clamp(0.0, 1.0);
        *frequency *= 1.0 - ramp + ramp / factor;
    }
}
