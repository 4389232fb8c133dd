//! Cuts text into the pieces within which tokens are merged.

use anyhow::Result;
use regex_automata::meta::Regex;
use regex_automata::{Anchored, Input};

use crate::format::{Gguf, quoted};
use crate::support::{Monitor, refuse};

/// Merging takes some 60 bytes of memory for each byte of a piece, so longer runs are cut. No language has such words.
const MAX_PIECE_BYTES: usize = 1 << 18;

#[derive(Clone, Copy)]
enum Pattern {
    Plain(&'static str),
    /// Alternatives for words, which are followed by `\s+(?!\S)|\s+`. [`SplitRule`] supplies those two itself, because
    /// regex engines that can look ahead backtrack, and give up on long runs of white space.
    Words(&'static [&'static str]),
}
use Pattern::{Plain, Words};

const CONTRACTION: &str = "'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])";
const WORD: &str = r"[^\r\n\p{L}\p{N}]?\p{L}+";
const DIGIT: &str = r"\p{N}";
const DIGITS: &str = r"\p{N}{1,3}";
const SIGNS: &str = r" ?[^\s\p{L}\p{N}]+[\r\n]*";
const SIGNS_AND_SLASHES: &str = r" ?[^\s\p{L}\p{N}]+[\r\n/]*";
const LINE_ENDS: &str = r"\s*[\r\n]+";
// These cut `camelCase` before its capital. As in llama.cpp, only ASCII letters have a case.
const LOWER_WORD: &str = r"[^\r\n\p{L}\p{N}]?[\p{L}--a-z]*[\p{L}--A-Z]+";
const UPPER_WORD: &str = r"[^\r\n\p{L}\p{N}]?[\p{L}--a-z]+[\p{L}--A-Z]*";

const GPT2: Pattern = Words(&["'(?:[stmd]|[rv]e|ll)", r" ?\p{L}+", r" ?\p{N}+", r" ?[^\s\p{L}\p{N}]+"]);
const LLAMA3: Pattern = Words(&[CONTRACTION, WORD, DIGITS, SIGNS, LINE_ENDS]);
const QWEN35_WORD: &str = r"[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+";
const QWEN35_SIGNS: &str = r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*";
const UP_TO_PUNCTUATION: Pattern = Plain(r" ?[^()|\s.,!?…。，、।۔،]+");

/// What `tokenizer.ggml.pre` can name.
pub(super) struct PreTokenizer {
    names: &'static [&'static str],
    patterns: &'static [Pattern],
    /// A piece that is a token is not merged.
    pub takes_whole_pieces: bool,
    /// Unless the file says otherwise.
    pub adds_bos: bool,
}

const fn named(names: &'static [&'static str], patterns: &'static [Pattern]) -> PreTokenizer {
    PreTokenizer { names, patterns, takes_whole_pieces: false, adds_bos: false }
}

const fn like_llama3(names: &'static [&'static str], patterns: &'static [Pattern]) -> PreTokenizer {
    PreTokenizer { names, patterns, takes_whole_pieces: true, adds_bos: true }
}

static KNOWN: [PreTokenizer; 13] = [
    named(&["default"], &[Plain(r"[\p{P}$+<=>^~|]+"), GPT2, Plain(r"\p{N}+"), Plain("[0-9]{3}")]),
    named(
        &["qwen2", "deepseek-r1-qwen", "stablelm2", "megrez"],
        &[Words(&[CONTRACTION, WORD, DIGIT, SIGNS, LINE_ENDS])],
    ),
    named(&["qwen35"], &[Words(&[CONTRACTION, QWEN35_WORD, DIGIT, QWEN35_SIGNS, LINE_ENDS])]),
    like_llama3(&["llama-bpe", "llama3", "llama-v3", "falcon3", "pixtral", "midm-2.0"], &[LLAMA3]),
    named(&["smaug-bpe", "dbrx"], &[LLAMA3]),
    like_llama3(&["tekken"], &[Words(&[LOWER_WORD, UPPER_WORD, DIGIT, SIGNS_AND_SLASHES, LINE_ENDS])]),
    named(&["gpt-2", "phi-2", "mpt", "olmo", "mellum", "trillion", "gigachat", "a.x-4.0"], &[GPT2]),
    named(&["smollm", "refact", "starcoder", "command-r", "exaone", "minerva-7b"], &[Plain(DIGIT), GPT2]),
    named(&["falcon"], &[Plain(r"[\p{P}$+<=>^~|`]+"), GPT2, Plain("[0-9]{3}")]),
    named(
        &["deepseek-coder"],
        &[
            Plain(r"[\r\n]"),
            Plain(r"\s?\p{L}+"),
            Plain(r"\s?\p{P}+"),
            Plain(r"[\u0800-\u9FA5\uAC00-\uD7FF--\s]+"),
            Plain(DIGIT),
        ],
    ),
    named(&["seed-coder"], &[Words(&[CONTRACTION, WORD, DIGIT, r" ?[^\s\p{L}\p{N}]+", LINE_ENDS])]),
    named(&["poro-chat"], &[UP_TO_PUNCTUATION]),
    named(&["viking"], &[UP_TO_PUNCTUATION, Plain(DIGIT)]),
];

impl PreTokenizer {
    pub fn of(gguf: &Gguf, monitor: &dyn Monitor) -> Result<&'static Self> {
        let path = gguf.path().display();
        let name = gguf.get::<&str>("tokenizer.ggml.pre")?.filter(|name| !name.is_empty()).unwrap_or_else(|| {
            monitor
                .notice(&format!("{path} names no pre-tokenizer; the default one may cut text unlike the model's own"));
            "default"
        });
        let Some(found) = KNOWN.iter().find(|known| known.names.contains(&name)) else {
            let known = Vec::from_iter(Self::names()).join(", ");
            refuse!("{path}: the pre-tokenizer {} is not supported; these are: {known}", quoted(name))
        };
        Ok(found)
    }

    pub fn names() -> impl Iterator<Item = &'static str> {
        KNOWN.iter().flat_map(|known| known.names).copied()
    }

    pub fn passes(&self) -> Result<Vec<SplitRule>> {
        let compile = |pattern: &Pattern| match pattern {
            Plain(pattern) => Ok(SplitRule(Regex::new(pattern)?)),
            Words(alternatives) => Ok(SplitRule(Regex::new_many(&[&alternatives.join("|"), r"\s+"])?)),
        };
        self.patterns.iter().map(compile).collect()
    }
}

pub(super) struct SplitRule(Regex);

impl SplitRule {
    const WHITE_SPACE: usize = 1;

    /// The length of the first piece of `text`: a match, or what lies before one.
    fn first_piece(&self, text: &str) -> usize {
        // An anchored search needs no second scan for the match's start, and nearly always succeeds.
        match self.0.search(&Input::new(text).anchored(Anchored::Yes)).or_else(|| self.0.find(text)) {
            None => text.len(),
            Some(found) if found.start() > 0 => found.start(),
            // White space leaves its last character to the word that follows.
            Some(found) if found.pattern().as_usize() == Self::WHITE_SPACE && found.end() < text.len() => {
                Some(text.floor_char_boundary(found.end() - 1)).filter(|&end| end > 0).unwrap_or(found.end())
            }
            Some(found) => found.end(),
        }
    }
}

/// Each pass cuts the pieces that the one before has left.
pub(super) fn for_each_piece<'a>(passes: &[SplitRule], mut text: &'a str, each: &mut dyn FnMut(&'a str)) {
    let Some((pass, later)) = passes.split_first() else { return bounded(text).for_each(each) };
    while !text.is_empty() {
        let (piece, rest) = text.split_at(pass.first_piece(text));
        for_each_piece(later, piece, each);
        text = rest;
    }
}

/// The piece itself, unless it is too long to merge.
pub(super) fn bounded(mut piece: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        let (first, rest) = piece.split_at(piece.floor_char_boundary(MAX_PIECE_BYTES));
        piece = rest;
        (!first.is_empty()).then_some(first)
    })
}
