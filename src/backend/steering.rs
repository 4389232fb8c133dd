//! Penalties and token masks: what [`Op::Select`](super::Op::Select) does to a row's logits before it picks a token.
//! `kernels/select.cu` follows the same rule.

use bytemuck::{Pod, Zeroable};

/// The logit of a token that a mask forbids. It is finite, so that differences of logits stay numbers.
pub const BANNED: f32 = -1e30;
/// Penalised logits are clamped to this magnitude, which keeps them above [`BANNED`].
pub const LARGEST_PENALISED: f32 = 1e29;

/// Makes tokens that have already occurred less likely. The default changes nothing.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Penalties {
    /// Subtracted once from the logit of each token of the answer so far.
    pub presence: f32,
    /// Subtracted for each time that the token is in the answer so far.
    pub frequency: f32,
    /// Divides a positive logit and multiplies a negative one, before the other two apply.
    pub repeat: f32,
    /// How many of the latest tokens `repeat` looks at, the prompt's included.
    pub repeat_last_n: usize,
}

impl Default for Penalties {
    fn default() -> Self {
        Self { presence: 0.0, frequency: 0.0, repeat: 1.0, repeat_last_n: 64 }
    }
}

impl Penalties {
    /// The number of tokens that the repetition penalty covers, which is zero if it is off.
    pub(crate) fn window(&self) -> usize {
        if self.repeat == 1.0 { 0 } else { self.repeat_last_n.min(i32::MAX as usize) }
    }

    /// What is subtracted from the logit of a token that the answer holds `count` times.
    pub(crate) fn deduction(&self, count: u32) -> f32 {
        if count == 0 { 0.0 } else { count as f32 * self.frequency + self.presence }
    }

    pub(crate) fn apply(&self, logit: f32, count: u32, is_in_window: bool) -> f32 {
        let scaled = match is_in_window {
            true if logit > 0.0 => logit / self.repeat,
            true => logit * self.repeat,
            false => logit,
        };
        (scaled - self.deduction(count)).clamp(-LARGEST_PENALISED, LARGEST_PENALISED)
    }
}

/// What the text, up to and including the root of a tree, holds of one token.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
pub struct Occurrences {
    pub token: u32,
    /// In the answer only.
    pub count: u32,
    /// Rows before this position have the token in the window of the repetition penalty.
    pub window_end: u32,
}

/// The tokens that each row may pick. Rows that have equal masks share one.
#[derive(Clone, Debug, Default)]
pub struct Masks {
    /// One mask after the other, each of as many words as the vocabulary needs. Token t is bit t % 32 of word t / 32.
    pub words: Vec<u32>,
    /// For each row, the word at which its mask begins.
    pub starts: Vec<u32>,
}

impl Masks {
    /// Returns where the mask begins. It must allow at least one token.
    pub fn add(&mut self, mask: &[u32]) -> u32 {
        let known = self.words.chunks_exact(mask.len()).position(|earlier| earlier == mask);
        let start = known.map_or(self.words.len(), |index| index * mask.len());
        if known.is_none() {
            self.words.extend_from_slice(mask);
        }
        start as u32
    }
}

#[derive(Clone, Copy)]
pub struct Steering<'a> {
    pub penalties: Penalties,
    /// One entry for each token that a penalty may apply to, the tree's tokens included. Empty without penalties.
    pub occurrences: &'a [Occurrences],
    /// Called once. A GPU is at work on the pass by then, so the time that this takes is hidden.
    pub masks: Option<&'a (dyn Fn() -> Masks + Sync)>,
}
