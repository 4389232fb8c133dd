//! Hands each prompt to whatever answers it, and turns the answers into graded rows.

use std::collections::HashMap;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::grade::{self, Key, Sandbox};
use super::results::Writer;
use super::row::{Mode, Row};
use super::sets::{Problem, Set};
use super::settings::Settings;
use crate::decode::{Stats, StatsDocument};
use crate::support::Monitor;

pub const WARM_UP_TOKENS: usize = 32;

/// A problem, ready to run.
pub struct Case<'a> {
    pub set: &'a Set,
    pub index: usize,
    /// A prompt that cannot be encoded fails its own rows, and no others. A server takes text, and needs no tokens.
    pub tokens: Result<Vec<u32>, String>,
}

impl<'a> Case<'a> {
    /// Those of each set whose index is `wanted`.
    pub fn encode_all(
        sets: &'a [Set],
        wanted: impl Fn(usize) -> bool,
        encode: impl Fn(&str) -> Result<Vec<u32>>,
        monitor: &dyn Monitor,
    ) -> Result<Vec<Self>> {
        // What is wrong for any prompt, such as a model without a chat template, is no fault of a case.
        encode(".")?;
        let mut cases = Vec::new();
        for set in sets {
            for (index, problem) in set.problems.iter().enumerate().filter(|(index, _)| wanted(*index)) {
                monitor.check()?;
                let tokens = encode(&problem.prompt).map_err(|error| format!("{error:#}"));
                cases.push(Self { set, index, tokens });
            }
        }
        Ok(cases)
    }

    pub fn problem(&self) -> &'a Problem {
        &self.set.problems[self.index]
    }
}

/// A row that is still to be made.
#[derive(Clone, Copy)]
pub struct Job<'a> {
    pub case: &'a Case<'a>,
    pub mode: Mode,
    pub sample: u32,
}

/// What came of a job.
pub struct Outcome {
    pub tokens: Vec<u32>,
    pub text: String,
    pub stats: StatsDocument,
    pub prompt_length: Option<usize>,
    pub starts_in_reasoning: bool,
    /// The `finish_reason`, or the text of the error.
    pub ending: Result<String, String>,
}

impl Outcome {
    pub fn failed(error: String) -> Self {
        let (tokens, text, prompt_length, starts_in_reasoning) = Default::default();
        let stats = StatsDocument::new(0, &Stats::default(), Duration::ZERO);
        Self { tokens, text, stats, prompt_length, starts_in_reasoning, ending: Err(error) }
    }
}

/// Our own engine, or a server. A job that fails has an outcome that says so; an error ends the whole run.
pub trait Answerer {
    /// Pays for first uses, such as page faults, graph capture and a card's low clocks, before anything is timed.
    fn warm_up(&mut self, jobs: &[Job<'_>]) -> Result<()>;

    fn start(&mut self, ticket: usize, job: &Job<'_>) -> Result<()>;

    /// Works on the jobs that have been started until one or more end, and returns those with their tickets.
    fn advance(&mut self) -> Result<Vec<(usize, Outcome)>>;
}

pub struct Runner<'a> {
    pub settings: &'a Settings,
    /// Without a sandbox, code is not run.
    pub sandbox: Option<&'a Sandbox>,
    pub monitor: &'a dyn Monitor,
}

/// A row that has been graded, and whether it reached the result file.
type Finished = Result<(Row, Result<()>)>;

impl Runner<'_> {
    /// Makes the row of each job, appends it to the `writer`'s file, and hands it to `take`.
    ///
    /// Grading and writing have a thread of their own, since they would otherwise stall the answers under way.
    pub fn run(
        &self,
        answerer: &mut dyn Answerer,
        jobs: &[Job<'_>],
        mut writer: Option<Writer>,
        mut take: impl FnMut(Row) -> Result<()>,
    ) -> Result<()> {
        let ((ungraded, queue), (done, finished)) = (mpsc::channel(), mpsc::channel());
        let finish_all = move || {
            queue.into_iter().try_for_each(|(row, key): (Row, Option<&Key>)| {
                let row = self.grade(row, key).map(|row| {
                    let written = writer.as_mut().map_or(Ok(()), |writer| writer.append(&row));
                    (row, written)
                });
                let goes_on = matches!(row, Ok((_, Ok(()))));
                done.send(row).ok().filter(|()| goes_on)
            })
        };
        let mut accept = |row: Finished| row.and_then(|(row, written)| take(row).and(written));
        thread::scope(|scope| {
            thread::Builder::new().spawn_scoped(scope, finish_all).context("cannot start a thread")?;
            let answered = self.answer_all(answerer, jobs, ungraded, &finished, &mut accept);
            // Whatever ended the run, the answers that are whole still count.
            let accepted = finished.iter().try_for_each(accept);
            answered.and(accepted)
        })
    }

    fn answer_all<'j>(
        &self,
        answerer: &mut dyn Answerer,
        jobs: &[Job<'j>],
        ungraded: Sender<(Row, Option<&'j Key>)>,
        finished: &Receiver<Finished>,
        accept: &mut impl FnMut(Finished) -> Result<()>,
    ) -> Result<()> {
        let parallel = self.settings.parallel();
        // Only jobs of one set and one mode overlap, so that each line of a report has a wall time of its own.
        for phase in jobs.chunk_by(|one, next| one.mode == next.mode && one.case.set.name == next.case.set.name) {
            let (mut waiting, mut wall_times) = (phase.iter().enumerate(), HashMap::new());
            let mut since = Instant::now();
            while waiting.len() + wall_times.len() > 0 {
                for (ticket, job) in waiting.by_ref().take(parallel - wall_times.len()) {
                    answerer.start(ticket, job)?;
                    wall_times.insert(ticket, Duration::ZERO);
                }
                let outcomes = answerer.advance()?;
                let share = std::mem::replace(&mut since, Instant::now()).elapsed() / wall_times.len() as u32;
                wall_times.values_mut().for_each(|time| *time += share);
                for (ticket, outcome) in outcomes {
                    let (job, wall_time) = (&phase[ticket], wall_times.remove(&ticket).unwrap_or_default());
                    // If the other thread has ended, its last message says why.
                    let _ = ungraded.send((self.row(job, outcome, wall_time), job.case.problem().key.as_ref()));
                }
                if parallel > 1 {
                    finished.try_iter().try_for_each(&mut *accept)?;
                } else {
                    // A lone request has the machine to itself, so the next one waits for the grader.
                    accept(finished.recv()?)?;
                    since = Instant::now();
                }
            }
        }
        Ok(())
    }

    fn row(&self, &Job { case, mode, sample }: &Job<'_>, outcome: Outcome, wall_time: Duration) -> Row {
        let (Outcome { tokens, text, stats, prompt_length, starts_in_reasoning, ending }, problem) =
            (outcome, case.problem());
        Row {
            format: self.settings.row_format(),
            set: case.set.name.clone(),
            id: problem.id.clone(),
            mode,
            sample,
            index: case.index as u32,
            set_size: case.set.problems.len() as u32,
            problem_digest: problem.digest(),
            prompt_length,
            tokens,
            text,
            finish_reason: ending.as_deref().unwrap_or("error").to_owned(),
            stats,
            wall_ms: Some(wall_time.as_nanos() as f64 / 1e6),
            grader: problem.key.as_ref().map(Key::grader),
            grader_version: None,
            correct: None,
            reason: None,
            starts_in_reasoning,
            error: ending.err(),
            settings: self.settings.clone(),
        }
    }

    fn grade(&self, mut row: Row, key: Option<&Key>) -> Result<Row> {
        if let (Some(key), None) = (key, &row.error) {
            let verdict = key.grade(row.answer(), self.sandbox, self.monitor)?;
            (row.correct, row.reason) = verdict.map(|verdict| (verdict.correct, verdict.reason)).unzip();
            row.grader_version = row.correct.map(|_| grade::VERSION);
        }
        Ok(row)
    }
}
