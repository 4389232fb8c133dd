//! Numbers and quoted strings, which llguidance compiles from small schemas.

use std::panic::AssertUnwindSafe;

use anyhow::Result;
use llguidance::api::{GrammarInit, ParserLimits, TopLevelGrammar};
use llguidance::panic_utils::catch_unwind;
use serde_json::{Value, json};

use super::Grammar;
use super::pattern::Text;
use crate::chat::{Branch, Kinds};
use crate::format::quoted;
use crate::support::refuse;

/// llguidance holds numbers as doubles, which count exactly up to here.
const LARGEST_EXACT: f64 = ((1u64 << 53) - 1) as f64;
/// The automaton for the multiples of a number has a state for each remainder.
const MAX_STEP_DIGITS: usize = 5;
/// It writes a bound out digit by digit, with an alternative for each.
const SMALLEST_BOUND: f64 = 1e-30;
/// Compiling a small schema takes about as long as this much fuel.
const FUEL_PER_SCHEMA: u64 = 4000;
/// Each keyword that bounds a number, with its outward direction.
const BOUNDS: [(&str, f64); 4] =
    [("minimum", -1.0), ("exclusiveMinimum", -1.0), ("maximum", 1.0), ("exclusiveMaximum", 1.0)];

impl Grammar {
    pub(super) fn quoted_string(&mut self, branch: &Branch<'_>) -> Result<Option<String>> {
        let Some(text) = Text::of(branch)? else { return Ok(None) };
        if !self.can_match(&text)? {
            return Ok(None);
        }
        let patterns = text.required.iter().map(|regex| json!({ "pattern": format!("^(?:{regex})$") }));
        let length = text.most.map(|most| json!({ "maxLength": most }));
        let schema =
            json!({ "type": "string", "minLength": text.least, "allOf": Vec::from_iter(patterns.chain(length)) });
        self.scalar(schema, (!text.required.is_empty()).then_some("\"pattern\""))
    }

    pub(super) fn number(&mut self, branch: &Branch<'_>) -> Result<Option<String>> {
        let mut parts = Vec::new();
        for part in &branch.parts {
            let mut bounds = serde_json::Map::new();
            for (keyword, side) in BOUNDS {
                bounds.extend(part.get(keyword).map(|bound| narrowed(keyword, bound, side)).transpose()?);
            }
            if let Some(step) = part.get("multipleOf") {
                let digits = step.as_f64().unwrap_or(f64::MAX).to_string().replace('.', "");
                if digits.trim_start_matches('0').len() > MAX_STEP_DIGITS {
                    refuse!("its \"multipleOf\" has more than the limit of {MAX_STEP_DIGITS} digits");
                }
                bounds.insert("multipleOf".to_owned(), step.clone());
            }
            parts.extend((!bounds.is_empty()).then_some(bounds));
        }
        let kind = if branch.kinds().has(Kinds::FRACTION) { "number" } else { "integer" };
        let keywords = (!parts.is_empty()).then_some("\"minimum\", \"maximum\" or \"multipleOf\"");
        self.scalar(json!({ "type": kind, "allOf": parts }), keywords)
    }

    /// A schema with `keywords` that could fail is first compiled alone, so that a refusal can name them.
    fn scalar(&mut self, mut schema: Value, keywords: Option<&str>) -> Result<Option<String>> {
        schema["x-guidance"] = json!({ "whitespace_flexible": false });
        let body = format!("%json {schema}");
        if let Some(keywords) = keywords.filter(|_| !self.names.contains_key(&body)) {
            self.spend_fuel(FUEL_PER_SCHEMA)?;
            let compile = || {
                let mut limits = ParserLimits::default();
                let alone = GrammarInit::Serialized(TopLevelGrammar::from_json_schema(schema));
                let lexer = alone.to_internal(None, limits.clone())?.1.to_regex_vec(&mut limits)?;
                Ok(lexer.total_fuel_spent())
            };
            match catch_unwind(AssertUnwindSafe(compile)) {
                Ok(fuel) => self.spend_fuel(fuel)?,
                Err(cause) if cause.to_string().starts_with("Unsatisfiable") => return Ok(None),
                Err(cause) => {
                    self.spend_fuel(ParserLimits::default().initial_lexer_fuel)?;
                    refuse!(
                        "its {keywords} cannot be compiled: {}",
                        quoted(cause.to_string().lines().next().unwrap_or(""))
                    )
                }
            }
        }
        self.add("scalar", &body).map(Some)
    }
}

/// A bound such as that of a 64-bit integer is moved inwards, to where it is exact.
fn narrowed(keyword: &str, bound: &Value, side: f64) -> Result<(String, Value)> {
    // serde_json keeps the digits of a number as they were written, so it may be beyond any double.
    let outward = bound.to_string().parse().map_or(0.0, |value: f64| value * side);
    if outward < -LARGEST_EXACT || outward != 0.0 && outward.abs() < SMALLEST_BOUND {
        refuse!(
            "its \"{keyword}\" is {}, and bounds must lie between 10^-30 and 2^53 in size",
            quoted(&bound.to_string())
        );
    }
    Ok((keyword.to_owned(), if outward > LARGEST_EXACT { json!((LARGEST_EXACT * side) as i64) } else { bound.clone() }))
}
