//! One step of a request. Plain decoding is the same step with a tree that has only its root.
//!
//! ```text
//! anchor ─► draft a tree ─► verify all nodes in one pass ─► accept a path ─► commit it ─► next anchor
//! ```

use std::time::Duration;

use anyhow::Result;

use super::drafter::Proposal;
use super::output::StepOutput;
use super::run::Run;
use super::sizing::Sizing;
use crate::backend::{Choice, ExpertTraffic, MAX_ROWS};
use crate::draft::{Lookup, Odds, Proposer};
use crate::model::{Devices, Staged};
use crate::prefix::PrefixCache;
use crate::support::Monitor;
use crate::tree::Tree;

/// The loaded models, borrowed to advance a [`Run`].
pub struct Decoder<'a> {
    pub devices: &'a mut Devices,
    pub target: &'a mut Staged,
    pub proposer: Option<&'a mut (dyn Proposer + 'static)>,
    /// Chooses each step's tree within the run's shape. Without one, the shape is filled.
    pub sizing: Option<&'a mut (dyn Sizing + 'static)>,
    /// It must have begun the run.
    pub cache: Option<&'a mut PrefixCache>,
    pub monitor: &'a dyn Monitor,
}

impl Decoder<'_> {
    /// Runs one pass of the prefill, or one step of decoding. A failure ends the run, which keeps its text and figures.
    pub fn step(&mut self, run: &mut Run) -> StepOutput {
        if run.finish().is_none() {
            let outcome = if run.is_prefilling() { self.prefill(run) } else { self.decode(run) };
            if let Err(error) = outcome {
                run.fail(error, self.monitor);
            }
        }
        run.output.drain()
    }

    fn decode(&mut self, run: &mut Run) -> Result<()> {
        self.monitor.check()?;
        if let Some(cache) = &mut self.cache {
            // A tree or a draft's block is written beyond the text.
            cache.vacate(self.devices, run.position + MAX_ROWS + 1)?;
        }
        let proposal = self.draft(run)?;
        let (choices, verify_time) = self.verify(run, &proposal.growth.tree)?;
        let traffic = self.devices.take_expert_traffic();
        run.output.stats.experts = traffic.map(|own| own.plus(run.stats().experts.unwrap_or_default()));
        let path = run.accept(&proposal, &choices)?;
        if run.finish().is_none() {
            let intake_time = self.commit(run, &proposal, &path)?;
            self.learn(run, proposal, &path, &choices, [verify_time, intake_time]);
        }
        Ok(())
    }

    /// Empties both models' sequences.
    pub fn reset(&mut self) -> Result<()> {
        self.target.reset(self.devices)?;
        self.proposer.as_mut().map_or(Ok(()), |proposer| proposer.reset(self.devices))
    }

    /// Reads the next chunk of the prompt. After the last, the target chooses the first token.
    fn prefill(&mut self, run: &mut Run) -> Result<()> {
        let (start, length, cached) = (run.position, run.prompt.len(), run.stats().cached_tokens);
        self.monitor.prompt_progress(start - cached, length - cached);
        self.monitor.check()?;
        if start == cached {
            self.reset()?;
        }
        let mut end = length.min(start + self.target.prefill_rows);
        if let Some(cache) = &mut self.cache {
            if start == cached {
                cache.resume(self.devices, start)?;
            }
            end = end.min(cache.next_checkpoint(start));
            cache.vacate(self.devices, end)?;
        }
        self.target.prefill(self.devices, start, &run.prompt[start..end])?;
        // A later request may resume from here with a draft, even if this one has none.
        if let Some(proposer) = self.proposer.as_mut().filter(|_| run.shape.budget > 0 || self.cache.is_some()) {
            proposer.prefill(self.devices, start, &run.prompt[start..end])?;
        }
        // Otherwise a long prompt would queue up on a GPU, beyond the reach of an interrupt.
        self.devices.synchronize()?;
        if let Some(cache) = &mut self.cache {
            cache.record(self.devices, start, end)?;
        }
        if run.request().prompt_logprobs {
            let next = &run.prompt[start + 1..length.min(end + 1)];
            run.output.score_prompt(self.target.score(self.devices, next, run.request().logprobs.max(1))?)?;
        }
        run.position = end;
        if end < length {
            return Ok(());
        }
        self.monitor.prompt_progress(length - cached, length - cached);
        if run.shape.budget > 0 && run.request().uses_lookup(run.shape.chain, self.proposer.is_some()) {
            (run.lookup, run.odds) = (Some(Lookup::new(&run.prompt)), Odds::beside(self.proposer.as_deref()));
        }
        let (root, selection) = (Tree::new(run.prompt[length - 1]), run.request().selection());
        let first =
            run.rules.steer(&root, |steering| self.target.predict(self.devices, length, selection, steering))?;
        // The steps count from here.
        run.output.stats.experts = self.devices.take_expert_traffic().map(|_| ExpertTraffic::default());
        run.accept_first(&first)
    }

    fn draft(&mut self, run: &mut Run) -> Result<Proposal> {
        run.clock.charge(|phases| &mut phases.other);
        let anchor = run.anchor();
        if anchor.shape.budget == 0 {
            return Ok(Proposal::plain(anchor.token));
        }
        let (mut drafter, clock) = run.drafter(self.proposer.as_deref_mut());
        drafter.propose(self.devices, anchor, self.sizing.as_deref_mut(), clock)
    }

    /// Returns the target's choice after each node, and the time that the target has taken since its last pass.
    pub fn verify(&mut self, run: &mut Run, tree: &Tree) -> Result<(Vec<Choice>, Duration)> {
        let (start, selection) = (run.position, run.request().selection());
        let choices = run
            .rules
            .steer(tree, |steering| self.target.evaluate(self.devices, start, tree, 0, selection, steering))?;
        let time = run.clock.charge_wait(self.devices, |phases| &mut phases.verify);
        Ok((choices, time + run.clock.take_commit_time()))
    }

    /// Moves both models to the end of the path, and returns the time that the draft took.
    ///
    /// Nothing waits for the devices here, so the caller streams the text and prepares the next draft meanwhile.
    pub fn commit(&mut self, run: &mut Run, proposal: &Proposal, path: &[usize]) -> Result<Duration> {
        let (start, proposer) = (run.position, self.proposer.as_deref_mut().filter(|_| run.shape.budget > 0));
        let has_draft = proposer.is_some();
        run.drafter(proposer).0.commit(self.devices, start, proposal, path)?;
        let intake_time = run.clock.charge(|phases| if has_draft { &mut phases.draft } else { &mut phases.commit });
        self.target.commit(self.devices, run.position, path)?;
        run.clock.charge(|phases| &mut phases.commit);
        run.position += path.len();
        Ok(intake_time)
    }

    /// Tells the sizing what the step cost, and what the target made of the draft's candidates.
    fn learn(
        &mut self,
        run: &mut Run,
        mut proposal: Proposal,
        path: &[usize],
        choices: &[Choice],
        times: [Duration; 2],
    ) {
        let (Some(sizing), proposer) = (&mut self.sizing, self.proposer.as_deref()) else { return };
        let [target_time, intake_time] = times;
        match proposal.take_effort(path) {
            Some(mut effort) => {
                effort.first += intake_time;
                let mut walk = path.iter().map(|&node| (proposal.candidates(proposer, node), choices[node].token));
                sizing.learn((choices.len(), target_time), &effort, &mut walk);
            }
            None => sizing.learn_undrafted((choices.len(), target_time), path.len()),
        }
        run.clock.charge(|phases| &mut phases.tree);
    }
}
