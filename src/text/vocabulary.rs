//! The list of tokens in a GGUF file, and the roles that some of them have.

use anyhow::Result;

use crate::format::{FromMetadata, Gguf, quoted};
use crate::support::refuse;

/// One EOS id is not enough: files name only one of the tokens with which their model ends a turn.
const STOP_SPELLINGS: [&str; 13] = [
    "<|im_end|>",
    "<|endoftext|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<|end|>",
    "<end_of_turn>",
    "</s>",
    "<EOT>",
    "<｜end▁of▁sentence｜>",
    "<|fim_pad|>",
    "<|repo_name|>",
    "<|file_sep|>",
];

/// These divide an answer into reasoning, text and tool calls, so they are printed whatever their type.
pub(super) const ANSWER_MARKERS: [&str; 5] = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<|tool_call|>"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    /// What merging yields.
    Normal,
    /// Prints nothing, and its spelling is recognised only in templates and raw prompts. So is the unknown token.
    Control,
    /// Prints its spelling, which is recognised everywhere.
    UserDefined,
    /// Pads the list to the rows of the embedding.
    Unused,
    /// Spelled `<0xXX>`.
    Byte,
}

impl Kind {
    /// Converters give wrong types to markers and to padding, so a spelling that leaves no doubt overrules the file.
    fn corrected(self, spelling: &str) -> Self {
        if !spelling.starts_with(['<', '[']) || !matches!(self, Self::Normal | Self::UserDefined) {
            return self;
        }
        let between = |open: &str, close: &str, allowed: fn(char) -> bool| {
            let inner = spelling.strip_prefix(open).and_then(|rest| rest.strip_suffix(close));
            inner.is_some_and(|inner| !inner.is_empty() && inner.chars().all(allowed))
        };
        let digit = |letter: char| letter.is_ascii_digit();
        if between("[PAD", "]", digit) || between("<dummy", ">", digit) {
            Self::Unused
        } else if between("<|", "|>", |letter| letter.is_ascii_alphanumeric() || letter == '_')
            || spelling != "</s>" && STOP_SPELLINGS.contains(&spelling)
        {
            Self::Control
        } else if ANSWER_MARKERS.contains(&spelling) {
            Self::UserDefined
        } else {
            self
        }
    }
}

pub(super) struct Vocabulary<'a> {
    gguf: &'a Gguf,
    pub spellings: Vec<&'a str>,
    pub kinds: Vec<Kind>,
}

impl<'a> Vocabulary<'a> {
    pub fn read(gguf: &'a Gguf) -> Result<Self> {
        let spellings: Vec<&str> = gguf.require("tokenizer.ggml.tokens")?;
        let mut vocabulary = Self { gguf, spellings, kinds: Vec::new() };
        for number in vocabulary.per_token("tokenizer.ggml.token_type", 1)? {
            vocabulary.kinds.push(match number {
                1 => Kind::Normal,
                2 | 3 => Kind::Control,
                4 => Kind::UserDefined,
                0 | 5 => Kind::Unused,
                6 => Kind::Byte,
                _ => refuse!("{}: tokenizer.ggml.token_type has the unknown type {number}", gguf.path().display()),
            });
        }
        for (spelling, kind) in vocabulary.spellings.iter().zip(&mut vocabulary.kinds) {
            *kind = kind.corrected(spelling);
        }
        // `<s>` and `</s>` are ordinary text in some vocabularies, so only a role makes them control tokens.
        for id in [vocabulary.role("bos")?, vocabulary.role("eos")?].into_iter().flatten() {
            if matches!(vocabulary.spellings[id as usize], "<s>" | "</s>") {
                vocabulary.kinds[id as usize] = Kind::Control;
            }
        }
        Ok(vocabulary)
    }

    /// An array with an item for each token.
    pub fn per_token<T: Clone + FromMetadata<'a>>(&self, key: &str, default: T) -> Result<Vec<T>> {
        let tokens = self.spellings.len();
        let items = self.gguf.get(key)?.unwrap_or_else(|| vec![default; tokens]);
        if items.len() != tokens {
            refuse!("{}: {key} has {} items for {tokens} tokens", self.gguf.path().display(), items.len());
        }
        Ok(items)
    }

    pub fn tokens(&self) -> impl Iterator<Item = (u32, &'a str, Kind)> {
        (0..).zip(&self.spellings).zip(&self.kinds).map(|((id, &spelling), &kind)| (id, spelling, kind))
    }

    /// The token with a role such as `bos`. Some converters write -1 for none, signed or not.
    pub fn role(&self, role: &str) -> Result<Option<u32>> {
        let (key, tokens) = (format!("tokenizer.ggml.{role}_token_id"), self.spellings.len());
        match self.gguf.get::<i64>(&key)? {
            None | Some(-1 | 0xFFFF_FFFF) => Ok(None),
            Some(id) if (0..tokens as i64).contains(&id) => Ok(Some(id as u32)),
            Some(id) => refuse!("{}: {key} is {id}, but there are {tokens} tokens", self.gguf.path().display()),
        }
    }

    /// The tokens that end a generation, besides EOS.
    pub fn other_stops(&self) -> Result<Vec<u32>> {
        // Some vocabularies hold `</s>` as ordinary text.
        let spelled = self.tokens().filter(|(_, spelling, kind)| {
            matches!(kind, Kind::Control | Kind::UserDefined) && STOP_SPELLINGS.contains(spelling)
        });
        Ok(spelled.map(|(id, ..)| id).chain(self.role("eot")?).chain(self.role("eom")?).collect())
    }

    /// A token's spelling, unless it is padding. Some converters give padding another type, so its name counts too.
    fn used(&self, id: usize) -> Option<&'a str> {
        let spelling = *self.spellings.get(id)?;
        let is_padding = [("[PAD", "]"), ("<dummy", ">")].iter().any(|(start, end)| {
            let number = spelling.strip_prefix(start).and_then(|rest| rest.strip_suffix(end));
            number.is_some_and(|number| number.parse::<u32>().is_ok())
        });
        (self.kinds[id] != Kind::Unused && !is_padding).then_some(spelling)
    }

    fn size_without_padding(&self) -> usize {
        (0..self.kinds.len()).rfind(|&id| self.used(id).is_some()).map_or(0, |last| last + 1)
    }
}

/// Says how the two vocabularies differ, naming both values, or `None` if one model can draft for the other.
///
/// The sizes of one family pad their lists to different lengths, and its later members put new tokens in the padding.
/// Neither counts as a difference.
pub fn vocabulary_difference(target: &Gguf, draft: &Gguf) -> Result<Option<String>> {
    let (target, draft) = (Vocabulary::read(target)?, Vocabulary::read(draft)?);
    let (target_size, draft_size) = (target.size_without_padding(), draft.size_without_padding());
    if target_size > draft.kinds.len() || draft_size > target.kinds.len() {
        return Ok(Some(format!("the target has {} tokens and the draft {}", target.kinds.len(), draft.kinds.len())));
    }
    Ok((0..target_size).find_map(|id| match (target.used(id)?, draft.used(id)?) {
        (ours, theirs) if ours == theirs => None,
        (ours, theirs) => {
            Some(format!("token {id} is {} in the target and {} in the draft", quoted(ours), quoted(theirs)))
        }
    }))
}

/// Many short strings in one allocation: a vocabulary has 248,000, and allocating each would slow the launch.
#[derive(Default)]
pub(super) struct Packed {
    buffer: Vec<u8>,
    ends: Vec<usize>,
}

impl Packed {
    /// Adds what `write` appends to the buffer as one item.
    pub fn push_with(&mut self, write: impl FnOnce(&mut Vec<u8>)) {
        write(&mut self.buffer);
        self.ends.push(self.buffer.len());
    }

    pub fn get(&self, index: usize) -> Option<&[u8]> {
        let end = *self.ends.get(index)?;
        Some(&self.buffer[index.checked_sub(1).map_or(0, |previous| self.ends[previous])..end])
    }
}
