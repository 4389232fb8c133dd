//! Several runs side by side, such as two drafts or two cache types. The structs here are the JSON of `--compare`.

use anyhow::{Context, Result};
use serde::Serialize;

use super::figures::{Figures, speed_ratio};
use super::summary::Report;
use crate::bench::jsonl::Object;
use crate::bench::merge::{Merged, MergedSet, Prompt};
use crate::bench::row::{FORMAT, Mode};

#[derive(Serialize)]
pub struct Comparison<'a> {
    format: u64,
    pub(super) runs: Vec<Run<'a>>,
    pub(super) sets: Vec<ComparedSet<'a>>,
}

#[derive(Serialize)]
pub(super) struct Run<'a> {
    pub file: &'a str,
    /// Its own report, over all of its prompts.
    #[serde(flatten)]
    pub report: Report<'a>,
}

#[derive(Serialize)]
pub(super) struct ComparedSet<'a> {
    pub set: &'a str,
    /// The prompts that every run of this set answered in all its modes. Zero leaves each run with its own.
    pub common_prompts: usize,
    /// The prompts that only some runs answered.
    pub other_prompts: usize,
    /// The common prompts whose wording or expected answer is not the same in all runs.
    pub reworded_prompts: usize,
    pub runs: Vec<ComparedRun>,
}

#[derive(Serialize)]
pub(super) struct ComparedRun {
    /// Its place among the files, from zero.
    pub run: usize,
    /// Its values of the settings in which the runs differ.
    pub differences: Object,
    pub modes: Vec<Line>,
}

#[derive(Serialize)]
pub(super) struct Line {
    #[serde(flatten)]
    pub figures: Figures,
    /// Absent for the first run.
    pub against_first: Option<AgainstFirst>,
}

#[derive(Serialize)]
pub(super) struct AgainstFirst {
    /// The same mode if the first run has it, and else its last.
    pub mode: Mode,
    pub speedup: Option<f64>,
    pub speedup_interval: Option<[f64; 2]>,
    /// The prompts to which both gave the same tokens.
    pub same_output: usize,
}

impl<'a> Comparison<'a> {
    /// Each run is a file's name and its rows.
    pub fn new(runs: &'a [(String, Merged)]) -> Self {
        let mut sets: Vec<ComparedSet<'a>> = Vec::new();
        for set in runs.iter().flat_map(|(_, rows)| &rows.sets) {
            if sets.iter().all(|known| known.set != set.name) {
                let parts = runs.iter().enumerate().filter_map(|(run, (_, rows))| Some((run, rows.set(&set.name)?)));
                sets.push(ComparedSet::new(&Vec::from_iter(parts)));
            }
        }
        let runs = runs.iter().map(|(file, rows)| Run { file, report: Report::new(rows) }).collect();
        Self { format: FORMAT, runs, sets }
    }

    /// Fails as the report of any one run would. Outputs may differ between runs.
    pub fn verdict(&self) -> Result<()> {
        self.runs.iter().try_for_each(|run| run.report.verdict().with_context(|| run.file.to_owned()))
    }
}

impl<'a> ComparedSet<'a> {
    /// Each part is a run's place, and its rows of this set. There is at least one.
    fn new(parts: &[(usize, &'a MergedSet)]) -> Self {
        let (first, modes) = (parts[0].1, Vec::from_iter(parts.iter().map(|(_, set)| set.modes())));
        let is_answered = |name: &str, set: &MergedSet, modes: &[Mode]| {
            set.prompts.get(name).is_some_and(|prompt| modes.iter().all(|&mode| prompt.good_answer(mode).is_some()))
        };
        let mut common = first.ordered_prompts();
        common.retain(|prompt| parts.iter().zip(&modes).all(|((_, set), modes)| is_answered(&prompt.name, set, modes)));

        let runs = parts.iter().zip(&modes).map(|(&(run, set), own_modes)| {
            let shared: Vec<&Prompt> = common.iter().map(|prompt| &set.prompts[&prompt.name]).collect();
            let prompts = if common.is_empty() { &set.ordered_prompts() } else { &shared };
            let line = |&mode: &Mode| {
                let base = if modes[0].contains(&mode) { Some(&mode) } else { modes[0].last() };
                let base = base.filter(|_| run != parts[0].0 && !common.is_empty());
                let against_first = base.map(|&base| AgainstFirst::new((&shared, mode), (&common, base)));
                Line { figures: Figures::new(prompts, mode), against_first }
            };
            let differences = set.settings.apart_from(parts.iter().map(|(_, other)| &*other.settings));
            ComparedRun { run, differences, modes: own_modes.iter().map(line).collect() }
        });
        let is_reworded =
            |prompt: &&&Prompt| parts.iter().any(|(_, set)| set.prompts[&prompt.name].digest != prompt.digest);
        let all = std::collections::HashSet::<_>::from_iter(parts.iter().flat_map(|(_, set)| set.prompts.keys()));
        Self {
            set: &first.name,
            common_prompts: common.len(),
            other_prompts: all.len() - common.len(),
            reworded_prompts: common.iter().filter(is_reworded).count(),
            runs: runs.collect(),
        }
    }
}

impl AgainstFirst {
    /// Both runs' prompts are in the same order.
    fn new((prompts, mode): (&[&Prompt], Mode), (first, base): (&[&Prompt], Mode)) -> Self {
        let pairs = prompts.iter().zip(first).filter_map(|(own, first)| own.answer(mode).zip(first.answer(base)));
        let pairs: Vec<_> = pairs.collect();
        let (speedup, speedup_interval) = speed_ratio(&pairs);
        let same_output = pairs.iter().filter(|(own, first)| own.tokens == first.tokens).count();
        Self { mode: base, speedup, speedup_interval, same_output }
    }
}
