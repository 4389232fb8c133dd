//! The rules for the members of an object, in JSON or as parameters in Qwen's tags.

use std::collections::HashSet;

use anyhow::Result;
use serde_json::Value;

use super::json::{JsonWriter, counts, repeated};
use super::pattern::{Text, whole_match};
use super::{Grammar, literal};
use crate::chat::Branch;
use crate::format::quoted;
use crate::support::refuse;

const MAX_PROPERTIES: usize = 1024;
const MAX_PATTERNS: usize = 32;
const BITS: usize = 64;

#[derive(Clone, Copy, PartialEq)]
pub enum Order {
    /// The schema's, for an answer. The model has not seen that schema, and its author may want one thing said first.
    Fixed,
    /// For a call. A model that could not go back to a parameter would leave it out.
    Any,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Syntax {
    Json,
    Tags,
}

#[derive(Clone)]
struct Member {
    rule: String,
    is_required: bool,
}

/// An object's members, each with its name and its value.
struct Members {
    listed: Vec<Member>,
    /// Any one member that the schema does not list.
    other: Option<String>,
    least: u64,
    most: Option<u64>,
    separator: &'static str,
    closing: &'static str,
}

impl<'a> JsonWriter<'a, '_> {
    /// The members of an object and what closes it. `is_map` says whether one that lists no properties may have any.
    pub fn members(&mut self, branch: &Branch<'a>, syntax: Syntax, is_map: bool) -> Result<Option<String>> {
        let (required, mut seen) = (HashSet::<&str>::from_iter(branch.required()), HashSet::new());
        let names = Vec::from_iter(branch.properties().chain(branch.required()).filter(|&name| seen.insert(name)));
        if names.len() > MAX_PROPERTIES {
            refuse!("an object has {} \"properties\", above the limit of {MAX_PROPERTIES}", names.len());
        }
        let (name_schemas, mut listed) = (Vec::from_iter(branch.all("propertyNames")), Vec::new());
        for &name in &names {
            self.schema.spend(branch.parts.len() + name.len() / 16)?;
            let is_allowed = self.schema.accepts(&name_schemas, &Value::from(name));
            let value = if is_allowed { self.value_in(syntax, &branch.property(name, self.schema))? } else { None };
            match value {
                Some(value) => listed.push(Member {
                    rule: self.grammar.add("member", &format!("{} {value}", syntax.head(name)?))?,
                    is_required: required.contains(name),
                }),
                None if required.contains(name) => return Ok(None),
                None => {}
            }
        }
        // An argument that a tool does not list is of no use to it, unless it says so.
        let takes_others = self.order == Order::Fixed
            || names.is_empty() && is_map
            || branch.all("additionalProperties").next().is_some();
        let other = self.other_member(branch, syntax, &names, takes_others)?;
        let (least, most) = counts(branch, "Properties")?;
        let (separator, closing) =
            if syntax == Syntax::Json { ("COMMA", "CLOSE_OBJECT") } else { ("", r#""</function>""#) };
        self.arrange(Members { listed, other, least, most, separator, closing })
    }

    fn value_in(&mut self, syntax: Syntax, schemas: &[&'a Value]) -> Result<Option<String>> {
        if syntax == Syntax::Json { self.value(schemas) } else { self.bare_value(schemas) }
    }

    /// A name is made to match one of the `patternProperties` at most, which decides the schema of its value.
    fn other_member(
        &mut self,
        branch: &Branch<'a>,
        syntax: Syntax,
        listed: &[&str],
        takes_any: bool,
    ) -> Result<Option<String>> {
        let patterns = branch.all("patternProperties").filter_map(Value::as_object).flat_map(|named| named.keys());
        let patterns = Vec::from_iter(patterns);
        if patterns.len() > MAX_PATTERNS {
            refuse!("its \"patternProperties\" has more than the limit of {MAX_PATTERNS} patterns");
        }
        let regexes = patterns.iter().map(|pattern| whole_match(pattern)).collect::<Result<Vec<_>>>()?;
        let name_schemas = Vec::from_iter(branch.all("propertyNames"));
        let mut members = Vec::new();
        for matched in patterns.iter().map(Some).chain(takes_any.then_some(None)) {
            let schema_in = |part: &&'a Value| {
                matched.and_then(|&pattern| part["patternProperties"].get(pattern)).or(part.get("additionalProperties"))
            };
            let schemas = Vec::from_iter(branch.parts.iter().filter_map(schema_in));
            let Some(value) = self.value_in(syntax, &schemas)? else { continue };
            for names in self.branches(&name_schemas)? {
                let Some(mut name) = Text::of(&names)? else { continue };
                if let Some(values) = self.listed_values(&names, &name_schemas)? {
                    name.require_one_of(values.into_iter().filter_map(Value::as_str));
                }
                for (pattern, regex) in patterns.iter().zip(&regexes) {
                    if Some(pattern) == matched { name.require(regex) } else { name.forbid(regex) }
                }
                name.allow_only(syntax.names());
                name.forbid_each(listed);
                let Some(name) = self.grammar.bare_text(&name)? else { continue };
                let head = match syntax {
                    Syntax::Json => self.grammar.add("NAME", &format!(r#""\"" {name} "\"""#))? + " COLON",
                    Syntax::Tags => self.grammar.add("NAME", &format!(r#""<parameter=" {name} ">\n""#))?,
                };
                members.push(format!("{head} {value}"));
            }
        }
        self.grammar.choice(&members)
    }

    fn arrange(&mut self, mut members: Members) -> Result<Option<String>> {
        let Members { least, most, separator, closing, .. } = members;
        let required = members.listed.iter().filter(|member| member.is_required).count();
        let is_counted = least > required as u64 || most.is_some();
        if members.other.is_some() && least > members.listed.len().max(1) as u64 {
            refuse!("its \"minProperties\" counts names that it does not list, and no grammar can keep those apart");
        }
        if members.listed.is_empty() {
            let further = |other| {
                Some(format!("{other} {} {closing}", repeated(&format!("{separator} {other}"), 1, least, most)?))
            };
            let forms = (least == 0).then(|| closing.to_owned()).into_iter().chain(members.other.and_then(further));
            return self.grammar.choice(&Vec::from_iter(forms));
        }
        if least > members.listed.len() as u64 || most.is_some_and(|most| most < least.max(required as u64)) {
            return Ok(None);
        }
        if is_counted && members.listed.len() > BITS {
            refuse!("\"minProperties\" and \"maxProperties\" can count {BITS} properties at most");
        }
        members.other.take_if(|_| is_counted);
        match self.order == Order::Any && required <= BITS || is_counted {
            true => members.in_any_order(required, self.grammar),
            false => members.in_fixed_order(self.grammar),
        }
    }
}

impl Members {
    /// The rule takes a number as its parameter, with a bit for each member that has been written, the required ones
    /// first. Optional ones for which no bit is left could come twice, which leaves the object valid.
    fn in_any_order(mut self, required: usize, grammar: &mut Grammar) -> Result<Option<String>> {
        let Self { least, separator, closing, .. } = self;
        self.listed.sort_by_key(|member| !member.is_required);
        let room = self.most.map(|most| most - required as u64).filter(|&room| room < BITS as u64);
        let (name, mut first, mut later) = (grammar.reserve("members"), Vec::new(), Vec::new());
        let (tracked, untracked) = self.listed.split_at(self.listed.len().min(BITS));
        for (bit, Member { rule, is_required }) in tracked.iter().enumerate() {
            let condition = match room.filter(|_| !is_required) {
                Some(0) => continue,
                Some(room) => format!("and(bit_clear({bit}), bit_count_lt([{required}:{BITS}], {room}))"),
                None => format!("bit_clear({bit})"),
            };
            first.push(format!("{rule} {name}::{:#x}", 1u64 << bit));
            later.push(format!("{separator} {rule} {name}::set_bit({bit}) %if {condition}"));
        }
        for rule in untracked.iter().map(|member| &member.rule).chain(&self.other) {
            first.push(format!("{rule} {name}::0x0"));
            later.push(format!("{separator} {rule} {name}::_"));
        }
        first.extend((required == 0 && least == 0).then(|| closing.to_owned()));
        later.push(match (required, least) {
            (BITS, _) | (_, 64..) => format!("{closing} %if is_ones(_)"),
            (0, _) => format!("{closing} %if bit_count_ge(_, {least})"),
            _ => format!("{closing} %if and(is_ones([0:{required}]), bit_count_ge(_, {least}))"),
        });
        grammar.define(&format!("{name}::_"), &later.join(" | "))?;
        grammar.choice(&first)
    }

    fn in_fixed_order(mut self, grammar: &mut Grammar) -> Result<Option<String>> {
        let Self { separator, closing, .. } = self;
        let others = self.other.map(|other| format!("{other} ({separator} {other})*"));
        self.listed.extend(others.map(|rule| Member { rule, is_required: false }));
        let Member { rule, is_required } = some_of(&self.listed, separator, grammar)?;
        Ok(Some(format!("({rule}){} {closing}", if is_required { "" } else { "?" })))
    }
}

/// One or more of `members` in their order, with all that are required. Halving keeps the rules few and shallow.
fn some_of(members: &[Member], separator: &str, grammar: &mut Grammar) -> Result<Member> {
    if let [only] = members {
        return Ok(only.clone());
    }
    let (left, right) = members.split_at(members.len() / 2);
    let (left, right) = (some_of(left, separator, grammar)?, some_of(right, separator, grammar)?);
    let mut forms = vec![format!("{} {separator} {}", left.rule, right.rule)];
    forms.extend((!right.is_required).then_some(left.rule));
    forms.extend((!left.is_required).then_some(right.rule));
    Ok(Member { rule: grammar.add("some", &forms.join(" | "))?, is_required: left.is_required || right.is_required })
}

impl Syntax {
    /// What stands before the value of a listed member.
    fn head(self, name: &str) -> Result<String> {
        if self == Self::Json {
            return Ok(format!("{} COLON", literal(&Value::from(name).to_string())));
        }
        if !(1..=256).contains(&name.len()) || name.contains(['<', '>', '\n']) || name.trim_ascii() != name {
            refuse!("the name {} in its \"properties\" cannot stand in the tags of this model", quoted(name));
        }
        Ok(literal(&format!("<parameter={name}>\n")))
    }

    /// The names that need no escape.
    fn names(self) -> &'static str {
        match self {
            Self::Json => r#"[^"\\\x00-\x1F\x7F]*"#,
            Self::Tags => r"[^<>\x00-\x20]([^<>\x00-\x1F]{0,62}[^<>\x00-\x20])?",
        }
    }
}
