//! Finds the spellings of special tokens, and shields those that a user typed.
//!
//! A template may trim or cut a message, so the user's text cannot be found again by position after rendering.
//! Instead a mark is put into each spelling of a control token in it, and dropped again before merging.

use std::borrow::Cow;

use aho_corasick::{AhoCorasick, AhoCorasickKind, Input, Match, MatchKind};
use anyhow::Result;

use super::vocabulary::{Kind, Vocabulary};
use crate::format::Gguf;
use crate::support::refuse;

/// Unicode reserves these for a program's internal use.
pub const MARK: &str = "\u{FDD0}";
/// What a user's own [`MARK`] travels as.
pub const TYPED_MARK: &str = "\u{FDD0}\u{FDD1}";

/// Bounds the memory of the automaton, and the work at each place in a prompt.
const MAX_TOTAL_BYTES: usize = 1 << 20;
const MAX_SPELLING_BYTES: usize = 256;

pub(super) enum Segment<'a> {
    Special(u32),
    /// Never empty.
    Text(Cow<'a, str>),
}

pub(super) struct Specials {
    finder: AhoCorasick,
    /// For each pattern of `finder`.
    tokens: Vec<(u32, Kind)>,
}

impl Specials {
    pub fn new(gguf: &Gguf, vocabulary: &Vocabulary<'_>) -> Result<Self> {
        let (spellings, tokens): (Vec<_>, Vec<_>) = (vocabulary.tokens())
            .filter(|(_, spelling, kind)| matches!(kind, Kind::Control | Kind::UserDefined) && !spelling.is_empty())
            .map(|(id, spelling, kind)| (spelling, (id, kind)))
            .unzip();
        let lengths = || spellings.iter().map(|spelling| spelling.len());
        if lengths().sum::<usize>() > MAX_TOTAL_BYTES || lengths().any(|length| length > MAX_SPELLING_BYTES) {
            refuse!("{}: special tokens may have 256 bytes each, and 1 MiB together", gguf.path().display());
        }
        let mut builder = AhoCorasick::builder();
        builder.match_kind(MatchKind::LeftmostLongest).kind(Some(AhoCorasickKind::ContiguousNFA));
        Ok(Self { finder: builder.build(spellings)?, tokens })
    }

    fn find(&self, text: &str, from: usize) -> Option<Match> {
        self.finder.find(Input::new(text).range(from..))
    }

    /// The special token with exactly this spelling.
    pub fn id(&self, spelling: &str) -> Option<u32> {
        self.find(spelling, 0).filter(|found| found.len() == spelling.len()).map(|found| self.tokens[found.pattern()].0)
    }

    /// Marks every spelling of a control token, also those that overlap.
    ///
    /// The mark follows the first character, so a template that escapes it still cannot restore the spelling.
    /// A spelling of one character has the mark before it.
    pub fn shield(&self, text: &str) -> String {
        let text = text.replace(MARK, TYPED_MARK);
        let (mut shielded, mut copied, mut from) = (String::new(), 0, 0);
        while let Some(found) = self.find(&text, from) {
            from = text.ceil_char_boundary(found.start() + 1);
            if self.tokens[found.pattern()].1 == Kind::Control {
                let at = if from < found.end() { from } else { found.start() };
                shielded.extend([&text[copied..at], MARK]);
                copied = at;
            }
        }
        shielded + &text[copied..]
    }

    /// Templates put names between angle brackets, which must not complete a spelling either.
    pub fn shield_name(&self, name: &str) -> String {
        let bracketed = self.shield(&format!("<{name}>"));
        bracketed
            .strip_prefix('<')
            .and_then(|rest| rest.strip_suffix('>'))
            .map_or_else(|| self.shield(name), str::to_owned)
    }

    /// Cuts at every special token.
    pub fn split_raw<'a>(&self, text: &'a str) -> Vec<Segment<'a>> {
        self.split(text, false, Cow::Borrowed)
    }

    /// Cuts at the special tokens that [`shield`](Self::shield) has not marked, and undoes its changes.
    pub fn split_shielded<'a>(&self, text: &'a str) -> Vec<Segment<'a>> {
        let restore = |text: &str| text.split(TYPED_MARK).map(|part| part.replace(MARK, "")).collect::<Vec<_>>();
        self.split(text, true, |text| restore(text).join(MARK).into())
    }

    fn split<'a>(&self, text: &'a str, shielded: bool, restore: impl Fn(&'a str) -> Cow<'a, str>) -> Vec<Segment<'a>> {
        let plain = |text| Some(restore(text)).filter(|text| !text.is_empty()).map(Segment::Text);
        let (mut segments, mut start, mut from) = (Vec::new(), 0, 0);
        while let Some(found) = self.find(text, from) {
            if shielded && text[..found.start()].ends_with(MARK) && text[found.range()].chars().count() == 1 {
                from = found.start() + 1;
                continue;
            }
            segments.extend(plain(&text[start..found.start()]));
            segments.push(Segment::Special(self.tokens[found.pattern()].0));
            (start, from) = (found.end(), found.end());
        }
        segments.extend(plain(&text[start..]));
        segments
    }
}
