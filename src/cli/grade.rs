//! `draftree grade`: grade the answers of any engine.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::Value;

use super::{Terminal, print_json};
use crate::bench::grade::{Key, Sandbox, is_unfinished_reasoning};
use crate::bench::jsonl::{self, MAX_RESULT_BYTES, Object};
use crate::bench::row::Row;
use crate::bench::sets::{Set, Sources};
use crate::bench::{Published, Style};
use crate::support::{Monitor, refuse};

#[derive(clap::Args)]
pub struct Arguments {
    /// The set that the answers are to
    #[arg(ignore_case = true)]
    set: Published,
    /// JSON Lines with output and answer, or for humaneval with task_id and output; - is standard input
    file: PathBuf,
    /// A folder that holds humaneval.jsonl or humaneval.jsonl.gz, in place of a download
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// Run the answers to humaneval, in a sandbox
    #[arg(long)]
    run_code: bool,
}

/// An output, and what to hold it against.
type Task = (String, Key);

pub fn run(arguments: &Arguments, terminal: &Terminal) -> Result<()> {
    let Arguments { set, file, data_dir, run_code } = arguments;
    let (name, bytes) = (file.to_string_lossy(), jsonl::read(file, MAX_RESULT_BYTES)?);
    let is_code = *set == Published::Humaneval;
    let mut tests = HashMap::new();
    if is_code {
        let sources = Sources { data_dir: data_dir.as_deref(), style: Style::default() };
        let problems = Set::load(Path::new(set.name()), sources, terminal)?.problems;
        tests.extend(problems.into_iter().filter_map(|problem| Some((jsonl::spelled(&problem.id), problem.key?))));
    } else {
        for (flag, _) in [("--data-dir", data_dir.is_some()), ("--run-code", *run_code)].iter().filter(|flag| flag.1) {
            terminal.notice(&format!("{flag} has no effect: each row of {} brings its own answer", set.name()));
        }
    }
    // Every line is checked before the first is graded.
    let rows = jsonl::parse(&name, &bytes, |row| Ok((task(&row, *set, &tests)?, row)))?;
    if rows.iter().all(|(task, _)| task.is_none()) {
        refuse!("{name} holds no answers to grade for {}", set.name());
    }
    let sandbox = (is_code && *run_code).then(|| Sandbox::open(terminal)).transpose()?;
    let (mut right, mut graded) = (0, 0);
    for (task, mut row) in rows {
        if let Some((output, key)) = task {
            let correct = key.grade(&output, sandbox.as_ref(), terminal)?;
            (right, graded) = (right + u32::from(correct == Some(true)), graded + u32::from(correct.is_some()));
            row.insert("correct".into(), correct.into());
        }
        print_json(&row)?;
    }
    terminal.say(&match graded {
        0 => "score: not run; --run-code runs the answers".to_owned(),
        _ => format!("score: {:.1}% ({right}/{graded})", 100.0 * f64::from(right) / f64::from(graded)),
    });
    Ok(())
}

/// `None` for a row of `bench` that needs no grade: only its code can have been left ungraded.
fn task(row: &Object, set: Published, tests: &HashMap<String, Key>) -> Result<Option<Task>> {
    let tests_of = |id: &Value| {
        let known = tests.get(&jsonl::spelled(id)).or_else(|| tests.get(&format!("HumanEval/{}", jsonl::spelled(id))));
        known.cloned().with_context(|| format!("humaneval has no task {id}"))
    };
    if row.contains_key("problem_digest") {
        let row = Row::from_object(row.clone())?;
        if set != Published::Humaneval || row.set != set.name() || row.error.is_some() {
            return Ok(None);
        }
        let unfinished = is_unfinished_reasoning(&row.text, row.settings.get("think") == true && row.is_cut_off());
        return Ok(Some((if unfinished { String::new() } else { row.text }, tests_of(&row.id)?)));
    }
    let key = match set {
        Published::Humaneval => tests_of(jsonl::scalar(row, "task_id")?.context("there is no \"task_id\" field")?)?,
        _ => Key::from_answer(row, set == Published::Gsm8k)?.context("\"answer\" is missing or empty")?,
    };
    Ok(Some((jsonl::text(row, "output")?.to_owned(), key)))
}
