//! A run's figures as JSON, for `run --json`, the server and result files. Scripts rely on these names.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::stats::{AcceptedBy, Stats};
use crate::backend::ExpertTraffic;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StatsDocument {
    pub generated: usize,
    pub steps: usize,
    pub drafted: usize,
    pub accepted: usize,
    pub accepted_by: AcceptedBy,
    pub step_tokens: Vec<u16>,
    pub step_nodes: Vec<u16>,
    pub tokens_per_step: Option<f64>,
    pub tokens_per_second: Option<f64>,
    #[serde(default)]
    pub cached_tokens: usize,
    /// Why no more of the prompt was cached, if that needs saying.
    pub cache_miss: Option<String>,
    pub experts: Option<ExpertTraffic>,
    pub load_ms: f64,
    pub prefill_ms: f64,
    pub decode_ms: f64,
    pub phases_ms: Map<String, Value>,
}

impl StatsDocument {
    pub fn new(generated: usize, stats: &Stats, load_time: Duration) -> Self {
        let milliseconds = |time: Duration| time.as_nanos() as f64 / 1e6;
        // A tree has 256 nodes at most.
        let narrow = |counts: &[usize]| counts.iter().map(|&count| count as u16).collect();
        Self {
            generated,
            steps: stats.steps(),
            drafted: stats.drafted(),
            accepted: stats.accepted(),
            accepted_by: stats.accepted_by,
            step_tokens: narrow(&stats.step_tokens),
            step_nodes: narrow(&stats.step_nodes),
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
