//! Writes grammars in llguidance's dialect of Lark, for JSON and for tool calls.
//!
//! A grammar allows only valid text, but need not allow all of it: it bounds white space, for example. What it cannot
//! enforce is refused by its keyword. llguidance's own compiler of schemas gets only single numbers and strings, since it
//! fixes the order of properties, knows no bare strings, and has no bounds on its stack or its memory.
//!
//! Its lexer is greedy and never backtracks. So free text and the tag that ends it are one terminal.

mod calls;
mod json;
mod keywords;
mod members;
mod pattern;
mod scalars;
mod tags;

use std::collections::HashMap;

use anyhow::Result;
use serde_json::Value;

use crate::chat::Schema;
use crate::support::{Refusal, refuse};
pub use calls::{Calls, Otherwise};
use json::JsonWriter;
use members::Order;

pub const MAX_SCHEMA_BYTES: usize = 1 << 20;
const MAX_GRAMMAR_BYTES: usize = 2 << 20;

/// Numbers and strings ignore nothing in the same way as this grammar, so llguidance lexes them together with the rest.
/// Between two tokens of JSON stands one space, or a line break and its indentation, as models loop in unbounded white
/// space. Models put a blank line after their reasoning, and SentencePiece models begin with a space.
const PRELUDE: &str = r#"%llguidance {"ignore_once": true}
GAP: / |\n[ \t]{0,32}/
OPEN_OBJECT: "{" GAP?
CLOSE_OBJECT: GAP? "}"
OPEN_ARRAY: "[" GAP?
CLOSE_ARRAY: GAP? "]"
COMMA: "," GAP?
COLON: ":" GAP?
SPACE: /[ \n]{1,2}/
"#;

/// The rules and terminals of a grammar, each under a numbered name. Equal ones share it.
#[derive(Default)]
struct Grammar {
    text: String,
    names: HashMap<String, String>,
    count: usize,
    /// The work that trying out patterns and ranges has taken.
    fuel_spent: u64,
    /// Whether each text that was tried out can be matched at all.
    tried: HashMap<String, bool>,
}

impl Grammar {
    /// Lark takes a name in capitals for a terminal.
    fn add(&mut self, prefix: &str, body: &str) -> Result<String> {
        if let Some(name) = self.names.get(body) {
            return Ok(name.clone());
        }
        let name = self.reserve(prefix);
        self.define(&name, body)?;
        self.names.insert(body.to_owned(), name.clone());
        Ok(name)
    }

    /// A name for a rule that refers to itself.
    fn reserve(&mut self, prefix: &str) -> String {
        self.count += 1;
        format!("{prefix}_{}", self.count)
    }

    fn define(&mut self, name: &str, body: &str) -> Result<()> {
        if self.text.len() + body.len() > MAX_GRAMMAR_BYTES {
            refuse!("the grammar would be larger than the limit of {} MiB", MAX_GRAMMAR_BYTES >> 20);
        }
        self.text += &format!("{name}: {body}\n");
        Ok(())
    }

    /// A rule for any one of `alternatives`, unless there are none.
    fn choice(&mut self, alternatives: &[String]) -> Result<Option<String>> {
        match alternatives {
            [] => Ok(None),
            [only] if !only.contains([' ', '"']) => Ok(Some(only.clone())),
            _ => self.add("choice", &alternatives.join(" | ")).map(Some),
        }
    }

    fn answer(&mut self, schema: &Value) -> Result<String> {
        let mut write = || {
            check_size(schema)?;
            let rule = JsonWriter::new(self, &Schema::new(schema), Order::Fixed).value(&[schema])?;
            rule.ok_or_else(|| anyhow::Error::from(Refusal("no answer can satisfy it".to_owned())))
        };
        write().map_err(|cause| Refusal(format!("the JSON schema cannot be enforced: {cause}")).into())
    }

    fn finish(self, start: &str) -> String {
        format!("{PRELUDE}start: {start}\n{}", self.text)
    }
}

/// The grammar for an answer that is JSON, with the properties of each object in the schema's order.
pub fn json_grammar(schema: &Value) -> Result<String> {
    let mut grammar = Grammar::default();
    let answer = grammar.answer(schema)?;
    Ok(grammar.finish(&format!("SPACE? {answer}")))
}

fn check_size(schema: &Value) -> Result<()> {
    let bytes = schema.to_string().len();
    if bytes > MAX_SCHEMA_BYTES {
        refuse!("it has {bytes} bytes, above the limit of {MAX_SCHEMA_BYTES}");
    }
    Ok(())
}

/// Lark's strings are JSON's, except that they take no plain DEL.
fn literal(text: &str) -> String {
    Value::from(text).to_string().replace('\x7f', "\\u007f")
}
