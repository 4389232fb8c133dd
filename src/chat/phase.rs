//! Whether a model is still reasoning, for the rules that depend on it: stop strings, and the budget of reasoning.

use super::parser::{Marker, Prose};

const OPENING: &[u8] = b"<think>";

/// The state after some bytes of a model's turn. Each node of a tree has a copy.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Phase {
    /// The model may open its reasoning, and after any white space has written so many bytes of that tag.
    Undecided(usize),
    Reasoning(Prose),
    /// The white space between the reasoning and the answer, which belongs to neither.
    Gap,
    #[default]
    Answer,
}

impl Phase {
    pub fn after(self, byte: u8) -> Self {
        match self {
            Self::Undecided(0) | Self::Gap if byte.is_ascii_whitespace() => self,
            Self::Undecided(matched) if byte == OPENING[matched] => match matched + 1 {
                matched if matched < OPENING.len() => Self::Undecided(matched),
                _ => Self::Reasoning(Prose::default()),
            },
            Self::Reasoning(mut prose) => match prose.read(byte).is_some_and(Marker::ends_reasoning) {
                true => Self::Gap,
                false => Self::Reasoning(prose),
            },
            Self::Undecided(_) | Self::Gap | Self::Answer => Self::Answer,
        }
    }

    pub fn is_reasoning(self) -> bool {
        matches!(self, Self::Reasoning(_))
    }
}
