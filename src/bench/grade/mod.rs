//! Says whether an answer is right: maths by value, and code by its tests.

mod code;
mod confinement;
mod maths;
mod sandbox;

use anyhow::Result;
use serde::{Deserialize, Serialize};

pub use code::Tests;
pub use sandbox::Sandbox;

use super::jsonl::{self, Object};
use crate::support::Monitor;

const END_OF_REASONING: &str = "</think>";

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Grader {
    Maths,
    Code,
}

/// What an answer is held against.
#[derive(Clone, Serialize)]
pub enum Key {
    /// LaTeX. With `or_last_number`, an output that boxes nothing is taken to mean its last number.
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

    /// `None` if it takes running code, and there is no sandbox.
    pub fn grade(&self, output: &str, sandbox: Option<&Sandbox>, monitor: &dyn Monitor) -> Result<Option<bool>> {
        let said = output.rsplit(END_OF_REASONING).next().unwrap_or_default();
        let said = if said.contains("<think>") { "" } else { said };
        match self {
            Self::Value { answer, or_last_number } => Ok(Some(maths::is_correct(said, answer, *or_last_number))),
            Self::Tests(tests) => sandbox.map(|sandbox| sandbox.completes(&tests.program(said), monitor)).transpose(),
        }
    }
}

/// A template may open the reasoning itself, and then only the missing end shows that the output has no answer yet.
pub fn is_unfinished_reasoning(output: &str, cut_off_while_thinking: bool) -> bool {
    cut_off_while_thinking && !output.contains(END_OF_REASONING)
}
