//! Byte-level BPE.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use anyhow::{Error, Result};
use tokenizers::Model;
use tokenizers::models::bpe::{BPE, Vocab};

use super::pieces::{PreTokenizer, SplitRule, for_each_piece};
use super::vocabulary::{Kind, Vocabulary};
use crate::format::Gguf;
use crate::support::{Monitor, refuse};

/// The character that stands for each byte in the spelling of a token: itself if it is visible, else one from U+0100 on.
const ALPHABET: [char; 256] = {
    let (mut alphabet, mut byte, mut spare) = (['\0'; 256], 0, 256);
    while byte < 256 {
        let visible = matches!(byte, 33..=126 | 161..=172 | 174..=255);
        alphabet[byte as usize] = char::from_u32(if visible { byte } else { spare }).unwrap();
        spare += !visible as u32;
        byte += 1;
    }
    alphabet
};

/// The reverse of [`ALPHABET`].
const BYTES: [Option<u8>; 512] = {
    let (mut bytes, mut byte) = ([None; 512], 0);
    while byte < 256 {
        bytes[ALPHABET[byte] as usize] = Some(byte as u8);
        byte += 1;
    }
    bytes
};

fn spell(text: &str) -> String {
    text.bytes().map(|byte| ALPHABET[usize::from(byte)]).collect()
}

/// Appends what a normal token prints.
pub(super) fn print(spelling: &str, out: &mut Vec<u8>) {
    for letter in spelling.chars() {
        match BYTES.get(letter as usize) {
            Some(&Some(byte)) => out.push(byte),
            _ => out.extend(letter.encode_utf8(&mut [0; 4]).bytes()),
        }
    }
}

pub(super) struct Bpe {
    pub adds_bos: bool,
    passes: Vec<SplitRule>,
    model: BPE,
}

impl Bpe {
    pub fn new(gguf: &Gguf, vocabulary: &Vocabulary<'_>, monitor: &dyn Monitor) -> Result<Self> {
        // Only normal tokens take part, so no text can merge into a control token.
        let normal = vocabulary.tokens().filter(|token| token.2 == Kind::Normal);
        let ids: Vocab = normal.map(|(id, word, _)| (word.to_owned(), id)).collect();
        if !ids.contains_key(&spell(" ")) {
            refuse!(
                "{}: tokenizer.ggml.model says gpt2, but the tokens are not byte-level BPE: none is a space",
                gguf.path().display()
            );
        }

        let listed: Vec<&str> = gguf.require("tokenizer.ggml.merges")?;
        let mut seen = HashSet::with_capacity(listed.len());
        let merges = (listed.iter().filter_map(|merge| merge.split_once(' ')))
            // The crate fails on a merge of tokens that it lacks, and would let a repeated merge lose its rank.
            .filter(|&(left, right)| [left, right, &[left, right].concat()].iter().all(|&word| ids.contains_key(word)))
            .filter(|&pair| seen.insert(pair))
            .map(|(left, right)| (left.to_owned(), right.to_owned()))
            .collect();

        let pre = PreTokenizer::of(gguf, monitor)?;
        // The crate's cache is per thread and outlives its model, so `encode` has its own.
        let builder = BPE::builder().cache_capacity(0).ignore_merges(pre.takes_whole_pieces);
        let model = builder.vocab_and_merges(ids, merges).build().map_err(Error::from_boxed)?;
        Ok(Self { adds_bos: pre.adds_bos, passes: pre.passes()?, model })
    }

    /// `known` says where in `tokens` each piece first appeared. Most words of a long text are repeats.
    pub fn encode<'a>(&self, text: &'a str, known: &mut HashMap<&'a str, Range<usize>>, tokens: &mut Vec<u32>) {
        for_each_piece(&self.passes, text, &mut |piece| {
            if let Some(earlier) = known.get(piece) {
                return tokens.extend_from_within(earlier.clone());
            }
            let start = tokens.len();
            let merged =
                self.model.tokenize(&spell(piece)).expect("only a missing unknown token fails, and none is set");
            tokens.extend(merged.iter().map(|token| token.id));
            known.insert(piece, start..tokens.len());
        });
    }
}
