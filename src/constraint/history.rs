//! What the penalties need to know of the text so far.

use anyhow::Result;

use crate::backend::{Occurrences, Penalties};
use crate::support::refuse;

const LARGEST_DEDUCTION: f32 = 100.0;
const REPEAT_RANGE: std::ops::RangeInclusive<f32> = 0.01..=100.0;

pub fn check_penalties(penalties: &Penalties) -> Result<()> {
    for (name, value) in [("presence", penalties.presence), ("frequency", penalties.frequency)] {
        if !(-LARGEST_DEDUCTION..=LARGEST_DEDUCTION).contains(&value) {
            refuse!("a {name} penalty of {value} is out of range: it must be -100 to 100, and 0 turns it off");
        }
    }
    if !REPEAT_RANGE.contains(&penalties.repeat) {
        let value = penalties.repeat;
        refuse!("a repeat penalty of {value} is out of range: it must be 0.01 to 100, and 1 turns it off");
    }
    Ok(())
}

/// One entry for each distinct token, so that a step uploads a few kilobytes however large the vocabulary is.
pub struct History {
    pub penalties: Penalties,
    entries: Vec<Occurrences>,
    /// By token: one more than the index of its entry, or zero.
    slots: Vec<u32>,
    /// How many entries belong to the text. Those after them only stand for the latest tree's guesses.
    settled: usize,
    length: usize,
}

impl History {
    pub fn new(penalties: Penalties, prompt: &[u32]) -> Self {
        let length = prompt.len().saturating_sub(penalties.window());
        let mut history = Self { penalties, entries: Vec::new(), slots: Vec::new(), settled: 0, length };
        prompt[length..].iter().for_each(|&token| history.record(token, 0));
        history
    }

    /// Adds a token of the answer.
    pub fn push(&mut self, token: u32) {
        self.forget_guesses();
        self.record(token, 1);
    }

    /// How often the answer holds a token.
    pub fn count(&self, token: u32) -> u32 {
        let index = self.slots.get(token as usize).and_then(|slot| slot.checked_sub(1));
        index.map_or(0, |index| self.entries[index as usize].count)
    }

    /// The entries of the text, and empty ones for the guesses that it does not hold.
    pub fn with_guesses(&mut self, guesses: &[u32]) -> &[Occurrences] {
        self.forget_guesses();
        for &token in guesses {
            self.entry(token);
        }
        &self.entries
    }

    fn forget_guesses(&mut self) {
        self.entries.drain(self.settled..).for_each(|entry| self.slots[entry.token as usize] = 0);
    }

    fn record(&mut self, token: u32, count: u32) {
        let window_end = (self.length + self.penalties.window()).try_into().unwrap_or(u32::MAX);
        let entry = self.entry(token);
        (entry.count, entry.window_end) = (entry.count + count, window_end);
        (self.settled, self.length) = (self.entries.len(), self.length + 1);
    }

    fn entry(&mut self, token: u32) -> &mut Occurrences {
        self.slots.resize(self.slots.len().max(token as usize + 1), 0);
        let slot = &mut self.slots[token as usize];
        if *slot == 0 {
            self.entries.push(Occurrences { token, ..Occurrences::default() });
            *slot = self.entries.len() as u32;
        }
        &mut self.entries[*slot as usize - 1]
    }
}
