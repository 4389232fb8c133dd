//! A checkpoint's tokenizer and chat template, as GGUF metadata.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::Value as Json;

use super::files::{Metadata, TEMPLATE, TOKENIZER, TOKENIZER_CONFIG, keyed, read_json, read_text};
use super::refusal::Unsupported;
use crate::format::{Value, quoted};

const NORMAL: i32 = 1;
const CONTROL: i32 = 3;
const USER_DEFINED: i32 = 4;
const UNUSED: i32 = 5;

/// As `tokenizer.json` spells it.
const LLAMA3_PATTERN: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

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
    /// GGUF records only a name for the steps before BPE, so they must be exactly the ones that a name stands for.
    fn pre_tokenizer(&self) -> Option<&'static str> {
        let stage = |name| self.stages.get(name).unwrap_or(&Json::Null);
        let (pre, post) = (stage("pre_tokenizer"), stage("post_processor"));
        let passes_through = post["single"].as_array().is_some_and(|parts| parts.len() == 1);
        let adds_nothing = post.is_null() || post["type"] == "ByteLevel" || passes_through;
        let (bytes, splits) = pre["pretokenizers"].as_array().map_or(Some((pre, &[][..])), |all| all.split_last())?;
        let is_plain = bytes["type"] == "ByteLevel" && bytes["add_prefix_space"] == false;
        let is_digits = |split: &Json| split["type"] == "Digits" && split["individual_digits"] == true;
        let is_llama3 = |split: &Json| {
            split["pattern"]["Regex"] == LLAMA3_PATTERN && split["behavior"] == "Isolated" && split["invert"] != true
        };
        let name = match (splits, bytes["use_regex"] != false, self.model.ignore_merges) {
            ([], true, false) => "gpt-2",
            ([split], true, false) if is_digits(split) => "smollm",
            ([split], false, true) if is_llama3(split) => "llama-bpe",
            _ => return None,
        };
        (is_plain && adds_nothing && stage("normalizer").is_null()).then_some(name)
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
    let other_kind = || Unsupported::model("only a tokenizer like SmolLM2's, SmolLM3's or GPT-2's can be imported");
    let pre = tokenizer.pre_tokenizer().ok_or_else(other_kind)?;
    let (tokens, types) = tokenizer.tokens(rows)?;
    let merges = tokenizer.model.merges.into_iter().map(|merge| match merge {
        Merge::Joined(text) => text,
        Merge::Pair(pair) => pair.join(" "),
    });
    let mut metadata = settings(&read_json(folder, TOKENIZER_CONFIG)?, &tokens)?;
    if !configures_template(folder) && folder.join(TEMPLATE).exists() {
        metadata.push(("tokenizer.chat_template", Value::Text(read_text(folder, TEMPLATE)?)));
    }
    metadata.extend([
        ("tokenizer.ggml.model", Value::Text("gpt2".to_owned())),
        ("tokenizer.ggml.pre", Value::Text(pre.to_owned())),
        ("tokenizer.ggml.tokens", Value::Texts(tokens)),
        ("tokenizer.ggml.token_type", Value::I32s(types)),
        ("tokenizer.ggml.merges", Value::Texts(merges.collect())),
    ]);
    Ok(keyed(metadata))
}

/// Whether the tokenizer's configuration holds the chat template.
pub fn configures_template(folder: &Path) -> bool {
    read_json::<Json>(folder, TOKENIZER_CONFIG).is_ok_and(|config| config["chat_template"].is_string())
}

fn settings(config: &Json, tokens: &[String]) -> Result<Vec<(&'static str, Value)>> {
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
