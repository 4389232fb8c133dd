//! The sampling settings that a model's makers recommend, as `models.toml` and GGUF files hold them.

use std::fmt;
use std::ops::RangeInclusive;

use anyhow::{Result, ensure};
use serde::Deserialize;

use crate::backend::Penalties;
use crate::format::Gguf;
use crate::tree::Sampling;

/// Sampling settings, any of which may be left to another source.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
pub struct SamplingSettings {
    pub temperature: Option<f32>,
    pub top_k: Option<usize>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub presence_penalty: Option<f32>,
    pub frequency_penalty: Option<f32>,
    pub repeat_penalty: Option<f32>,
    pub repeat_last_n: Option<usize>,
}

/// A `[sampling.NAME]` table of `models.toml`.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct RecommendedSampling {
    pub default: SamplingSettings,
    /// What differs when the model reasons before it answers.
    pub thinking: SamplingSettings,
}

impl SamplingSettings {
    /// These settings, with `other`'s where these have none.
    pub fn or(self, other: Self) -> Self {
        Self {
            temperature: self.temperature.or(other.temperature),
            top_k: self.top_k.or(other.top_k),
            top_p: self.top_p.or(other.top_p),
            min_p: self.min_p.or(other.min_p),
            presence_penalty: self.presence_penalty.or(other.presence_penalty),
            frequency_penalty: self.frequency_penalty.or(other.frequency_penalty),
            repeat_penalty: self.repeat_penalty.or(other.repeat_penalty),
            repeat_last_n: self.repeat_last_n.or(other.repeat_last_n),
        }
    }

    /// `None` is greedy decoding. Without a seed, one is drawn.
    pub fn sampling(&self, seed: Option<u64>) -> Option<Sampling> {
        // Below this the engine takes no temperature, and sampling is greedy in all but name.
        let temperature = self.temperature.filter(|&temperature| temperature >= 1e-20)?;
        Some(Sampling {
            temperature,
            top_k: self.top_k.unwrap_or(0),
            // The best token always stays, so the least value above zero means what zero does.
            top_p: self.top_p.unwrap_or(1.0).max(f32::MIN_POSITIVE),
            min_p: self.min_p.unwrap_or(0.0),
            seed: seed.unwrap_or_else(draw_seed),
        })
    }

    pub fn penalties(&self) -> Penalties {
        let off = Penalties::default();
        Penalties {
            presence: self.presence_penalty.unwrap_or(off.presence),
            frequency: self.frequency_penalty.unwrap_or(off.frequency),
            repeat: self.repeat_penalty.unwrap_or(off.repeat),
            repeat_last_n: self.repeat_last_n.unwrap_or(off.repeat_last_n),
        }
    }

    /// Reads the `general.sampling` keys. A negative count means no limit there.
    pub fn from_gguf(file: &Gguf) -> Result<Self> {
        let number = |key| file.get::<f32>(&format!("general.sampling.{key}"));
        let count = |key, unlimited| {
            let count = file.get::<i64>(&format!("general.sampling.{key}"))?;
            anyhow::Ok(count.map(|count| u32::try_from(count).unwrap_or(unlimited) as usize))
        };
        let settings = Self {
            temperature: number("temp")?,
            top_k: count("top_k", 0)?,
            top_p: number("top_p")?,
            min_p: number("min_p")?,
            repeat_penalty: number("penalty_repeat")?,
            repeat_last_n: count("penalty_last_n", u32::MAX)?,
            ..Self::default()
        };
        settings.check().map(|()| settings)
    }

    pub fn check(&self) -> Result<()> {
        for (name, value, range) in self.numbers() {
            let (least, most) = (range.start(), range.end());
            ensure!(value.is_none_or(|value| range.contains(&value)), "`{name}` must be from {least} to {most}");
        }
        Ok(())
    }

    /// The settings that are not counts, with their names and their allowed values.
    fn numbers(&self) -> [(&'static str, Option<f32>, RangeInclusive<f32>); 6] {
        [
            ("temperature", self.temperature, 0.0..=100.0),
            ("top_p", self.top_p, 0.0..=1.0),
            ("min_p", self.min_p, 0.0..=1.0),
            ("presence_penalty", self.presence_penalty, -2.0..=2.0),
            ("frequency_penalty", self.frequency_penalty, -2.0..=2.0),
            ("repeat_penalty", self.repeat_penalty, 0.01..=100.0),
        ]
    }
}

/// The seed is below 2^53, so that every reader of JSON gets it back exactly.
pub fn draw_seed() -> u64 {
    rand::random::<u64>() >> 11
}

impl RecommendedSampling {
    pub fn when(&self, thinking: bool) -> SamplingSettings {
        if thinking { self.thinking.or(self.default) } else { self.default }
    }
}

impl fmt::Display for SamplingSettings {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let numbers = self.numbers().map(|(name, value, _)| (name, value.map(|value| value.to_string())));
        let counts = [("top_k", self.top_k), ("repeat_last_n", self.repeat_last_n)];
        let counts = counts.map(|(name, count)| (name, count.map(|count| count.to_string())));
        let given = numbers.into_iter().chain(counts).filter_map(|(name, value)| Some(format!("{name} {}", value?)));
        let greedy = self.temperature.is_none().then(|| "greedy".to_owned());
        formatter.write_str(&Vec::from_iter(greedy.into_iter().chain(given)).join(", "))
    }
}
