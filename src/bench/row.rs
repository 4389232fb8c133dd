//! One line of a result file: one answer to one prompt in one mode. Scripts rely on these names.

use std::fmt;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::grade::{Grader, after_reasoning};
use super::jsonl::{self, Object};
use super::migration;
use super::settings::Settings;
use crate::decode::{Budget, Request, StatsDocument};

/// The newest format of a row. [`Settings::row_format`] says which rows have it.
pub const FORMAT: u64 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    Plain,
    Chain,
    Tree,
    /// The answers of a server.
    #[value(skip)]
    Remote,
}

impl Mode {
    pub const ALL: [Self; 4] = [Self::Plain, Self::Chain, Self::Tree, Self::Remote];
    pub const LOCAL: [Self; 3] = [Self::Plain, Self::Chain, Self::Tree];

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
            Self::Remote => "remote",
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
    /// Which of the prompt's answers this is, from zero. Its seed is that of the settings plus this.
    #[serde(default)]
    pub sample: u32,
    /// The problem's place, from zero, among the `set_size` that all shards take together.
    pub index: u32,
    pub set_size: u32,
    pub problem_digest: String,
    /// The prompt's tokens, counted.
    pub prompt_length: Option<usize>,
    pub tokens: Vec<u32>,
    pub text: String,
    pub finish_reason: String,
    pub stats: StatsDocument,
    /// The row's share of the time by the wall clock. Requests that ran at once split each moment evenly.
    pub wall_ms: Option<f64>,
    pub grader: Option<Grader>,
    /// Of the grader that gave `correct`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub grader_version: Option<u32>,
    pub correct: Option<bool>,
    /// Why the grader gave that verdict.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// Whether the prompt ends in an opened `<think>`.
    pub starts_in_reasoning: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    pub settings: Settings,
}

impl Row {
    pub fn from_object(mut object: Object) -> Result<Self> {
        let format = object.get("format").and_then(Value::as_u64).context("this is not a row that `bench` wrote")?;
        ensure!(
            (1..=FORMAT).contains(&format),
            "the row has format {format}, and this version of draftree reads 1 to {FORMAT}"
        );
        migration::upgrade(&mut object);
        serde_json::from_value(object.into()).context("the row is damaged")
    }

    pub fn problem(&self) -> String {
        format!("{} {}", self.set, jsonl::spelled(&self.id))
    }

    /// The part of the text that is graded. Reasoning that never ends leaves none.
    pub fn answer(&self) -> Option<&str> {
        after_reasoning(&self.text, self.starts_in_reasoning)
    }

    pub fn is_cut_off(&self) -> bool {
        matches!(self.finish_reason.as_str(), "length" | "context")
    }
}
