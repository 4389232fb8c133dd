//! Byte-level BPE.
//!
//! Building the tokenizers crate's tables for 248,000 tokens takes longer than many whole runs. But merging only ever
//! forms substrings of the text, so each prompt gets tables of just those tokens, and the same result.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use anyhow::{Error, Result};
use tokenizers::Model;
use tokenizers::models::bpe::{BPE, Vocab};

use super::pieces::{Family, SplitRule, for_each_piece};
use super::vocabulary::{Kind, Packed, Vocabulary};
use crate::format::{Gguf, quoted};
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

fn spell(text: &str) -> impl Iterator<Item = char> {
    text.bytes().map(|byte| ALPHABET[usize::from(byte)])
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
    pub family: Family,
    passes: Vec<SplitRule>,
    /// By id, and empty unless the token is normal: no text may merge into a control token.
    spellings: Packed<String>,
    /// `left right`, by rank.
    merges: Packed<String>,
}

impl Bpe {
    pub fn new(gguf: &Gguf, vocabulary: &Vocabulary<'_>, monitor: &dyn Monitor) -> Result<Self> {
        let family = family(gguf, monitor)?;
        let spellings = vocabulary.tokens().map(|(_, spelling, kind)| if kind == Kind::Normal { spelling } else { "" });
        let merges = gguf.require::<Vec<&str>>("tokenizer.ggml.merges")?.into_iter().collect();
        Ok(Self { family, passes: family.passes()?, spellings: spellings.collect(), merges })
    }

    /// An encoder that is right for `texts`, and for no others.
    pub fn encoder<'a>(&'a self, texts: impl Iterator<Item = &'a str>) -> Result<Encoder<'a>> {
        let mut sieve = Sieve::default();
        texts.for_each(|text| sieve.add(spell(text)));

        let present = self.spellings.iter().zip(0..).filter(|(word, _)| !word.is_empty() && sieve.admits(word.chars()));
        let vocab: Vocab = present.map(|(spelling, id)| (spelling.to_owned(), id)).collect();
        let mut seen = HashSet::new();
        let merges = (self.merges.iter())
            .filter(|merge| sieve.admits(merge.chars().filter(|&letter| letter != ' ')))
            .filter_map(|merge| merge.split_once(' '))
            // The crate fails on a merge of tokens that it lacks, and would let a repeated merge lose its rank.
            .filter(|&(left, right)| {
                [left, right, &[left, right].concat()].iter().all(|&word| vocab.contains_key(word))
            })
            .filter(|&pair| seen.insert(pair))
            .map(|(left, right)| (left.to_owned(), right.to_owned()))
            .collect();

        // The crate's cache is per thread and outlives its model, so `Encoder` has its own.
        let builder = BPE::builder().cache_capacity(0).ignore_merges(self.family == Family::Llama3);
        let model = builder.vocab_and_merges(vocab, merges).build().map_err(Error::from_boxed)?;
        Ok(Encoder { passes: &self.passes, model, known: HashMap::new() })
    }
}

fn family(gguf: &Gguf, monitor: &dyn Monitor) -> Result<Family> {
    let path = gguf.path().display();
    let Some(name) = gguf.get::<&str>("tokenizer.ggml.pre")?.filter(|name| !name.is_empty()) else {
        monitor.notice(&format!("{path} names no pre-tokenizer; the default one may cut text unlike the model's own"));
        return Ok(Family::Default);
    };
    let Some((_, family)) = Family::NAMES.into_iter().find(|(known, _)| *known == name) else {
        let known = Family::NAMES.map(|(known, _)| known).join(", ");
        refuse!("{path}: the pre-tokenizer {} is not supported; these are: {known}", quoted(name))
    };
    Ok(family)
}

pub(super) struct Encoder<'a> {
    passes: &'a [SplitRule],
    model: BPE,
    /// Where in the output the tokens of each piece first appeared.
    known: HashMap<&'a str, Range<usize>>,
}

impl<'a> Encoder<'a> {
    /// Every call must append to the same `tokens`.
    pub fn encode(&mut self, text: &'a str, tokens: &mut Vec<u32>) {
        for_each_piece(self.passes, text, &mut |piece| {
            if let Some(earlier) = self.known.get(piece) {
                return tokens.extend_from_within(earlier.clone());
            }
            let merged = self.model.tokenize(&spell(piece).collect::<String>());
            let start = tokens.len();
            tokens.extend(
                merged.expect("only a missing unknown token fails, and none is set").iter().map(|token| token.id),
            );
            self.known.insert(piece, start..tokens.len());
        });
    }
}

/// A hashed set of the runs of one to three characters in some texts. It admits all their substrings, and little else.
struct Sieve(Vec<bool>);

impl Default for Sieve {
    fn default() -> Self {
        Self(vec![false; 1 << Self::BITS])
    }
}

impl Sieve {
    const BITS: u32 = 20;

    /// Each character with the two before it, if any, in 21 bits each.
    fn windows(text: impl Iterator<Item = char>) -> impl Iterator<Item = u64> {
        text.scan(0, |window, letter| {
            *window = (*window << 21 | u64::from(letter)) & Self::last(3);
            Some(*window)
        })
    }

    const fn last(letters: u32) -> u64 {
        (1 << (21 * letters)) - 1
    }

    fn slot(window: u64) -> usize {
        (window.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> (64 - Self::BITS)) as usize
    }

    fn add(&mut self, text: impl Iterator<Item = char>) {
        for window in Self::windows(text) {
            (1..=3).for_each(|letters| self.0[Self::slot(window & Self::last(letters))] = true);
        }
    }

    fn admits(&self, word: impl Iterator<Item = char>) -> bool {
        Self::windows(word).all(|window| self.0[Self::slot(window)])
    }
}
