//! What a tool's schema says about the type of an argument.

use serde_json::Value;

use super::conversation::Tool;

/// References may form cycles, so the walk gives up after so many schemas.
const MAX_VISITS: usize = 256;

/// Whether the argument may be a string. One that the schema does not describe may.
pub fn allows_string(tool: &Tool, parameter: &str) -> bool {
    let Some(root) = tool.parameters() else { return true };
    let mut walk = Walk { root, visits: 0 };
    walk.property(root, parameter).or(root.get("additionalProperties")).is_none_or(|schema| walk.allows_string(schema))
}

struct Walk<'a> {
    root: &'a Value,
    visits: usize,
}

impl<'a> Walk<'a> {
    fn target(&self, schema: &Value) -> Option<&'a Value> {
        self.root.pointer(schema["$ref"].as_str()?.strip_prefix('#')?)
    }

    fn is_spent(&mut self) -> bool {
        self.visits += 1;
        self.visits > MAX_VISITS
    }

    fn property(&mut self, schema: &'a Value, name: &str) -> Option<&'a Value> {
        if self.is_spent() {
            return None;
        }
        let branches = ["allOf", "anyOf", "oneOf"].into_iter().filter_map(|key| schema[key].as_array()).flatten();
        let mut others = self.target(schema).into_iter().chain(branches);
        schema["properties"].get(name).or_else(|| others.find_map(|other| self.property(other, name)))
    }

    fn allows_string(&mut self, schema: &'a Value) -> bool {
        if self.is_spent() {
            return true;
        }
        let by_type = match &schema["type"] {
            Value::String(name) => name.eq_ignore_ascii_case("string"),
            Value::Array(names) => names.iter().any(|name| name == "string"),
            // People leave the type out where these keywords make it plain.
            _ => schema.get("properties").or(schema.get("items")).is_none(),
        };
        by_type
            && schema.get("const").is_none_or(Value::is_string)
            && schema["enum"].as_array().is_none_or(|values| values.iter().any(Value::is_string))
            && self.target(schema).is_none_or(|target| self.allows_string(target))
            && schema["allOf"].as_array().is_none_or(|parts| parts.iter().all(|part| self.allows_string(part)))
            && ["anyOf", "oneOf"].iter().all(|&key| {
                schema[key].as_array().is_none_or(|branches| branches.iter().any(|branch| self.allows_string(branch)))
            })
    }
}
