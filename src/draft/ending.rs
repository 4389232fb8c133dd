//! Where an answer ends. What the target would say after that is never used, so a node there only costs time.

/// A request's end-of-generation tokens and what is left of its `max_tokens`. Stop strings are not among them.
#[derive(Clone, Copy)]
pub struct Ending<'a> {
    pub stop_tokens: &'a [u32],
    /// The most tokens that the answer may still gain.
    pub tokens_left: usize,
}

impl Ending<'_> {
    pub const NEVER: Self = Self { stop_tokens: &[], tokens_left: usize::MAX };

    /// Whether the answer goes on after a guess at this depth. The last token needs no node, as its parent yields it.
    pub fn continues_after(&self, token: u32, depth: usize) -> bool {
        depth < self.tokens_left && !self.stop_tokens.contains(&token)
    }
}
