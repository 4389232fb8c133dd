//! One line of a result file: one prompt in one mode. Scripts rely on these names.

use std::fmt;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::grade::{Grader, after_reasoning};
use super::jsonl::{self, Object};
use super::settings::Settings;
use crate::backend::ExpertTraffic;
use crate::decode::{AcceptedBy, Budget, Request, Stats};

pub const FORMAT: u64 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    Plain,
    Chain,
    Tree,
}

impl Mode {
    pub const ALL: [Self; 3] = [Self::Plain, Self::Chain, Self::Tree];

    pub fn request(self, common: &Request) -> Request {
        let budget = if self == Self::Plain { Some(Budget::Nodes(0)) } else { common.budget };
        Request { budget, chain: self == Self::Chain, ..common.clone() }
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Plain => "plain",
            Self::Chain => "chain",
            Self::Tree => "tree",
        })
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Row {
    /// Comes first, so that the start of a line shows whose it is.
    pub format: u64,
    pub set: String,
    pub id: Value,
    pub mode: Mode,
    /// The problem's place, from zero, among the `set_size` that all shards take together.
    pub index: u32,
    pub set_size: u32,
    pub problem_digest: String,
    pub tokens: Vec<u32>,
    pub text: String,
    pub finish_reason: String,
    pub stats: Measured,
    pub grader: Option<Grader>,
    /// Of the grader that gave `correct`. Rows of version 1 lack it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub grader_version: Option<u32>,
    pub correct: Option<bool>,
    /// Whether the prompt ends in an opened `<think>`. Rows of release 0.1.0 lack it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub starts_in_reasoning: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    pub settings: Settings,
}

impl Row {
    pub fn from_object(object: Object) -> Result<Self> {
        let format = object.get("format").and_then(Value::as_u64).context("this is not a row that `bench` wrote")?;
        ensure!(format == FORMAT, "the row has format {format}, and this version of draftree reads only {FORMAT}");
        serde_json::from_value(object.into()).context("the row is damaged")
    }

    pub fn problem(&self) -> String {
        format!("{} {}", self.set, jsonl::spelled(&self.id))
    }

    /// The part of the text that is graded.
    pub fn answer(&self) -> &str {
        let guess = || self.settings.get("think") == true && self.is_cut_off();
        after_reasoning(&self.text, self.starts_in_reasoning.unwrap_or_else(guess))
    }

    pub fn is_cut_off(&self) -> bool {
        matches!(self.finish_reason.as_str(), "length" | "context")
    }
}

/// The `stats` of `run --json`, but for those of the prefix cache, which `bench` never uses.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Measured {
    pub generated: usize,
    pub steps: usize,
    pub drafted: usize,
    pub accepted: usize,
    /// Older files lack it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub accepted_by: Option<AcceptedBy>,
    pub step_tokens: Vec<u16>,
    pub step_nodes: Vec<u16>,
    pub tokens_per_step: Option<f64>,
    pub tokens_per_second: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub experts: Option<ExpertTraffic>,
    pub load_ms: f64,
    pub prefill_ms: f64,
    pub decode_ms: f64,
    pub phases_ms: Object,
}

impl Measured {
    pub fn new(generated: usize, stats: &Stats, load_time: Duration) -> Self {
        let milliseconds = |time: Duration| time.as_nanos() as f64 / 1e6;
        // A tree has 256 nodes at most.
        let narrow = |counts: &[usize]| counts.iter().map(|&count| count as u16).collect();
        Self {
            generated,
            steps: stats.steps(),
            drafted: stats.drafted(),
            accepted: stats.accepted,
            accepted_by: Some(stats.accepted_by),
            step_tokens: narrow(&stats.step_tokens),
            step_nodes: narrow(&stats.step_nodes),
            tokens_per_step: stats.tokens_per_step(),
            tokens_per_second: stats.tokens_per_second(),
            experts: stats.experts,
            load_ms: milliseconds(load_time),
            prefill_ms: milliseconds(stats.prefill),
            decode_ms: milliseconds(stats.decode()),
            phases_ms: stats
                .phases
                .named()
                .iter()
                .map(|&(name, time)| (name.into(), milliseconds(time).into()))
                .collect(),
        }
    }
}
