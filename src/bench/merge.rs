//! Merges rows into one answer for each prompt and mode.
//!
//! A parsed row takes ten times the memory of its line, so rows are merged as they are read, and only what a report
//! needs is kept of each.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::rc::Rc;

use anyhow::Result;
use serde_json::Value;

use super::grade::Grader;
use super::jsonl;
use super::row::{Mode, Row};
use super::settings::Settings;
use crate::decode::AcceptedBy;
use crate::support::refuse;

#[derive(Default)]
pub struct Merged {
    /// In the order of their first rows.
    pub sets: Vec<MergedSet>,
    places: HashMap<String, usize>,
    /// Rows for a prompt and mode that already had a good one.
    pub duplicates: usize,
    /// The names of the last row's phases, which the next row most likely shares.
    phase_names: Rc<[String]>,
}

pub struct MergedSet {
    pub name: String,
    /// Those of the first row with the largest `--limit`.
    pub settings: Rc<Settings>,
    /// The prompts that all shards take together.
    pub size: usize,
    /// Each machine that ran a part.
    pub hardware: BTreeSet<String>,
    /// By their ids, as people write them.
    pub prompts: BTreeMap<Rc<str>, Prompt>,
}

pub struct Prompt {
    pub name: Rc<str>,
    id_is_text: bool,
    pub index: u32,
    pub digest: Box<str>,
    answers: [Option<Box<Answer>>; Mode::ALL.len()],
}

pub struct Answer {
    file: Rc<str>,
    pub tokens: Box<[u32]>,
    pub step_tokens: Box<[u16]>,
    pub drafted: usize,
    pub accepted_by: AcceptedBy,
    pub decode_ms: f64,
    phase_names: Rc<[String]>,
    phases_ms: Box<[f64]>,
    pub correct: Option<bool>,
    pub grader_version: u32,
    pub is_code: bool,
    pub is_cut_off: bool,
    pub error: Option<Box<str>>,
    /// How another row for the same prompt and mode disagrees with this one.
    pub conflict: Option<Box<str>>,
}

impl Merged {
    /// Takes in a row of `file`. Refuses one that was made with other settings or prompts than the rest of its set.
    pub fn add(&mut self, file: &Rc<str>, row: Row) -> Result<()> {
        if !self.phase_names.iter().eq(row.stats.phases_ms.keys()) {
            self.phase_names = row.stats.phases_ms.keys().cloned().collect();
        }
        let place = match self.places.get(&row.set) {
            Some(&place) => place,
            None => self.add_set(&row),
        };
        let known = &mut self.sets[place].prompt_for(&row)?.answers[row.mode as usize];
        let new = Answer::new(file, &self.phase_names, row);
        match known {
            Some(known) if known.error.is_none() && new.error.is_none() => {
                self.duplicates += 1;
                known.reconcile(&new);
            }
            Some(known) if known.error.is_none() => {}
            _ => *known = Some(Box::new(new)),
        }
        Ok(())
    }

    pub fn set(&self, name: &str) -> Option<&MergedSet> {
        self.places.get(name).map(|&place| &self.sets[place])
    }

    fn add_set(&mut self, row: &Row) -> usize {
        let alike = self.sets.last().map(|last| &last.settings).filter(|settings| ***settings == row.settings);
        let settings = alike.cloned().unwrap_or_else(|| Rc::new(row.settings.clone()));
        let (name, size, hardware) = (row.set.clone(), row.set_size as usize, [hardware(row)].into());
        self.places.insert(name.clone(), self.sets.len());
        self.sets.push(MergedSet { name, settings, size, hardware, prompts: BTreeMap::new() });
        self.sets.len() - 1
    }
}

impl MergedSet {
    /// In the order in which a run takes them.
    pub fn ordered_prompts(&self) -> Vec<&Prompt> {
        let mut prompts: Vec<_> = self.prompts.values().collect();
        prompts.sort_by_key(|prompt| prompt.index);
        prompts
    }

    /// Those that have a row.
    pub fn modes(&self) -> Vec<Mode> {
        let has_row = |&mode: &Mode| self.prompts.values().any(|prompt| prompt.answer(mode).is_some());
        Mode::ALL.into_iter().filter(has_row).collect()
    }

    fn prompt_for(&mut self, row: &Row) -> Result<&mut Prompt> {
        let (set, size) = (&self.name, row.set_size as usize);
        if *self.settings != row.settings {
            if let Some(changes) = self.settings.against_merging(&row.settings) {
                refuse!(
                    "rows of {set} were made with different settings, so report them apart or with --compare: {changes}"
                );
            }
            self.hardware.insert(hardware(row));
        }
        let could_be_one_set = is_one_set((self.size, self.settings.limit()), (size, row.settings.limit()));
        if size > self.size {
            (self.size, self.settings) = (size, Rc::new(row.settings.clone()));
        }
        let prompt = self.prompts.entry(jsonl::spelled(&row.id).into()).or_insert_with_key(|name| Prompt {
            name: Rc::clone(name),
            id_is_text: row.id.is_string(),
            index: row.index,
            digest: row.problem_digest.as_str().into(),
            answers: Default::default(),
        });
        if !could_be_one_set || *prompt.digest != row.problem_digest {
            refuse!("rows of {set} were made from different prompts, so report them apart: see id {}", row.id);
        }
        Ok(prompt)
    }
}

/// Whether two runs, each given by its number of prompts and its `--limit`, may have taken them from the same set.
pub fn is_one_set(one: (usize, Option<usize>), other: (usize, Option<usize>)) -> bool {
    let (smaller, limit) = one.min(other);
    one.0 == other.0 || limit == Some(smaller)
}

fn hardware(row: &Row) -> String {
    row.settings.list("hardware").join(" + ")
}

impl Prompt {
    pub fn id(&self) -> Value {
        let parsed = (!self.id_is_text).then(|| serde_json::from_str(&self.name).ok());
        parsed.flatten().unwrap_or_else(|| (*self.name).into())
    }

    /// The first good row, else the last that failed.
    pub fn answer(&self, mode: Mode) -> Option<&Answer> {
        self.answers[mode as usize].as_deref()
    }

    pub fn good_answer(&self, mode: Mode) -> Option<&Answer> {
        self.answer(mode).filter(|answer| answer.error.is_none())
    }
}

impl Answer {
    fn new(file: &Rc<str>, phase_names: &Rc<[String]>, row: Row) -> Self {
        Self {
            file: Rc::clone(file),
            is_cut_off: row.is_cut_off(),
            is_code: row.grader == Some(Grader::Code),
            correct: row.correct,
            grader_version: row.grader_version.unwrap_or_default(),
            drafted: row.stats.drafted,
            accepted_by: row.stats.accepted_by,
            decode_ms: row.stats.decode_ms,
            phase_names: Rc::clone(phase_names),
            phases_ms: row.stats.phases_ms.values().map(|time| time.as_f64().unwrap_or(0.0)).collect(),
            tokens: row.tokens.into(),
            step_tokens: row.stats.step_tokens.into(),
            error: row.error.map(Into::into),
            conflict: None,
        }
    }

    /// The tokens that `decode_ms` paid for: all but the first, which comes from the prefill.
    pub fn decoded(&self) -> f64 {
        self.step_tokens.iter().copied().map(f64::from).sum()
    }

    pub fn phases_ms(&self) -> impl Iterator<Item = (&String, f64)> {
        self.phase_names.iter().zip(self.phases_ms.iter().copied())
    }

    /// The number, from one, of the first token in which two answers differ.
    pub fn first_difference(&self, other: &Self) -> Option<usize> {
        let shared = self.tokens.iter().zip(&other.tokens).take_while(|(left, right)| left == right).count();
        (self.tokens != other.tokens).then_some(shared + 1)
    }

    /// Takes in a second good row. Its grade counts if ours has none or an older grader's, so the order of files is free.
    fn reconcile(&mut self, other: &Self) {
        let rank = |answer: &Self| answer.correct.map(|_| answer.grader_version);
        let disagreement = match self.first_difference(other) {
            Some(token) => format!("differ at token {token}"),
            None if rank(self) == rank(other) && self.correct != other.correct => {
                "grade the same answer differently".into()
            }
            None => {
                if rank(other) > rank(self) {
                    (self.correct, self.grader_version) = (other.correct, other.grader_version);
                }
                return;
            }
        };
        let (ours, theirs) = (&self.file, &other.file);
        let rows = if ours == theirs { format!("two rows of {ours}") } else { format!("{ours} and {theirs}") };
        self.conflict.get_or_insert(format!("{rows} {disagreement}").into());
    }
}
