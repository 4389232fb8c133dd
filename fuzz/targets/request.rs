#![no_main]

use std::sync::LazyLock;

use draftree::fuzzing::Server;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use serde_json::{Value, json};

/// What schemas and histories are made of, for the mutations to draw on.
const PARTS: &str = r##"[
    {"type": "string"}, {"type": ["string", "null"]}, {"type": "integer"}, {"type": "number"}, {"type": "array"},
    {"$ref": "#"}, {"$ref": "#/properties/a"}, {"enum": ["a", 1, null, "null", "\n</parameter>"]}, {"const": {"a": 1}},
    {"pattern": "^(a|b?)+\\d{2,}$"}, {"pattern": "a.{9}<"}, {"format": "uri"}, {"minLength": 3}, {"maxLength": 2},
    {"minimum": -1.5}, {"exclusiveMaximum": 1e3}, {"multipleOf": 0.25}, {"minItems": 2}, {"maxItems": 1},
    {"minProperties": 1}, {"maxProperties": 1}, {"required": ["a"]}, {"additionalProperties": false}, {"nullable": true},
    {"strict": true}, {"tool_choice": "required"}, {"continue_final_message": true}, {"role": "assistant"},
    {"role": "system"}, {"role": "tool"}, {"type": "image"}, {"type": "tool_reference", "tool_name": "f"},
    null, true, false, 0, -1, 1e-9, 1e300, 4294967296, "", "</think>", "<think>a", "<tool_call>\n<function=f>\n", "{\"a\":",
    "<|im_end|>", "\u007f\u0000é", "```\n", [], {}
]"##;
const LISTS: [&str; 5] = ["anyOf", "allOf", "oneOf", "prefixItems", "content"];
const HOLDERS: [&str; 4] = ["items", "additionalProperties", "propertyNames", "not"];

static SERVER: LazyLock<Server> = LazyLock::new(|| Server::new().unwrap());
static PART_LIST: LazyLock<Vec<Value>> = LazyLock::new(|| serde_json::from_str(PARTS).unwrap());

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    SERVER.request(bytes);
});

// A change of bytes seldom leaves a body JSON, so most mutations change its tree.
libfuzzer_sys::fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    let random = &mut StdRng::seed_from_u64(seed.into());
    let body = serde_json::from_slice(&data[..size]).ok().filter(|_| random.random_bool(0.85));
    match body.map(|body| mutated(body, random).to_string()).filter(|text| text.len() <= max_size) {
        Some(text) => {
            data[..text.len()].copy_from_slice(text.as_bytes());
            text.len()
        }
        None => libfuzzer_sys::fuzzer_mutate(data, size, max_size),
    }
});

fn mutated(mut body: Value, random: &mut StdRng) -> Value {
    let own = somewhere(&mut body, random).clone();
    let part = if random.random_bool(0.3) { own } else { PART_LIST.choose(random).unwrap().clone() };
    let place = somewhere(&mut body, random);
    match (random.random_range(0..10), &mut *place, part) {
        (0..4, Value::Object(members), Value::Object(more)) => members.extend(more),
        (0..4, Value::Array(items), part) => items.insert(random.random_range(0..=items.len()), part),
        (4, Value::Object(members), _) => members.retain(|_, _| random.random_bool(0.7)),
        (4, Value::Array(items), _) => items.retain(|_| random.random_bool(0.7)),
        (5, _, part) => *place = json!({ *LISTS.choose(random).unwrap(): [place.take(), part] }),
        (6, _, _) => *place = json!({ *HOLDERS.choose(random).unwrap(): place.take() }),
        (7, _, part) => *place = json!({ "properties": { "a": place.take() }, "patternProperties": { "^a": part } }),
        (_, _, part) => *place = part,
    }
    body
}

/// Any value within a body, each with the same chance.
fn somewhere<'a>(body: &'a mut Value, random: &mut StdRng) -> &'a mut Value {
    let (mut pointers, mut next) = (vec![String::new()], 0);
    while let Some(pointer) = pointers.get(next).cloned() {
        match body.pointer(&pointer) {
            Some(Value::Array(items)) => pointers.extend((0..items.len()).map(|index| format!("{pointer}/{index}"))),
            Some(Value::Object(members)) => {
                pointers.extend(
                    members.keys().map(|key| format!("{pointer}/{}", key.replace('~', "~0").replace('/', "~1"))),
                );
            }
            _ => {}
        }
        next += 1;
    }
    body.pointer_mut(pointers.choose(random).unwrap()).unwrap()
}
