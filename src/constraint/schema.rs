//! Prepares a JSON schema for llguidance, and words its refusals.

use anyhow::{Error, Result};
use serde_json::{Map, Number, Value, json};

use crate::support::{Refusal, refuse};

pub const MAX_SCHEMA_BYTES: usize = 1 << 20;
/// Between two tokens of JSON: one space, or a line break and its indentation. Models loop in unbounded white space.
const WHITE_SPACE: &str = r"\x20|\x0A[\x20\x09]{0,32}";
/// llguidance holds numbers as doubles, which count exactly up to here.
const LARGEST_EXACT: f64 = ((1u64 << 53) - 1) as f64;
const LONGEST_CAUSE: usize = 300;

/// Keywords whose value is a schema or a list of them, and those whose value maps names to schemas.
const NESTING: [&str; 7] =
    ["items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf"];
const NAMING: [&str; 4] = ["properties", "patternProperties", "$defs", "definitions"];

pub fn parse_schema(text: &str) -> Result<Value> {
    serde_json::from_str(text).map_err(|cause| Refusal(format!("the JSON schema is not JSON: {cause}")).into())
}

/// The body of a Lark rule that matches the JSON which a schema allows.
pub fn json_rule(schema: &Value) -> Result<String> {
    let mut schema = match schema {
        Value::Object(keywords) => keywords.clone(),
        Value::Bool(true) => Map::new(),
        Value::Bool(false) => refuse!("the JSON schema is false, which no answer can satisfy"),
        _ => refuse!("a JSON schema must be an object"),
    };
    prepare(&mut schema)?;
    // This also replaces any options that came with the schema, some of which would make llguidance skip keywords.
    schema.insert("x-guidance".to_owned(), json!({ "whitespace_pattern": WHITE_SPACE }));
    let text = Value::Object(schema).to_string();
    if text.len() > MAX_SCHEMA_BYTES {
        refuse!("the JSON schema has {} bytes, above the limit of {MAX_SCHEMA_BYTES}", text.len());
    }
    Ok(format!("%json {text}"))
}

fn prepare(schema: &mut Map<String, Value>) -> Result<()> {
    // Generators write these, and they rule out nothing.
    schema.retain(|keyword, value| match keyword.as_str() {
        "uniqueItems" => *value != json!(false),
        "propertyNames" => *value != json!({ "type": "string" }),
        _ => true,
    });
    for (keyword, value) in schema {
        let nested: Vec<&mut Value> = match (keyword.as_str(), value) {
            ("minimum" | "exclusiveMinimum", Value::Number(bound)) => narrow(keyword, bound, -1.0).map(|()| vec![])?,
            ("maximum" | "exclusiveMaximum", Value::Number(bound)) => narrow(keyword, bound, 1.0).map(|()| vec![])?,
            ("const" | "enum" | "multipleOf", value) => check_numbers(keyword, value).map(|()| vec![])?,
            (name, Value::Object(named)) if NAMING.contains(&name) => named.values_mut().collect(),
            (name, Value::Array(listed)) if NESTING.contains(&name) => listed.iter_mut().collect(),
            (name, value) if NESTING.contains(&name) => vec![value],
            _ => vec![],
        };
        nested.into_iter().filter_map(Value::as_object_mut).try_for_each(prepare)?;
    }
    Ok(())
}

/// serde_json keeps the digits of a number as they were written, so it may be beyond any double.
fn value_of(number: &Number) -> f64 {
    number.to_string().parse().unwrap_or(f64::NAN)
}

/// A bound such as that of a 64-bit integer is moved inwards, to where it is exact. `side` is its outward direction.
fn narrow(keyword: &str, bound: &mut Number, side: f64) -> Result<()> {
    if value_of(bound) * side > LARGEST_EXACT {
        *bound = Number::from((LARGEST_EXACT * side) as i64);
    }
    check_numbers(keyword, &Value::Number(bound.clone()))
}

fn check_numbers(keyword: &str, value: &Value) -> Result<()> {
    match value {
        Value::Number(number) if value_of(number).abs() > LARGEST_EXACT => {
            Err(refusal(&format!("\"{keyword}\" holds {number}, and numbers beyond 2^53 are not exact")))
        }
        Value::Array(items) => items.iter().try_for_each(|item| check_numbers(keyword, item)),
        Value::Object(members) => members.values().try_for_each(|member| check_numbers(keyword, member)),
        _ => Ok(()),
    }
}

fn refusal(cause: &str) -> Error {
    let cause: String = cause.chars().take(LONGEST_CAUSE).collect();
    Refusal(format!("the JSON schema cannot be enforced: {cause}")).into()
}

/// llguidance's error as a refusal that names the keyword, without its quotation of the whole grammar.
pub fn explain(error: &Error) -> Error {
    let text = error.to_string();
    let cause = text.split_once("failed to compile JSON schema: ").map_or(&*text, |(_, cause)| cause);
    let cause = cause.split("\n   ").next().unwrap_or(cause).split_whitespace().collect::<Vec<_>>().join(" ");
    refusal(&if let Some(keywords) = cause.strip_prefix("Unimplemented keys: [") {
        format!("it uses {}, which no grammar here can check", keywords.split(']').next().unwrap_or(keywords))
    } else if cause.starts_with("oneOf") {
        "the choices of a \"oneOf\" may overlap; \"anyOf\" can be enforced".to_owned()
    } else if let Some(name) = cause.strip_prefix("Unknown format: ") {
        format!("its \"format\" {name} is not known")
    } else if cause.contains("regex") {
        format!("in a \"pattern\" or \"patternProperties\": {cause}")
    } else if ["Pointer", "Resource", "Anchor"].iter().any(|word| cause.starts_with(word)) {
        format!("a \"$ref\" must lead to a part of the same schema: {cause}")
    } else {
        cause
    })
}
