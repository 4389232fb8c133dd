//! A candidate's place among its siblings, which its odds depend on.

/// Where a candidate stands among its siblings.
#[derive(Clone, Copy)]
pub struct SiblingRank {
    /// One for the root's children.
    pub depth: usize,
    pub rank: usize,
    /// The probability of the candidates before it: as the draft has it, and as it was judged.
    pub claimed: f32,
    pub judged: f32,
}

impl SiblingRank {
    pub fn first(depth: usize) -> Self {
        Self { depth, rank: 0, claimed: 0.0, judged: 0.0 }
    }

    /// The rank of the next sibling, given this one's log-probabilities.
    pub fn next(self, claimed: f32, judged: f32) -> Self {
        Self { rank: self.rank + 1, claimed: self.claimed + claimed.exp(), judged: self.judged + judged.exp(), ..self }
    }
}
