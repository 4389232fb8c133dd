//! One line of a result file: one prompt in one mode. Scripts rely on these names.

use std::fmt;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::grade::{Grader, after_reasoning};
use super::jsonl::{self, Object};
use super::migration;
use super::settings::Settings;
use crate::decode::{Budget, Request, StatsDocument};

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
    pub stats: StatsDocument,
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
        ensure!(format == FORMAT, "the row has format {format}, and this version of draftree reads only {FORMAT}");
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
