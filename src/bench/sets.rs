//! Sets of prompts, and the part of one that a run takes.

use std::collections::HashSet;
use std::fmt;
use std::path::Path;
use std::str::FromStr;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use serde_json::Value;
use sha2::{Digest, Sha256};

use super::grade::Key;
use super::jsonl::{self, MAX_PROMPT_BYTES, Object};
use super::{Published, Style};
use crate::support::{Monitor, refuse};

pub const QUICK: &str = "quick";
const BUILT_IN: [(&str, &[u8]); 2] =
    [(QUICK, include_bytes!("../../bench/quick.jsonl")), ("edit", include_bytes!("../../bench/edit.jsonl"))];

pub struct Problem {
    /// A string or a number: the set's own, else its line among those that are not blank.
    pub id: Value,
    pub prompt: String,
    pub key: Option<Key>,
}

impl Problem {
    /// Tells whether a result was made for this very prompt and key.
    pub fn digest(&self) -> String {
        let text = serde_json::json!([self.prompt, self.key]).to_string();
        format!("{:.16x}", Sha256::digest(text))
    }
}

pub struct Set {
    pub name: String,
    pub problems: Vec<Problem>,
}

/// Where the public sets come from, and how they are worded.
#[derive(Clone, Copy)]
pub struct Sources<'a> {
    pub data_dir: Option<&'a Path>,
    pub style: Style,
}

impl Set {
    /// `given` is the name of a set, or else the path of a user's file.
    pub fn load(given: &Path, sources: Sources<'_>, monitor: &dyn Monitor) -> Result<Self> {
        if let Some((name, prompts)) = BUILT_IN.into_iter().find(|(name, _)| given == *name) {
            return Self::parse(name, name, prompts, own_problem);
        }
        if let Some(set) = published(given) {
            let (file, bytes) = set.read(sources.data_dir, monitor)?;
            return Self::parse(set.name(), &file, &bytes, |row| {
                set.problem(row, sources.style).map(|(id, prompt, key)| (id, prompt, Some(key)))
            });
        }
        if given != "-" && !given.exists() {
            refuse!(
                "{} is neither a file nor one of the sets quick, edit, humaneval, math500 and gsm8k",
                given.display()
            );
        }
        Self::parse(&name(given), &given.to_string_lossy(), &jsonl::read(given, MAX_PROMPT_BYTES)?, own_problem)
    }

    fn parse(name: &str, file: &str, bytes: &[u8], read: impl Fn(&Object) -> Result<Parts>) -> Result<Self> {
        let mut ids = HashSet::new();
        let problems = jsonl::parse(file, bytes, |row| {
            let (id, prompt, key) = read(&row)?;
            let id = id.unwrap_or_else(|| (ids.len() + 1).into());
            ensure!(ids.insert(jsonl::spelled(&id)), "an earlier line also has the id {id}");
            Ok(Problem { id, prompt, key })
        })?;
        if problems.is_empty() {
            refuse!("{file} holds no prompts");
        }
        Ok(Self { name: name.to_owned(), problems })
    }

    /// Keeps the first `limit` problems, after a shuffle if there is a seed.
    pub fn select(&mut self, shuffle: Option<u64>, limit: Option<usize>) {
        if let Some(seed) = shuffle {
            // Unlike a generator's stream, a hash gives the same order in every version.
            self.problems.sort_by_cached_key(|problem| Sha256::digest(format!("{seed} {}", problem.id)));
        }
        self.problems.truncate(limit.unwrap_or(usize::MAX));
    }
}

/// What rows call the set.
pub fn name(given: &Path) -> String {
    let own = || given.file_name().unwrap_or(given.as_os_str()).to_string_lossy().into_owned();
    published(given).map_or_else(own, |set| set.name().to_owned())
}

pub fn published(given: &Path) -> Option<Published> {
    Published::from_str(given.to_str()?, true).ok()
}

/// The id, prompt and key that a line gives.
type Parts = (Option<Value>, String, Option<Key>);

fn own_problem(row: &Object) -> Result<Parts> {
    let prompt = jsonl::text(row, "prompt")?;
    ensure!(!prompt.trim().is_empty(), "the prompt is empty");
    Ok((jsonl::scalar(row, "id")?.cloned(), prompt.to_owned(), Key::from_answer(row, false)?))
}

/// One of `count` parts of each set, numbered from one. Problems are dealt out in turn.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Shard {
    pub number: usize,
    pub count: usize,
}

impl Shard {
    pub const WHOLE: Self = Self { number: 1, count: 1 };

    pub fn holds(self, index: usize) -> bool {
        index % self.count + 1 == self.number
    }
}

impl FromStr for Shard {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let numbers = text.split_once('/').and_then(|(number, count)| number.parse().ok().zip(count.parse().ok()));
        match numbers {
            Some((number, count @ ..=10_000)) if (1..=count).contains(&number) => Ok(Self { number, count }),
            _ => Err("expected I/N, with I from 1 to N and N at most 10000"),
        }
    }
}

impl fmt::Display for Shard {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}/{}", self.number, self.count)
    }
}
