//! A grammar holds for the answer, and not for the reasoning before it.

const OPENING: &[u8] = b"<think>";
pub const CLOSING: &[u8] = b"</think>";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// The first token may open reasoning, or begin the answer.
    Undecided,
    /// The text ends with so many bytes of the closing tag. The tag is found as text, since a model may spell it out.
    Reasoning(usize),
    Answer,
}

impl Phase {
    /// `turn` is what the prompt already holds of the model's own turn.
    pub fn after_prompt(turn: &[u8], can_open: bool) -> Self {
        let last = |tag: &[u8]| turn.windows(tag.len()).rposition(|window| window == tag);
        match (last(OPENING), last(CLOSING)) {
            (None, None) if can_open => Self::Undecided,
            (opened, closed) if opened > closed => Self::Reasoning(0),
            _ => Self::Answer,
        }
    }

    pub fn opens(text: &[u8]) -> bool {
        text == OPENING
    }

    /// Where a token's text leads from `Reasoning(matched)`. `None` if it goes on past the tag with more than white
    /// space, which the grammar would not get to see.
    pub fn after_reasoning(mut matched: usize, text: &[u8]) -> Option<Self> {
        for (index, &byte) in text.iter().enumerate() {
            // No later byte of the tag equals its first, so a match never has to fall back part of the way.
            matched = if byte == CLOSING[matched] { matched + 1 } else { usize::from(byte == CLOSING[0]) };
            if matched == CLOSING.len() {
                return text[index + 1..].iter().all(u8::is_ascii_whitespace).then_some(Self::Answer);
            }
        }
        Some(Self::Reasoning(matched))
    }
}
