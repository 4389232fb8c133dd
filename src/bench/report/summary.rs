//! The report of one run. The structs here are its JSON, and scripts rely on their names.

use std::borrow::Cow;
use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use serde::Serialize;
use serde_json::Value;

use super::cells::count;
use super::figures::Figures;
use crate::bench::merge::{Merged, MergedSet, Prompt};
use crate::bench::row::Mode;
use crate::bench::sets::Shard;
use crate::bench::settings::Settings;

/// The version of a report's JSON, which has only ever gained fields.
pub(super) const FORMAT: u64 = 1;

#[derive(Serialize)]
pub struct Report<'a> {
    format: u64,
    pub(super) sets: Vec<SetReport<'a>>,
    /// Rows for a prompt, mode and sample that already had a good one.
    pub(super) duplicates: usize,
    pub(super) failed: Vec<Fault<'a>>,
    /// Outputs that are not those of plain decoding.
    pub(super) different: Vec<Fault<'a>>,
    /// Prompts and modes whose duplicates disagree.
    pub(super) conflicts: Vec<Fault<'a>>,
}

#[derive(Serialize)]
pub(super) struct SetReport<'a> {
    pub set: &'a str,
    pub settings: &'a Settings,
    /// Each machine that ran a part.
    pub hardware: &'a BTreeSet<String>,
    /// Each number of requests that ran at once.
    pub parallel: &'a BTreeSet<usize>,
    /// The prompts that all shards take together.
    pub size: usize,
    pub missing_rows: usize,
    /// The answers that were cut off by a lower limit than the set's, and have not been run again.
    pub cut_short: usize,
    pub missing_shards: Vec<String>,
    /// Those that gave the scores.
    pub grader_versions: BTreeSet<u32>,
    pub modes: Vec<Figures>,
}

#[derive(Serialize)]
pub(super) struct Fault<'a> {
    pub set: &'a str,
    pub id: Value,
    pub mode: Mode,
    pub sample: u32,
    pub error: Cow<'a, str>,
}

impl<'a> Report<'a> {
    pub fn new(rows: &'a Merged) -> Self {
        let (sets, failed, different, conflicts) = Default::default();
        let mut report = Self { format: FORMAT, sets, duplicates: rows.duplicates, failed, different, conflicts };
        for set in &rows.sets {
            let prompts = set.ordered_prompts();
            prompts.iter().for_each(|prompt| report.note_faults(&set.name, prompt));
            report.sets.push(SetReport::new(set, &prompts));
        }
        report
    }

    fn note_faults(&mut self, set: &'a str, prompt: &'a Prompt) {
        for answer in prompt.answers() {
            let fault = |error| Fault { set, id: prompt.id(), mode: answer.mode, sample: answer.sample, error };
            let plain = prompt.good_answer(Mode::Plain, answer.sample);
            self.conflicts.extend(answer.conflict.as_deref().map(|conflict| fault(conflict.into())));
            if let Some(error) = answer.error.as_deref() {
                self.failed.push(fault(error.into()));
            } else if let Some(token) = plain.and_then(|plain| plain.first_difference(answer)) {
                self.different.push(fault(format!("differs from plain decoding at token {token}").into()));
            }
        }
    }

    /// Fails if a row failed, an output is not that of plain decoding, or duplicates disagree.
    pub fn verdict(&self) -> Result<()> {
        let kinds = [
            (&self.failed, "failed"),
            (&self.different, "differed from plain decoding"),
            (&self.conflicts, "conflicted with a duplicate"),
        ];
        let found = kinds.iter().filter(|(faults, _)| !faults.is_empty());
        let faults: Vec<_> = found.map(|(faults, what)| format!("{} {what}", count(faults.len(), "row"))).collect();
        ensure!(faults.is_empty(), faults.join(", and "));
        Ok(())
    }
}

impl<'a> SetReport<'a> {
    /// Whether any of its rows shared passes with others.
    pub fn is_shared(&self) -> bool {
        self.parallel.iter().any(|&requests| requests > 1)
    }

    fn new(set: &'a MergedSet, prompts: &[&Prompt]) -> Self {
        let (settings, size) = (&*set.settings, set.size);
        let answers = || prompts.iter().flat_map(|prompt| prompt.answers());
        let missing = |mode| {
            let due = size.min(settings.reach(mode));
            let present = prompts.iter().filter(|prompt| (prompt.index as usize) < due);
            (due * settings.samples() as usize)
                .saturating_sub(present.map(|prompt| prompt.answers_in(mode).len()).sum())
        };
        let count = settings.shard().count;
        let seen: BTreeSet<_> = prompts.iter().map(|prompt| prompt.index as usize % count + 1).collect();
        let absent = (1..=count.min(size)).filter(|number| !seen.contains(number));
        Self {
            set: &set.name,
            settings,
            hardware: &set.hardware,
            parallel: &set.parallel,
            size,
            missing_rows: settings.modes().into_iter().map(missing).sum(),
            cut_short: answers().filter(|answer| answer.is_short_of(settings.max_tokens())).count(),
            missing_shards: absent.map(|number| Shard { number, count }.to_string()).collect(),
            grader_versions: answers().filter_map(|answer| answer.correct.map(|_| answer.grader_version)).collect(),
            modes: set.modes().into_iter().map(|mode| Figures::new(prompts, mode)).collect(),
        }
    }
}
