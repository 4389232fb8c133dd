//! What a result file already holds of a run, and which rows are still to be made.

use std::collections::HashMap;
use std::rc::Rc;

use anyhow::Result;

use super::jsonl;
use super::merge::{Merged, is_one_set};
use super::row::{Mode, Row};
use super::runner::Case;
use super::sets::Set;
use super::settings::Settings;
use crate::support::refuse;

pub struct Stored<'a> {
    /// The rows for the prompts that this run takes.
    pub rows: Merged,
    /// Each different one, in the file's order.
    settings: Vec<Settings>,
    /// The first sign that a set has changed. It is told after any change of settings, which may be its cause.
    changed_set: Option<String>,
    sets: HashMap<&'a str, &'a Set>,
    limit: Option<usize>,
    pub file: Rc<str>,
}

impl<'a> Stored<'a> {
    /// For a run on `sets`, which have been cut to `limit` prompts.
    pub fn new(file: &str, sets: &'a [Set], limit: Option<usize>) -> Self {
        let sets = sets.iter().map(|set| (&*set.name, set)).collect();
        Self { rows: Merged::default(), settings: Vec::new(), changed_set: None, sets, limit, file: file.into() }
    }

    pub fn add(&mut self, mut row: Row) -> Result<()> {
        if !self.settings.iter().rev().any(|known| *known == row.settings) {
            self.settings.push(row.settings.clone());
        }
        let Some(set) = self.sets.get(&*row.set) else { return Ok(()) };
        let (name, before, now) = (&set.name, row.set_size as usize, set.problems.len());
        let change = match set.problems.get(row.index as usize) {
            _ if !is_one_set((before, row.settings.limit()), (now, self.limit)) => {
                format!("{name} had {before} prompts when --out was written, and has {now} now")
            }
            // It was made under a higher limit.
            None => return Ok(()),
            Some(problem) if jsonl::spelled(&problem.id) != jsonl::spelled(&row.id) => {
                format!("the order of the prompts in {name} has changed since --out was written")
            }
            Some(problem) if problem.digest() != row.problem_digest => {
                format!("the prompt or answer of {} has changed since --out was written", row.problem())
            }
            Some(_) => {
                row.set_size = now as u32;
                row.settings.0.insert("limit".to_owned(), self.limit.into());
                return self.rows.add(&self.file, row);
            }
        };
        self.changed_set.get_or_insert(change);
        Ok(())
    }

    /// Those of the file's first row, if it has one.
    pub fn first_settings(&self) -> Option<&Settings> {
        self.settings.first()
    }

    /// The rows that are still to be made, in order. Each case starts with the next mode, so drift hits all modes alike.
    pub fn schedule<'c>(
        &self,
        cases: &'c [Case<'c>],
        modes: &[Mode],
        settings: &Settings,
    ) -> Result<Vec<(&'c Case<'c>, Mode)>> {
        if let Some(changes) = self.settings.iter().find_map(|stored| stored.against_resuming(settings)) {
            refuse!("--out holds a run with other settings; repeat those, or use a new file. Changed: {changes}");
        }
        if let Some(change) = &self.changed_set {
            refuse!("{change}; use a new file");
        }
        let mut work = Vec::new();
        for (turn, case) in cases.iter().enumerate() {
            let id = jsonl::spelled(&case.problem().id);
            let stored = self.rows.set(&case.set.name).and_then(|set| set.prompts.get(&*id));
            let order = modes.iter().copied().cycle().skip(turn % modes.len()).take(modes.len());
            let missing = order.filter(|&mode| stored.and_then(|prompt| prompt.good_answer(mode)).is_none());
            work.extend(missing.map(|mode| (case, mode)));
        }
        Ok(work)
    }
}
