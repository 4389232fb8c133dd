//! Masks in a tree against those of a parser that has only ever seen the one text.

use rand::seq::{IndexedRandom, IteratorRandom};
use rand::{Rng, SeedableRng, rngs::StdRng};
use serde_json::json;

use super::compiler::Factory;
use super::guide::Guide;
use super::vocabulary::Vocabulary;
use super::{Constraint, GrammarState};
use crate::tree::Tree;

const WORDS: [&str; 18] = [
    "<think>", "</think>", "</", "think", ">\n\n", ">{", "{\"", "\":", "\",", "\"}", "\"]", "\": \"", "\", \"", "name",
    "true", "12", "],", "}]",
];
const THINK: u32 = 128;

/// ASCII, some words that span several of JSON's tokens, and a stop token.
fn factory() -> (Factory, u32) {
    let words = WORDS.iter().map(|word| word.as_bytes().to_vec());
    let texts: Vec<Vec<u8>> = (0..128).map(|byte| vec![byte]).chain(words).chain([Vec::new()]).collect();
    let size = texts.len() as u32;
    (Factory::new(Vocabulary::new(texts, &[size - 1], Box::new(|_| Vec::new())).unwrap()).unwrap(), size)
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
    for case in 0..48 {
        let constraint = factory.json_schema(&schemas[case % 4]).unwrap();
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
    let constraint = factory.json_schema(&json!({"type": "object"})).unwrap();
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
