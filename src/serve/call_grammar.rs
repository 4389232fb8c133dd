//! Writes the Lark grammar that holds a model to `tool_choice`, in the call syntax of its template.
//!
//! llguidance's lexer is greedy and never backtracks. So free text and the marker that ends it are one terminal, whose
//! text cannot hold that marker.

use anyhow::Result;
use serde_json::{Value, json};

use crate::chat::{CallFormat, Tool, allows_string};
use crate::constraint::json_rule;
use crate::support::refuse;

const MAX_GRAMMAR_BYTES: usize = 1 << 20;
const END_OF_PARAMETER: &str = "\n</parameter>\n";

/// What the answer may be in place of calls.
#[derive(Clone, Copy)]
pub enum Otherwise<'a> {
    Nothing,
    /// Any text, which may also come before calls.
    Text,
    Json(&'a Value),
}

#[derive(Clone, Copy)]
pub struct CallGrammar<'a> {
    pub format: CallFormat,
    /// The tools that may be called. With none, there is no call.
    pub tools: &'a [&'a Tool],
    pub single_call: bool,
    pub otherwise: Otherwise<'a>,
    /// Without this, values need only be well formed.
    pub follow_schemas: bool,
}

/// Rules and terminals, each under a numbered name.
#[derive(Default)]
struct Rules {
    text: String,
    count: usize,
}

impl Rules {
    /// Lark takes a name in capitals for a terminal.
    fn add(&mut self, prefix: &str, body: &str) -> Result<String> {
        self.count += 1;
        let name = format!("{prefix}_{}", self.count);
        self.text += &format!("{name}: {body}\n");
        if self.text.len() > MAX_GRAMMAR_BYTES {
            refuse!("the tools' schemas make a grammar larger than the limit of {} MiB", MAX_GRAMMAR_BYTES >> 20);
        }
        Ok(name)
    }
}

/// Lark's strings are JSON's.
fn literal(text: &str) -> String {
    json!(text).to_string()
}

fn text_without(marker: &str, length: &str) -> String {
    format!("(/(?s:.{length})/ & ~(/(?s:.*)/ {} /(?s:.*)/))", literal(marker))
}

impl CallGrammar<'_> {
    pub fn lark(&self) -> Result<String> {
        let marker = if self.format == CallFormat::JsonList { "<|tool_call|>" } else { "<tool_call>" };
        let (mut rules, mut answers) = (Rules::default(), Vec::new());
        let opening = match self.otherwise {
            Otherwise::Text => {
                answers.push(rules.add("TEXT", &text_without(marker, "+"))? + "?");
                rules.add("OPENING", &format!("{} {}", text_without(marker, "*"), literal(marker)))?
            }
            Otherwise::Json(schema) => {
                answers.push(format!("SPACE? {}", rules.add("json", &json_rule(schema)?)?));
                format!("SPACE? {}", literal(marker))
            }
            Otherwise::Nothing => format!("SPACE? {}", literal(marker)),
        };
        if !self.tools.is_empty() {
            answers.push(format!("{opening} {}", self.calls(marker, &mut rules)?));
        }
        Ok(format!("start: {}\nSPACE: /[ \\n]{{1,2}}/\n{}", answers.join(" | "), rules.text))
    }

    /// All that follows the first marker.
    fn calls(&self, marker: &str, rules: &mut Rules) -> Result<String> {
        let each = self.tools.iter().map(|tool| match self.format {
            CallFormat::Xml => self.xml_call(tool, rules),
            CallFormat::Json | CallFormat::JsonList => self.json_call(tool, rules),
        });
        let alternatives = each.collect::<Result<Vec<_>>>()?.join(" | ");
        let call = rules.add("call", &alternatives)?;
        let (first, further, last) = match self.format {
            CallFormat::JsonList => {
                (format!(r#"SPACE? "[" SPACE? {call}"#), format!(r#""," SPACE? {call}"#), r#"SPACE? "]""#)
            }
            CallFormat::Xml | CallFormat::Json => {
                let closed = format!(r#""\n" {call} "\n</tool_call>""#);
                (closed.clone(), format!("SPACE? {} {closed}", literal(marker)), "")
            }
        };
        Ok(if self.single_call { format!("{first} {last}") } else { format!("{first} ({further})* {last}") })
    }

    fn json_call(&self, tool: &Tool, rules: &mut Rules) -> Result<String> {
        let mut schema = json!({ "type": "object" });
        if self.follow_schemas {
            let given = tool.parameters().and_then(Value::as_object).cloned().unwrap_or_default();
            // An argument that the tool does not list is of no use to it.
            if !["$ref", "allOf", "anyOf", "oneOf"].iter().any(|key| given.contains_key(*key)) {
                schema["additionalProperties"] = false.into();
            }
            given.into_iter().for_each(|(key, value)| schema[key] = value);
        }
        let head = literal(&format!(r#"{{"name": {}, "arguments": "#, json!(tool.name())));
        Ok(format!(r#"{head} {} "}}""#, rules.add("arguments", &json_rule(&schema)?)?))
    }

    /// Parameters come in the schema's order, each once at most.
    fn xml_call(&self, tool: &Tool, rules: &mut Rules) -> Result<String> {
        let root = tool.parameters().unwrap_or(&Value::Null);
        let (schema, mut parts) = (resolved(root, root), vec![literal(&format!("<function={}>\n", tool.name()))]);
        for (name, property) in schema["properties"].as_object().into_iter().flatten() {
            let value = match allows_string(tool, name) {
                true => self.text_value(resolved(property, root), rules)?,
                false => self.json_value(property, root, rules)?,
            };
            let is_required =
                schema["required"].as_array().is_some_and(|names| names.iter().any(|known| known == name));
            let head = literal(&format!("<parameter={name}>\n"));
            parts.push(format!("({head} {value}){}", if is_required { "" } else { "?" }));
        }
        let lists_all = schema["additionalProperties"].is_null() || schema["additionalProperties"] == false;
        let is_composed = ["allOf", "anyOf", "oneOf"].iter().any(|key| schema.get(key).is_some());
        if schema["properties"].is_null() && (!lists_all || is_composed) {
            parts.push(format!(r#"(/<parameter=[^<>\n]+>\n/ {})*"#, self.text_value(&Value::Null, rules)?));
        }
        parts.push(literal("</function>"));
        rules.add("function", &parts.join(" "))
    }

    /// A string is written bare, up to the closing tag.
    fn text_value(&self, schema: &Value, rules: &mut Rules) -> Result<String> {
        let schema = if self.follow_schemas { schema } else { &Value::Null };
        let listed = schema.get("const").map(std::slice::from_ref).or(schema["enum"].as_array().map(Vec::as_slice));
        let text = match listed {
            Some(values) => {
                let bare = |value: &Value| literal(&value.as_str().map_or_else(|| value.to_string(), str::to_owned));
                format!("({})", values.iter().map(bare).collect::<Vec<_>>().join(" | "))
            }
            None => {
                let most = schema["maxLength"].as_u64().map(|most| most.to_string()).unwrap_or_default();
                text_without("</parameter>", &format!("{{{},{most}}}", schema["minLength"].as_u64().unwrap_or(0)))
            }
        };
        rules.add("VALUE", &format!("{text} {}", literal(END_OF_PARAMETER)))
    }

    fn json_value(&self, property: &Value, root: &Value, rules: &mut Rules) -> Result<String> {
        let mut schema = if self.follow_schemas && property.is_object() { property.clone() } else { json!({}) };
        if schema.to_string().contains("\"$ref\"") {
            for key in ["$defs", "definitions"] {
                root.get(key).into_iter().for_each(|definitions| schema[key] = definitions.clone());
            }
        }
        Ok(format!("{} {}", rules.add("value", &json_rule(&schema)?)?, literal(END_OF_PARAMETER)))
    }
}

/// What a schema refers to, as Pydantic's enums do, or else the schema itself.
fn resolved<'a>(schema: &'a Value, root: &'a Value) -> &'a Value {
    schema["$ref"].as_str().and_then(|target| root.pointer(target.strip_prefix('#')?)).unwrap_or(schema)
}
