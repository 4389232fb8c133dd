//! Says whether an answer is right: maths by value, and code by its tests.

mod confinement;
mod maths;
mod sandbox;

use anyhow::Result;
use serde::{Deserialize, Serialize};

pub use sandbox::Sandbox;

use super::jsonl::{self, Object};
use crate::support::Monitor;

/// Raised whenever a verdict may change. Rows record it; one that does not was graded by version 1.
pub const VERSION: u32 = 2;
const START_OF_REASONING: &str = "<think>";
const END_OF_REASONING: &str = "</think>";

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Grader {
    Maths,
    Code,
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

    /// Takes what [`after_reasoning`] leaves of an output. `None` if it takes running code, and there is no sandbox.
    pub fn grade(&self, said: &str, sandbox: Option<&Sandbox>, monitor: &dyn Monitor) -> Result<Option<bool>> {
        match self {
            Self::Value { answer, or_last_number } => Ok(Some(maths::is_correct(said, answer, *or_last_number))),
            Self::Tests(tests) => sandbox.map(|sandbox| sandbox.passes(tests, said, monitor)).transpose(),
        }
    }
}

/// Reasoning that never ends leaves nothing. Where the template opened it, only the missing end shows that.
pub fn after_reasoning(output: &str, starts_in_reasoning: bool) -> &str {
    let said = match output.rsplit_once(END_OF_REASONING) {
        Some((_, said)) => said,
        None if starts_in_reasoning => "",
        None => output,
    };
    if said.contains(START_OF_REASONING) { "" } else { said }
}
