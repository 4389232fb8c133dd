//! A prompt of one text.

/// What the model is asked.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Prompt<'a> {
    /// Text to continue. Spellings of control tokens become those tokens.
    Raw(&'a str),
    /// One message, in the model's chat template. Spellings of control tokens stay text.
    Chat { user: &'a str, system: Option<&'a str>, think: bool },
}
