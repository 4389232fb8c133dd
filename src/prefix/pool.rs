//! Who holds each page and slot, and what moves to the host when pages run out.

use std::cmp::Reverse;

use anyhow::{Context, Result};
use bytemuck::try_zeroed_vec;

use super::lease::Lease;
use super::spares::Spares;
use super::store::{Block, Digest, Rank, Store};
use crate::backend::{Capacity, MAX_RUN_PAGES, PAGE_TOKENS, Part};
use crate::model::{Devices, Holders};

/// Stands in a lease for a page that it has yet to get.
const ABSENT: u32 = u32::MAX;

/// How an engine's slots and pages of 64 tokens are used.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Occupancy {
    /// The runs that have a slot and their pages.
    pub running: usize,
    /// The runs that have not been admitted yet.
    pub waiting: usize,
    /// The runs whose pages are on the host for now.
    pub swapped: usize,
    pub free_slots: usize,
    /// The pages that runs hold, those that only the prefix cache does, and the rest.
    pub used_pages: usize,
    pub cached_pages: usize,
    pub free_pages: usize,
    /// How often a run has been swapped out.
    pub swaps: u64,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Page {
    pub users: usize,
    pub block: Option<Digest>,
}

pub struct Pool {
    pub(super) holders: Holders,
    pub(super) page_bytes: usize,
    /// The bytes of a slot on the devices, and the values that a checkpoint keeps of the draft's state on the host.
    pub(super) slot_bytes: usize,
    pub(super) host_values: usize,
    pub(super) pages: Vec<Page>,
    pub(super) free_slots: Vec<usize>,
    pub(super) store: Store,
    /// Spares use what the store leaves of its limit. There are none while the cache is off, or if their thread failed.
    pub(super) spares: Option<Spares>,
    swaps: u64,
}

impl Pool {
    /// The cache starts off.
    pub fn new(holders: Holders, host_values: usize, capacity: Capacity, devices: &mut Devices) -> Self {
        let [page_bytes, slot_bytes] = [Part::Page(0), Part::State(0)].map(|part| holders.bytes(devices, part));
        let (pages, free_slots) = (vec![Page::default(); capacity.pages], (0..capacity.slots).rev().collect());
        let (store, spares, swaps) = Default::default();
        Self { holders, page_bytes, slot_bytes, host_values, pages, free_slots, store, spares, swaps }
    }

    /// The counts of runs are left for the scheduler.
    pub fn occupancy(&self) -> Occupancy {
        let (available, free_slots) = (self.available(), self.free_slots.len());
        let free_pages = self.pages.iter().filter(|page| page.users == 0 && page.block.is_none()).count();
        let (used_pages, cached_pages) = (self.pages.len() - available, available - free_pages);
        Occupancy { free_slots, used_pages, cached_pages, free_pages, swaps: self.swaps, ..Occupancy::default() }
    }

    pub fn has_free_slot(&self) -> bool {
        !self.free_slots.is_empty()
    }

    /// The pages that no request holds.
    fn available(&self) -> usize {
        self.pages.iter().filter(|page| page.users == 0).count()
    }

    /// Gives a resident request the pages for so many cells. False if there are too few.
    pub fn extend(&mut self, devices: &mut Devices, lease: &mut Lease, cells: usize) -> Result<bool> {
        let missing = cells.div_ceil(PAGE_TOKENS).saturating_sub(lease.pages.len());
        if missing > 0 && missing > self.available() {
            return Ok(false);
        }
        if missing > 0 {
            lease.pages.extend(self.take(devices, missing, &mut lease.displaced)?);
        }
        Ok(true)
    }

    /// Frees all that a request holds. Its prompt's blocks stay cached.
    pub fn release(&mut self, lease: &mut Lease) {
        let Some(slot) = lease.slot.take() else { return };
        self.free_slots.push(slot);
        self.release_pages(lease);
        self.store.touch(&lease.path, &lease.wanted);
        lease.swapped = None;
    }

    fn release_pages(&mut self, lease: &mut Lease) {
        lease.pages.drain(..).filter(|&page| page != ABSENT).for_each(|page| self.pages[page as usize].users -= 1);
    }

    /// Copies the pages of a request's first `tokens` to the host, and frees all its pages.
    pub fn swap_out(&mut self, devices: &mut Devices, lease: &mut Lease, tokens: usize) -> Result<()> {
        let pages = &lease.pages[..tokens.div_ceil(PAGE_TOKENS)];
        let copies = pages.iter().map(|_| try_zeroed_vec(self.page_bytes).ok()).collect::<Option<Vec<_>>>();
        let mut copies = copies.context("the host has no memory for a waiting request's pages")?;
        self.save_pages(devices, pages, &mut copies)?;
        self.release_pages(lease);
        (lease.swapped, self.swaps) = (Some(copies), self.swaps + 1);
        Ok(())
    }

    /// Brings back a request that has committed so many `tokens`, or returns false if it does not fit. `room` is as for
    /// [`admit`](Self::admit).
    pub fn swap_in(
        &mut self,
        devices: &mut Devices,
        lease: &mut Lease,
        tokens: usize,
        room: (usize, usize),
    ) -> Result<bool> {
        if !self.claim(lease, tokens / PAGE_TOKENS, room) {
            return Ok(false);
        }
        self.store.touch(&lease.path, &lease.wanted);
        self.fill(devices, lease, tokens / PAGE_TOKENS).map(|()| true)
    }

    /// Starts a lease's table for `cells` with the pages that its blocks have, unless fewer than `headroom` pages would then
    /// be left. Beyond the blocks that it has `read`, a prefill writes the same bits again, so it takes only pages in no use.
    pub(super) fn claim(&mut self, lease: &mut Lease, read: usize, (cells, headroom): (usize, usize)) -> bool {
        let own_page = |index| self.store.blocks.get(lease.path.get(index)?)?.page;
        let usable = |index| own_page(index).filter(|&page| index < read || self.pages[page as usize].users == 0);
        let table = Vec::from_iter((0..cells.div_ceil(PAGE_TOKENS)).map(|index| usable(index).unwrap_or(ABSENT)));
        let needed = table.iter().filter(|&&page| page == ABSENT || self.pages[page as usize].users == 0).count();
        if needed + headroom > self.available() {
            return false;
        }
        table.iter().filter(|&&page| page != ABSENT).for_each(|&page| self.pages[page as usize].users += 1);
        lease.pages = table;
        true
    }

    /// Completes a table that has been claimed. New pages get the bytes that were swapped out, or else those that the host has
    /// of the `read` blocks.
    pub(super) fn fill(&mut self, devices: &mut Devices, lease: &mut Lease, read: usize) -> Result<()> {
        let absent = Vec::from_iter((0..lease.pages.len()).filter(|&index| lease.pages[index] == ABSENT));
        // The host's copies of the blocks that are back can make room for those that are displaced next.
        for indices in absent.chunks(MAX_RUN_PAGES) {
            let pages = self.take(devices, indices.len(), &mut lease.displaced)?;
            indices.iter().zip(&pages).for_each(|(&index, &page)| lease.pages[index] = page);
            let copy = |&index: &usize| match &lease.swapped {
                Some(copies) => copies.get(index),
                None => {
                    (index < read).then(|| self.store.blocks[&lease.path[index]].keys.as_ref().expect("it has no page"))
                }
            };
            let copies = Vec::from_iter(indices.iter().map_while(copy).map(Vec::as_slice));
            let mut rest = &copies[..];
            for run in neighbours(&pages[..copies.len()]) {
                let own = rest.split_off(..run.len()).expect("each of these pages has a copy");
                self.holders.restore(devices, Part::Page(run[0] as usize), own.to_vec())?;
            }
            indices.iter().filter(|&&index| index < read).for_each(|&index| self.share(lease, index));
        }
        lease.swapped = None;
        Ok(())
    }

    /// Makes a page of a request the block's own, if it is a block of its prompt. If the block has a page already, the request
    /// changes to that one, which holds the same bits.
    pub(super) fn share(&mut self, lease: &mut Lease, index: usize) {
        let Some(&digest) = lease.path.get(index).filter(|_| self.store.limit > 0) else { return };
        let rank = Rank { used: lease.admitted, is_wanted: true, index: Reverse(index) };
        let block = self.store.blocks.entry(digest).or_insert(Block { rank, page: None, keys: None, checkpoint: None });
        let page = *block.page.get_or_insert(lease.pages[index]);
        self.pages[std::mem::replace(&mut lease.pages[index], page) as usize].users -= 1;
        self.pages[page as usize] = Page { users: self.pages[page as usize].users + 1, block: Some(digest) };
    }

    /// Hands out pages that no request holds: the free ones first, and then those whose blocks rank lowest.
    fn take(&mut self, devices: &mut Devices, count: usize, displaced: &mut usize) -> Result<Vec<u32>> {
        let unused = (0..).zip(&self.pages).filter(|(_, page)| page.users == 0);
        let mut ranked =
            Vec::from_iter(unused.map(|(id, page)| (page.block.map(|own| self.store.blocks[&own].rank), id)));
        ranked.select_nth_unstable(count - 1);
        ranked[..count].sort_unstable();
        let mut pages = Vec::from_iter(ranked[..count].iter().map(|&(_, page)| page));
        *displaced += self.evict(devices, &pages)?;
        pages.iter().for_each(|&page| self.pages[page as usize].users = 1);
        pages.sort_unstable();
        Ok(pages)
    }

    /// Moves every block to the host, before something other than a request overwrites the devices' caches. No request may
    /// hold a page.
    pub fn evict_all(&mut self, devices: &mut Devices) -> Result<()> {
        self.evict(devices, &Vec::from_iter(0..self.pages.len() as u32)).map(drop)
    }

    /// Moves the blocks in these pages to the host, or drops them if they rank below all that it holds. Returns their number.
    fn evict(&mut self, devices: &mut Devices, pages: &[u32]) -> Result<usize> {
        let mut blocks =
            Vec::from_iter(pages.iter().filter_map(|&page| Some((page, self.pages[page as usize].block?))));
        // The blocks that rank highest get the room first.
        blocks.sort_by_key(|(_, digest)| Reverse(self.store.blocks[digest].rank));
        let mut unsaved = Vec::new();
        for &(page, digest) in &blocks {
            let block = self.store.blocks.get_mut(&digest).expect("a block that has a page is never dropped");
            let (rank, has_copy) = (block.rank, block.keys.is_some());
            if has_copy {
                (block.page, self.pages[page as usize].block) = (None, None);
            } else if self.store.make_room((unsaved.len() + 1) * self.page_bytes, rank) {
                unsaved.push((page, digest));
            } else {
                self.store.remove(&digest);
                self.pages[page as usize].block = None;
            }
        }
        unsaved.sort_unstable();
        let spare = |_| self.spares.as_mut().and_then(Spares::take).unwrap_or_else(|| vec![0; self.page_bytes]);
        let mut copies = Vec::from_iter(unsaved.iter().map(spare));
        self.save_pages(devices, &Vec::from_iter(unsaved.iter().map(|&(page, _)| page)), &mut copies)?;
        self.hold(unsaved.len() * self.page_bytes);
        for ((page, digest), keys) in unsaved.into_iter().zip(copies) {
            self.store.blocks.entry(digest).and_modify(|block| (block.page, block.keys) = (None, Some(keys)));
            self.pages[page as usize].block = None;
        }
        Ok(blocks.len())
    }

    /// Counts more bytes on the host, for which the store has made room.
    pub(super) fn hold(&mut self, bytes: usize) {
        self.store.held += bytes as u64;
        self.spares.iter_mut().for_each(|spares| spares.shrink_to(self.store.limit - self.store.held));
    }

    fn save_pages(&self, devices: &mut Devices, pages: &[u32], copies: &mut [Vec<u8>]) -> Result<()> {
        let mut copies = copies.iter_mut().map(Vec::as_mut_slice);
        neighbours(pages).try_for_each(|run| {
            self.holders.save(devices, Part::Page(run[0] as usize), copies.by_ref().take(run.len()).collect())
        })
    }
}

/// Cuts a list of pages into the runs that can move at once.
fn neighbours(pages: &[u32]) -> impl Iterator<Item = &[u32]> {
    pages.chunk_by(|left, right| left + 1 == *right).flat_map(|run| run.chunks(MAX_RUN_PAGES))
}
