//! The file in which `auto` finds its costs, and what `tune` has learnt.

use std::fs;
use std::io::ErrorKind;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::auto::{Costs, Experience, Policy};
use crate::decode::Mode;
use crate::support::{Monitor, dirs, disk, plain_text};

const FORMAT: u64 = 1;
/// A real one has a few kilobytes.
const MAX_BYTES: u64 = 1 << 20;

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(try_from = "Value")]
pub struct Tuned {
    #[serde(flatten)]
    pub mode: Mode,
    #[serde(flatten)]
    pub experience: Experience,
}

/// Read through `flatten`, a number would be refused unless it is spelled just as we would spell it.
impl TryFrom<Value> for Tuned {
    type Error = serde_json::Error;

    fn try_from(fields: Value) -> Result<Self, Self::Error> {
        Ok(Self { mode: Mode::deserialize(&fields)?, experience: Experience::deserialize(&fields)? })
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Tuning {
    pub costs: Costs,
    pub tuned: Option<Tuned>,
}

impl Tuning {
    pub fn into_policy(self) -> Policy {
        Policy::new(self.costs, self.tuned.map(|tuned| (tuned.mode, tuned.experience)))
    }
}

pub struct TuningFile {
    pub path: PathBuf,
    /// All that the costs depend on. The file is named for their hash.
    conditions: Value,
}

impl TuningFile {
    pub fn locate(conditions: Value) -> Result<Self> {
        let name = format!("{:.16x}.json", Sha256::digest(conditions.to_string()));
        Ok(Self { path: dirs::cache()?.join("tuning").join(name), conditions })
    }

    /// `None` if there is no file, or, with a notice, none that can be used.
    pub fn read(&self, monitor: &dyn Monitor) -> Option<Tuning> {
        let about = fs::metadata(&self.path);
        if about.as_ref().is_err_and(|error| matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory)) {
            return None;
        }
        let report = |cause: &anyhow::Error| {
            monitor.notice(&format!("{} is damaged, so the costs are measured again: {cause:#}", self.path.display()));
        };
        about.map_err(Into::into).and_then(|about| self.parse(&about)).inspect_err(report).ok()
    }

    fn parse(&self, about: &fs::Metadata) -> Result<Tuning> {
        ensure!(about.is_file() && about.len() <= MAX_BYTES, "it is not a file of at most 1 MiB");
        let document: Value = serde_json::from_str(&plain_text::decode(&fs::read(&self.path)?)?)?;
        let format = document["format"].as_u64().context("it has no format")?;
        ensure!(format == FORMAT, "it has format {format}, and this version of draftree reads only {FORMAT}");
        ensure!(document["conditions"] == self.conditions, "it is for other conditions than its name says");
        let tuning = Tuning::deserialize(&document)?;
        tuning.costs.check()?;
        tuning.tuned.iter().try_for_each(|tuned| tuned.experience.check())?;
        Ok(tuning)
    }

    pub fn write(&self, tuning: &Tuning) -> Result<()> {
        let Tuning { costs, tuned } = tuning;
        let text =
            json!({"format": FORMAT, "conditions": self.conditions, "costs": costs, "tuned": tuned}).to_string() + "\n";
        disk::write_atomically(&self.path, text.as_bytes())
            .with_context(|| format!("cannot write {}", self.path.display()))
    }
}
