//! Against the ids that `llama-tokenize` gave, and on input that is meant to hurt.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use tempfile::NamedTempFile;

use super::*;
use crate::format::{Gguf, GgufWriter, Value};
use crate::support::{Refusal, Silent};

fn fixture(name: &str) -> Gguf {
    Gguf::open(&Path::new("tests/fixtures").join(format!("{name}.gguf"))).unwrap()
}

/// The vocabulary of the `qwen2` fixture, with some keys changed.
fn vocabulary_with(changes: &[(&str, Value)]) -> Gguf {
    let original = fixture("qwen2");
    let texts = |key| Value::Texts(original.require::<Vec<&str>>(key).unwrap().into_iter().map(String::from).collect());
    let mut metadata = BTreeMap::from([
        ("general.architecture", text("qwen2")),
        ("tokenizer.ggml.model", text("gpt2")),
        ("tokenizer.ggml.pre", text("qwen2")),
        ("tokenizer.ggml.token_type", Value::I32s(original.require("tokenizer.ggml.token_type").unwrap())),
    ]);
    metadata.extend(["tokenizer.ggml.tokens", "tokenizer.ggml.merges"].map(|key| (key, texts(key))));
    let roles = ["tokenizer.ggml.bos_token_id", "tokenizer.ggml.eos_token_id"];
    metadata.extend(roles.map(|key| (key, Value::U32(original.require(key).unwrap()))));
    metadata.extend(changes.iter().cloned());
    let writer = GgufWriter::new(NamedTempFile::new().unwrap(), &Vec::from_iter(metadata), &[]).unwrap();
    Gguf::open(writer.finish().unwrap().path()).unwrap()
}

fn text(text: &str) -> Value {
    Value::Text(text.to_owned())
}

fn named(name: &str) -> Tokenizer {
    let file =
        if name == "sentencepiece" { fixture("llama") } else { vocabulary_with(&[("tokenizer.ggml.pre", text(name))]) };
    Tokenizer::from_gguf(&file, &Silent).unwrap()
}

fn printed(tokenizer: &Tokenizer, tokens: &[u32]) -> String {
    String::from_utf8(tokens.iter().flat_map(|&id| tokenizer.token_bytes(id)).copied().collect()).unwrap()
}

#[test]
fn ids_are_those_of_llama_cpp() {
    #[derive(serde::Deserialize)]
    struct Record {
        text: String,
        ids: BTreeMap<String, Vec<u32>>,
    }
    let records: Vec<Record> = serde_json::from_slice(&fs::read("tests/fixtures/tokenized.json").unwrap()).unwrap();
    for name in pieces::PreTokenizer::names().chain(["sentencepiece"]) {
        let tokenizer = named(name);
        for Record { text, ids } in &records {
            let (_, ids) = ids.iter().find(|(names, _)| names.split(' ').any(|other| other == name)).unwrap();
            // llama.cpp adds a BOS even to a text that begins with one.
            let expected = ids.strip_prefix(&[1][..]).filter(|_| text.starts_with("<s>") && name == "sentencepiece");
            assert_eq!(tokenizer.encode_raw(text).unwrap(), expected.unwrap_or(ids), "{name}: {text:?}");
        }
    }
}

#[test]
fn a_text_that_begins_with_the_bos_gets_no_second() {
    let tokenizer = named("llama3");
    let [bos, _] = tokenizer.bos_and_eos();
    assert_eq!(tokenizer.encode_shielded(&format!("{bos}a")), tokenizer.encode_shielded("a"));
    assert_eq!(tokenizer.encode_shielded("a").len(), 2);
}

#[test]
fn long_runs_of_one_character_lose_nothing() {
    for (name, prefix) in [("qwen35", ""), ("default", ""), ("sentencepiece", " ")] {
        let tokenizer = named(name);
        for (letter, times) in [(" ", 1_100_000), ("a", 300_000), ("\n", 300_000), ("7", 100_000), ("长", 100_000)] {
            let run = letter.repeat(times) + "x";
            let back = printed(&tokenizer, &tokenizer.encode_raw(&run).unwrap());
            assert!(back.strip_prefix(prefix) == Some(&run), "{name}: {letter:?}");
        }
    }
}

#[test]
fn stop_tokens_are_found_by_id_and_by_spelling() {
    let tokenizer = Tokenizer::from_gguf(&fixture("target-q4_k_m"), &Silent).unwrap();
    assert_eq!(Vec::from_iter((0..5000).filter(|&id| tokenizer.is_stop(id))), [4064, 4066]);
    assert_eq!(printed(&tokenizer, &[4066, 4068, 4070, 5000]), "<think>");
}

#[test]
fn vocabularies_may_differ_in_padding_only() {
    let original = fixture("qwen2");
    let tokens = original.require::<Vec<&str>>("tokenizer.ggml.tokens").unwrap();
    let with_added = |kind, first: &str| {
        let spellings = [first].into_iter().chain(tokens[1..].iter().copied()).chain(["added"]).map(String::from);
        let kinds = [original.require("tokenizer.ggml.token_type").unwrap(), vec![kind]].concat();
        let changes = [
            ("tokenizer.ggml.tokens", Value::Texts(spellings.collect())),
            ("tokenizer.ggml.token_type", Value::I32s(kinds)),
        ];
        vocabulary_difference(&original, &vocabulary_with(&changes)).unwrap()
    };
    assert_eq!(with_added(5, tokens[0]), None);
    assert!(with_added(1, tokens[0]).unwrap().contains(&format!("the draft {}", tokens.len() + 1)));
    assert_eq!(with_added(5, "other").unwrap(), r#"token 0 is "!" in the target and "other" in the draft"#);
}

#[test]
fn a_tokenizer_that_we_cannot_follow_is_refused() {
    let changes = [
        ("tokenizer.ggml.pre", text("superbpe"), "superbpe"),
        ("tokenizer.ggml.model", text("llama"), "not SentencePiece"),
        ("tokenizer.ggml.model", text("bert"), "bert"),
        ("tokenizer.ggml.eos_token_id", Value::U32(99_999), "99999"),
        ("tokenizer.ggml.token_type", Value::I32s(vec![1]), "has 1 items"),
    ];
    for (key, value, cause) in changes {
        let error = Tokenizer::from_gguf(&vocabulary_with(&[(key, value)]), &Silent).err().unwrap();
        assert!(error.is::<Refusal>() && error.to_string().contains(cause), "{error}");
    }
}
