//! What a result file already holds of a run, and which rows are still to be made.

use std::collections::HashMap;
use std::rc::Rc;

use anyhow::Result;

use super::jsonl;
use super::merge::{Merged, is_one_set};
use super::row::{Mode, Row};
use super::runner::{Case, Job};
use super::sets::Set;
use super::settings::Settings;
use crate::support::refuse;

/// How far a run goes. Stored rows beyond that stay in the file, and are left out of its report.
#[derive(Clone, Copy)]
pub struct Extent {
    pub limit: Option<usize>,
    pub samples: u32,
    pub baseline_limit: Option<usize>,
}

pub struct Stored<'a> {
    /// The rows for the prompts that this run takes.
    pub rows: Merged,
    /// Each different one, in the file's order.
    settings: Vec<Settings>,
    /// The first sign that a set has changed. It is told after any change of settings, which may be its cause.
    changed_set: Option<String>,
    sets: HashMap<&'a str, &'a Set>,
    extent: Extent,
    pub file: Rc<str>,
}

impl<'a> Stored<'a> {
    /// For a run on `sets`, which have been cut to its limit.
    pub fn new(file: &str, sets: &'a [Set], extent: Extent) -> Self {
        let sets = sets.iter().map(|set| (&*set.name, set)).collect();
        Self { rows: Merged::default(), settings: Vec::new(), changed_set: None, sets, extent, file: file.into() }
    }

    pub fn add(&mut self, mut row: Row) -> Result<()> {
        if !self.settings.iter().rev().any(|known| *known == row.settings) {
            self.settings.push(row.settings.clone());
        }
        let Some(set) = self.sets.get(&*row.set) else { return Ok(()) };
        let (name, before, now) = (&set.name, row.set_size as usize, set.problems.len());
        let Extent { limit, samples, baseline_limit } = self.extent;
        let change = match set.problems.get(row.index as usize) {
            _ if !is_one_set((before, row.settings.limit()), (now, limit)) => {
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
                let extent =
                    [("limit", limit), ("samples", Some(samples as usize)), ("baseline_limit", baseline_limit)];
                row.settings.0.extend(extent.map(|(name, value)| (name.to_owned(), value.into())));
                let is_within = row.sample < samples && (row.index as usize) < row.settings.reach(row.mode);
                return if is_within { self.rows.add(&self.file, row) } else { Ok(()) };
            }
        };
        self.changed_set.get_or_insert(change);
        Ok(())
    }

    /// Those of the file's first row, if it has one.
    pub fn first_settings(&self) -> Option<&Settings> {
        self.settings.first()
    }

    /// The rows that are still to be made, in order, and the number of those that are done.
    pub fn schedule<'c>(&self, cases: &'c [Case<'c>], settings: &Settings) -> Result<(Vec<Job<'c>>, usize)> {
        if let Some(changes) = self.settings.iter().find_map(|stored| stored.against_resuming(settings)) {
            refuse!("--out holds a run with other settings; repeat those, or use a new file. Changed: {changes}");
        }
        if let Some(change) = &self.changed_set {
            refuse!("{change}; use a new file");
        }
        let mut jobs = all_jobs(cases, settings);
        let all = jobs.len();
        jobs.retain(|&Job { case, mode, sample }| {
            let id = jsonl::spelled(&case.problem().id);
            let prompt = self.rows.set(&case.set.name).and_then(|set| set.prompts.get(&*id));
            let answer = prompt.and_then(|prompt| prompt.good_answer(mode, sample));
            answer.is_none_or(|answer| answer.is_short_of(settings.max_tokens()))
        });
        let done = all - jobs.len();
        Ok((jobs, done))
    }
}

/// Each sample starts with the next mode, so that drift hits all modes alike.
fn all_jobs<'c>(cases: &'c [Case<'c>], settings: &Settings) -> Vec<Job<'c>> {
    let modes: Vec<(Mode, usize)> = settings.modes().into_iter().map(|mode| (mode, settings.reach(mode))).collect();
    let samples = cases.iter().flat_map(|case| (0..settings.samples()).map(move |sample| (case, sample)));
    let mut jobs = Vec::new();
    for (turn, (case, sample)) in samples.enumerate() {
        let order = modes.iter().cycle().skip(turn % modes.len()).take(modes.len());
        jobs.extend(order.filter(|(_, reach)| case.index < *reach).map(|&(mode, _)| Job { case, mode, sample }));
    }
    // Requests that run at once must be of one mode, so then the modes take turns set by set.
    if settings.parallel() > 1 {
        let sets = jobs.chunk_by_mut(|one, next| one.case.set.name == next.case.set.name);
        sets.for_each(|jobs| jobs.sort_by_key(|job| job.mode));
    }
    jobs
}
