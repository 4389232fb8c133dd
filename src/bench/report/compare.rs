//! Several runs side by side, such as two drafts or two cache types. The structs here are the JSON of `--compare`.

use anyhow::{Context, Result};
use serde::Serialize;

use super::figures::{Figures, Pairs, pairs, speed_ratio};
use super::summary::{FORMAT, Report};
use crate::bench::jsonl::Object;
use crate::bench::merge::{Merged, MergedSet, Prompt};
use crate::bench::row::Mode;
use crate::bench::score::Difference;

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
    /// The prompts that every run of this set answered in each mode that was to run on them. Zero leaves each run with its own.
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
    /// Whether any of its rows shared passes with others.
    #[serde(skip)]
    pub is_shared: bool,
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
    /// The answers that both have, by prompt and sample.
    pub compared: usize,
    /// Those of them with the same tokens, or with the same text if a server gave either.
    pub same_output: usize,
    /// This score less the first run's.
    pub score: Option<Difference>,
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
            let Some(prompt) = set.prompts.get(name) else { return false };
            let mut due = modes.iter().filter(|&&mode| (prompt.index as usize) < set.settings.reach(mode));
            due.all(|&mode| prompt.good_answers(mode).next().is_some())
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
            let is_shared = set.parallel.iter().any(|&requests| requests > 1);
            ComparedRun { run, differences, modes: own_modes.iter().map(line).collect(), is_shared }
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
        let both = || prompts.iter().zip(first);
        let pairs: Vec<Pairs<'_>> = both().map(|(own, first)| pairs((own, mode), (first, base))).collect();
        let (speedup, speedup_interval) = speed_ratio(&pairs);
        Self {
            mode: base,
            speedup,
            speedup_interval,
            compared: pairs.iter().map(Vec::len).sum(),
            same_output: pairs.iter().flatten().filter(|(own, first)| own.has_output_of(first)).count(),
            score: Difference::new(both().map(|(own, first)| (own.tally(mode), first.tally(base)))),
        }
    }
}
