//! Chooses which runs hold pages and slots, and which of them share each pass. No choice made here can change an answer.
//!
//! The oldest run can always go on, since it may swap out any other and the pool holds one whole context. A run that is
//! overtaken often enough goes first, so none starves.

use std::cmp::Reverse;
use std::sync::Arc;

use anyhow::{Error, Result, anyhow};

use super::decoder::Decoder;
use super::run::RunState;
use super::sizing::Sizing;
use crate::backend::MAX_ROWS;
use crate::model::Staged;
use crate::prefix::{Occupancy, Pool};
use crate::support::Interrupted;

/// So many later runs may be admitted while one waits for pages, and so many passes may leave out one prompt.
const PATIENCE_FOR_PAGES: usize = 8;
const PATIENCE_FOR_A_PASS: usize = 3;

pub struct Scheduler {
    pub pool: Pool,
    /// The runs, oldest first. One that has ended stays until its caller takes it.
    runs: Vec<RunState>,
    /// The most cells beyond its committed length that a run writes in a step.
    overhang: usize,
    /// The steps that come before the next pass over prompts.
    owed_steps: usize,
}

impl Scheduler {
    pub fn new(pool: Pool, overhang: usize) -> Self {
        Self { pool, runs: Vec::new(), overhang, owed_steps: 0 }
    }

    pub fn add(&mut self, decoder: &mut Decoder, run: RunState) {
        self.runs.push(run);
        self.guarded(decoder, Self::admit);
    }

    /// Runs one pass, if any run has not ended.
    pub fn advance(&mut self, decoder: &mut Decoder, sizing: &mut dyn Sizing) {
        self.guarded(decoder, |scheduler, decoder| {
            scheduler.admit(decoder)?;
            let is_decoding = scheduler.resident().any(|run| !run.is_prefilling());
            let is_prefilling = scheduler.resident().any(RunState::is_prefilling);
            if is_decoding && (scheduler.owed_steps > 0 || !is_prefilling) {
                scheduler.owed_steps = scheduler.owed_steps.saturating_sub(1);
                scheduler.step(decoder, sizing)
            } else {
                scheduler.prefill(decoder, sizing)
            }
        });
    }

    pub fn find(&mut self, handle: &Arc<()>) -> Option<&mut RunState> {
        self.runs.iter_mut().find(|run| run.handle.as_ptr() == Arc::as_ptr(handle))
    }

    /// Takes a run out, and calls it off if it has not ended.
    pub fn remove(&mut self, decoder: &mut Decoder, handle: &Arc<()>) -> Option<RunState> {
        let index = self.runs.iter().position(|run| run.handle.as_ptr() == Arc::as_ptr(handle))?;
        let mut run = self.runs.remove(index);
        call_off(&mut self.pool, decoder, &mut run);
        Some(run)
    }

    /// Frees what the runs hold whose handles have been dropped.
    pub fn sweep(&mut self, decoder: &mut Decoder) {
        for mut run in self.runs.extract_if(.., |run| run.handle.strong_count() == 0) {
            call_off(&mut self.pool, decoder, &mut run);
        }
    }

    pub fn occupancy(&self) -> Occupancy {
        let (live, mut occupancy) = (self.runs.iter().filter(|run| run.finish().is_none()), self.pool.occupancy());
        occupancy.running = self.resident().count();
        occupancy.waiting = live.clone().filter(|run| !run.lease.is_admitted()).count();
        occupancy.swapped = live.count() - occupancy.running - occupancy.waiting;
        occupancy
    }

    /// Whether no run holds a slot.
    pub fn is_idle(&self) -> bool {
        !self.runs.iter().any(|run| run.lease.is_admitted())
    }

    fn resident(&self) -> impl Iterator<Item = &RunState> {
        self.runs.iter().filter(|run| run.lease.is_resident())
    }

    /// Does some work, and then frees what the runs hold that have ended. After an error of the devices nothing that they hold
    /// can be trusted, so that ends every run, as an interruption does.
    fn guarded(&mut self, decoder: &mut Decoder, work: impl FnOnce(&mut Self, &mut Decoder) -> Result<()>) {
        self.sweep(decoder);
        if let Err(error) = work(self, decoder) {
            let mut live = self.runs.iter_mut().filter(|run| run.finish().is_none());
            // The oldest run gets the error itself, which cannot be cloned.
            if let Some(oldest) = live.next() {
                let copy = || if error.is::<Interrupted>() { Error::from(Interrupted) } else { anyhow!("{error:#}") };
                live.for_each(|run| run.fail(copy(), &*decoder.monitor));
                oldest.fail(error, &*decoder.monitor);
            }
        }
        for run in self.runs.iter_mut().filter(|run| run.finish().is_some()) {
            run.stop_clock();
            self.pool.release(&mut run.lease);
        }
    }

    /// Brings in the runs that wait or are swapped out, oldest first, as far as slots and pages go. A run takes the pages of
    /// its prompt and of one step, and leaves one for each of the others to grow into.
    fn admit(&mut self, decoder: &mut Decoder) -> Result<()> {
        let mut blocked = Vec::new();
        for index in 0..self.runs.len() {
            let run = &self.runs[index];
            if run.finish().is_some() || run.lease.is_resident() {
                continue;
            }
            if blocked.iter().any(|&earlier: &usize| self.runs[earlier].overtaken >= PATIENCE_FOR_PAGES) {
                break;
            }
            let room = (run.position.max(run.prompt.len()) + self.overhang, self.resident().count());
            let is_swapped = run.lease.is_admitted();
            if !is_swapped && (!self.pool.has_free_slot() || self.follows_another(index)) {
                continue;
            }
            let run = &mut self.runs[index];
            if is_swapped {
                self.pool.swap_in(&mut decoder.devices, &mut run.lease, run.position, room)?;
            } else if let Some(resumed) = self.pool.admit(&mut decoder.devices, &mut run.lease, room)? {
                (run.position, run.draft.states) = (resumed.tokens, resumed.host_state);
                run.output.stats.cache_miss = run.output.request.explain(resumed.miss);
                run.output.stats.cached_tokens = resumed.tokens;
                self.owed_steps = self.owed_steps.min(1);
            }
            if run.lease.is_resident() {
                run.overtaken = 0;
                blocked.iter().for_each(|&earlier| self.runs[earlier].overtaken += 1);
            } else {
                blocked.push(index);
            }
        }
        Ok(())
    }

    /// Whether a run should wait for another that is still reading the start of its prompt. That one then leaves a checkpoint
    /// where the two part, so that their common start is read once.
    fn follows_another(&mut self, index: usize) -> bool {
        let lease = &self.runs[index].lease;
        let readers = self.runs.iter().enumerate().filter(|(_, run)| run.lease.is_resident() && run.is_prefilling());
        let ahead = readers.map(|(leader, run)| (lease.shared_with(&run.lease), leader));
        let ahead = ahead.filter(|&(shared, leader)| shared > self.runs[leader].position).max();
        let leader = ahead.filter(|&(shared, _)| shared > self.pool.resumable(lease));
        leader.map(|(shared, leader)| self.runs[leader].lease.want_checkpoint(shared)).is_some()
    }

    fn prefill(&mut self, decoder: &mut Decoder, sizing: &dyn Sizing) -> Result<()> {
        let profile = self.resident().find_map(|run| run.profile);
        let is_draft_resting = profile.is_some_and(|profile| sizing.is_draft_losing(profile, self.resident().count()));
        let mut chunks = Self::chunks(&mut self.runs, &decoder.target);
        if chunks.is_empty() {
            return Ok(());
        }
        // A long pass is followed by several steps, so that the answers keep a share of the time.
        self.owed_steps = chunks.iter().map(|(_, tokens)| tokens).sum::<usize>().div_ceil(MAX_ROWS);
        decoder.prefill(&mut chunks, is_draft_resting)?;
        chunks.into_iter().try_for_each(|(run, tokens)| {
            let read = [run.position - tokens, run.position];
            self.pool.record(&mut decoder.devices, &mut run.lease, read, &run.draft.states)
        })
    }

    /// The runs of the next pass over prompts, and the tokens of each. Those with least to read go first, and share the pass if
    /// they have the same arithmetic. A prompt is cut only at a checkpoint, or where it fills a pass by itself, so a short one
    /// never waits for a long one's share.
    fn chunks<'a>(runs: &'a mut [RunState], target: &Staged) -> Vec<(&'a mut RunState, usize)> {
        let mut readers = Vec::from_iter(runs.iter_mut().filter(|run| run.lease.is_resident() && run.is_prefilling()));
        readers.sort_by_key(|run| {
            (Reverse(run.overtaken.saturating_sub(PATIENCE_FOR_A_PASS - 1)), run.prompt.len() - run.position)
        });
        let Some(first) = readers.first() else { return Vec::new() };
        let (is_short, rows) = (target.is_short(&first.prompt), target.pass_rows(&first.prompt));
        let (mut chunks, mut left) = (Vec::new(), rows);
        for run in readers {
            let tokens = (run.prompt.len().min(run.lease.next_checkpoint(run.position)) - run.position).min(rows);
            if tokens <= left && target.is_short(&run.prompt) == is_short {
                (run.overtaken, left) = (0, left - tokens);
                chunks.push((run, tokens));
            } else {
                run.overtaken += 1;
            }
        }
        chunks
    }

    /// Takes one step for all runs that have read their prompts and can get its pages.
    fn step(&mut self, decoder: &mut Decoder, sizing: &mut dyn Sizing) -> Result<()> {
        let mut is_ready = Vec::new();
        for index in 0..self.runs.len() {
            let run = &self.runs[index];
            is_ready.push(run.lease.is_resident() && !run.is_prefilling() && self.find_pages(decoder, index)?);
        }
        let mut runs =
            Vec::from_iter(self.runs.iter_mut().zip(is_ready).filter_map(|(run, is_ready)| is_ready.then_some(run)));
        if runs.is_empty() { self.prefill(decoder, sizing) } else { decoder.step(&mut runs, sizing) }
    }

    /// Gets a run the pages for a step, if need be by swapping out younger runs, the youngest first. False if it must wait
    /// for older ones.
    fn find_pages(&mut self, decoder: &mut Decoder, index: usize) -> Result<bool> {
        let (run, younger) = self.runs[index..].split_first_mut().expect("the run exists");
        let mut victims = younger.iter_mut().rev().filter(|run| run.lease.is_resident());
        while !self.pool.extend(&mut decoder.devices, &mut run.lease, run.position + self.overhang)? {
            let Some(victim) = victims.next() else { return Ok(false) };
            self.pool.swap_out(&mut decoder.devices, &mut victim.lease, victim.position)?;
            victim.output.stats.swaps += 1;
        }
        Ok(true)
    }
}

/// Ends a run as interrupted, unless it has ended, and frees what it holds.
fn call_off(pool: &mut Pool, decoder: &mut Decoder, run: &mut RunState) {
    // A prompt that was given up is often sent again.
    let is_half_read = run.is_prefilling() && run.position > run.stats().cached_tokens;
    let saved = is_half_read.then(|| {
        run.lease.want_checkpoint(run.position);
        pool.checkpoint(&mut decoder.devices, &run.lease, run.position, &run.draft.states)
    });
    run.fail(saved.and_then(Result::err).unwrap_or_else(|| Interrupted.into()), &*decoder.monitor);
    pool.release(&mut run.lease);
}
