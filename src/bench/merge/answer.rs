//! What a report keeps of one row, and what happens when another row comes for the same place.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::rc::Rc;

use crate::bench::grade::{END_OF_REASONING, Grader, START_OF_REASONING};
use crate::bench::row::{Mode, Row};
use crate::decode::AcceptedBy;

pub struct Answer {
    file: Rc<str>,
    pub mode: Mode,
    pub sample: u32,
    /// A server's tokens are not known, so its answers have none.
    tokens: Box<[u32]>,
    text_digest: u64,
    pub generated: u32,
    /// The tokens that `decode_ms` paid for: all but the first, which comes from the prefill.
    pub decoded: u32,
    /// The prompt's tokens that `prefill_ms` paid for, if the row says.
    pub prefilled: Option<u32>,
    pub step_tokens: Box<[u16]>,
    pub drafted: usize,
    pub accepted_by: AcceptedBy,
    pub prefill_ms: f64,
    pub decode_ms: f64,
    pub wall_ms: f64,
    phase_names: Rc<[String]>,
    phases_ms: Box<[f64]>,
    pub correct: Option<bool>,
    pub grader_version: u32,
    pub is_code: bool,
    pub is_cut_off: bool,
    /// Whether it was `max_tokens` that ended it.
    met_limit: bool,
    max_tokens: usize,
    pub error: Option<Box<str>>,
    /// How another row for the same place disagrees with this one.
    pub conflict: Option<Box<str>>,
}

impl Answer {
    pub(super) fn new(file: &Rc<str>, phase_names: &Rc<[String]>, row: Row) -> Self {
        let (is_cut_off, stats) = (row.is_cut_off(), row.stats);
        let decoded = match row.mode {
            Mode::Remote => stats.tokens_per_second.map_or(0, |_| stats.generated.saturating_sub(1) as u32),
            _ => stats.step_tokens.iter().copied().map(u32::from).fold(0, u32::saturating_add),
        };
        Self {
            file: Rc::clone(file),
            mode: row.mode,
            sample: row.sample,
            tokens: row.tokens.into(),
            text_digest: digest(&row.text),
            generated: stats.generated as u32,
            decoded,
            prefilled: row.prompt_length.map(|length| length.saturating_sub(stats.cached_tokens) as u32),
            drafted: stats.drafted,
            accepted_by: stats.accepted_by,
            prefill_ms: stats.prefill_ms,
            decode_ms: stats.decode_ms,
            wall_ms: row.wall_ms.unwrap_or(stats.prefill_ms + stats.decode_ms),
            phase_names: Rc::clone(phase_names),
            phases_ms: stats.phases_ms.values().map(|time| time.as_f64().unwrap_or(0.0)).collect(),
            step_tokens: stats.step_tokens.into(),
            correct: row.correct,
            grader_version: row.grader_version.unwrap_or_default(),
            is_code: row.grader == Some(Grader::Code),
            is_cut_off,
            met_limit: row.finish_reason == "length",
            max_tokens: row.settings.max_tokens(),
            error: row.error.map(Into::into),
            conflict: None,
        }
    }

    pub fn is_good(&self) -> bool {
        self.error.is_none()
    }

    /// Whether it would have gone on under a limit of `max_tokens`.
    pub fn is_short_of(&self, max_tokens: usize) -> bool {
        self.met_limit && self.max_tokens < max_tokens
    }

    pub fn phases_ms(&self) -> impl Iterator<Item = (&String, f64)> {
        self.phase_names.iter().zip(self.phases_ms.iter().copied())
    }

    /// The number, from one, of the first token in which two answers differ. One that a lower limit cut off need only
    /// be the other's start.
    pub fn first_difference(&self, other: &Self) -> Option<usize> {
        let shared = self.tokens.iter().zip(&other.tokens).take_while(|(left, right)| left == right).count();
        let is_start = |own: &Self, other: &Self| own.is_short_of(other.max_tokens) && shared == own.tokens.len();
        (self.tokens != other.tokens && !is_start(self, other) && !is_start(other, self)).then_some(shared + 1)
    }

    /// Compares the tokens, or the texts if a server gave either.
    pub fn has_output_of(&self, other: &Self) -> bool {
        match [self.mode, other.mode].contains(&Mode::Remote) {
            true => self.text_digest == other.text_digest,
            false => self.tokens == other.tokens,
        }
    }

    /// Takes in another row for the same place, and says whether that was a duplicate. The order of files is free: a
    /// row under a higher limit replaces one that was cut off, and otherwise a good row replaces one that failed.
    pub(super) fn absorb(&mut self, mut other: Self) -> bool {
        if self.is_short_of(other.max_tokens) || !self.is_good() && !other.is_short_of(self.max_tokens) {
            std::mem::swap(self, &mut other);
        }
        self.conflict = self.conflict.take().or(other.conflict.take());
        if !self.is_good() || !other.is_good() {
            return false;
        }
        let is_duplicate = !other.is_short_of(self.max_tokens);
        let rank = |answer: &Self| answer.correct.map(|_| answer.grader_version);
        let disagreement = match self.first_difference(&other) {
            Some(token) => format!("differ at token {token}"),
            None if !is_duplicate => return false,
            None if !self.has_output_of(&other) => "differ in their text".into(),
            None if rank(self) == rank(&other) && self.correct != other.correct => {
                "grade the same answer differently".into()
            }
            None => {
                if rank(&other) > rank(self) {
                    (self.correct, self.grader_version) = (other.correct, other.grader_version);
                }
                return true;
            }
        };
        let (ours, theirs) = (&self.file, &other.file);
        let rows = if ours == theirs { format!("two rows of {ours}") } else { format!("{ours} and {theirs}") };
        self.conflict.get_or_insert(format!("{rows} {disagreement}").into());
        is_duplicate
    }
}

/// Servers take out the tags of the reasoning and trim what lies between, so neither counts.
fn digest(text: &str) -> u64 {
    let mut hasher = DefaultHasher::new();
    let parts = text.split(START_OF_REASONING).flat_map(|part| part.split(END_OF_REASONING));
    parts.map(str::trim).filter(|part| !part.is_empty()).for_each(|part| part.hash(&mut hasher));
    hasher.finish()
}
