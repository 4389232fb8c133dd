//! The rules for the JSON that a schema allows.

use std::collections::HashMap;

use anyhow::Result;
use serde_json::Value;

use super::members::{Order, Syntax};
use super::{Grammar, keywords, literal};
use crate::chat::{Branch, Kinds, MAX_SCHEMA_DEPTH, Schema};
use crate::support::refuse;

const MAX_PREFIX_ITEMS: usize = 64;
/// No answer is long enough for more items or properties than this.
const MAX_COUNT: u64 = 1_000_000;

/// A method gives `None` for a schema that nothing satisfies.
pub(super) struct JsonWriter<'a, 'w> {
    pub grammar: &'w mut Grammar,
    pub schema: &'w Schema<'a>,
    pub order: Order,
    /// The rule of each branch so far, by the addresses of its parts. A recursive schema finds its own here.
    rules: HashMap<Vec<*const Value>, Option<String>>,
    depth: usize,
}

impl<'a, 'w> JsonWriter<'a, 'w> {
    pub fn new(grammar: &'w mut Grammar, schema: &'w Schema<'a>, order: Order) -> Self {
        Self { grammar, schema, order, rules: HashMap::new(), depth: 0 }
    }

    /// A value that follows all of `schemas`.
    pub fn value(&mut self, schemas: &[&'a Value]) -> Result<Option<String>> {
        let mut alternatives = Vec::new();
        for branch in self.branches(schemas)? {
            alternatives.extend(match self.listed_values(&branch, schemas)? {
                Some(values) => self.one_of(values.iter().map(ToString::to_string), "")?,
                None => self.branch(&branch)?,
            });
        }
        self.grammar.choice(&alternatives)
    }

    /// The branches of a value, if all can be enforced.
    pub fn branches(&self, schemas: &[&'a Value]) -> Result<Vec<Branch<'a>>> {
        let branches = self.schema.branches(schemas)?;
        for branch in &branches {
            self.schema
                .spend(branch.all("pattern").filter_map(Value::as_str).map(|pattern| 4 * pattern.len()).sum())?;
            keywords::check(branch)?;
        }
        keywords::check_choices(&branches, self.schema)?;
        Ok(branches)
    }

    /// The values of a `const` or an `enum` that the other keywords allow too.
    pub fn listed_values(&self, branch: &Branch<'a>, schemas: &[&'a Value]) -> Result<Option<Vec<&'a Value>>> {
        let Some(values) = branch.values() else { return Ok(None) };
        // Validation passes a pattern that it cannot read.
        branch.all("pattern").filter_map(Value::as_str).try_for_each(super::pattern::check_syntax)?;
        let valid = values.iter().filter(|value| self.schema.accepts(schemas, value)).collect();
        self.schema.spend(0).map(|()| Some(valid))
    }

    /// A terminal for one of `texts`, with `suffix` after it.
    pub fn one_of(&mut self, texts: impl Iterator<Item = String>, suffix: &str) -> Result<Option<String>> {
        let literals = Vec::from_iter(texts.map(|text| literal(&(text + suffix))));
        self.schema.spend(literals.iter().map(|literal| 1 + literal.len() / 16).sum())?;
        (!literals.is_empty()).then(|| self.grammar.add("LISTED", &literals.join(" | "))).transpose()
    }

    fn branch(&mut self, branch: &Branch<'a>) -> Result<Option<String>> {
        let key = Vec::from_iter(branch.parts.iter().map(|&part| std::ptr::from_ref(part)));
        if let Some(rule) = self.rules.get(&key) {
            return Ok(rule.clone());
        }
        let (kinds, mut alternatives) = (branch.kinds(), Vec::new());
        let constants = [(Kinds::NULL, "null"), (Kinds::BOOLEAN, "true"), (Kinds::BOOLEAN, "false")];
        let constants = constants.into_iter().filter(|&(kind, _)| kinds.has(kind));
        alternatives.extend(self.one_of(constants.map(|(_, text)| text.to_owned()), "")?);
        if kinds.has(Kinds::STRING) {
            alternatives.extend(self.grammar.quoted_string(branch)?);
        }
        let name = kinds.has(Kinds::ARRAY | Kinds::OBJECT).then(|| self.grammar.reserve("value"));
        self.rules.insert(key.clone(), name.clone());
        alternatives.extend(self.numbers_and_nested(branch)?);
        let rule = match name.filter(|_| !alternatives.is_empty()) {
            Some(name) => self.grammar.define(&name, &alternatives.join(" | ")).map(|()| Some(name))?,
            None => self.grammar.choice(&alternatives)?,
        };
        self.rules.insert(key, rule.clone());
        Ok(rule)
    }

    /// The alternatives for a branch's numbers, arrays and objects, which Qwen's tags also hold as JSON.
    pub fn numbers_and_nested(&mut self, branch: &Branch<'a>) -> Result<Vec<String>> {
        let (kinds, mut alternatives) = (branch.kinds(), Vec::new());
        self.depth += 1;
        if self.depth > MAX_SCHEMA_DEPTH {
            refuse!("its \"properties\" and \"items\" nest deeper than the limit of {MAX_SCHEMA_DEPTH} levels");
        }
        if kinds.has(Kinds::NUMBER) {
            alternatives.extend(self.grammar.number(branch)?);
        }
        if kinds.has(Kinds::ARRAY) {
            alternatives.extend(self.array(branch)?);
        }
        if kinds.has(Kinds::OBJECT) {
            alternatives.extend(self.object(branch, true)?);
        }
        self.depth -= 1;
        Ok(alternatives)
    }

    /// `is_map` says whether an object that lists no properties may have any.
    pub fn object(&mut self, branch: &Branch<'a>, is_map: bool) -> Result<Option<String>> {
        Ok(self.members(branch, Syntax::Json, is_map)?.map(|members| format!("OPEN_OBJECT {members}")))
    }

    fn array(&mut self, branch: &Branch<'a>) -> Result<Option<String>> {
        let ((least, most), prefix) = (counts(branch, "Items")?, branch.prefix());
        if prefix > MAX_PREFIX_ITEMS {
            refuse!("its \"prefixItems\" has more than the limit of {MAX_PREFIX_ITEMS} items");
        }
        let (mut start, mut forms) = ("OPEN_ARRAY".to_owned(), Vec::new());
        for length in 0..=prefix as u64 {
            if length >= least {
                forms.push(format!("{start} CLOSE_ARRAY"));
            }
            let item = if most == Some(length) { None } else { self.value(&branch.item(length as usize))? };
            let Some(item) = item else { break };
            start += &format!("{} {item}", if length == 0 { "" } else { " COMMA" });
            if length == prefix as u64 {
                let further = repeated(&format!("COMMA {item}"), length + 1, least, most);
                forms.extend(further.map(|further| format!("{start} {further} CLOSE_ARRAY")));
            }
        }
        self.grammar.choice(&forms)
    }
}

/// The bounds on the number of `Items` or `Properties`.
pub fn counts(branch: &Branch<'_>, counted: &str) -> Result<(u64, Option<u64>)> {
    let (least, most) = branch.bounds(counted);
    if least > MAX_COUNT {
        refuse!("its \"min{counted}\" is above the limit of {MAX_COUNT}");
    }
    Ok((least, most.map(|most| most.min(MAX_COUNT))))
}

/// As many of `item` as bring a count that is at `so_far` within its bounds, if any can.
pub fn repeated(item: &str, so_far: u64, least: u64, most: Option<u64>) -> Option<String> {
    let least = least.saturating_sub(so_far);
    match most.map(|most| most.checked_sub(so_far).filter(|&most| most >= least)) {
        Some(None) => None,
        Some(Some(0)) => Some(String::new()),
        Some(Some(most)) => Some(format!("({item}){{{least},{most}}}")),
        None => Some(format!("({item}){{{least},}}")),
    }
}
