//! A run's figures as JSON, for `run --json` and the server. Scripts rely on these names.

use std::time::Duration;

use serde::Serialize;
use serde_json::{Map, Value};

use super::output::Generation;
use super::stats::AcceptedBy;
use crate::backend::ExpertTraffic;

#[derive(Serialize)]
pub struct StatsDocument {
    generated: usize,
    steps: usize,
    drafted: usize,
    accepted: usize,
    accepted_by: AcceptedBy,
    step_tokens: Vec<usize>,
    step_nodes: Vec<usize>,
    tokens_per_step: Option<f64>,
    tokens_per_second: Option<f64>,
    cached_tokens: usize,
    /// Why no more of the prompt was cached, if that needs saying.
    cache_miss: Option<String>,
    experts: Option<ExpertTraffic>,
    load_ms: f64,
    prefill_ms: f64,
    decode_ms: f64,
    phases_ms: Map<String, Value>,
}

impl StatsDocument {
    pub fn new(Generation { tokens, stats, .. }: &Generation, load_time: Duration) -> Self {
        let milliseconds = |time: Duration| time.as_nanos() as f64 / 1e6;
        Self {
            generated: tokens.len(),
            steps: stats.steps(),
            drafted: stats.drafted(),
            accepted: stats.accepted,
            accepted_by: stats.accepted_by,
            step_tokens: stats.step_tokens.clone(),
            step_nodes: stats.step_nodes.clone(),
            tokens_per_step: stats.tokens_per_step(),
            tokens_per_second: stats.tokens_per_second(),
            cached_tokens: stats.cached_tokens,
            cache_miss: stats.cache_miss.map(|miss| miss.to_string()),
            experts: stats.experts,
            load_ms: milliseconds(load_time),
            prefill_ms: milliseconds(stats.prefill),
            decode_ms: milliseconds(stats.decode()),
            phases_ms: Map::from_iter(
                stats.phases.named().map(|(name, time)| (name.into(), milliseconds(time).into())),
            ),
        }
    }
}
