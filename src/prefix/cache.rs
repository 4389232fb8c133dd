//! One request's way through the cache: where it resumes, what it displaces, and what it leaves behind.

use std::ops::Range;

use anyhow::Result;
use sha2::{Digest as _, Sha256};

use super::miss::Miss;
use super::spares::Spares;
use super::store::{Checkpoint, Digest, Store};
use crate::backend::{MAX_RUN_BLOCKS, PREFILL_GRID, Part};
use crate::model::{Devices, Holder};

/// A prompt ends with the opening of the model's turn, which a template may spell differently in the next prompt.
/// So the last checkpoint keeps so many tokens clear of the end.
const OPENING_TOKENS: usize = 16;

pub struct PrefixCache {
    holders: Vec<Holder>,
    block_bytes: usize,
    /// Zero for models of attention alone, which can resume after any block.
    state_bytes: usize,
    store: Store,
    /// The whole blocks of the current prompt.
    path: Vec<Digest>,
    /// After how many of those it wants checkpoints.
    wanted: Vec<usize>,
    /// The places before this index hold no other text's block.
    vacated: usize,
    /// They use what the store leaves of its limit. `None` if their thread could not start.
    spares: Option<Spares>,
    /// The blocks that this request has displaced, less the spares that it has ordered.
    displaced: usize,
}

impl PrefixCache {
    /// `limit` is in bytes of host memory, and above zero.
    pub fn new(holders: Vec<Holder>, devices: &mut Devices, limit: u64) -> Self {
        let [block_bytes, state_bytes] =
            [Part::Block(0), Part::State].map(|part| holders.iter().map(|holder| holder.bytes(devices, part)).sum());
        let (mut store, path, wanted) = (Store::default(), Vec::new(), Vec::new());
        store.limit = limit;
        let spares = Spares::new(block_bytes).ok();
        Self { holders, block_bytes, state_bytes, store, path, wanted, vacated: 0, spares, displaced: 0 }
    }

    pub fn held_bytes(&self) -> u64 {
        self.store.held + self.spares.as_ref().map_or(0, Spares::bytes)
    }

    pub fn checkpoint_bytes(&self) -> u64 {
        self.state_bytes as u64
    }

    /// Starts a request, and returns how many of its tokens need no prefill. `marks` are lengths worth a checkpoint.
    pub fn begin(&mut self, prompt: &[u32], marks: &[usize], may_resume: bool) -> (usize, Option<Miss>) {
        let (path, is_stateless) = (digests(prompt), self.state_bytes == 0);
        let store = &mut self.store;
        store.now += 1;
        let last = prompt.len().saturating_sub(if is_stateless { 1 } else { OPENING_TOKENS }) / PREFILL_GRID;
        let shared = path[..last].iter().take_while(|&digest| store.blocks.contains_key(digest)).count();
        let can_resume = |digest: &Digest| is_stateless || store.blocks[digest].checkpoint.is_some();
        let resumed = path[..shared].iter().rposition(can_resume).filter(|_| may_resume).map_or(0, |index| index + 1);
        // One block more than the checkpoint is only the end of the last prompt.
        let fork = (shared > resumed + 1).then_some(shared);

        let marks = marks.iter().map(|mark| last.min(mark / PREFILL_GRID));
        self.wanted = marks.chain([resumed, last]).chain(fork).filter(|_| !is_stateless).collect();
        for (index, digest) in path.iter().enumerate() {
            let Some(block) = store.blocks.get_mut(digest) else { continue };
            block.used = store.now;
            if let Some(checkpoint) = block.checkpoint.as_mut().filter(|_| self.wanted.contains(&(index + 1))) {
                checkpoint.used = store.now;
            }
        }
        let miss = match (resumed..last).rfind(|&index| store.was_lost(&path[index])) {
            _ if !may_resume => Some(Miss::PromptLogprobs),
            Some(index) => Some(Miss::Evicted { tokens: (index + 1) * PREFILL_GRID }),
            None if fork.is_some() => Some(Miss::Forked { shared: shared * PREFILL_GRID }),
            None => (resumed == 0).then_some(Miss::New),
        };
        (self.path, self.vacated, self.displaced) = (path, 0, 0);
        (resumed * PREFILL_GRID, miss)
    }

    /// Brings the models, which have just been reset, to the position that [`begin`](Self::begin) gave.
    pub fn resume(&mut self, devices: &mut Devices, position: usize) -> Result<()> {
        let Some(last) = (position / PREFILL_GRID).checked_sub(1) else { return Ok(()) };
        // This comes first, as the blocks that are displaced below may take its room.
        if let Some(checkpoint) = &self.store.blocks[&self.path[last]].checkpoint {
            self.restore(devices, Part::State, vec![&checkpoint.state])?;
        }
        // The host's copies of the blocks that are back can make room for those that are displaced next.
        for start in (0..=last).step_by(MAX_RUN_BLOCKS) {
            let end = (start + MAX_RUN_BLOCKS).min(last + 1);
            self.vacate(devices, end * PREFILL_GRID)?;
            let absent =
                Vec::from_iter((start..end).filter(|&index| !self.store.is_resident(index, &self.path[index])));
            for run in absent.chunk_by(|left, right| left + 1 == *right) {
                let keys = run.iter().map(|&index| self.store.blocks[&self.path[index]].keys.as_deref());
                let copies = Option::from_iter(keys).expect("a block is resident or on the host");
                self.restore(devices, Part::Block(run[0]), copies)?;
                run.iter().for_each(|&index| self.store.make_resident(index, self.path[index]));
            }
        }
        Ok(())
    }

    /// Where a pass that starts at `position` must end at the latest.
    pub fn next_checkpoint(&self, position: usize) -> usize {
        self.wanted.iter().map(|blocks| blocks * PREFILL_GRID).filter(|&end| end > position).min().unwrap_or(usize::MAX)
    }

    /// Moves other texts' blocks to the host, before positions up to `end` are written. The prompt's own can stay, since
    /// its prefill writes the same bits again.
    pub fn vacate(&mut self, devices: &mut Devices, end: usize) -> Result<()> {
        while self.vacated < end.div_ceil(PREFILL_GRID) {
            let stop = end.div_ceil(PREFILL_GRID).min(self.vacated + MAX_RUN_BLOCKS);
            self.displace(devices, self.vacated..stop)?;
            self.vacated = stop;
        }
        Ok(())
    }

    /// Moves every block to the host, before something other than a request overwrites the devices' caches.
    pub fn vacate_all(&mut self, devices: &mut Devices) -> Result<()> {
        (self.path, self.vacated) = (Vec::new(), 0);
        self.store.now += 1;
        self.vacate(devices, self.store.resident.len() * PREFILL_GRID)
    }

    /// A pass has taken the prefill from `start` to `end`.
    pub fn record(&mut self, devices: &mut Devices, start: usize, end: usize) -> Result<()> {
        for index in start / PREFILL_GRID..end / PREFILL_GRID {
            self.store.make_resident(index, self.path[index]);
            // The text that this block displaced is likely to come back, and to displace it in turn.
            if let Some(spares) = self.spares.as_mut().filter(|_| self.displaced > 0) {
                spares.order(self.store.limit - self.store.held);
                self.displaced -= 1;
            }
        }
        if self.next_checkpoint(start) == end { self.checkpoint(devices, end) } else { Ok(()) }
    }

    /// Saves the state, which a pass of the prefill has left at the end of a block.
    pub fn checkpoint(&mut self, devices: &mut Devices, position: usize) -> Result<()> {
        let digest = self.path[position / PREFILL_GRID - 1];
        if self.state_bytes == 0 || self.store.blocks[&digest].checkpoint.is_some() {
            return Ok(());
        }
        if !self.store.make_room(self.state_bytes, &digest) {
            self.store.note_loss(digest);
            return Ok(());
        }
        let mut copies = [vec![0; self.state_bytes]];
        self.save(devices, Part::State, &mut copies)?;
        let [state] = copies;
        let checkpoint = Checkpoint { state, used: self.store.now };
        self.store.blocks.entry(digest).and_modify(|block| block.checkpoint = Some(checkpoint));
        Ok(())
    }

    fn displace(&mut self, devices: &mut Devices, places: Range<usize>) -> Result<()> {
        let mut unsaved = Vec::new();
        for index in places {
            let resident = self.store.resident.get(index).copied().flatten();
            let Some(digest) = resident.filter(|digest| self.path.get(index) != Some(digest)) else { continue };
            self.displaced += 1;
            if self.store.blocks[&digest].keys.is_some() {
                self.store.resident[index] = None;
            } else if self.store.make_room((unsaved.len() + 1) * self.block_bytes, &digest) {
                unsaved.push((index, digest));
            } else {
                self.store.remove(&digest);
            }
        }
        // Making room for one may have dropped another.
        unsaved.retain(|(index, digest)| self.store.is_resident(*index, digest));
        for run in unsaved.chunk_by(|left, right| left.0 + 1 == right.0) {
            let mut copies = Vec::new();
            for _ in run {
                let spare = self.spares.as_mut().and_then(Spares::take);
                copies.push(spare.unwrap_or_else(|| vec![0; self.block_bytes]));
            }
            self.save(devices, Part::Block(run[0].0), &mut copies)?;
            for (&(index, digest), keys) in run.iter().zip(copies) {
                self.store.blocks.entry(digest).and_modify(|block| block.keys = Some(keys));
                self.store.resident[index] = None;
            }
        }
        Ok(())
    }

    /// Fills the copies, and counts them as held.
    fn save(&mut self, devices: &mut Devices, first: Part, copies: &mut [Vec<u8>]) -> Result<()> {
        let held = self.store.held + copies.iter().map(|copy| copy.len() as u64).sum::<u64>();
        if let Some(spares) = &mut self.spares {
            spares.shrink_to(self.store.limit - held);
        }
        let mut rests = Vec::from_iter(copies.iter_mut().map(Vec::as_mut_slice));
        for holder in &self.holders {
            let length = holder.bytes(devices, first);
            let own = rests.iter_mut().map(|rest| rest.split_off_mut(..length).expect("the sizes add up"));
            holder.save(devices, first, &mut Vec::from_iter(own))?;
        }
        self.store.held = held;
        Ok(())
    }

    fn restore(&self, devices: &mut Devices, first: Part, mut rests: Vec<&[u8]>) -> Result<()> {
        self.holders.iter().try_for_each(|holder| {
            let length = holder.bytes(devices, first);
            let own = rests.iter_mut().map(|rest| rest.split_off(..length).expect("the sizes add up"));
            holder.restore(devices, first, &Vec::from_iter(own))
        })
    }
}

fn digests(prompt: &[u32]) -> Vec<Digest> {
    let chained = prompt.chunks_exact(PREFILL_GRID).scan(Digest::default(), |digest, tokens| {
        *digest = Sha256::new_with_prefix(*digest).chain_update(bytemuck::cast_slice(tokens)).finalize().into();
        Some(*digest)
    });
    chained.collect()
}
