//! Whether a value follows a schema, by all the keywords that a grammar enforces. Other keywords pass.

use regex_automata::meta::Regex;
use serde_json::{Map, Value};

use super::branch::items_of;
use super::{Kinds, MAX_DEPTH, Schema, format_pattern, listed};

const MAX_REGEX_BYTES: usize = 1 << 20;
/// Compiling a pattern costs about as much as so many steps over a schema.
const STEPS_PER_PATTERN: usize = 4000;

impl<'a> Schema<'a> {
    /// Whether a value follows all of `schemas`. It does not if that takes too long to tell.
    pub fn accepts(&self, schemas: &[&'a Value], value: &Value) -> bool {
        schemas.iter().all(|schema| self.follows(schema, value, 0))
    }

    fn follows(&self, schema: &'a Value, value: &Value, depth: usize) -> bool {
        let Value::Object(keywords) = schema else { return *schema != false };
        if depth > 2 * MAX_DEPTH || self.spend(1).is_err() {
            return false;
        }
        let is_whole = value.as_f64().is_some_and(|number| number.fract() == 0.0);
        let passes = |other: &&'a Value| self.follows(other, value, depth + 1);
        Kinds::declared_by(schema).has(if is_whole { Kinds::INTEGER } else { Kinds::of(value) })
            && keywords.get("const").is_none_or(|only| is_same(only, value))
            && keywords.get("enum").is_none_or(|values| self.is_among(listed(values), value))
            && match value {
                Value::Number(number) => number.as_f64().is_none_or(|number| follows_number(schema, number)),
                Value::String(text) => self.follows_string(schema, text),
                Value::Array(items) => self.follows_array(schema, items, depth + 1),
                Value::Object(members) => self.follows_object(schema, members, depth + 1),
                Value::Null | Value::Bool(_) => true,
            }
            && self.target(schema).is_ok_and(|target| target.iter().all(passes))
            && listed(&schema["allOf"]).iter().all(|part| passes(&part))
            && keywords.get("anyOf").is_none_or(|options| listed(options).iter().any(|option| passes(&option)))
            && keywords.get("oneOf").is_none_or(|options| listed(options).iter().filter(passes).count() == 1)
            && !keywords.get("not").iter().any(passes)
    }

    /// A grammar asks this of each value of a long list, which is then found by its address.
    fn is_among(&self, values: &[Value], value: &Value) -> bool {
        values.as_ptr_range().contains(&std::ptr::from_ref(value))
            || self.spend(values.len() / 8).is_ok() && values.iter().any(|other| is_same(other, value))
    }

    fn follows_string(&self, schema: &'a Value, text: &str) -> bool {
        let patterns = [schema["pattern"].as_str(), schema["format"].as_str().and_then(format_pattern)];
        self.spend(text.len() / 64).is_ok()
            && is_within(schema, ["minLength", "maxLength"], text.chars().count() as f64)
            && patterns.into_iter().flatten().all(|pattern| self.matches(pattern, text))
    }

    fn follows_array(&self, schema: &'a Value, items: &[Value], depth: usize) -> bool {
        let (prefix, rest) = items_of(schema);
        let schemas = prefix.iter().chain(rest.into_iter().cycle());
        is_within(schema, ["minItems", "maxItems"], items.len() as f64)
            && schemas.zip(items).all(|(schema, item)| self.follows(schema, item, depth))
    }

    fn follows_object(&self, schema: &'a Value, members: &Map<String, Value>, depth: usize) -> bool {
        let is_fine = |(name, value): (&String, &Value)| {
            schema.get("propertyNames").is_none_or(|names| self.follows(names, &Value::from(&**name), depth))
                && self.property_of(schema, name).into_iter().all(|schema| self.follows(schema, value, depth))
        };
        self.spend(members.len()).is_ok()
            && is_within(schema, ["minProperties", "maxProperties"], members.len() as f64)
            && listed(&schema["required"]).iter().filter_map(Value::as_str).all(|name| members.contains_key(name))
            && members.iter().all(is_fine)
    }

    /// A pattern that cannot be compiled matches anything. As in JavaScript, `\d` and `\w` stand for ASCII.
    pub(super) fn matches(&self, pattern: &'a str, text: &str) -> bool {
        let compile = || {
            self.spend(STEPS_PER_PATTERN + pattern.len()).ok()?;
            let limited = Regex::config().nfa_size_limit(Some(MAX_REGEX_BYTES));
            Regex::builder().configure(limited).build(&llguidance::regex_to_lark(pattern, "dw")).ok()
        };
        let mut patterns = self.patterns.borrow_mut();
        let regex = patterns.entry(pattern).or_insert_with(compile);
        self.spend(1).is_ok() && regex.as_ref().is_none_or(|regex| regex.is_match(text))
    }
}

fn is_same(one: &Value, other: &Value) -> bool {
    let has_fraction = || Kinds::of(one) == Kinds::FRACTION || Kinds::of(other) == Kinds::FRACTION;
    one == other || one.is_number() && other.is_number() && one.as_f64() == other.as_f64() && has_fraction()
}

fn is_within(schema: &Value, [least, most]: [&str; 2], count: f64) -> bool {
    schema[least].as_f64().is_none_or(|least| count >= least) && schema[most].as_f64().is_none_or(|most| count <= most)
}

fn follows_number(schema: &Value, number: f64) -> bool {
    // Draft 4 has flags beside `minimum` and `maximum`, where later drafts have bounds.
    let exclusive =
        |keyword: &str, inclusive: &str| schema[if schema[keyword] == true { inclusive } else { keyword }].as_f64();
    // Decimal steps such as 0.1 are not exact as doubles.
    let is_multiple = |step: f64| (number / step - (number / step).round()).abs() < 1e-6;
    is_within(schema, ["minimum", "maximum"], number)
        && exclusive("exclusiveMinimum", "minimum").is_none_or(|bound| number > bound)
        && exclusive("exclusiveMaximum", "maximum").is_none_or(|bound| number < bound)
        && schema["multipleOf"].as_f64().is_none_or(is_multiple)
}
