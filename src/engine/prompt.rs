//! A prompt of one text.

/// What the model is asked.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Prompt<'a> {
    /// Text to continue. Spellings of control tokens become those tokens.
    Raw(&'a str),
}
