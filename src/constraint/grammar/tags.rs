//! The rules for a parameter's value in Qwen's tags, where a string stands bare and anything else as JSON.
//!
//! The reader of calls takes a text for another value only if that is valid, so whatever these rules allow is read back
//! as something valid.

use anyhow::Result;
use serde_json::Value;

use super::json::JsonWriter;
use super::literal;
use super::pattern::Text;
use crate::chat::{Branch, Kinds};

const END: &str = "\n</parameter>\n";
/// The reader could take such a string to end early.
const WITH_TAGS: &str = r"(?s:.*</parameter>.*|(.*\n)?[\t\n\x0C\r ]*(<parameter=|</function>).*)";
/// The templates of Qwen3.5 and Qwen3-Coder write constants as Python does.
const CONSTANTS: [(Kinds, &[&str]); 2] =
    [(Kinds::NULL, &["null", "None"]), (Kinds::BOOLEAN, &["true", "false", "True", "False"])];

impl<'a> JsonWriter<'a, '_> {
    /// A value that follows all of `schemas`, and its closing tag.
    pub fn bare_value(&mut self, schemas: &[&'a Value]) -> Result<Option<String>> {
        let branches = self.branches(schemas)?;
        let kinds: Kinds = branches.iter().map(Branch::kinds).collect();
        let (mut alternatives, mut words) = (Vec::new(), Vec::new());
        for branch in &branches {
            if let Some(values) = self.listed_values(branch, schemas)? {
                words.extend(values.into_iter().flat_map(spellings));
                continue;
            }
            if let Some(text) = Text::of(branch)? {
                let is_free = text.is_free();
                let string = self.bare_string(text, if is_free { Kinds::NONE } else { kinds })?;
                if is_free {
                    return Ok(string);
                }
                alternatives.extend(string);
            }
            let constants = CONSTANTS.iter().filter(|(kind, _)| branch.kinds().has(*kind));
            words.extend(constants.flat_map(|(_, words)| words.iter().map(|&word| word.to_owned())));
            alternatives.extend(self.numbers_and_nested(branch)?.iter().map(|json| format!("{json} {}", literal(END))));
        }
        alternatives.extend(self.one_of(words.into_iter(), END)?);
        self.grammar.choice(&alternatives)
    }

    /// The lexer stays with a string for as long as it can, so that must not begin as values of `rivals` do.
    fn bare_string(&mut self, mut text: Text, rivals: Kinds) -> Result<Option<String>> {
        let beginnings =
            [(Kinds::OBJECT, r"(?s:\{.*)"), (Kinds::ARRAY, r"(?s:\[.*)"), (Kinds::NUMBER, r"(?s:[-+.0-9eE]+\n.*)")];
        beginnings.iter().filter(|(kind, _)| rivals.has(*kind)).for_each(|(_, regex)| text.forbid(regex));
        text.forbid(WITH_TAGS);
        let Some(text) = self.grammar.bare_text(&text)? else { return Ok(None) };
        self.grammar.add("VALUE", &format!("{text} {}", literal(END))).map(Some)
    }
}

/// How a listed value may be written. A string with one of the tags in it cannot be.
fn spellings(value: &Value) -> Vec<String> {
    match value {
        Value::String(text) if ["</parameter>", "<parameter=", "</function>"].iter().any(|tag| text.contains(tag)) => {
            vec![]
        }
        Value::String(text) => vec![text.clone()],
        Value::Null => vec!["null".to_owned(), "None".to_owned()],
        Value::Bool(flag) => vec![flag.to_string(), if *flag { "True" } else { "False" }.to_owned()],
        other => vec![other.to_string()],
    }
}
