//! The conditions that a row was measured under, and which of them must agree for rows to go together.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::jsonl::{self, Object};
use super::sets::Shard;

/// A file may be named in many ways. Its fingerprint says whether it is the same.
const NAMES: [&str; 2] = ["model", "draft"];
/// What differs among the shards of one run.
const LOCAL: [&str; 9] =
    ["expert_cache", "shard", "device", "draft_device", "split", "hardware", "driver", "threads", "max_memory"];

/// What changes neither a row's output nor its timing.
const SCOPE: [&str; 2] = ["limit", "run_code"];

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

    pub fn limit(&self) -> Option<usize> {
        self.get("limit").as_u64().map(|limit| limit as usize)
    }

    /// Says what keeps a run with the `new` settings from continuing this one.
    pub fn against_resuming(&self, new: &Self) -> Option<String> {
        self.differences(new, |name| !NAMES.contains(&name) && name != "limit")
    }

    /// Says what keeps rows with the `other` settings out of one mean with these.
    pub fn against_merging(&self, other: &Self) -> Option<String> {
        self.differences(other, |name| ![&NAMES[..], &LOCAL, &SCOPE].iter().any(|names| names.contains(&name)))
    }

    /// Its values of the settings that are not the same in all of `runs`. A file's name stands for its fingerprint.
    pub fn apart_from<'a>(&self, runs: impl Iterator<Item = &'a Self> + Clone) -> Object {
        let differs = |name: &str| runs.clone().any(|other| other.get(name) != self.get(name));
        let is_shown = |name: &&String| match name.strip_suffix("_id") {
            Some(file) => differs(name) && !differs(file),
            // The table shows the modes.
            None => differs(name) && *name != "modes",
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
