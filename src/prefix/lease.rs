//! What one request holds of the pool, and where its prompt should leave checkpoints.

use sha2::{Digest as _, Sha256};

use super::store::Digest;
use crate::backend::{PAGE_TOKENS, Place};

/// A prompt ends with the opening of the model's turn, which a template may spell differently in the next prompt.
/// So the last checkpoint keeps so many tokens clear of the end.
const OPENING_TOKENS: usize = 16;
/// The fewest and most blocks between the checkpoints that a long prompt leaves on its way. Closer ones would slow its
/// prefill, and take more of the host's memory than its keys and values do.
const INTERVALS: (usize, usize) = (16, 64);

/// The default lease holds nothing, and its place is that of a text which has the devices to itself.
#[derive(Default)]
pub struct Lease {
    pub(super) slot: Option<usize>,
    pub(super) pages: Vec<u32>,
    /// The bytes of the pages, while they are swapped out. The request keeps its slot meanwhile.
    pub(super) swapped: Option<Vec<Vec<u8>>>,
    /// The names of the prompt's blocks, if the cache is on.
    pub(super) path: Vec<Digest>,
    /// The name that a long prompt's first block would have in a short one.
    pub(super) short_start: Option<Digest>,
    /// The most blocks that the prompt can resume after.
    pub(super) last: usize,
    pub(super) may_resume: bool,
    /// After how many blocks a later prompt is known to need a checkpoint, and the blocks between those that are only a guess.
    pub(super) wanted: Vec<usize>,
    pub(super) interval: Option<usize>,
    /// The store's time at the request's admission.
    pub(super) admitted: u64,
    /// The blocks that this request has moved to the host, less the spare memory that it has ordered.
    pub(super) displaced: usize,
}

impl Lease {
    /// `marks` are lengths worth a checkpoint. Models of attention alone have no state, and can resume after any block.
    pub(super) fn cached(prompt: &[u32], is_short: bool, marks: &[usize], may_resume: bool, has_state: bool) -> Self {
        let (path, short_start) = (names(prompt, is_short).collect(), names(prompt, true).next().filter(|_| !is_short));
        let last = prompt.len().saturating_sub(if has_state { OPENING_TOKENS } else { 1 }) / PAGE_TOKENS;
        let marks = marks.iter().map(|mark| last.min(mark / PAGE_TOKENS));
        let wanted = marks.chain([last]).filter(|_| has_state).collect();
        let interval = has_state.then(|| 1 << (last / 4).clamp(INTERVALS.0, INTERVALS.1).ilog2());
        Self { path, short_start, last, may_resume, wanted, interval, ..Self::default() }
    }

    pub fn place(&self) -> Place<'_> {
        Place { slot: self.slot.unwrap_or(0), pages: &self.pages }
    }

    pub fn is_admitted(&self) -> bool {
        self.slot.is_some()
    }

    /// Whether the request has its slot and its pages, and so can run.
    pub fn is_resident(&self) -> bool {
        self.is_admitted() && self.swapped.is_none()
    }

    /// Whether later prompts may resume from this one.
    pub fn is_cached(&self) -> bool {
        !self.path.is_empty()
    }

    /// The tokens that this prompt could take from the cache, once another has been read.
    pub fn shared_with(&self, other: &Self) -> usize {
        let own = &self.path[..if self.may_resume { self.last } else { 0 }];
        own.iter().zip(&other.path).take_while(|(own, other)| own == other).count() * PAGE_TOKENS
    }

    /// Asks for a checkpoint after so many tokens, where another prompt parts from this one.
    pub fn want_checkpoint(&mut self, position: usize) {
        if self.interval.is_some() && !self.wanted.contains(&(position / PAGE_TOKENS)) {
            self.wanted.push(position / PAGE_TOKENS);
        }
    }

    /// Where a pass that starts at `position` must end at the latest.
    pub fn next_checkpoint(&self, position: usize) -> usize {
        let read = position / PAGE_TOKENS;
        let wanted = self.wanted.iter().copied().filter(|&blocks| blocks > read).min();
        // A guess just beside a checkpoint that is wanted would add nothing.
        let is_far = |&blocks: &usize| blocks < self.last && self.wanted.iter().all(|own| own.abs_diff(blocks) > 1);
        let guessed = self.interval.map(|interval| (read + 1).next_multiple_of(interval)).filter(is_far);
        wanted.into_iter().chain(guessed).min().map_or(usize::MAX, |blocks| blocks * PAGE_TOKENS)
    }
}

/// The name of each block of a prompt. Short and long prompts round differently, so they share none.
fn names(prompt: &[u32], is_short: bool) -> impl Iterator<Item = Digest> {
    prompt.chunks_exact(PAGE_TOKENS).scan([u8::from(is_short); _], |digest: &mut Digest, tokens| {
        *digest = Sha256::new_with_prefix(*digest).chain_update(bytemuck::cast_slice(tokens)).finalize().into();
        Some(*digest)
    })
}
