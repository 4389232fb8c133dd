//! The sampling settings of a request that has none of its own.

use anyhow::Result;

use crate::cli::flags::SamplingFlags;
use crate::cli::terminal::Terminal;
use crate::engine::Pair;
use crate::format::Gguf;
use crate::hub::{self, RecommendedSampling, SamplingSettings};
use crate::serve::Defaults;
use crate::support::Monitor;

pub fn given_sampling(flags: &SamplingFlags) -> SamplingSettings {
    SamplingSettings {
        temperature: flags.temperature,
        top_k: flags.top_k.map(|count| count as usize),
        top_p: flags.top_p,
        min_p: flags.min_p,
        presence_penalty: flags.presence_penalty,
        frequency_penalty: flags.frequency_penalty,
        repeat_penalty: flags.repeat_penalty,
        repeat_last_n: flags.repeat_last_n.map(|count| count as usize),
    }
}

/// The model's entry in `models.toml`, then its file.
pub fn recommended_sampling(pair: &Pair, terminal: &Terminal) -> Result<RecommendedSampling> {
    let listed = hub::look_up(&pair.setup.model)?.sampling;
    let stored = SamplingSettings::from_gguf(&Gguf::open(&pair.files.model)?).unwrap_or_else(|error| {
        terminal.notice(&format!("the sampling settings in the model's file are ignored: {error:#}"));
        SamplingSettings::default()
    });
    Ok(RecommendedSampling { default: listed.default.or(stored), ..listed })
}

pub fn describe_sampling(defaults: &Defaults) -> String {
    let [plain, thinking] = [false, true].map(|thinks| defaults.sampling.or(defaults.recommended.when(thinks)));
    let when_thinking = if thinking == plain { String::new() } else { format!("; with reasoning: {thinking}") };
    format!("sampling unless a request says otherwise: {plain}{when_thinking}")
}
