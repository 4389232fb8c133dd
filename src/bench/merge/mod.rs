//! Merges rows into one answer for each prompt, mode and sample.
//!
//! A parsed row takes ten times the memory of its line, so rows are merged as they are read, and only what a report
//! needs is kept of each.

mod answer;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::rc::Rc;

use anyhow::Result;
use serde_json::Value;

pub use answer::Answer;

use super::jsonl;
use super::row::{Mode, Row};
use super::score::Tally;
use super::settings::Settings;
use crate::support::refuse;

#[derive(Default)]
pub struct Merged {
    /// In the order of their first rows.
    pub sets: Vec<MergedSet>,
    places: HashMap<String, usize>,
    /// Rows for a prompt, mode and sample that already had a good one.
    pub duplicates: usize,
    /// The names of the last row's phases, which the next row most likely shares.
    phase_names: Rc<[String]>,
}

pub struct MergedSet {
    pub name: String,
    /// Those of the first row with the largest `--limit`, going as far as any row's in all else.
    pub settings: Rc<Settings>,
    /// The prompts that all shards take together.
    pub size: usize,
    /// Each machine that ran a part.
    pub hardware: BTreeSet<String>,
    /// Each number of requests that ran at once.
    pub parallel: BTreeSet<usize>,
    /// By their ids, as people write them.
    pub prompts: BTreeMap<Rc<str>, Prompt>,
}

pub struct Prompt {
    pub name: Rc<str>,
    id_is_text: bool,
    pub index: u32,
    pub digest: Box<str>,
    /// In the order of their modes, and then of their samples.
    answers: Vec<Answer>,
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
        let answers = &mut self.sets[place].prompt_for(&row)?.answers;
        let new = Answer::new(file, &self.phase_names, row);
        match answers.binary_search_by_key(&(new.mode, new.sample), |known| (known.mode, known.sample)) {
            Ok(at) => self.duplicates += usize::from(answers[at].absorb(new)),
            Err(at) => {
                // Most prompts have three answers or fewer, and spare room would be most of a report's memory.
                answers.reserve_exact(1);
                answers.insert(at, new);
            }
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
        self.sets.push(MergedSet {
            name,
            settings,
            size,
            hardware,
            parallel: [row.settings.parallel()].into(),
            prompts: BTreeMap::new(),
        });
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
        let has_row = |&mode: &Mode| self.prompts.values().any(|prompt| !prompt.answers_in(mode).is_empty());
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
            self.parallel.insert(row.settings.parallel());
            Rc::make_mut(&mut self.settings).widen(&row.settings);
        }
        let could_be_one_set = is_one_set((self.size, self.settings.limit()), (size, row.settings.limit()));
        if size > self.size {
            let mut settings = row.settings.clone();
            settings.widen(&self.settings);
            (self.size, self.settings) = (size, Rc::new(settings));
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

    /// Failed ones are among them.
    pub fn answers(&self) -> &[Answer] {
        &self.answers
    }

    pub fn answers_in(&self, mode: Mode) -> &[Answer] {
        let start = self.answers.partition_point(|answer| answer.mode < mode);
        &self.answers[start..self.answers.partition_point(|answer| answer.mode <= mode)]
    }

    pub fn good_answers(&self, mode: Mode) -> impl Iterator<Item = &Answer> {
        self.answers_in(mode).iter().filter(|answer| answer.is_good())
    }

    pub fn good_answer(&self, mode: Mode, sample: u32) -> Option<&Answer> {
        let at = self.answers.binary_search_by_key(&(mode, sample), |answer| (answer.mode, answer.sample)).ok()?;
        Some(&self.answers[at]).filter(|answer| answer.is_good())
    }

    pub fn tally(&self, mode: Mode) -> Tally {
        self.good_answers(mode).filter_map(|answer| answer.correct).collect()
    }
}
