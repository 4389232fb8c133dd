//! Cuts text into the pieces within which tokens are merged.

use anyhow::Result;
use regex_automata::meta::Regex;

/// Merging takes over 100 bytes of memory for each byte of a piece, so longer runs are cut. No language has such words.
const MAX_PIECE_BYTES: usize = 1 << 18;

// These lack their last alternative, `\s+(?!\S)`, which `SplitRule::words` supplies: engines that can look ahead
// backtrack, and give up on long runs of white space.
const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+";
const QWEN2: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+";
const QWEN35: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+";
const LLAMA3: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+";

/// The pre-tokenizers that `tokenizer.ggml.pre` can name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Family {
    Default,
    Llama3,
    Qwen2,
    Qwen35,
    SmolLm,
}

impl Family {
    pub const NAMES: [(&str, Self); 9] = [
        ("default", Self::Default),
        ("llama-bpe", Self::Llama3),
        ("llama3", Self::Llama3),
        ("llama-v3", Self::Llama3),
        ("falcon3", Self::Llama3),
        ("qwen2", Self::Qwen2),
        ("deepseek-r1-qwen", Self::Qwen2),
        ("qwen35", Self::Qwen35),
        ("smollm", Self::SmolLm),
    ];

    pub fn passes(self) -> Result<Vec<SplitRule>> {
        Ok(match self {
            Self::Default => vec![
                SplitRule::plain(r"[\p{P}$+<=>^~|]+")?,
                SplitRule::words(GPT2)?,
                SplitRule::plain(r"\p{N}+")?,
                SplitRule::plain("[0-9]{3}")?,
            ],
            Self::Llama3 => vec![SplitRule::words(LLAMA3)?],
            Self::Qwen2 => vec![SplitRule::words(QWEN2)?],
            Self::Qwen35 => vec![SplitRule::words(QWEN35)?],
            Self::SmolLm => vec![SplitRule::plain(r"\p{N}")?, SplitRule::words(GPT2)?],
        })
    }
}

pub(super) struct SplitRule(Regex);

impl SplitRule {
    const WHITE_SPACE: usize = 1;

    fn plain(pattern: &str) -> Result<Self> {
        Ok(Self(Regex::new(pattern)?))
    }

    fn words(pattern: &str) -> Result<Self> {
        Ok(Self(Regex::new_many(&[pattern, r"\s+"])?))
    }

    /// The length of the first piece of `text`: a match, or what lies before one.
    fn first_piece(&self, text: &str) -> usize {
        match self.0.find(text) {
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
