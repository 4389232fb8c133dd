//! One step of some requests. Plain decoding is the same step with trees that have only their roots.
//!
//! ```text
//! anchors ─► draft a forest ─► verify all nodes in one pass ─► accept a path of each tree ─► commit them ─► next anchors
//! ```

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;

use super::clock::Clock;
use super::drafter::{Drafter, follow};
use super::overrides;
use super::proposal::Proposal;
use super::run::RunState;
use super::sizing::{DraftCost, Sizing};
use super::steering::run_steered;
use crate::backend::{Choice, Commit, Pass, Rows};
use crate::draft::{DraftModel, DraftTraits, Kept};
use crate::model::{Devices, Holders, Staged};
use crate::support::Monitor;

/// The loaded models. They keep nothing of any request but in its pages and its slot.
pub struct Decoder {
    pub devices: Devices,
    pub target: Staged,
    pub draft: Option<Box<dyn DraftModel>>,
    pub clock: Clock,
    pub monitor: Arc<dyn Monitor>,
}

/// The nodes of a tree that the target reached, each with the token that it chose there. A run that failed has none.
type Walked = Vec<(usize, u32)>;

impl Decoder {
    pub fn holders(&self) -> Holders {
        Holders([self.target.holders(), self.draft.as_ref().map(|draft| draft.holders()).unwrap_or_default()].concat())
    }

    /// The traits of the model draft, or none at all without one.
    pub fn draft_traits(&self) -> DraftTraits {
        self.draft.as_ref().map(|draft| draft.traits()).unwrap_or_default()
    }

    /// An error is the devices' or an interruption, and so concerns all runs. A run's own failure ends that run alone.
    pub fn step(&mut self, runs: &mut [&mut RunState], sizing: &mut dyn Sizing) -> Result<()> {
        self.monitor.check()?;
        self.clock.start_step();
        let (proposals, cost) = self.draft(runs, sizing)?;
        let (choices, verify_time) = self.verify(runs, &proposals)?;
        let walked = self.accept(runs, &proposals, choices);
        if runs.iter().any(|run| run.finish().is_none()) {
            let intake_time = self.commit(runs, &proposals, &walked)?;
            let cost = cost.map(|cost| DraftCost { first: cost.first + intake_time, ..cost });
            self.learn(sizing, &proposals, &walked, cost, verify_time);
        }
        runs.iter_mut().for_each(|run| run.output.stats.phases.add(&self.clock.phases));
        Ok(())
    }

    fn draft(
        &mut self,
        runs: &mut [&mut RunState],
        sizing: &mut dyn Sizing,
    ) -> Result<(Vec<Proposal>, Option<DraftCost>)> {
        let script = overrides::scripted_step(runs, self.target.vocabulary());
        let (devices, draft, clock) = (&mut self.devices, self.draft.as_deref_mut(), &mut self.clock);
        let guessers = runs.iter_mut().map(|run| run.guesser()).collect();
        let mut drafter = Drafter { devices, draft, clock, rows: self.target.rows, guessers };
        match script {
            Some(script) => script.propose(&mut drafter, sizing),
            None => drafter.propose(sizing),
        }
    }

    /// Returns the target's choice after each node of each tree, and the time that the target has taken since its last pass.
    pub fn verify(
        &mut self,
        runs: &mut [&mut RunState],
        proposals: &[Proposal],
    ) -> Result<(Vec<Result<Vec<Choice>>>, Duration)> {
        let (mut batch, mut rules) = (Vec::new(), Vec::new());
        for (run, (log_offset, proposal)) in runs.iter_mut().zip(with_first_rows(proposals)) {
            run.overrides.check_step(run.stats().steps() + 1)?;
            let (tree, selection) = (&proposal.growth.tree, run.request().selection());
            let pass = Pass::new(run.position, Rows::Nodes { tree, first: 0 });
            batch.push(Pass { place: run.lease.place(), log_offset, selection, ..pass });
            rules.push((&mut run.rules, tree));
        }
        let choices = run_steered(batch, &mut rules, &mut |batch| self.target.evaluate(&mut self.devices, batch))?;
        let time = self.clock.charge_wait(&mut self.devices, |phases| &mut phases.verify);
        Ok((choices, time + self.clock.take_commit_time()))
    }

    pub fn accept(
        &mut self,
        runs: &mut [&mut RunState],
        proposals: &[Proposal],
        choices: Vec<Result<Vec<Choice>>>,
    ) -> Vec<Walked> {
        let (traffic, mut walked) = (self.devices.take_expert_traffic(), Vec::new());
        for ((run, proposal), choices) in runs.iter_mut().zip(proposals).zip(choices) {
            run.output.stats.experts = traffic.map(|own| own.plus(run.stats().experts.unwrap_or_default()));
            let own = choices.and_then(|choices| run.accept(proposal, choices, self.draft.as_deref()));
            walked.push(own.map_err(|error| run.fail(error, &*self.monitor)).unwrap_or_default());
        }
        self.clock.charge(|phases| &mut phases.accept);
        walked
    }

    /// Moves both models to the end of the path of each run that goes on, and returns the time that the draft took.
    ///
    /// Nothing waits for the target's devices here, so the caller streams the text and prepares the next draft meanwhile.
    pub fn commit(
        &mut self,
        runs: &mut [&mut RunState],
        proposals: &[Proposal],
        walked: &[Walked],
    ) -> Result<Duration> {
        let paths = Vec::from_iter(walked.iter().map(|walked| Vec::from_iter(walked.iter().map(|&(node, _)| node))));
        let (mut commits, mut kept) = (Vec::new(), [Vec::new(), Vec::new()]);
        let trees = with_first_rows(proposals).zip(&paths);
        for (run, ((first_row, proposal), path)) in runs.iter_mut().zip(trees).filter(|(run, _)| run.finish().is_none())
        {
            let (place, start, tree) = (run.lease.place(), run.position, &proposal.growth.tree);
            run.position += path.len();
            commits.push(Commit { place, start, log_offset: first_row, path });
            let (member, state) = (proposal.member.unwrap_or_default(), &mut run.draft);
            let own = Kept { member, place, start, tree, path, first_row, state };
            kept[usize::from(proposal.member.is_none())].extend((run.shape.budget > 0).then_some(own));
        }
        let mut intake_time = Duration::ZERO;
        if let Some(draft) = self.draft.as_deref_mut().filter(|_| kept.iter().any(|kept| !kept.is_empty())) {
            follow(&mut self.devices, draft, &mut kept)?;
            intake_time = self.clock.charge(|phases| &mut phases.draft);
        }
        self.target.commit(&mut self.devices, &commits)?;
        self.clock.charge(|phases| &mut phases.commit);
        Ok(intake_time)
    }

    /// Tells the sizing what the step cost, and what the target made of the draft's candidates.
    fn learn(
        &mut self,
        sizing: &mut dyn Sizing,
        proposals: &[Proposal],
        walked: &[Walked],
        cost: Option<DraftCost>,
        time: Duration,
    ) {
        let sized = proposals.iter().zip(walked).filter(|(proposal, _)| proposal.is_sized);
        if sized.clone().next().is_some() && sized.clone().all(|(_, walked)| !walked.is_empty()) {
            let walks = Vec::from_iter(sized.map(|(proposal, walked)| proposal.walk(self.draft.as_deref(), walked)));
            let rows = proposals.iter().map(|proposal| proposal.growth.tree.size()).sum();
            sizing.learn((rows, time), cost.as_ref(), &walks);
            self.clock.charge(|phases| &mut phases.tree);
        }
    }
}

/// Each proposal, after the row of its root in the target's pass.
fn with_first_rows(proposals: &[Proposal]) -> impl Iterator<Item = (usize, &Proposal)> {
    proposals.iter().scan(0, |next, own| Some((std::mem::replace(next, *next + own.growth.tree.size()), own)))
}
