//! A grammar holds for a part of the answer: not for the reasoning, nor for the free text before a call.

use super::Constraint;
use crate::chat::{CallFormat, FUNCTION, Marker, OPENERS, Prose};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// The first token may open reasoning, or begin the grammar.
    Undecided,
    Reasoning(Prose),
    /// Free text, and whether it may yet turn out to open reasoning.
    Text(Prose, bool),
    Grammar,
}

/// Where some text leads.
pub struct Move {
    pub place: Place,
    /// The bytes that the grammar must see, where the text begins a call.
    pub opening: Vec<u8>,
    /// False if it goes on past the end of the reasoning with more than white space, which the grammar would not see.
    pub is_allowed: bool,
}

impl Constraint {
    /// The place after a prompt, and what the grammar must see of it.
    pub(super) fn place_after(&self, prompt: &[u32]) -> (Place, Vec<u8>) {
        if !self.begun.is_empty() {
            return self.place_in_begun_answer();
        }
        // A turn begins with a control token, which prints nothing.
        let turn = prompt.rsplit(|&token| self.vocabulary.text(token).is_empty()).next().unwrap_or_default();
        let turn = Vec::from_iter(turn.iter().flat_map(|&token| self.vocabulary.text(token)).copied());
        let turn = String::from_utf8_lossy(&turn);
        // Reasoning may mention its own tags, so the first that opens it counts, and the last that closes it.
        let closed = turn.rfind("\n</think>").or(turn.trim_end().strip_suffix("</think>").map(str::len));
        let place = match (turn[closed.unwrap_or(0)..].split_once("<think>"), self.waits_for) {
            (Some((_, reasoning)), _) => {
                let mut prose = Prose::default();
                let ends = reasoning.bytes().any(|byte| prose.read(byte).is_some_and(Marker::ends_reasoning));
                if ends { self.start_of_answer() } else { Place::Reasoning(prose) }
            }
            (None, Some(_)) => Place::Text(Prose::default(), true),
            (None, None) if closed.is_none() && self.vocabulary.opening.is_some() => Place::Undecided,
            (None, None) => Place::Grammar,
        };
        (place, Vec::new())
    }

    /// A begun answer may have words before its JSON or its call, which the grammar then follows.
    fn place_in_begun_answer(&self) -> (Place, Vec<u8>) {
        if self.waits_for.is_some() {
            let Move { place, opening, .. } = self.advance(self.start_of_answer(), self.begun.as_bytes());
            return (place, opening);
        }
        let begins_formally = |text: &str, starts: &str| {
            let is_word = |word: &&str| text.starts_with(word) || word.starts_with(text);
            text.starts_with(|first| starts.contains(first)) || OPENERS.iter().any(is_word)
        };
        let begun = self.begun.trim_start();
        let later_lines = begun.match_indices('\n').map(|(end, _)| begun[end..].trim_start());
        let formal = Some(begun)
            .filter(|begun| begins_formally(begun, "{[\"-0123456789"))
            .or_else(|| { later_lines }.find(|line| begins_formally(line, "{[")))
            .or_else(|| Some(&begun[OPENERS.iter().find_map(|opener| begun.find(opener)).or(begun.find('{'))?..]));
        (Place::Grammar, formal.unwrap_or_default().into())
    }

    fn start_of_answer(&self) -> Place {
        self.waits_for.map_or(Place::Grammar, |_| Place::Text(Prose::default(), false))
    }

    /// Follows text from a place in the reasoning or in free text.
    pub(super) fn advance(&self, mut place: Place, text: &[u8]) -> Move {
        let mut is_allowed = true;
        for (index, &byte) in text.iter().enumerate() {
            let (Place::Reasoning(prose) | Place::Text(prose, _)) = &mut place else { break };
            match (prose.read(byte), place) {
                (Some(marker), Place::Reasoning(_)) if marker.ends_reasoning() => {
                    is_allowed = text[index + 1..].iter().all(u8::is_ascii_whitespace);
                    place = self.start_of_answer();
                }
                (Some(Marker::Think), Place::Text(_, true)) => place = Place::Reasoning(Prose::default()),
                (Some(Marker::Call(format)), Place::Text(..)) if Some(format) == self.waits_for => {
                    let head = if format == CallFormat::Xml { FUNCTION.as_bytes() } else { &text[index..=index] };
                    return Move { place: Place::Grammar, opening: [head, &text[index + 1..]].concat(), is_allowed };
                }
                _ => {}
            }
        }
        Move { place, opening: Vec::new(), is_allowed }
    }
}
