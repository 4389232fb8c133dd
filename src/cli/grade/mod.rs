//! `draftree grade`: grade the answers of any engine, or a result file anew.

mod foreign;
mod scores;
mod sheet;

use std::path::PathBuf;

use anyhow::Result;
use serde_json::Value;

use super::{Terminal, print_json};
use crate::bench::Published;
use crate::bench::grade::{self, Grader, Sandbox, Verdict};
use crate::bench::jsonl::{self, MAX_RESULT_BYTES};
use crate::bench::sets;
use crate::support::{Monitor, refuse};
use foreign::Openings;
use scores::Scores;
use sheet::{AnswerSheet, id_of, is_result};

#[derive(clap::Args)]
pub struct Arguments {
    /// The set that the answers are to: humaneval, math500, gsm8k, quick, or a file of your own
    set: PathBuf,
    /// A result file of bench, or JSON Lines with output (or completion) and either answer or id; - is standard input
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

pub fn run(arguments: &Arguments, terminal: &Terminal) -> Result<()> {
    let (name, bytes) = (arguments.file.to_string_lossy(), jsonl::read(&arguments.file, MAX_RESULT_BYTES)?);
    // A public set is downloaded only if a row needs it.
    let mut needs_set = sets::published(&arguments.set).is_none_or(|set| set == Published::Humaneval);
    let mut openings = if arguments.think { Openings::Declared } else { Openings::Unknown };
    jsonl::parse(&name, &bytes, |row| {
        openings = openings.max(Openings::shown_by(&row));
        needs_set |= is_result(&row) && row.get("set").is_some_and(|set| *set == *sets::name(&arguments.set));
        needs_set |= !is_result(&row) && !row.contains_key("answer") && id_of(&row)?.is_some();
        Ok(())
    })?;
    let answers = AnswerSheet::load(arguments, needs_set, openings, terminal)?;
    // Every line is checked before the first is graded.
    let rows = jsonl::parse(&name, &bytes, |row| Ok((answers.task(&row)?, row)))?;
    let graders: Vec<Grader> = rows.iter().filter_map(|(task, _)| Some(task.as_ref()?.key.grader())).collect();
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
    let mut scores = Scores::default();
    for (task, mut row) in rows {
        if let Some(task) = task {
            // Code that is not run keeps the verdict that it has.
            row.entry("correct").or_insert(Value::Null);
            let verdict = task.key.grade(task.said.as_deref(), sandbox.as_ref(), terminal)?;
            if let Some(Verdict { correct, reason }) = verdict {
                scores.add(task, correct);
                row.extend([("correct".into(), correct.into()), ("reason".into(), reason.into())]);
                row.insert("grader_version".into(), grade::VERSION.into());
            }
        }
        print_json(&row)?;
    }
    scores.lines(&answers).iter().for_each(|line| terminal.say(line));
    Ok(())
}
