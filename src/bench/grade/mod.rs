//! Says whether an answer is right: maths by value, and code by its tests.

mod confinement;
mod maths;
mod python;
mod sandbox;

use anyhow::Result;
use serde::{Deserialize, Serialize};

pub use sandbox::Sandbox;

use super::jsonl::{self, Object};
use crate::support::Monitor;

/// Raised whenever a verdict may change. Rows record it; one that does not was graded by version 1.
pub const VERSION: u32 = 3;
const MAX_REASON_CHARACTERS: usize = 200;
pub const START_OF_REASONING: &str = "<think>";
pub const END_OF_REASONING: &str = "</think>";

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Grader {
    Maths,
    Code,
}

/// Whether an answer is right, and why.
pub struct Verdict {
    pub correct: bool,
    pub reason: String,
}

impl Verdict {
    fn right(reason: &str) -> Self {
        Self { correct: true, ..Self::wrong(reason) }
    }

    fn wrong(reason: &str) -> Self {
        Self { correct: false, reason: reason.chars().take(MAX_REASON_CHARACTERS).collect() }
    }
}

/// A HumanEval problem.
#[derive(Clone, Serialize)]
pub struct Tests {
    /// Imports, helpers, and the function's signature and docstring.
    pub stub: String,
    pub entry_point: String,
    /// Defines `check(candidate)`.
    pub test: String,
}

/// What an answer is held against.
#[derive(Clone, Serialize)]
pub enum Key {
    /// LaTeX. With `or_last_number`, an output that marks no answer is taken to mean its last number.
    Value {
        answer: String,
        or_last_number: bool,
    },
    Tests(Tests),
}

impl Key {
    /// From a row's `answer`, if it has one. In GSM8K that is a worked solution, with the result after `####`.
    pub fn from_answer(row: &Object, or_last_number: bool) -> Result<Option<Self>> {
        let Some(value) = jsonl::scalar(row, "answer")? else { return Ok(None) };
        // JSON may write 1e-7, which as a formula means something else.
        let answer = value
            .as_f64()
            .filter(|_| value.is_f64())
            .map_or_else(|| jsonl::spelled(value), |number| number.to_string());
        let answer = answer.rsplit("####").next().unwrap_or_default().trim().to_owned();
        Ok((!answer.is_empty()).then_some(Self::Value { answer, or_last_number }))
    }

    pub fn grader(&self) -> Grader {
        match self {
            Self::Value { .. } => Grader::Maths,
            Self::Tests(_) => Grader::Code,
        }
    }

    /// Grades what [`after_reasoning`] leaves of an output. Code gets no verdict without a sandbox.
    pub fn grade(
        &self,
        said: Option<&str>,
        sandbox: Option<&Sandbox>,
        monitor: &dyn Monitor,
    ) -> Result<Option<Verdict>> {
        Ok(Some(match (self, said, sandbox) {
            (Self::Tests(_), _, None) => return Ok(None),
            (_, None, _) => Verdict::wrong("the reasoning never ended"),
            (Self::Tests(tests), Some(said), Some(sandbox)) => sandbox.grade(tests, said, monitor)?,
            (Self::Value { answer, or_last_number }, Some(said), _) => maths::grade(said, answer, *or_last_number),
        }))
    }
}

/// Reasoning that never ends leaves nothing. Where the template opened it, only the missing end shows that.
pub fn after_reasoning(output: &str, starts_in_reasoning: bool) -> Option<&str> {
    let said = match output.rsplit_once(END_OF_REASONING) {
        Some((_, said)) => said,
        None if starts_in_reasoning => return None,
        None => output,
    };
    (!said.contains(START_OF_REASONING)).then_some(said)
}
