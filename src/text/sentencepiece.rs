//! SentencePiece, as Llama 2 uses it: the pair whose joined text has the best score is merged first.

use std::collections::{HashMap, HashSet};

use anyhow::Result;

use super::merging::merge;
use super::pieces::bounded;
use super::vocabulary::{Kind, Vocabulary};
use crate::format::Gguf;
use crate::support::refuse;

const SPACE: &str = "\u{2581}";

/// Appends what a normal token prints.
pub(super) fn print(spelling: &str, out: &mut Vec<u8>) {
    out.extend(spelling.replace(SPACE, " ").bytes());
}

/// The byte that `<0xXX>` stands for.
pub(super) fn byte_of(spelling: &str) -> Option<u8> {
    u8::from_str_radix(spelling.strip_prefix("<0x")?.strip_suffix('>')?, 16).ok()
}

#[derive(Clone, Copy)]
struct Entry {
    id: u32,
    /// Lower for a higher score, and equal for an equal one.
    rank: u32,
}

pub(super) struct SentencePiece {
    entries: HashMap<String, Entry>,
    /// The characters that are neighbours in some token. Between any others the text can be cut without effect.
    neighbours: HashSet<(char, char)>,
    bytes: [u32; 256],
    pub space_prefix: bool,
}

impl SentencePiece {
    pub fn new(gguf: &Gguf, vocabulary: &Vocabulary<'_>) -> Result<Self> {
        let scores = vocabulary.per_token("tokenizer.ggml.scores", 0.0_f32)?;
        let mut best_first = scores.clone();
        best_first.sort_by(|left, right| right.total_cmp(left));

        let (mut entries, mut neighbours) = (HashMap::new(), HashSet::new());
        let mut bytes = [vocabulary.role("unknown")?.unwrap_or(0); 256];
        for ((id, spelling, kind), score) in vocabulary.tokens().zip(scores) {
            if kind == Kind::Normal {
                let rank = best_first.partition_point(|&other| other > score) as u32;
                entries.insert(spelling.to_owned(), Entry { id, rank });
                neighbours.extend(spelling.chars().zip(spelling.chars().skip(1)));
            }
            if let Some(byte) = byte_of(spelling) {
                bytes[usize::from(byte)] = id;
            }
        }
        if !entries.keys().any(|spelling| spelling.contains(SPACE)) {
            refuse!(
                "{}: tokenizer.ggml.model says llama, but the tokens are not SentencePiece's: none holds its space",
                gguf.path().display()
            );
        }
        let space_prefix = gguf.get("tokenizer.ggml.add_space_prefix")?.unwrap_or(true);
        Ok(Self { entries, neighbours, bytes, space_prefix })
    }

    /// A prompt gets the space prefix at its start and after each special token. Text that continues another does not.
    pub fn encode(&self, text: &str, continues: bool, tokens: &mut Vec<u32>) {
        let text = [if self.space_prefix && !continues { " " } else { "" }, text].concat().replace(' ', SPACE);
        let pairs = text.chars().zip(text.char_indices().skip(1));
        let cuts = pairs.filter(|&(left, (_, right))| !self.neighbours.contains(&(left, right))).map(|(_, (at, _))| at);
        let mut start = 0;
        for end in cuts.chain([text.len()]) {
            bounded(&text[start..end]).for_each(|piece| self.encode_piece(piece, tokens));
            start = end;
        }
    }

    fn encode_piece(&self, piece: &str, tokens: &mut Vec<u32>) {
        let letters = piece.char_indices().map(|(start, letter)| (start, start + letter.len_utf8()));
        let join = |(start, _), (_, end)| Some((self.entries.get(&piece[start..end])?.rank, (start, end)));
        for (start, end) in merge(letters, join) {
            match self.entries.get(&piece[start..end]) {
                Some(entry) => tokens.push(entry.id),
                None => tokens.extend(piece[start..end].bytes().map(|byte| self.bytes[usize::from(byte)])),
            }
        }
    }
}
