//! Chooses the grammar that holds a model to a request's `tool_choice`, strict tools and schema.

use serde_json::Value;

use super::error::{ApiError, Result};
use super::query::{ToolChoice, ToolUse};
use crate::chat::{ChatPrompt, Tool};
use crate::constraint::{Calls, Constraint, GrammarCompiler, Otherwise};
use crate::format::quoted;

impl ToolUse {
    /// The tools of a prompt that the answer may call.
    pub fn callable<'a>(&self, tools: &'a [Tool]) -> Vec<&'a Tool> {
        let is_callable = |tool: &&Tool| match &self.choice {
            ToolChoice::None => false,
            ToolChoice::Named(name) => tool.name() == name,
            _ => self.allowed.as_ref().is_none_or(|names| names.iter().any(|name| name == tool.name())),
        };
        // Of several with one name, the reader of calls knows only the first.
        let mut names = std::collections::HashSet::new();
        tools.iter().filter(is_callable).filter(|tool| names.insert(tool.name())).collect()
    }
}

/// `prompt` is absent for raw text, which has no tools.
pub fn constraint(
    grammars: &GrammarCompiler,
    prompt: Option<&ChatPrompt>,
    tool_use: &ToolUse,
    schema: Option<&Value>,
) -> Result<Option<Constraint>> {
    let no_chat = ChatPrompt::default();
    let prompt = prompt.unwrap_or(&no_chat);
    let is_strict = |tool: &Tool| tool_use.strict.iter().any(|name| name == tool.name());
    let tools = Vec::from_iter(tool_use.callable(&prompt.tools).into_iter().map(|tool| (tool, is_strict(tool))));
    let is_free = tool_use.choice == ToolChoice::Auto && tool_use.allowed.is_none() && tool_use.strict.is_empty();
    let otherwise = match (&tool_use.choice, schema) {
        (ToolChoice::Required, _) if tools.is_empty() => {
            return Err(ApiError::in_field("tool_choice", "requires a call, but there are no tools"));
        }
        (ToolChoice::Named(name), _) if tools.is_empty() => {
            return Err(ApiError::in_field("tool_choice", format_args!("names {}, which is not a tool", quoted(name))));
        }
        (ToolChoice::Required | ToolChoice::Named(_), _) => Otherwise::Nothing,
        (_, Some(schema)) => Otherwise::Json(schema),
        (_, None) if prompt.tools.is_empty() || is_free => return Ok(None),
        (_, None) => Otherwise::Text,
    };
    let single_call = tool_use.single_call || matches!(tool_use.choice, ToolChoice::Named(_));
    let constraint = match otherwise {
        Otherwise::Json(schema) if tools.is_empty() => grammars.json_schema(schema)?,
        _ => grammars.calls(&Calls { format: prompt.call_format, tools, single_call, otherwise })?,
    };
    constraint.going_on_from(&prompt.begun).check_begun()?;
    Ok(Some(constraint))
}
