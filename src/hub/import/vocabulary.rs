//! A checkpoint's tokenizer and chat template, as GGUF metadata.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::Value as Json;

use super::{Metadata, TOKENIZER, TOKENIZER_CONFIG, read_json};
use crate::format::{Value, quoted};

const NORMAL: i32 = 1;
const CONTROL: i32 = 3;
const USER_DEFINED: i32 = 4;
const UNUSED: i32 = 5;

const SPECIAL_TOKENS: [(&str, &str); 4] = [
    ("bos_token", "tokenizer.ggml.bos_token_id"),
    ("eos_token", "tokenizer.ggml.eos_token_id"),
    ("unk_token", "tokenizer.ggml.unknown_token_id"),
    ("pad_token", "tokenizer.ggml.padding_token_id"),
];

#[derive(Deserialize)]
struct Tokenizer {
    model: Bpe,
    added_tokens: Vec<AddedToken>,
    #[serde(flatten)]
    stages: HashMap<String, Json>,
}

#[derive(Deserialize)]
struct Bpe {
    vocab: HashMap<String, usize>,
    merges: Vec<Merge>,
    #[serde(default)]
    ignore_merges: bool,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Merge {
    Joined(String),
    Pair([String; 2]),
}

#[derive(Deserialize)]
struct AddedToken {
    id: usize,
    content: String,
    special: bool,
}

impl Tokenizer {
    /// GGUF records only a name for the steps before BPE, so they must be exactly the ones that `smollm` stands for.
    fn is_smollm(&self) -> bool {
        let stage = |name| self.stages.get(name).unwrap_or(&Json::Null);
        let Some([digits, bytes]) = stage("pre_tokenizer")["pretokenizers"].as_array().map(Vec::as_slice) else {
            return false;
        };
        let splits_digits = digits["type"] == "Digits" && digits["individual_digits"] == true;
        let splits_words =
            bytes["type"] == "ByteLevel" && bytes["add_prefix_space"] == false && bytes["use_regex"] != false;
        let adds_nothing = stage("post_processor").is_null() || stage("post_processor")["type"] == "ByteLevel";
        splits_digits && splits_words && adds_nothing && stage("normalizer").is_null() && !self.model.ignore_merges
    }

    /// The spelling and the type of each of the embedding's `rows`.
    fn tokens(&self, rows: usize) -> Result<(Vec<String>, Vec<i32>)> {
        let mut tokens: Vec<_> = (0..rows).map(|id| (format!("[PAD{id}]"), UNUSED)).collect();
        let normal = self.model.vocab.iter().map(|(text, &id)| (id, text, NORMAL));
        let added = self.added_tokens.iter().map(|token| {
            let control = token.special || token.content.starts_with("<|") && token.content.ends_with("|>");
            (token.id, &token.content, if control { CONTROL } else { USER_DEFINED })
        });
        for (id, text, kind) in normal.chain(added) {
            let beyond = || format!("token {} has id {id}, but the model has {rows} tokens", quoted(text));
            *tokens.get_mut(id).with_context(beyond)? = (text.clone(), kind);
        }
        Ok(tokens.into_iter().unzip())
    }
}

pub fn metadata(folder: &Path, rows: usize) -> Result<Metadata> {
    let tokenizer: Tokenizer = read_json(folder, TOKENIZER)?;
    ensure!(tokenizer.is_smollm(), "only a tokenizer of SmolLM2's kind can be imported");
    let (tokens, types) = tokenizer.tokens(rows)?;
    let merges = tokenizer.model.merges.into_iter().map(|merge| match merge {
        Merge::Joined(text) => text,
        Merge::Pair(pair) => pair.join(" "),
    });
    let mut metadata = settings(&read_json(folder, TOKENIZER_CONFIG)?, &tokens)?;
    metadata.extend([
        ("tokenizer.ggml.model", Value::Text("gpt2".to_owned())),
        ("tokenizer.ggml.pre", Value::Text("smollm".to_owned())),
        ("tokenizer.ggml.tokens", Value::Texts(tokens)),
        ("tokenizer.ggml.token_type", Value::I32s(types)),
        ("tokenizer.ggml.merges", Value::Texts(merges.collect())),
    ]);
    Ok(metadata)
}

fn settings(config: &Json, tokens: &[String]) -> Result<Metadata> {
    let mut metadata = vec![("tokenizer.ggml.add_bos_token", Value::Bool(config["add_bos_token"] == true))];
    for (role, key) in SPECIAL_TOKENS {
        if let Some(text) = config[role].as_str().or(config[role]["content"].as_str()) {
            let id = tokens.iter().position(|token| token == text);
            metadata
                .push((key, Value::U32(id.with_context(|| format!("{role} {} is no token", quoted(text)))? as u32)));
        }
    }
    if let Some(template) = config["chat_template"].as_str() {
        metadata.push(("tokenizer.chat_template", Value::Text(template.to_owned())));
    }
    Ok(metadata)
}
