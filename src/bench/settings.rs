//! The conditions that a row was measured under, and which of them must agree for rows to go together.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::jsonl::{self, Object};
use super::row::{FORMAT, Mode};
use super::sets::Shard;

/// A file may be named in many ways. Its fingerprint says whether it is the same.
const NAMES: [&str; 2] = ["model", "draft"];
/// What differs among the shards of one run.
const LOCAL: [&str; 9] =
    ["expert_cache", "shard", "device", "draft_device", "split", "hardware", "driver", "threads", "max_memory"];
/// How far a run goes, and how many requests it makes at once. None changes an answer, so each may change on resuming.
const EXTENT: [&str; 4] = ["limit", "samples", "baseline_limit", "parallel"];

/// Values under the names of their flags.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Settings(pub Object);

impl Settings {
    pub fn get(&self, name: &str) -> &Value {
        self.0.get(name).unwrap_or(&Value::Null)
    }

    /// The items of an array, as people write them.
    pub fn list(&self, name: &str) -> Vec<String> {
        self.get(name).as_array().into_iter().flatten().map(jsonl::spelled).collect()
    }

    pub fn shard(&self) -> Shard {
        self.get("shard").as_str().and_then(|text| text.parse().ok()).unwrap_or(Shard::WHOLE)
    }

    fn count(&self, name: &str) -> Option<usize> {
        self.get(name).as_u64().map(|count| count as usize)
    }

    pub fn limit(&self) -> Option<usize> {
        self.count("limit")
    }

    pub fn max_tokens(&self) -> usize {
        self.count("max_tokens").unwrap_or(usize::MAX)
    }

    pub fn samples(&self) -> u32 {
        self.count("samples").map_or(1, |samples| samples as u32)
    }

    pub fn parallel(&self) -> usize {
        self.count("parallel").unwrap_or(1)
    }

    pub fn is_remote(&self) -> bool {
        !self.get("url").is_null()
    }

    pub fn modes(&self) -> Vec<Mode> {
        Vec::deserialize(self.get("modes")).unwrap_or_default()
    }

    /// How many prompts a mode runs on at most. The last mode has no limit, and the others are its baselines.
    pub fn reach(&self, mode: Mode) -> usize {
        let is_baseline = |_: &usize| self.modes().last() != Some(&mode);
        self.count("baseline_limit").filter(is_baseline).unwrap_or(usize::MAX)
    }

    /// A row has format 1 unless a reader of that format would get it wrong, and take it for a duplicate, for the
    /// timing of a lone request, or for a row with tokens.
    pub fn row_format(&self) -> u64 {
        if self.samples() > 1 || self.parallel() > 1 || self.is_remote() { FORMAT } else { 1 }
    }

    /// Goes as far as `other` does in samples, tokens and baselines.
    pub fn widen(&mut self, other: &Self) {
        for name in ["samples", "max_tokens", "baseline_limit"] {
            if other.count(name).unwrap_or(usize::MAX) > self.count(name).unwrap_or(usize::MAX) {
                self.0.insert(name.to_owned(), other.get(name).clone());
            }
        }
    }

    /// Says what keeps a run with the `new` settings from continuing this one.
    pub fn against_resuming(&self, new: &Self) -> Option<String> {
        let is_raised = |name: &str| name == "max_tokens" && new.max_tokens() > self.max_tokens();
        self.differences(new, |name| !NAMES.contains(&name) && !EXTENT.contains(&name) && !is_raised(name))
    }

    /// Says what keeps rows with the `other` settings out of one mean with these.
    pub fn against_merging(&self, other: &Self) -> Option<String> {
        let free = [&NAMES[..], &LOCAL, &EXTENT, &["max_tokens", "run_code"]];
        self.differences(other, |name| !free.iter().any(|names| names.contains(&name)))
    }

    /// Its values of the settings that are not the same in all of `runs`. A file's name stands for its fingerprint.
    pub fn apart_from<'a>(&self, runs: impl Iterator<Item = &'a Self> + Clone) -> Object {
        // How a server caches or drafts is not known, and so is no difference. Its address and our draft tell the two apart.
        let is_known = |run: &Self, name: &str| run.0.contains_key(name) || !run.is_remote();
        let differs = |name: &str| {
            runs.clone().any(|other| other.get(name) != self.get(name) && (is_known(other, name) || name == "draft"))
        };
        let is_shown = |name: &&String| match name.strip_suffix("_id") {
            Some(file) => differs(name) && !differs(file),
            // The table shows the modes.
            None => differs(name) && is_known(self, name) && *name != "modes" && (*name != "url" || self.is_remote()),
        };
        let names = runs.clone().flat_map(|run| run.0.keys());
        names.filter(is_shown).map(|name| (name.clone(), self.get(name).clone())).collect()
    }

    fn differences(&self, other: &Self, matters: impl Fn(&str) -> bool) -> Option<String> {
        let names = self.0.keys().chain(other.0.keys().filter(|name| !self.0.contains_key(*name)));
        let changed = names.filter(|name| matters(name) && self.get(name) != other.get(name));
        let changed = changed.map(|name| format!("{} ({}, then {})", label(name), self.get(name), other.get(name)));
        Some(changed.collect::<Vec<_>>().join(", ")).filter(|text| !text.is_empty())
    }
}

/// A setting's flag, if it has one.
pub fn label(name: &str) -> String {
    match name {
        "model_id" | "draft_id" | "draft_kind" | "version" | "hardware" | "driver" | "max_nodes" | "chain_lookup" => {
            name.to_owned()
        }
        flag => format!("--{}", flag.replace('_', "-")),
    }
}
