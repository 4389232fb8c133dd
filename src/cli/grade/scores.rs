//! The scores that `grade` ends with. They count problems, so one that was answered often weighs no more than another.

use std::collections::{BTreeMap, HashMap};

use super::sheet::{AnswerSheet, Task};
use crate::bench::report::{count, one_line, percent_range};
use crate::bench::row::Mode;
use crate::bench::score::{Score, Tally};

/// The values of k that published tables use. The largest that the answers allow is shown too.
const USUAL_K: [usize; 10] = [1, 2, 4, 5, 8, 10, 16, 32, 64, 100];
const MOST_NAMED: usize = 10;

/// The verdicts by mode, which only the rows of `bench` have.
#[derive(Default)]
pub struct Scores(BTreeMap<Option<Mode>, Problems>);

#[derive(Default)]
struct Problems {
    /// By id, and then by sample, the limit on tokens and the verdict.
    named: HashMap<String, HashMap<u32, (usize, bool)>>,
    nameless: Vec<Tally>,
}

impl Scores {
    pub fn add(&mut self, task: Task, correct: bool) {
        let problems = self.0.entry(task.mode).or_default();
        match task.id {
            Some(id) => {
                let samples = problems.named.entry(id).or_default();
                // A sample that `bench` ran again under a higher limit counts once, with its longer answer.
                let (sample, limit) = task.sample.unwrap_or((samples.len() as u32, 0));
                let known = samples.entry(sample).or_insert((limit, correct));
                *known = (limit, correct).max(*known);
            }
            None => problems.nameless.push(Tally::from_iter([correct])),
        }
    }

    pub fn lines(&self, sheet: &AnswerSheet) -> Vec<String> {
        if self.0.is_empty() {
            return vec!["score: not run; --run-code runs the answers".to_owned()];
        }
        let mut lines = Vec::new();
        for (mode, problems) in &self.0 {
            let label = mode.map_or("score".to_owned(), |mode| format!("score of {mode}"));
            lines.extend(problems.describe(&label));
        }
        // What a run of `bench` lacks is for `report` to say, which knows its limit and its shard.
        lines.extend(self.0.get(&None).and_then(|problems| problems.missing(sheet)));
        lines
    }
}

impl Problems {
    fn describe(&self, label: &str) -> Vec<String> {
        let named = || self.named.values().map(|samples| samples.values().map(|&(_, correct)| correct).collect());
        let tallies = || named().chain(self.nameless.iter().copied());
        let Some(score) = Score::new(tallies()) else { return Vec::new() };
        let (right, graded) = tallies().fold((0, 0), |sum, tally| (sum.0 + tally.right, sum.1 + tally.graded));
        let basis = match graded == score.problems {
            true => format!("({right}/{graded})"),
            false => format!("on {}, with {right} of {graded} answers right", count(score.problems, "problem")),
        };
        let (percent, interval) = (100.0 * score.mean, percent_range(score.interval));
        let mut lines = vec![format!("{label}: {percent:.1}% {basis}; 95% interval {interval}")];
        if score.pass_at.len() > 1 {
            let shown = (1..).zip(&score.pass_at).filter(|(k, _)| USUAL_K.contains(k) || *k == score.pass_at.len());
            let shown = shown.map(|(k, estimate)| format!("pass@{k} {:.1}%", 100.0 * estimate));
            lines.push(Vec::from_iter(shown).join(", "));
        }
        lines
    }

    fn missing(&self, sheet: &AnswerSheet) -> Option<String> {
        let missing: Vec<&str> = sheet.ids.iter().filter(|id| !self.named.contains_key(*id)).map(|id| &**id).collect();
        if missing.is_empty() || !self.nameless.is_empty() {
            return None;
        }
        let (named, rest) = missing.split_at(missing.len().min(MOST_NAMED));
        let rest = if rest.is_empty() { String::new() } else { format!(", and {} more", rest.len()) };
        let (lacking, all, set) = (missing.len(), sheet.ids.len(), &sheet.set);
        let names = named.join(", ");
        Some(one_line(&format!(
            "the score leaves out {lacking} of the {all} problems of {set}, which have no answer: {names}{rest}"
        )))
    }
}
