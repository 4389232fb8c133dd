//! Byte-level BPE.
//!
//! The tables hold ids and not strings, so that those of 248,000 tokens are built in a fraction of a second.

use std::collections::HashMap;
use std::ops::Range;

use anyhow::Result;

use super::merging::merge;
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

/// Appends what a normal token prints.
pub(super) fn print(spelling: &str, out: &mut Vec<u8>) {
    for letter in spelling.chars() {
        match BYTES.get(letter as usize) {
            Some(&Some(byte)) => out.push(byte),
            _ => out.extend(letter.encode_utf8(&mut [0; 4]).bytes()),
        }
    }
}

/// Stands for a byte that has no token. Small vocabularies lack some, and llama.cpp drops them too.
const MISSING: u32 = u32::MAX;

pub(super) struct Bpe {
    pub adds_bos: bool,
    passes: Vec<SplitRule>,
    bytes: [u32; 256],
    /// For a pair of tokens, its rank and the token that it becomes.
    merges: HashMap<(u32, u32), (u32, u32)>,
    /// Tokens by their bytes, in the families that take a piece whole if it is a token. Otherwise empty.
    whole: HashMap<Vec<u8>, u32>,
}

impl Bpe {
    pub fn new(gguf: &Gguf, vocabulary: &Vocabulary<'_>, monitor: &dyn Monitor) -> Result<Self> {
        // Only normal tokens take part, so no text can merge into a control token.
        let normal = || vocabulary.tokens().filter(|token| token.2 == Kind::Normal).map(|(id, word, _)| (word, id));
        let mut ids = HashMap::with_capacity(vocabulary.spellings.len());
        ids.extend(normal());
        let bytes = ALPHABET.map(|letter| ids.get(&*letter.encode_utf8(&mut [0; 4])).copied().unwrap_or(MISSING));
        if bytes[usize::from(b' ')] == MISSING {
            refuse!(
                "{}: tokenizer.ggml.model says gpt2, but the tokens are not byte-level BPE: none is a space",
                gguf.path().display()
            );
        }

        let listed: Vec<&str> = gguf.require("tokenizer.ggml.merges")?;
        let (mut merges, mut joined) = (HashMap::with_capacity(listed.len()), String::new());
        for (rank, (left, right)) in (0..).zip(listed.iter().filter_map(|pair| pair.split_once(' '))) {
            joined.clear();
            joined.extend([left, right]);
            if let (Some(&left), Some(&right), Some(&id)) = (ids.get(left), ids.get(right), ids.get(&*joined)) {
                merges.entry((left, right)).or_insert((rank, id));
            }
        }

        let pre = PreTokenizer::of(gguf, monitor)?;
        let by_bytes = |(word, id)| {
            let mut bytes = Vec::new();
            print(word, &mut bytes);
            (bytes, id)
        };
        let whole = if pre.takes_whole_pieces { normal().map(by_bytes).collect() } else { HashMap::new() };
        Ok(Self { adds_bos: pre.adds_bos, passes: pre.passes()?, bytes, merges, whole })
    }

    /// `known` says where in `tokens` each piece first appeared. Most words of a long text are repeats.
    pub fn encode<'a>(&self, text: &'a str, known: &mut HashMap<&'a str, Range<usize>>, tokens: &mut Vec<u32>) {
        for_each_piece(&self.passes, text, &mut |piece| {
            if let Some(earlier) = known.get(piece) {
                return tokens.extend_from_within(earlier.clone());
            }
            let start = tokens.len();
            if let Some(&id) = self.whole.get(piece.as_bytes()) {
                tokens.push(id);
            } else {
                let bytes = piece.bytes().map(|byte| self.bytes[usize::from(byte)]);
                tokens.extend(
                    merge(bytes, |left, right| self.merges.get(&(left, right)).copied()).filter(|&id| id != MISSING),
                );
            }
            known.insert(piece, start..tokens.len());
        });
    }
}
