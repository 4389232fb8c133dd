//! What a JSON schema allows. The reader of calls types values by it, and grammars are written from it.

mod branch;
mod formats;
mod kinds;
mod validate;

use std::cell::{Cell, RefCell};
use std::collections::HashMap;

use anyhow::Result;
use regex_automata::meta::Regex;
use serde_json::{Value, json};

use crate::format::quoted;
use crate::support::refuse;
pub use branch::Branch;
pub use formats::format_pattern;
pub use kinds::Kinds;

/// How deep values may nest, and how long a chain of references and unions may be.
pub const MAX_DEPTH: usize = 128;
/// How many alternatives one value may have, once its unions are multiplied out.
const MAX_BRANCHES: usize = 1024;
/// References can make a small schema stand for a huge one, so all work on a schema is counted.
const MAX_STEPS: usize = 2_000_000;

/// A schema, against which its references are resolved.
pub struct Schema<'a> {
    root: &'a Value,
    steps: Cell<usize>,
    patterns: RefCell<HashMap<&'a str, Option<Regex>>>,
}

impl<'a> Schema<'a> {
    pub fn new(root: &'a Value) -> Self {
        Self { root, steps: Cell::new(0), patterns: RefCell::default() }
    }

    /// The alternatives for a value that must follow all of `schemas`. There are none if nothing can.
    pub fn branches(&self, schemas: &[&'a Value]) -> Result<Vec<Branch<'a>>> {
        schemas.iter().try_fold(vec![Branch::default()], |branches, schema| self.expand(schema, branches, 0))
    }

    /// Narrows each of `branches` by one more schema.
    fn expand(&self, schema: &'a Value, mut branches: Vec<Branch<'a>>, depth: usize) -> Result<Vec<Branch<'a>>> {
        self.spend(1 + branches.iter().map(|branch| 1 + branch.parts.len() + branch.choices.len()).sum::<usize>())?;
        if depth > MAX_DEPTH {
            refuse!("a \"$ref\" leads back to itself, or through more than the limit of {MAX_DEPTH} others");
        }
        match schema {
            Value::Bool(true) => return Ok(branches),
            Value::Bool(false) => return Ok(Vec::new()),
            // Zod writes this for a value that is absent.
            Value::Object(_) if schema["not"] == json!({}) => return Ok(Vec::new()),
            Value::Object(keywords) => {
                let steps: usize = keywords.values().map(|value| 1 + listed(value).len() / 16).sum();
                self.spend(steps * branches.len())?;
            }
            _ => refuse!("{} stands where a schema must, which is an object", quoted(&schema.to_string())),
        }
        branches.retain_mut(|branch| branch.narrow(schema));
        for part in self.target(schema)?.into_iter().chain(listed(&schema["allOf"])) {
            branches = self.expand(part, branches, depth + 1)?;
        }
        for keyword in ["anyOf", "oneOf"] {
            let Some(options) = schema.get(keyword) else { continue };
            let mut united = Vec::new();
            for (index, option) in listed(options).iter().enumerate() {
                let mut chosen = self.expand(option, branches.clone(), depth + 1)?;
                if keyword == "oneOf" {
                    chosen.iter_mut().for_each(|branch| branch.choices.push((options, index)));
                }
                united.append(&mut chosen);
                if united.len() > MAX_BRANCHES {
                    refuse!("\"{keyword}\" gives a value more than the limit of {MAX_BRANCHES} alternatives");
                }
            }
            branches = united;
        }
        Ok(branches)
    }

    /// What the `$ref` of a schema leads to, if it has one.
    fn target(&self, schema: &Value) -> Result<Option<&'a Value>> {
        let Some(reference) = schema.get("$ref") else { return Ok(None) };
        let found = reference.as_str().and_then(|reference| {
            let (address, fragment) = reference.split_once('#').unwrap_or((reference, ""));
            let document = if address.is_empty() { self.root } else { self.find(self.root, "$id", address)? };
            let fragment = percent_encoding::percent_decode_str(fragment).decode_utf8().ok()?;
            let anchored = || self.find(document, "$anchor", &fragment).or(self.find(document, "$id", reference));
            document.pointer(&fragment).or_else(anchored)
        });
        if found.is_none() {
            refuse!("the \"$ref\" {} leads to no part of the same schema", quoted(reference.as_str().unwrap_or("")));
        }
        Ok(found)
    }

    fn find(&self, within: &'a Value, keyword: &str, name: &str) -> Option<&'a Value> {
        self.spend(1).ok()?;
        match within {
            Value::Object(_) if within[keyword] == name => Some(within),
            Value::Object(members) => members.values().find_map(|member| self.find(member, keyword, name)),
            _ => listed(within).iter().find_map(|item| self.find(item, keyword, name)),
        }
    }

    pub fn steps(&self) -> usize {
        self.steps.get()
    }

    /// Counts work, and refuses once there has been too much.
    pub fn spend(&self, steps: usize) -> Result<()> {
        self.steps.set(self.steps.get().saturating_add(steps));
        if self.steps.get() > MAX_STEPS {
            refuse!("its references, unions and patterns take more than the limit of {MAX_STEPS} steps to follow");
        }
        Ok(())
    }
}

/// The items of an array. Any other value has none.
fn listed(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}
