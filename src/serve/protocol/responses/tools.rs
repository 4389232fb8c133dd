//! Templates know only plain functions. So namespaces are flattened and custom tools wrapped, and a call is turned back.

use std::collections::HashMap;

use serde_json::{Value, json};

use crate::chat::Tool;
use crate::serve::error::Result;
use crate::serve::protocol::fields::Fields;
use crate::serve::protocol::options::append_paragraph;

/// The one parameter of a wrapped custom tool.
const INPUT: &str = "input";

/// How the client knows a tool.
#[derive(Clone)]
pub struct Declared {
    pub name: String,
    pub namespace: Option<String>,
    /// It takes free text, and not JSON.
    pub is_custom: bool,
}

#[derive(Default)]
pub struct Toolbox<'a> {
    pub tools: Vec<Tool>,
    /// By the name that the model sees.
    pub declared: HashMap<String, Declared>,
    /// The names of the strict tools.
    pub strict: Vec<String>,
    /// The types of the tools that only a provider could run.
    pub hosted: Vec<&'a str>,
}

impl<'a> Toolbox<'a> {
    /// Adds the `tools` of an item, and returns those that were not known yet.
    pub fn add_new(&mut self, item: &Fields<'a>) -> Result<&[Tool]> {
        let known = self.tools.len();
        item.objects("tools")?.iter().flatten().try_for_each(|tool| self.add(tool, None))?;
        Ok(&self.tools[known..])
    }

    /// Of two tools with one name, the first counts.
    pub fn add(&mut self, tool: &Fields<'a>, namespace: Option<&str>) -> Result<()> {
        let is_custom = match tool.kind()? {
            "function" => false,
            "custom" => true,
            "namespace" if namespace.is_none() => {
                let name = tool.required("name", Fields::text)?;
                if name.len() > MAX_NAMESPACE_BYTES {
                    return Err(tool.error("name", format_args!("may have {MAX_NAMESPACE_BYTES} bytes at most")));
                }
                return tool
                    .required("tools", Fields::objects)?
                    .iter()
                    .try_for_each(|inner| self.add(inner, Some(name)));
            }
            other => {
                self.hosted.push(other);
                return Ok(());
            }
        };
        let name = tool.required("name", Fields::text)?;
        let flat = flat_name(namespace, name);
        if self.declared.contains_key(&flat) {
            return Ok(());
        }
        self.tools.push(match is_custom {
            true => wrap_custom(&flat, tool)?,
            false => Tool::new(&flat, tool.text("description")?, tool.schema("parameters")?),
        });
        self.strict.extend((tool.flag("strict")? == Some(true)).then(|| flat.clone()));
        let declared = Declared { name: name.to_owned(), namespace: namespace.map(str::to_owned), is_custom };
        self.declared.insert(flat, declared);
        Ok(())
    }
}

/// The name is repeated for each tool in the namespace, so a long one would multiply the request's size.
const MAX_NAMESPACE_BYTES: usize = 256;

pub fn flat_name(namespace: Option<&str>, name: &str) -> String {
    namespace.map_or_else(|| name.to_owned(), |namespace| format!("{}__{name}", namespace.trim_end_matches('_')))
}

/// The name under which the model knows the tool of a `tool_choice`.
pub fn name_for_model(reference: &Fields<'_>) -> Result<String> {
    Ok(flat_name(reference.text("namespace")?, reference.required("name", Fields::text)?))
}

/// The tool's grammar is not enforced. The model reads it, since it is often the only account of the format.
fn wrap_custom(name: &str, tool: &Fields<'_>) -> Result<Tool> {
    let mut about = "The tool's whole input, as plain text.".to_owned();
    if let Some(grammar) = tool.object("format")?.map(|format| format.text("definition")).transpose()?.flatten() {
        append_paragraph(&mut about, &format!("It follows this grammar:\n{grammar}"));
    }
    let properties = json!({ INPUT: { "type": "string", "description": about } });
    let parameters = json!({ "type": "object", "properties": properties, "required": [INPUT] });
    Ok(Tool::new(name, tool.text("description")?, Some(parameters)))
}

pub fn wrap_input(input: &str) -> String {
    json!({ INPUT: input }).to_string()
}

/// If the model gave other arguments, they are passed on as they are, so that the tool can say what is wrong.
pub fn unwrap_input(arguments: &str) -> String {
    let parsed = serde_json::from_str::<Value>(arguments).unwrap_or_default();
    parsed[INPUT].as_str().unwrap_or(arguments).to_owned()
}
