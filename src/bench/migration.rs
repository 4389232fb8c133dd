//! Gives a row of an earlier release the fields that were added since, so that nothing else needs to know of such rows.

use serde_json::{Value, json};

use super::jsonl::Object;

/// Adds only what the row lacks. A damaged row stays damaged, for its reader to refuse.
pub fn upgrade(row: &mut Object) {
    if row.get("format").is_some_and(|format| format != 1) {
        return;
    }
    let field = |name| row.get(name).unwrap_or(&Value::Null);
    let settings = field("settings");
    // Lookup was then a draft of its own, and never ran beside a model.
    let is_lookup = settings["draft_kind"] == "ngram";
    let looks_up = |mode: &str| is_lookup && settings["modes"].as_array().is_some_and(|all| all.contains(&mode.into()));
    let added_settings = json!({
        "lookup": looks_up("tree"),
        "chain_lookup": looks_up("chain"),
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
        "repeat_penalty": 1.0,
        "repeat_last_n": 64,
        "samples": 1,
        "parallel": 1,
    });
    let accepted = field("stats")["accepted"].as_u64().unwrap_or(0);
    let (draft, lookup) = if is_lookup { (0, accepted) } else { (accepted, 0) };
    let added_stats = json!({"accepted_by": {"draft": draft, "lookup": lookup}});
    // Whether the prompt opened the reasoning matters only if the answer was cut off before it could close it.
    let is_cut_off = field("finish_reason") == "length" || field("finish_reason") == "context";
    let added = json!({
        "starts_in_reasoning": settings["think"] == true && is_cut_off,
        "grader_version": field("correct").is_boolean().then_some(1),
    });

    fill(row, added);
    for (part, added) in [("settings", added_settings), ("stats", added_stats)] {
        if let Some(Value::Object(fields)) = row.get_mut(part) {
            fill(fields, added);
        }
    }
}

fn fill(fields: &mut Object, added: Value) {
    for (name, value) in added.as_object().into_iter().flatten() {
        if fields.get(name).is_none_or(Value::is_null) {
            fields.insert(name.clone(), value.clone());
        }
    }
}
