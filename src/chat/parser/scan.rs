//! Matching on text of which more may still come, and what the readers of calls share.

use crate::chat::{CallFormat, Tool};

/// No name of a tool or a parameter is longer, so a tag that never closes holds back no more text.
const MAX_NAME_BYTES: usize = 1024;

/// Why text did not match.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Miss {
    /// It ends too early to tell.
    Wait,
    No,
}

/// The text that has arrived and is not yet used.
#[derive(Clone, Copy)]
pub struct Input<'a> {
    pub text: &'a str,
    /// Nothing more will come.
    pub is_last: bool,
    /// Nothing more will come because the model ended its turn.
    pub ended_by_model: bool,
}

impl<'a> Input<'a> {
    pub fn take(&mut self, bytes: usize) -> &'a str {
        let taken;
        (taken, self.text) = self.text.split_at(bytes);
        taken
    }

    /// Takes any white space.
    pub fn space(&mut self) -> &'a str {
        self.take(self.text.len() - self.text.trim_ascii_start().len())
    }

    /// What it means that the text ran out.
    pub fn ran_out(&self) -> Miss {
        if self.is_last { Miss::No } else { Miss::Wait }
    }

    /// Whether the answer ends after white space and at most the beginning of one of `words`.
    pub fn is_cut_within(&self, words: &[&str]) -> bool {
        self.is_last && words.iter().any(|word| word.starts_with(self.text.trim_ascii()))
    }

    /// Whether the model has ended its turn after any white space.
    pub fn is_at_end_of_turn(&self) -> bool {
        self.ended_by_model && self.text.trim_ascii().is_empty()
    }

    /// Takes one of `words`, which must come at once. Nothing is taken on a miss.
    pub fn exactly<'w>(&mut self, words: &[&'w str]) -> Result<&'w str, Miss> {
        if let Some(word) = words.iter().find(|&word| self.text.starts_with(word)) {
            self.take(word.len());
            return Ok(word);
        }
        Err(if words.iter().any(|word| word.starts_with(self.text)) { self.ran_out() } else { Miss::No })
    }

    /// The same, after any white space.
    pub fn word<'w>(&mut self, words: &[&'w str]) -> Result<&'w str, Miss> {
        let mut ahead = *self;
        ahead.space();
        let word = ahead.exactly(words)?;
        *self = ahead;
        Ok(word)
    }

    /// As [`word`](Self::word), where another may come too. It misses only to wait.
    pub fn optional<'w>(&mut self, words: &[&'w str]) -> Result<Option<&'w str>, Miss> {
        decided(self.word(words))
    }

    /// Takes the name of a function or a parameter, and the `>` that closes its tag.
    pub fn name(&mut self) -> Result<&'a str, Miss> {
        let end = self.text.bytes().take(MAX_NAME_BYTES).position(|byte| b"<>\n".contains(&byte));
        let end = end.ok_or(if self.text.len() < MAX_NAME_BYTES { self.ran_out() } else { Miss::No })?;
        let name = self.text[..end].trim_ascii();
        if name.is_empty() || !self.text[end..].starts_with('>') {
            return Err(Miss::No);
        }
        self.take(end + 1);
        Ok(name)
    }
}

/// Turns a certain miss into `None`, so that `?` only waits.
pub fn decided<T>(attempt: Result<T, Miss>) -> Result<Option<T>, Miss> {
    match attempt {
        Err(Miss::No) => Ok(None),
        other => other.map(Some),
    }
}

/// The calls that an answer may make.
#[derive(Default)]
pub struct Offer {
    pub tools: Vec<Tool>,
    /// The request forbids some tools of its prompt.
    pub is_narrowed: bool,
    pub format: CallFormat,
    pub has_grammar: bool,
}

impl Offer {
    pub fn tool(&self, name: &str) -> Option<&Tool> {
        self.tools.iter().find(|tool| tool.name() == name)
    }

    /// A call of an unknown tool is passed on, since agents answer it with an error from which the model learns.
    pub fn admits(&self, name: &str) -> bool {
        !name.is_empty() && (!self.is_narrowed || self.tool(name).is_some())
    }
}

/// What the reader of a call has found.
pub enum Found {
    Name(String),
    Arguments(String),
    /// The arguments are whole.
    End,
}

/// Why the reader of a call stopped.
pub enum Outcome {
    /// It has used the text that it can.
    Waiting,
    Done,
    /// The text is no call after all.
    Broken,
}
