//! Runs each prompt in each mode on one loaded engine.

use std::ops::ControlFlow;

use anyhow::Result;

use super::grade::{self, Key, Sandbox};
use super::row::{FORMAT, Mode, Row};
use super::sets::{Problem, Set};
use super::settings::Settings;
use crate::decode::{Finish, Generation, Request, Stats, StatsDocument};
use crate::engine::Engine;
use crate::support::{Interrupted, Monitor};

const WARM_UP_TOKENS: usize = 32;

/// A problem, ready to run.
pub struct Case<'a> {
    pub set: &'a Set,
    pub index: usize,
    /// A prompt that cannot be encoded fails its own rows, and no others.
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

    pub fn problem(&self) -> &Problem {
        &self.set.problems[self.index]
    }
}

pub struct Runner<'a> {
    pub engine: Engine,
    pub request: &'a Request,
    pub settings: &'a Settings,
    /// Without one, code is not run.
    pub sandbox: Option<&'a Sandbox>,
}

impl Runner<'_> {
    /// Pays for first uses (page faults, graph capture, a card's low clocks) before anything is timed.
    pub fn warm_up(&mut self, cases: &[Case<'_>], modes: &[Mode]) {
        let context = self.engine.context();
        let mut prompts = cases.iter().filter_map(|case| case.tokens.as_ref().ok());
        let Some(prompt) = prompts.find(|prompt| prompt.len() < context) else { return };
        for mode in modes {
            let request = Request { max_tokens: WARM_UP_TOKENS, ignore_eos: true, ..mode.request(self.request) };
            // Whatever fails here fails again in a row, where it is reported.
            let _ = self.engine.generate(prompt, &request, |_| ControlFlow::Continue(()));
        }
    }

    /// A prompt that fails gives a row that says so. Only an interruption, or a grader that cannot work, is an error.
    pub fn measure(&mut self, case: &Case<'_>, mode: Mode) -> Result<Row> {
        let problem = case.problem();
        let (tokens, text, stats, ending) = match self.generate(case, mode) {
            Ok(Generation { tokens, text, stats, finish, .. }) => (tokens, text, stats, ending(finish)?),
            Err(error) => (Vec::new(), String::new(), Stats::default(), Err(error)),
        };
        let mut row = Row {
            format: FORMAT,
            set: case.set.name.clone(),
            id: problem.id.clone(),
            mode,
            index: case.index as u32,
            set_size: case.set.problems.len() as u32,
            problem_digest: problem.digest(),
            stats: StatsDocument::new(tokens.len(), &stats, self.engine.load_time()),
            tokens,
            text,
            finish_reason: ending.clone().unwrap_or("error").to_owned(),
            grader: problem.key.as_ref().map(Key::grader),
            grader_version: None,
            correct: None,
            reason: None,
            starts_in_reasoning: case.tokens.as_ref().is_ok_and(|prompt| self.opens_reasoning(prompt)),
            error: ending.err(),
            settings: self.settings.clone(),
        };
        if let (Some(key), None) = (&problem.key, &row.error) {
            let verdict = key.grade(row.answer(), self.sandbox, self.engine.monitor())?;
            (row.correct, row.reason) = verdict.map(|verdict| (verdict.correct, verdict.reason)).unzip();
            row.grader_version = row.correct.map(|_| grade::VERSION);
        }
        Ok(row)
    }

    fn opens_reasoning(&self, prompt: &[u32]) -> bool {
        let (tokenizer, end) = (self.engine.tokenizer(), &prompt[prompt.len().saturating_sub(16)..]);
        let text = Vec::from_iter(end.iter().flat_map(|&token| tokenizer.token_bytes(token).iter().copied()));
        text.trim_ascii_end().ends_with(b"<think>")
    }

    fn generate(&mut self, case: &Case<'_>, mode: Mode) -> Result<Generation, String> {
        let (prompt, request) = (case.tokens.as_ref()?, mode.request(self.request));
        self.engine.generate(prompt, &request, |_| ControlFlow::Continue(())).map_err(|error| format!("{error:#}"))
    }
}

/// The `finish_reason`, or the text of the error.
fn ending(finish: Finish) -> Result<Result<&'static str, String>, Interrupted> {
    Ok(match finish {
        Finish::Eos => Ok("eos"),
        Finish::Stop => Ok("stop"),
        Finish::Length => Ok("length"),
        Finish::Context => Ok("context"),
        Finish::Error(error) => Err(format!("{error:#}")),
        Finish::Interrupted => return Err(Interrupted),
    })
}
