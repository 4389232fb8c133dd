//! Matches each row of a file with the right answer to its problem.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use serde_json::Value;

use super::{Arguments, foreign};
use crate::bench::grade::Key;
use crate::bench::jsonl::{self, Object};
use crate::bench::row::{Mode, Row};
use crate::bench::sets::{self, Problem, Set, Sources};
use crate::bench::{Published, Style};
use crate::support::Monitor;

pub struct Task {
    /// What the model said after its reasoning, if that ended.
    pub said: Option<String>,
    pub key: Key,
    /// Rows with one id are samples of one problem. A row with none is a problem of its own.
    pub id: Option<String>,
    /// The mode of a row that `bench` wrote.
    pub mode: Option<Mode>,
    /// That row's sample, and the limit on its tokens.
    pub sample: Option<(u32, usize)>,
}

pub fn is_result(row: &Object) -> bool {
    row.contains_key("problem_digest")
}

pub fn id_of(row: &Object) -> Result<Option<&Value>> {
    ["task_id", "unique_id", "id"].into_iter().find_map(|field| jsonl::scalar(row, field).transpose()).transpose()
}

/// The right answers of one set.
pub struct AnswerSheet {
    pub set: String,
    published: Option<Published>,
    openings: foreign::Openings,
    /// The ids of the problems that have a right answer, in the set's order. It is empty if the set was not needed.
    pub ids: Vec<String>,
    /// By id, each in every style of prompt.
    problems: HashMap<String, Vec<Problem>>,
}

impl AnswerSheet {
    pub fn load(
        arguments: &Arguments,
        needs_set: bool,
        openings: foreign::Openings,
        monitor: &dyn Monitor,
    ) -> Result<Self> {
        let (published, mut problems) = (sets::published(&arguments.set), HashMap::<_, Vec<_>>::new());
        let mut ids = Vec::new();
        let styles = if published.is_some() { Style::value_variants() } else { &[Style::default()] };
        for (turn, &style) in styles.iter().enumerate().filter(|_| needs_set) {
            let sources = Sources { data_dir: arguments.data_dir.as_deref(), style };
            let monitor = if turn == 0 { monitor } else { &crate::support::Silent };
            for problem in Set::load(&arguments.set, sources, monitor)?.problems {
                ids.extend((turn == 0 && problem.key.is_some()).then(|| jsonl::spelled(&problem.id)));
                problems.entry(jsonl::spelled(&problem.id)).or_default().push(problem);
            }
        }
        Ok(Self { set: sets::name(&arguments.set), published, openings, ids, problems })
    }

    fn problems(&self, id: &Value) -> Result<&[Problem]> {
        let spelled = jsonl::spelled(id);
        let known = self.problems.get(&spelled).or_else(|| self.problems.get(&format!("HumanEval/{spelled}")));
        known.map(Vec::as_slice).with_context(|| format!("{} has no task {id}", self.set))
    }

    /// `None` for a row of `bench` that failed, belongs to another set, or has no right answer.
    pub fn task(&self, row: &Object) -> Result<Option<Task>> {
        if is_result(row) {
            let row = Row::from_object(row.clone())?;
            if row.set != self.set || row.error.is_some() {
                return Ok(None);
            }
            let problems = self.problems(&row.id)?;
            let unchanged = problems.iter().any(|problem| problem.digest() == row.problem_digest);
            ensure!(unchanged, "the prompt or answer of {} has changed since the row was made", row.problem());
            let sample = Some((row.sample, row.settings.max_tokens()));
            let (said, id) = (row.answer().map(str::to_owned), Some(jsonl::spelled(&row.id)));
            return Ok(problems[0].key.clone().map(|key| Task { said, key, id, mode: Some(row.mode), sample }));
        }
        let key = if self.published != Some(Published::Humaneval) && row.contains_key("answer") {
            Key::from_answer(row, self.published == Some(Published::Gsm8k))?.context("\"answer\" is empty")?
        } else {
            let id = id_of(row)?.context("there is no \"task_id\" or \"id\" field, by which to find the \"answer\"")?;
            self.problems(id)?[0].key.clone().with_context(|| format!("{} has no answer for {id}", self.set))?
        };
        // The set's own spelling makes one problem of `7` and `HumanEval/7`.
        let id = id_of(row)?.map(|id| jsonl::spelled(self.problems(id).map_or(id, |known| &known[0].id)));
        Ok(Some(Task {
            said: foreign::answer(row, self.openings)?.map(str::to_owned),
            key,
            id,
            mode: None,
            sample: None,
        }))
    }
}
