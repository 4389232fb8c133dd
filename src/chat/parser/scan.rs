//! Matching on text of which more may still come.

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
}

impl<'a> Input<'a> {
    pub fn take(&mut self, bytes: usize) -> &'a str {
        let taken;
        (taken, self.text) = self.text.split_at(bytes);
        taken
    }

    /// What it means that the text ran out.
    pub fn ran_out(&self) -> Miss {
        if self.is_last { Miss::No } else { Miss::Wait }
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
        let mut ahead = Self { text: self.text.trim_start(), ..*self };
        let word = ahead.exactly(words)?;
        *self = ahead;
        Ok(word)
    }

    /// Takes the name of a function or a parameter, and the `>` that closes its tag.
    pub fn name(&mut self) -> Result<&'a str, Miss> {
        let end = self.text.find(['>', '<', '\n']).ok_or(self.ran_out())?;
        let name = self.text[..end].trim();
        if name.is_empty() || !self.text[end..].starts_with('>') {
            return Err(Miss::No);
        }
        self.take(end + 1);
        Ok(name)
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
