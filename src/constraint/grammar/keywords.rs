//! Refuses the keywords that a grammar cannot enforce, or that are malformed.

use anyhow::Result;
use serde_json::Value;

use crate::chat::{Branch, Kinds, Schema};
use crate::format::quoted;
use crate::support::refuse;

/// A keyword that JSON Schema does not know is a note, and passes.
pub fn check(branch: &Branch<'_>) -> Result<()> {
    let kinds = branch.kinds();
    for (keyword, value) in branch.parts.iter().filter_map(|part| part.as_object()).flatten() {
        let is_beyond_grammars = match &**keyword {
            "not" | "if" | "$dynamicRef" | "$recursiveRef" => true,
            "uniqueItems" => {
                kinds.has(Kinds::ARRAY) && *value != false && branch.bounds("Items").1.is_none_or(|most| most > 1)
            }
            "contains" | "unevaluatedItems" => kinds.has(Kinds::ARRAY),
            "dependencies" | "dependentRequired" | "dependentSchemas" => kinds.has(Kinds::OBJECT),
            "unevaluatedProperties" => kinds.has(Kinds::OBJECT) && *value != true,
            _ => false,
        };
        if is_beyond_grammars {
            refuse!("it uses \"{keyword}\", which no grammar here can check");
        }
        if !is_well_formed(keyword, value) {
            refuse!("its \"{keyword}\" cannot be {}", quoted(&value.to_string()));
        }
    }
    Ok(())
}

fn is_well_formed(keyword: &str, value: &Value) -> bool {
    let is_list_of = |is_fine: fn(&Value) -> bool| value.as_array().is_some_and(|items| items.iter().all(is_fine));
    match keyword {
        "type" => Kinds::named(value).is_some() || is_list_of(|name| Kinds::named(name).is_some()),
        "required" => is_list_of(Value::is_string),
        "enum" | "prefixItems" | "allOf" => value.is_array(),
        "properties" | "patternProperties" => value.is_object(),
        "pattern" | "format" => value.is_string(),
        "minimum" | "maximum" => value.is_number(),
        "exclusiveMinimum" | "exclusiveMaximum" => value.is_number() || value.is_boolean(),
        "multipleOf" => value.as_f64().is_some_and(|step| step > 0.0),
        "minLength" | "maxLength" | "minItems" | "maxItems" | "minProperties" | "maxProperties" => {
            value.as_f64().is_some_and(|count| count >= 0.0 && count.fract() == 0.0)
        }
        _ => true,
    }
}

/// A grammar cannot count how many options of a `oneOf` a value follows, so they must exclude each other.
pub fn check_choices<'a>(branches: &[Branch<'a>], schema: &Schema<'a>) -> Result<()> {
    // Listed values are each validated, against the whole schema.
    for own in branches.iter().filter(|own| !own.choices.is_empty() && own.values().is_none()) {
        for other in branches {
            schema.spend(own.choices.len() * other.choices.len())?;
            let differs = |&(list, index): &(&Value, usize)| {
                other.choices.iter().any(|&(others, taken)| std::ptr::eq(list, others) && index != taken)
            };
            if own.choices.iter().any(differs) && !excludes(own, other, schema)? {
                refuse!("the options of a \"oneOf\" may overlap; \"anyOf\" can be enforced");
            }
        }
    }
    Ok(())
}

/// Whether nothing that is written for `own` follows `other`: by its type, or by a property that tells them apart.
fn excludes<'a>(own: &Branch<'a>, other: &Branch<'a>, schema: &Schema<'a>) -> Result<bool> {
    let common = own.kinds() & other.allowed & other.values().map_or(Kinds::ALL, |_| other.kinds());
    if common != Kinds::OBJECT {
        return Ok(common == Kinds::NONE);
    }
    for name in other.required() {
        if schema.branches(&own.property(name, schema))?.is_empty() {
            return Ok(true);
        }
    }
    for name in own.required() {
        let theirs = other.property(name, schema);
        let allowed: Kinds = schema.branches(&theirs)?.iter().map(|branch| branch.allowed).collect();
        let is_apart = |branch: &Branch<'a>| match branch.values() {
            Some(values) => values.iter().all(|value| !schema.accepts(&theirs, value)),
            None => !branch.kinds().has(allowed),
        };
        if schema.branches(&own.property(name, schema))?.iter().all(is_apart) {
            return schema.spend(0).map(|()| true);
        }
    }
    Ok(false)
}
