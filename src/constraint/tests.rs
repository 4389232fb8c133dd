//! Masks in a tree against those of a parser that has only ever seen the one text.

use rand::seq::{IndexedRandom, IteratorRandom};
use rand::{Rng, SeedableRng, rngs::StdRng};
use serde_json::json;

use super::compiler::Factory;
use super::guide::Guide;
use super::vocabulary::Vocabulary;
use super::{Calls, Constraint, GrammarState, Otherwise};
use crate::chat::{CallFormat, Tool};
use crate::tree::Tree;

const WORDS: [&str; 23] = [
    "<think>",
    "</think>",
    "</",
    "think",
    ">\n\n",
    ">{",
    "{\"",
    "\":",
    "\",",
    "\"}",
    "\"]",
    "\": \"",
    "\", \"",
    "name",
    "true",
    "12",
    "],",
    "}]",
    "<tool_call>",
    "<|tool_call|>[",
    "<function=f",
    "<function=g",
    "\n</parameter>\n",
];
const THINK: u32 = 128;

/// ASCII, some words that span several of JSON's tokens, and a stop token.
fn factory() -> (Factory, u32) {
    let words = WORDS.iter().map(|word| word.as_bytes().to_vec());
    let texts: Vec<Vec<u8>> = (0..128).map(|byte| vec![byte]).chain(words).chain([Vec::new()]).collect();
    let size = texts.len() as u32;
    (Factory::new(Vocabulary::new(texts, &[size - 1], Box::new(|_| Vec::new())).unwrap()).unwrap(), size)
}

fn calls(tool: &Tool, format: CallFormat) -> Calls<'_> {
    Calls { format, tools: vec![(tool, true)], single_call: false, otherwise: Otherwise::Text }
}

fn allowed(mask: &[u32], size: u32) -> Vec<u32> {
    (0..size).filter(|token| mask[*token as usize / 32] >> (token % 32) & 1 == 1).collect()
}

fn allowed_after(constraint: &Constraint, prompt: &[u32], text: &[u32], size: u32) -> Vec<u32> {
    let mut guide = Guide::new(constraint, prompt);
    text.iter().for_each(|&token| guide.push(token).unwrap());
    allowed(&guide.masks(&Tree::new(0)).0.words, size)
}

#[test]
fn each_node_has_the_mask_of_its_own_text() {
    let ((factory, size), rng) = (factory(), &mut StdRng::seed_from_u64(1));
    // Strings lie equally deep in branches that go on differently, which a cached mask would confuse.
    let text = json!({"type": "string"});
    let object = |name: &str| json!({"properties": {name: text}, "required": [name], "additionalProperties": false});
    let schemas = [
        json!({"anyOf": [{"type": "array", "prefixItems": [true, text]}, object("name")], "type": ["array", "object"]}),
        json!({"type": "array", "items": {"enum": ["name", "names", 12, 1.5, true]}, "maxItems": 4}),
        json!({"type": "object", "properties": {"name": {"type": "string", "maxLength": 5}, "n": {"minimum": 12}}}),
        json!(true),
    ];
    let tool = Tool::new("f", None, Some(json!({"properties": {"name": text, "a": schemas[1], "b": schemas[2]}})));
    let formats = [CallFormat::Xml, CallFormat::Json, CallFormat::JsonList, CallFormat::Bare];
    for case in 0..72 {
        let constraint = match schemas.get(case % 8) {
            Some(schema) => factory.json_schema(schema).unwrap().0,
            None => factory.calls(&calls(&tool, formats[case % 4])).unwrap().0,
        };
        let prompt: &[u32] = [&[][..], &[THINK], &[THINK, THINK + 1]][case % 3];
        let (mut guide, mut answer) = (Guide::new(&constraint, prompt), Vec::new());
        for _ in 0..6 {
            let (mut tree, mut states, mut expected) = (Tree::new(0), vec![GrammarState::ROOT], Vec::new());
            while expected.len() < tree.size() {
                let text = [&answer[..], &tree.guesses(expected.len())].concat();
                expected.push(allowed_after(&constraint, prompt, &text, size));
                let parent = rng.random_range(tree.size().saturating_sub(4)..tree.size());
                // Words and punctuation are preferred, since those end lexemes.
                let ends = |token: &&u32| **token >= THINK || b"\"[]{},".contains(&(**token as u8));
                let token = expected[parent].iter().filter(ends).choose(rng).filter(|_| rng.random_bool(0.7));
                let &token = token.or(expected[parent].choose(rng)).unwrap();
                assert!(guide.allows(states[parent], token));
                if let Some(forced) = guide.forced(states[parent]) {
                    assert_eq!(expected[parent], [forced]);
                }
                if tree.size() < 20 {
                    states.push(guide.after(states[parent], token));
                    tree.push(parent, token);
                }
            }
            let (masks, failures) = guide.masks(&tree);
            assert!(failures.is_empty());
            for (start, expected) in masks.starts.iter().zip(&expected) {
                assert_eq!(&allowed(&masks.words[*start as usize..], size), expected, "case {case}");
            }
            for token in tree.guesses(rng.random_range(0..tree.size())) {
                guide.push(token).unwrap();
                answer.push(token);
            }
        }
    }
}

#[test]
fn the_grammar_starts_where_the_reasoning_ends() {
    let (factory, size) = factory();
    let constraint = factory.json_schema(&json!({"type": "object"})).unwrap().0;
    let allows = |prompt: &[u32], text: &[u32], token| allowed_after(&constraint, prompt, text, size).contains(&token);
    let (letter, brace, stop) = (u32::from(b'x'), u32::from(b'{'), size - 1);
    assert!(allows(&[], &[], THINK) && allows(&[], &[], brace) && !allows(&[], &[], letter));
    assert!(allows(&[], &[THINK], letter) && allows(&[THINK], &[], letter) && !allows(&[THINK], &[], stop));
    assert!(!allows(&[THINK, THINK + 1], &[], THINK) && !allows(&[THINK], &[THINK + 1], letter));
    // An earlier turn's tag does not count, and one that is spelled out does.
    assert!(!allows(&[THINK, stop], &[], letter));
    let (spelled, closes, closes_into_json) = ([THINK + 2, THINK + 3], THINK + 4, THINK + 5);
    assert!(allows(&[THINK], &spelled, closes) && !allows(&[THINK], &spelled, closes_into_json));
    assert!(!allows(&[THINK], &[spelled[0], spelled[1], closes], letter));
}

#[test]
fn free_text_ends_only_where_a_call_begins_that_is_not_quoted() {
    let (factory, size) = factory();
    let tool = Tool::new("f", None, Some(json!({"properties": {"a": {"type": "integer"}}})));
    for (format, text, is_free) in [
        (CallFormat::Xml, "So <tool_call> is", true),
        (CallFormat::Xml, "So:\n<tool_call>\n<function=", false),
        (CallFormat::Xml, "So:\n<function=", false),
        (CallFormat::Xml, "```\n<tool_call>\n<function=", true),
        (CallFormat::Xml, "```\n```\n<tool_call>\n<function=", false),
        (CallFormat::Xml, "<think>\n<tool_call>\n<function=", true),
        (CallFormat::Xml, "<think>`</think>`\n<function=", true),
        (CallFormat::Xml, "<think>`</think>`\n</think><function=", false),
        (CallFormat::Json, "<tool_call>\n{", false),
        (CallFormat::Json, "`<tool_call>\n{", true),
        (CallFormat::JsonList, "<|tool_call|>[", false),
        (CallFormat::Bare, " {\"name\": \"f\"", false),
        (CallFormat::Bare, "{\"name\": \"Ann\"", true),
        (CallFormat::Bare, "So {", true),
    ] {
        let constraint = factory.calls(&calls(&tool, format)).unwrap().0;
        let spelled = Vec::from_iter(text.bytes().map(u32::from));
        let mut masks = vec![allowed_after(&constraint, &[], &spelled, size)];
        masks.extend((!text.contains("think")).then(|| allowed_after(&constraint.going_on_from(text), &[], &[], size)));
        for mask in masks {
            assert_eq!(mask.contains(&u32::from(b'x')), is_free, "{text:?}");
        }
    }
}
