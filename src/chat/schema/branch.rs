//! One alternative of a schema, with its references and unions resolved.

use serde_json::Value;

use super::{Kinds, Schema, listed};

/// Keywords that rule out nothing themselves: notes, and what leads to other schemas.
const IDLE: [&str; 9] = ["$ref", "allOf", "anyOf", "oneOf", "$defs", "definitions", "title", "description", "default"];

#[derive(Clone)]
pub struct Branch<'a> {
    /// A value must follow the keywords of each.
    pub parts: Vec<&'a Value>,
    /// The types that the parts do not rule out.
    pub allowed: Kinds,
    /// The option that it took in each `oneOf`.
    pub choices: Vec<(&'a Value, usize)>,
}

impl Default for Branch<'_> {
    fn default() -> Self {
        Self { parts: Vec::new(), allowed: Kinds::ALL, choices: Vec::new() }
    }
}

impl<'a> Branch<'a> {
    /// Adds a part, and returns whether any type is left.
    pub(super) fn narrow(&mut self, part: &'a Value) -> bool {
        let is_known = self.parts.iter().any(|&known| std::ptr::eq(known, part));
        if !is_known && keywords(part).any(|keyword| !IDLE.contains(&keyword)) {
            self.parts.push(part);
        }
        self.allowed = self.allowed & Kinds::declared_by(part);
        self.allowed != Kinds::NONE
    }

    /// The types that its author meant.
    pub fn kinds(&self) -> Kinds {
        let implied = || self.parts.iter().flat_map(|part| keywords(part)).map(Kinds::implied_by).collect();
        match self.values() {
            Some(values) => {
                let kinds = |value: &Value| if value.is_number() { Kinds::NUMBER } else { Kinds::of(value) };
                self.allowed & values.iter().map(kinds).collect()
            }
            None if self.allowed == Kinds::ALL && implied() != Kinds::NONE => implied(),
            None => self.allowed,
        }
    }

    /// The value of a keyword in each part that has it.
    pub fn all(&self, keyword: &str) -> impl Iterator<Item = &'a Value> {
        self.parts.iter().filter_map(move |&part| part.get(keyword))
    }

    /// The values of a `const` or an `enum`. Other keywords may still rule some of them out.
    pub fn values(&self) -> Option<&'a [Value]> {
        self.all("const").next().map(std::slice::from_ref).or_else(|| self.all("enum").next().map(listed))
    }

    /// The tightest bounds on a count, such as `Length` or `Items`.
    pub fn bounds(&self, counted: &str) -> (u64, Option<u64>) {
        let counts = |side: &str| Vec::from_iter(self.all(&format!("{side}{counted}")).filter_map(Value::as_f64));
        let [least, most] = ["min", "max"].map(|side| counts(side).into_iter().map(|count| count as u64));
        (least.max().unwrap_or(0), most.min())
    }

    /// The names in `properties`. One may come several times.
    pub fn properties(&self) -> impl Iterator<Item = &'a str> {
        self.all("properties").flat_map(keywords)
    }

    pub fn required(&self) -> impl Iterator<Item = &'a str> {
        self.all("required").flat_map(listed).filter_map(Value::as_str)
    }

    /// The schemas for the value of a property.
    pub fn property(&self, name: &str, schema: &Schema<'a>) -> Vec<&'a Value> {
        self.parts.iter().flat_map(|part| schema.property_of(part, name)).collect()
    }

    /// How many items of an array have schemas of their own.
    pub fn prefix(&self) -> usize {
        self.parts.iter().map(|part| items_of(part).0.len()).max().unwrap_or(0)
    }

    /// The schemas for an item of an array.
    pub fn item(&self, index: usize) -> Vec<&'a Value> {
        self.parts.iter().map(|part| items_of(part)).filter_map(|(prefix, rest)| prefix.get(index).or(rest)).collect()
    }
}

impl<'a> Schema<'a> {
    /// The schemas that one part has for the value of a property.
    pub(super) fn property_of(&self, part: &'a Value, name: &str) -> Vec<&'a Value> {
        let patterned = part["patternProperties"].as_object().into_iter().flatten();
        let matching = patterned.filter(|(pattern, _)| self.matches(pattern, name)).map(|(_, schema)| schema);
        let own = Vec::from_iter(part["properties"].get(name).into_iter().chain(matching));
        if own.is_empty() { Vec::from_iter(part.get("additionalProperties")) } else { own }
    }
}

/// The schemas of the first items of an array, and of the others. Draft 7 has other names for both.
pub(super) fn items_of(part: &Value) -> (&[Value], Option<&Value>) {
    match part.get("items") {
        Some(Value::Array(prefix)) => (prefix, part.get("additionalItems")),
        rest => (listed(&part["prefixItems"]), rest),
    }
}

fn keywords(schema: &Value) -> impl Iterator<Item = &str> {
    schema.as_object().into_iter().flatten().map(|(keyword, _)| keyword.as_str())
}
