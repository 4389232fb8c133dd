//! Reads the answer in a row that another program wrote.

use anyhow::Result;
use serde_json::Value;

use crate::bench::grade::{END_OF_REASONING, START_OF_REASONING, after_reasoning};
use crate::bench::jsonl::{self, Object};

/// HumanEval's own harness calls the output `completion`.
const OUTPUT_FIELDS: [&str; 2] = ["output", "completion"];
/// What OpenAI's and Anthropic's protocols, and `run --json`, call an answer that a limit ended.
const CUT_OFF: [&str; 4] = ["length", "context", "max_tokens", "max_output_tokens"];

/// What is known of whether a file's prompts ended in an opened `<think>`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Openings {
    Unknown,
    /// One of its outputs closes reasoning that it never opened.
    Seen,
    /// The user said so.
    Declared,
}

impl Openings {
    pub fn shown_by(row: &Object) -> Self {
        let reasoning = output(row).ok().and_then(|output| output.split_once(END_OF_REASONING));
        if reasoning.is_some_and(|(text, _)| !text.contains(START_OF_REASONING)) { Self::Seen } else { Self::Unknown }
    }
}

/// What the model said after its reasoning. There is nothing if it was cut off before that.
pub fn answer(row: &Object, openings: Openings) -> Result<Option<&str>> {
    let field = |name: &str| row.get(name).unwrap_or(&Value::Null);
    let is_cut_off = ["finish_reason", "stop_reason"].iter().any(|name| CUT_OFF.iter().any(|end| field(name) == end));
    let usage = field("usage");
    let reasoning_tokens = usage["completion_tokens_details"]["reasoning_tokens"].as_u64();
    let reasoning = ["reasoning_content", "reasoning"].iter().find_map(|name| field(name).as_str());
    let reasoning = reasoning.filter(|text| !text.trim().is_empty());
    let output = match output(row) {
        // A server that keeps the reasoning apart sends null for an answer that never began.
        Err(_) if reasoning.is_some() && OUTPUT_FIELDS.iter().all(|name| field(name).is_null()) => return Ok(None),
        output => output?,
    };
    let was_reasoning = match (reasoning, reasoning_tokens) {
        (_, Some(tokens @ 1..)) => usage["completion_tokens"] == tokens,
        (Some(reasoning), _) => output.trim().is_empty() || output.trim() == reasoning.trim(),
        _ => {
            let is_thinking = [field("think"), field("enable_thinking"), &field("settings")["think"]];
            openings == Openings::Seen || is_thinking.iter().any(|flag| **flag == true)
        }
    };
    let prompt_opens = field("prompt").as_str().is_some_and(|prompt| prompt.trim_end().ends_with(START_OF_REASONING));
    let guess = openings == Openings::Declared || prompt_opens || is_cut_off && was_reasoning;
    Ok(after_reasoning(output, field("starts_in_reasoning").as_bool().unwrap_or(guess)))
}

fn output(row: &Object) -> Result<&str> {
    jsonl::text(row, OUTPUT_FIELDS.into_iter().find(|name| row.contains_key(*name)).unwrap_or(OUTPUT_FIELDS[0]))
}
