//! What the Modelfile of one of Ollama's models sets, beside its weights.

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::Value as Json;

use super::sampling::SamplingSettings;
use crate::chat::{Message, Preset};
use crate::decode::Request;

/// Each of these gives way to a flag and to a request.
#[derive(Clone, Debug, Default)]
pub struct Modelfile {
    pub preset: Preset,
    pub seed: Option<u64>,
    pub max_tokens: Option<usize>,
    pub context: Option<usize>,
}

/// The `PARAMETER` lines that change an answer. The others tune Ollama's own runner, or Ollama no longer reads them.
#[derive(Default, Deserialize)]
pub struct Parameters {
    temperature: Option<f32>,
    top_k: Option<i64>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    typical_p: Option<f32>,
    presence_penalty: Option<f32>,
    frequency_penalty: Option<f32>,
    repeat_penalty: Option<f32>,
    repeat_last_n: Option<i64>,
    seed: Option<i64>,
    num_predict: Option<i64>,
    num_ctx: Option<i64>,
    stop: Option<Vec<String>>,
}

impl Modelfile {
    /// Also returns the sampling settings, which take the place of those in an entry of `models.toml`.
    pub(super) fn new(
        system: Option<String>,
        messages: Option<Vec<Json>>,
        parameters: Option<Parameters>,
    ) -> Result<(Self, SamplingSettings)> {
        let given = parameters.unwrap_or_default();
        ensure!(given.typical_p.is_none_or(|share| share >= 1.0), "`typical_p` is not supported");
        // In Ollama a negative count means that there is no limit, and a negative seed that one is drawn.
        let count = |count: i64, unlimited: u32| u32::try_from(count).unwrap_or(unlimited) as usize;
        let positive = |count: Option<i64>| usize::try_from(count?).ok().filter(|&count| count > 0);
        let sampling = SamplingSettings {
            temperature: given.temperature,
            top_k: given.top_k.map(|top| count(top, 0)),
            top_p: given.top_p,
            min_p: given.min_p,
            presence_penalty: given.presence_penalty,
            frequency_penalty: given.frequency_penalty,
            repeat_penalty: given.repeat_penalty,
            repeat_last_n: given.repeat_last_n.map(|last| count(last, u32::MAX)),
        };
        sampling.check()?;
        let stop = Vec::from_iter(given.stop.into_iter().flatten().filter(|text| !text.is_empty()));
        Request { stop: stop.clone(), ..Request::default() }.check()?;
        let messages = messages.iter().flatten().map(Message::from_json).collect::<Result<_>>().context("MESSAGE")?;
        let modelfile = Self {
            preset: Preset { system: system.filter(|text| !text.is_empty()), messages, stop },
            seed: given.seed.and_then(|seed| u64::try_from(seed).ok()),
            max_tokens: positive(given.num_predict),
            context: positive(given.num_ctx),
        };
        Ok((modelfile, sampling))
    }
}
