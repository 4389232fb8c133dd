//! `draftree grade`: grade the answers of any engine, or a result file anew.

use std::collections::HashMap;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use serde_json::Value;

use super::{Terminal, print_json};
use crate::bench::grade::{self, Grader, Key, Sandbox, after_reasoning};
use crate::bench::jsonl::{self, MAX_RESULT_BYTES, Object};
use crate::bench::row::Row;
use crate::bench::sets::{self, Problem, Set, Sources};
use crate::bench::{Published, Style};
use crate::support::{Monitor, refuse};

#[derive(clap::Args)]
pub struct Arguments {
    /// The set that the answers are to: humaneval, math500, gsm8k, quick, or a file of your own
    set: PathBuf,
    /// A result file of bench, or JSON Lines with output and either answer or id; - is standard input
    file: PathBuf,
    /// A folder that holds SET.jsonl or SET.jsonl.gz, in place of a download
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// Run the answers to humaneval, in a sandbox
    #[arg(long)]
    run_code: bool,
    /// The other engine's prompts ended in <think>, so an output with no </think> has no answer
    #[arg(long)]
    think: bool,
}

/// What a model said after its reasoning, and what to hold it against.
type Task = (String, Key);

pub fn run(arguments: &Arguments, terminal: &Terminal) -> Result<()> {
    let (name, bytes) = (arguments.file.to_string_lossy(), jsonl::read(&arguments.file, MAX_RESULT_BYTES)?);
    // A public set is downloaded only if a row needs it.
    let mut needs_set = sets::published(&arguments.set).is_none_or(|set| set == Published::Humaneval);
    jsonl::parse(&name, &bytes, |row| {
        needs_set |= is_result(&row) && row.get("set").is_some_and(|set| *set == *sets::name(&arguments.set));
        needs_set |= !is_result(&row) && !row.contains_key("answer") && id_of(&row)?.is_some();
        Ok(())
    })?;
    let answers = AnswerSheet::load(arguments, needs_set, terminal)?;
    // Every line is checked before the first is graded.
    let rows = jsonl::parse(&name, &bytes, |row| Ok((answers.task(&row)?, row)))?;
    let graders: Vec<Grader> = rows.iter().filter_map(|(task, _)| Some(task.as_ref()?.1.grader())).collect();
    if graders.is_empty() {
        refuse!("{name} holds no answers to grade for {}", answers.set);
    }
    let has_code = graders.contains(&Grader::Code);
    if arguments.run_code && !has_code {
        terminal.notice(&format!("--run-code has no effect: {} has no code to run", answers.set));
    }
    if arguments.data_dir.is_some() && !needs_set {
        terminal.notice(&format!("--data-dir has no effect: each row of {name} brings its own answer"));
    }
    let sandbox = (has_code && arguments.run_code).then(|| Sandbox::open(terminal)).transpose()?;
    let (mut right, mut graded) = (0, 0);
    for (task, mut row) in rows {
        if let Some((said, key)) = task {
            // Code that is not run keeps the verdict that it has.
            row.entry("correct").or_insert(Value::Null);
            if let Some(correct) = key.grade(&said, sandbox.as_ref(), terminal)? {
                (right, graded) = (right + u32::from(correct), graded + 1);
                row.extend([("correct".into(), correct.into()), ("grader_version".into(), grade::VERSION.into())]);
            }
        }
        print_json(&row)?;
    }
    terminal.say(&match graded {
        0 => "score: not run; --run-code runs the answers".to_owned(),
        _ => format!("score: {:.1}% ({right}/{graded})", 100.0 * f64::from(right) / f64::from(graded)),
    });
    Ok(())
}

fn is_result(row: &Object) -> bool {
    row.contains_key("problem_digest")
}

fn id_of(row: &Object) -> Result<Option<&Value>> {
    ["task_id", "unique_id", "id"].into_iter().find_map(|field| jsonl::scalar(row, field).transpose()).transpose()
}

/// The right answers of one set.
struct AnswerSheet {
    set: String,
    published: Option<Published>,
    think: bool,
    /// By id, each in every style of prompt.
    problems: HashMap<String, Vec<Problem>>,
}

impl AnswerSheet {
    fn load(arguments: &Arguments, needs_set: bool, monitor: &dyn Monitor) -> Result<Self> {
        let (published, mut problems) = (sets::published(&arguments.set), HashMap::<_, Vec<_>>::new());
        let styles = if published.is_some() { Style::value_variants() } else { &[Style::default()] };
        for (turn, &style) in styles.iter().enumerate().filter(|_| needs_set) {
            let sources = Sources { data_dir: arguments.data_dir.as_deref(), style };
            let monitor = if turn == 0 { monitor } else { &crate::support::Silent };
            for problem in Set::load(&arguments.set, sources, monitor)?.problems {
                problems.entry(jsonl::spelled(&problem.id)).or_default().push(problem);
            }
        }
        Ok(Self { set: sets::name(&arguments.set), published, think: arguments.think, problems })
    }

    fn problems(&self, id: &Value) -> Result<&[Problem]> {
        let spelled = jsonl::spelled(id);
        let known = self.problems.get(&spelled).or_else(|| self.problems.get(&format!("HumanEval/{spelled}")));
        known.map(Vec::as_slice).with_context(|| format!("{} has no task {id}", self.set))
    }

    /// `None` for a row of `bench` that failed, belongs to another set, or has no right answer.
    fn task(&self, row: &Object) -> Result<Option<Task>> {
        if is_result(row) {
            let row = Row::from_object(row.clone())?;
            if row.set != self.set || row.error.is_some() {
                return Ok(None);
            }
            let problems = self.problems(&row.id)?;
            let unchanged = problems.iter().any(|problem| problem.digest() == row.problem_digest);
            ensure!(unchanged, "the prompt or answer of {} has changed since the row was made", row.problem());
            return Ok(problems[0].key.clone().map(|key| (row.answer().to_owned(), key)));
        }
        let key = if self.published != Some(Published::Humaneval) && row.contains_key("answer") {
            Key::from_answer(row, self.published == Some(Published::Gsm8k))?.context("\"answer\" is empty")?
        } else {
            let id = id_of(row)?.context("there is no \"task_id\" or \"id\" field, by which to find the \"answer\"")?;
            self.problems(id)?[0].key.clone().with_context(|| format!("{} has no answer for {id}", self.set))?
        };
        Ok(Some((after_reasoning(jsonl::text(row, "output")?, self.think).to_owned(), key)))
    }
}
