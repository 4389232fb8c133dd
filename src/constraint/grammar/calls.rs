//! The grammar that holds a model to calls of its tools, in the syntax of its template.

use anyhow::Result;
use serde::Serialize;
use serde_json::{Value, json};

use super::json::JsonWriter;
use super::members::{Order, Syntax};
use super::pattern::{Text, alternation};
use super::{Grammar, check_size, literal};
use crate::chat::{CallFormat, Kinds, Schema, Tool};
use crate::format::quoted;
use crate::support::refuse;

/// What the answer may be in place of calls.
#[derive(Clone, Copy, PartialEq, Serialize)]
pub enum Otherwise<'a> {
    Nothing,
    /// Any text, which may also come before calls. The grammar then begins at the body of the first call.
    Text,
    Json(&'a Value),
}

pub struct Calls<'a> {
    pub format: CallFormat,
    /// The tools that may be called, and whether each is strict. With none, there is no call.
    pub tools: Vec<(&'a Tool, bool)>,
    pub single_call: bool,
    pub otherwise: Otherwise<'a>,
}

impl Calls<'_> {
    /// The grammar, and whether it leaves out the schema of a tool. That of a strict one it never leaves out. That of any
    /// other it does if it cannot be enforced, or if `only_strict` says so, and arguments then need only be well formed.
    pub fn grammar(&self, only_strict: bool) -> Result<(String, bool)> {
        let (mut grammar, mut answers, mut calls, mut is_loosened) =
            (Grammar::default(), Vec::new(), Vec::new(), false);
        if let Otherwise::Json(schema) = self.otherwise {
            answers.push(format!("SPACE? {}", grammar.answer(schema)?));
        }
        let (no_parameters, any_parameters) = (json!({}), json!({ "additionalProperties": true }));
        for &(tool, is_strict) in &self.tools {
            let schema = tool.parameters().unwrap_or(&no_parameters);
            let arguments = match (is_strict || !only_strict).then(|| self.within_limits(schema, &mut grammar)) {
                Some(Ok(arguments)) => arguments,
                Some(Err(cause)) if is_strict => {
                    refuse!("the schema of the strict tool {} cannot be enforced: {cause}", quoted(tool.name()))
                }
                _ => {
                    is_loosened = true;
                    self.arguments(&any_parameters, &Schema::new(&any_parameters), &mut grammar)?
                }
            };
            calls.push(self.call(tool.name(), &arguments));
        }
        answers.extend(grammar.choice(&calls)?.map(|call| self.sequence(&call)));
        if (self.format, self.otherwise) == (CallFormat::Bare, Otherwise::Text) {
            answers.extend(self.other_object(&mut grammar)?);
        }
        // With nothing to call, the grammar allows no byte of a call.
        let start = if answers.is_empty() { literal("") } else { answers.join(" | ") };
        Ok((grammar.finish(&start), is_loosened))
    }

    /// The work on one schema also counts against the limit for all.
    fn within_limits(&self, root: &Value, grammar: &mut Grammar) -> Result<String> {
        check_size(root)?;
        grammar.spend_fuel(0)?;
        let schema = Schema::new(root);
        let arguments = self.arguments(root, &schema, grammar);
        grammar.fuel_spent += schema.steps() as u64;
        arguments
    }

    /// A bare call has no marker, so an answer that begins with a brace may be anything that the reader takes for none.
    fn other_object(&self, grammar: &mut Grammar) -> Result<Option<String>> {
        let names = alternation(self.tools.iter().map(|(tool, _)| tool.name()));
        let mut text = Text::default();
        text.allow_only(r"(?s:\{.*)");
        text.forbid(&format!(r#"(?s:\{{\s*("type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"(?:{names})".*)"#));
        grammar.bare_text(&text)
    }

    fn arguments<'s>(&self, root: &'s Value, schema: &Schema<'s>, grammar: &mut Grammar) -> Result<String> {
        let (mut writer, mut forms) = (JsonWriter::new(grammar, schema, Order::Any), Vec::new());
        for branch in writer.branches(&[root])?.iter().filter(|branch| branch.allowed.has(Kinds::OBJECT)) {
            if branch.values().is_some() {
                refuse!("it has a \"const\" or an \"enum\" for all its arguments together");
            }
            forms.extend(match self.format {
                CallFormat::Xml => writer.members(branch, Syntax::Tags, false)?,
                _ => writer.object(branch, false)?,
            });
        }
        let Some(arguments) = grammar.choice(&forms)? else {
            refuse!("no object of arguments has its \"type\" and all that is \"required\"")
        };
        Ok(arguments)
    }

    /// The body of one call.
    fn call(&self, name: &str, arguments: &str) -> String {
        let head = |key| literal(&format!(r#"{{"name": {}, "{key}": "#, Value::from(name)));
        match self.format {
            CallFormat::Xml => format!("{} {arguments}", literal(&format!("<function={name}>\n"))),
            CallFormat::Json | CallFormat::JsonList => format!(r#"{} {arguments} "}}""#, head("arguments")),
            CallFormat::Bare => format!(r#"{} {arguments} "}}""#, head("parameters")),
        }
    }

    /// One call or several, with the markers around them.
    fn sequence(&self, call: &str) -> String {
        let further = |next: &str| if self.single_call { String::new() } else { format!("({next})*") };
        let (opener, calls) = match self.format {
            CallFormat::Xml | CallFormat::Json => {
                let (opener, closed) = (r#"SPACE? "<tool_call>" "\n""#, format!(r#"{call} "\n</tool_call>""#));
                (opener, format!("{closed} {}", further(&format!("{opener} {closed}"))))
            }
            CallFormat::JsonList => (
                r#"SPACE? "<|tool_call|>" SPACE?"#,
                format!("OPEN_ARRAY {call} {} CLOSE_ARRAY", further(&format!("COMMA {call}"))),
            ),
            // Llama 3's template takes no second call in a turn.
            CallFormat::Bare => ("SPACE?", call.to_owned()),
        };
        if self.otherwise == Otherwise::Text { calls } else { format!("{opener} {calls}") }
    }
}
