//! SentencePiece, as Llama 2 uses it.
//!
//! It joins the best-scored pair, the leftmost among equals. A list of ranked merges cannot say that, and the many
//! equal scores of runs of spaces would come out otherwise, so this does not go through the tokenizers crate.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap, HashSet};

use anyhow::Result;

use super::pieces::bounded;
use super::vocabulary::{Kind, Vocabulary};
use crate::format::Gguf;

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
    rank: usize,
}

pub(super) struct SentencePiece {
    entries: HashMap<String, Entry>,
    /// The characters that are neighbours in some token. Between any others the text can be cut without effect.
    neighbours: HashSet<(char, char)>,
    bytes: [u32; 256],
    space_prefix: bool,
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
                let rank = best_first.partition_point(|&other| other > score);
                entries.insert(spelling.to_owned(), Entry { id, rank });
                neighbours.extend(spelling.chars().zip(spelling.chars().skip(1)));
            }
            if let Some(byte) = byte_of(spelling) {
                bytes[usize::from(byte)] = id;
            }
        }
        let space_prefix = gguf.get("tokenizer.ggml.add_space_prefix")?.unwrap_or(true);
        Ok(Self { entries, neighbours, bytes, space_prefix })
    }

    /// `text` begins the prompt or follows a special token.
    pub fn encode(&self, text: &str, tokens: &mut Vec<u32>) {
        let text = [if self.space_prefix { " " } else { "" }, text].concat().replace(' ', SPACE);
        let pairs = text.chars().zip(text.char_indices().skip(1));
        let cuts = pairs.filter(|&(left, (_, right))| !self.neighbours.contains(&(left, right))).map(|(_, (at, _))| at);
        let mut start = 0;
        for end in cuts.chain([text.len()]) {
            bounded(&text[start..end]).for_each(|piece| self.encode_piece(piece, tokens));
            start = end;
        }
    }

    fn encode_piece(&self, piece: &str, tokens: &mut Vec<u32>) {
        let starts = self.merge(piece);
        let mut start = 0;
        for end in (1..=piece.len()).filter(|&at| starts[at]) {
            match self.entries.get(&piece[start..end]) {
                Some(entry) => tokens.push(entry.id),
                None => tokens.extend(piece[start..end].bytes().map(|byte| self.bytes[usize::from(byte)])),
            }
            start = end;
        }
    }

    /// For each byte of the piece, and for its end, whether a symbol starts there.
    fn merge(&self, piece: &str) -> Vec<bool> {
        let mut starts: Vec<bool> = (0..=piece.len()).map(|at| piece.is_char_boundary(at)).collect();
        // The pair of symbols that meet at `joint`, if they make a token.
        let pair_at = |starts: &[bool], joint: usize| {
            let (start, end) = ((0..joint).rfind(|&at| starts[at])?, (joint + 1..starts.len()).find(|&at| starts[at])?);
            Some(Reverse((self.entries.get(&piece[start..end])?.rank, start, joint, end)))
        };
        let mut pairs: BinaryHeap<_> = piece.char_indices().filter_map(|(joint, _)| pair_at(&starts, joint)).collect();
        while let Some(Reverse((_, start, joint, end))) = pairs.pop() {
            // Starts are only ever removed, so the pair still stands if its three do.
            if starts[start] && starts[joint] && starts[end] {
                starts[joint] = false;
                pairs.extend([start, end].into_iter().filter_map(|joint| pair_at(&starts, joint)));
            }
        }
        starts
    }
}
