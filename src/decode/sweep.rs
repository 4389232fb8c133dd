//! One answer serves every budget.
//!
//! The answer does not depend on the draft, so it is made by plain steps. Beside it, each *run* has the draft propose
//! wherever a run with its budget would start a step, and follows that tree as the tokens come. A run's steps are thus
//! those of a real run, and its draft's time is real. Only the target's passes are left out, to be priced by their rows.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::Decoder;
use super::auto::{Curve, Effort, Policy};
use super::drafter::{Drafter, Proposal};
use super::output::Output;
use super::stats::Clock;
use crate::draft::{Anchor, Candidate, Shape};
use crate::tree::MAX_NODES;

/// A step whose tree the answer has not yet left.
struct Flight {
    proposal: Proposal,
    /// For each node, if a policy is to learn from them.
    candidates: Vec<Vec<Candidate>>,
    /// The nodes that the answer has passed, and the token after each.
    walked: Vec<(usize, u32)>,
    node: usize,
}

/// One way to decode, and what it would have done so far.
pub struct BudgetRun {
    pub shape: Shape,
    /// For `auto`, with the costs that its steps are said to have.
    pub policy: Option<(Policy, Curve)>,
    /// How many steps had each number of nodes, root excluded.
    pub steps: [usize; MAX_NODES],
    pub draft_time: Duration,
    flight: Option<Flight>,
}

impl BudgetRun {
    pub fn new(shape: Shape, policy: Option<(Policy, Curve)>) -> Self {
        Self { shape, policy, steps: [0; MAX_NODES], draft_time: Duration::ZERO, flight: None }
    }

    fn wants_draft(&mut self, position: usize) -> bool {
        self.policy.as_mut().is_none_or(|(policy, _)| policy.start_step(position))
    }

    fn take_off(&mut self, proposal: Proposal, drafter: &Drafter<'_>) {
        let size = proposal.growth.tree.size();
        self.steps[size - 1] += 1;
        self.draft_time += proposal.effort.as_ref().map_or(Duration::ZERO, |effort| effort.first + effort.further);
        let studied = if self.policy.is_some() { size } else { 0 };
        let candidates = (0..studied).map(|node| drafter.candidates(&proposal, node).to_vec()).collect();
        self.flight = Some(Flight { proposal, candidates, walked: Vec::new(), node: 0 });
    }

    fn follow(&mut self, token: u32) {
        let Some(mut flight) = self.flight.take() else { return };
        flight.walked.push((flight.node, token));
        let Flight { proposal: Proposal { growth, effort }, candidates, walked, node } = &mut flight;
        if let Some(child) = growth.tree.child(*node, token) {
            *node = child;
            self.flight = Some(flight);
        } else if let Some((policy, curve)) = &mut self.policy {
            let (rows, walk) = (growth.tree.size(), walked.iter().map(|&(node, token)| (&candidates[node][..], token)));
            let time = Duration::from_secs_f64(curve.at(rows) / 1e3);
            match effort {
                Some(effort) => policy.learn((rows, time), effort, walk),
                None => policy.learn_plain(time),
            }
        }
    }
}

impl Decoder<'_> {
    /// Answers a prompt, or as much of it as there is time for. Returns the tokens after the first, which is also how
    /// far the caches then reach beyond the prompt. The decoder's shape must hold that of every run.
    pub fn sweep(&mut self, prompt: &[u32], runs: &mut [BudgetRun], deadline: Instant) -> Result<usize> {
        for run in runs.iter_mut() {
            run.flight = None;
            run.policy.iter_mut().for_each(|(policy, _)| policy.start_prompt());
        }
        let mut deaf = |_: &str| ControlFlow::Continue(());
        let mut output = Output::new(self.request, self.tokenizer, self.context - prompt.len(), &mut deaf);
        let first = self.prefill(prompt)?;
        output.first(&first)?;
        let (mut start, mut token, mut intake) = (prompt.len(), first.token, Duration::ZERO);
        while !output.is_finished() && (start == prompt.len() || Instant::now() < deadline) {
            self.launch(self.anchor(start, token), runs, intake)?;

            let root = Proposal { effort: Some(Effort::default()), ..Proposal::plain(token) };
            let choices = self.verify(start, &root.growth.tree, output.stats.steps() + 1)?;
            output.step(&root.growth.tree, &[0], &choices)?;
            runs.iter_mut().for_each(|run| run.follow(choices[0].token));

            let mut clock = Clock::start();
            self.commit(start, &root, &[0], &mut clock)?;
            self.devices.synchronize()?;
            clock.charge(|phases| &mut phases.draft);
            (start, token, intake) = (start + 1, choices[0].token, clock.phases.draft);
        }
        Ok(start - prompt.len())
    }

    /// Starts a step in each run that has none. `intake` is what the draft took to follow the last token.
    fn launch(&mut self, anchor: Anchor, runs: &mut [BudgetRun], intake: Duration) -> Result<()> {
        let drafter = self.drafter.as_mut().expect("a sweep has a draft");
        let mut begun = None;
        for run in runs.iter_mut().filter(|run| run.flight.is_none()) {
            self.monitor.check()?;
            if !run.wants_draft(anchor.start) {
                run.take_off(Proposal::plain(anchor.token), drafter);
                continue;
            }
            // What a draft that pays for its passes has seen depends on the budget, so each run starts it over.
            let (own, pays) = (Anchor { shape: run.shape, ..anchor }, drafter.proposer.pays_to_explore());
            let (root, time) = match begun.filter(|_| !pays) {
                Some(shared) => shared,
                None => {
                    let began = Instant::now();
                    let root = drafter.proposer.begin(self.devices, if pays { own } else { anchor })?;
                    *begun.insert((root, began.elapsed()))
                }
            };
            let policy = run.policy.as_ref().map(|(policy, _)| policy);
            let mut proposal = drafter.develop(self.devices, own, root, policy, &mut Clock::start())?;
            proposal.effort.iter_mut().for_each(|effort| effort.first += time + intake);
            run.take_off(proposal, drafter);
        }
        if begun.is_none() {
            drafter.proposer.begin(self.devices, anchor)?;
        }
        Ok(())
    }
}
