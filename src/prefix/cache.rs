//! One request's way through the cache: where it resumes, and what it leaves behind.

use std::cmp::Reverse;

use anyhow::Result;
use bytemuck::try_zeroed_vec;

use super::lease::Lease;
use super::miss::Miss;
use super::pool::Pool;
use super::spares::Spares;
use super::store::{Checkpoint, Digest, Rank, Store};
use crate::backend::{PAGE_TOKENS, Part};
use crate::model::Devices;

/// Where an admitted request begins.
pub struct Resumed {
    /// The tokens that need no prefill, and why there are no more.
    pub tokens: usize,
    pub miss: Option<Miss>,
    /// What the draft had on the host at that point. Before the first token it is zero.
    pub host_state: Vec<f32>,
}

impl Pool {
    /// Forgets all conversations, and from now on keeps so many bytes of them on the host. Zero turns the cache off.
    pub fn set_limit(&mut self, limit: u64) {
        self.pages.iter_mut().for_each(|page| page.block = None);
        let now = self.store.now;
        self.store = Store::default();
        (self.store.limit, self.store.now) = (limit, now);
        self.spares = (limit > 0).then(|| Spares::new(self.page_bytes).ok()).flatten();
    }

    pub fn held_bytes(&self) -> u64 {
        self.store.held + self.spares.as_ref().map_or(0, Spares::bytes)
    }

    pub fn checkpoint_bytes(&self) -> usize {
        self.slot_bytes + self.host_values * size_of::<f32>()
    }

    /// A lease that holds nothing yet. `marks` are lengths of the prompt that are worth a checkpoint.
    pub fn lease(&self, prompt: &[u32], is_short: bool, marks: &[usize], may_resume: bool) -> Lease {
        if self.store.limit == 0 {
            return Lease::default();
        }
        Lease::cached(prompt, is_short, marks, may_resume, self.checkpoint_bytes() > 0)
    }

    /// The tokens of a prompt that need no prefill, as things stand.
    pub fn resumable(&self, lease: &Lease) -> usize {
        self.search(lease).0 * PAGE_TOKENS
    }

    /// The blocks that a prompt can resume after, and those that it shares with a cached one.
    fn search(&self, Lease { path, last, may_resume, .. }: &Lease) -> (usize, usize) {
        let shared = path[..*last].iter().take_while(|&digest| self.store.blocks.contains_key(digest)).count();
        let can_resume =
            |digest: &Digest| self.checkpoint_bytes() == 0 || self.store.blocks[digest].checkpoint.is_some();
        (path[..shared].iter().rposition(can_resume).filter(|_| *may_resume).map_or(0, |index| index + 1), shared)
    }

    /// Gives a request a slot, and pages with all that is cached of its prompt. `room` is the cells that it needs, and the
    /// pages that must be left for the others. `None` if it does not fit. A slot must be free.
    pub fn admit(&mut self, devices: &mut Devices, lease: &mut Lease, room: (usize, usize)) -> Result<Option<Resumed>> {
        let (resumed, shared) = self.search(lease);
        if !self.claim(lease, resumed, room) {
            return Ok(None);
        }
        let slot = *lease.slot.insert(self.free_slots.pop().expect("a slot is free"));
        // One block more than the checkpoint is only the end of the last prompt.
        let fork = (shared > resumed + 1).then_some(shared);
        fork.into_iter().chain([resumed]).for_each(|blocks| lease.want_checkpoint(blocks * PAGE_TOKENS));
        self.store.touch(&lease.path, &lease.wanted);
        lease.admitted = self.store.now;
        let miss = match (resumed..lease.last).rfind(|&index| self.store.was_lost(&lease.path[index])) {
            _ if self.store.limit == 0 => Some(Miss::Off),
            _ if !lease.may_resume => Some(Miss::PromptLogprobs),
            Some(index) => Some(Miss::Evicted { tokens: (index + 1) * PAGE_TOKENS }),
            None if fork.is_some() => Some(Miss::Forked { shared: shared * PAGE_TOKENS }),
            None if resumed > 0 => None,
            None if lease.short_start.is_some_and(|own| self.store.blocks.contains_key(&own)) => Some(Miss::Outgrown),
            None => Some(Miss::New),
        };

        let mut host_state = vec![0.0; self.host_values];
        match resumed.checked_sub(1).and_then(|last| self.store.blocks[&lease.path[last]].checkpoint.as_ref()) {
            Some(Checkpoint { state, .. }) => {
                bytemuck::cast_slice_mut(&mut host_state).copy_from_slice(&state[self.slot_bytes..]);
                self.holders.restore(devices, Part::State(slot), vec![state])?;
            }
            None => self.holders.reset(devices, slot)?,
        }
        self.fill(devices, lease, resumed)?;
        Ok(Some(Resumed { tokens: resumed * PAGE_TOKENS, miss, host_state }))
    }

    /// A pass has taken a request's prefill from `start` to `end`.
    pub fn record(
        &mut self,
        devices: &mut Devices,
        lease: &mut Lease,
        [start, end]: [usize; 2],
        host_state: &[f32],
    ) -> Result<()> {
        for index in start / PAGE_TOKENS..end / PAGE_TOKENS {
            self.share(lease, index);
            // The text that this block displaced is likely to come back, and to displace it in turn.
            if let Some(spares) = self.spares.as_mut().filter(|_| lease.displaced > 0) {
                spares.order(self.store.limit - self.store.held);
                lease.displaced -= 1;
            }
        }
        if lease.next_checkpoint(start) == end { self.checkpoint(devices, lease, end, host_state) } else { Ok(()) }
    }

    /// Saves the state, which a pass of the prefill has left at the end of a block.
    pub fn checkpoint(
        &mut self,
        devices: &mut Devices,
        lease: &Lease,
        position: usize,
        host_state: &[f32],
    ) -> Result<()> {
        let (blocks, bytes) = (position / PAGE_TOKENS, self.checkpoint_bytes());
        let Some(&digest) = lease.path.get(blocks - 1).filter(|_| bytes > 0) else { return Ok(()) };
        let Some(block) = self.store.blocks.get(&digest).filter(|block| block.checkpoint.is_none()) else {
            return Ok(());
        };
        let rank = Rank { is_wanted: lease.wanted.contains(&blocks), ..block.rank };
        let used = if rank.is_wanted { u64::MAX } else { rank.used };
        // A checkpoint only saves time, so one that finds no memory is skipped. Zeroed memory is untouched, which leaves its
        // page faults to the many threads that copy into it.
        let has_room = self.store.make_room(bytes, Rank { used, index: Reverse(0), ..rank });
        let Some(mut state) = has_room.then(|| try_zeroed_vec::<u8>(bytes).ok()).flatten() else {
            self.store.note_loss(digest);
            return Ok(());
        };
        state[self.slot_bytes..].copy_from_slice(bytemuck::cast_slice(host_state));
        self.holders.save(devices, Part::State(lease.place().slot), vec![&mut state])?;
        self.hold(bytes);
        self.store.blocks.entry(digest).and_modify(|block| block.checkpoint = Some(Checkpoint { state, rank }));
        Ok(())
    }
}
