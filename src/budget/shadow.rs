//! One answer serves every budget.
//!
//! The answer does not depend on the draft, so it is made by plain steps. Beside it, each *run* has the draft propose
//! wherever a run with its budget would start a step, and follows that tree as the tokens come. A run's steps are thus
//! those of a real run, and its draft's time is real. Only the target's passes are left out, to be priced by their rows.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::auto::{Curve, Policy};
use crate::decode::{Clock, Decoder, Drafter, Effort, Finish, Proposal, Run, Sizing};
use crate::draft::{Anchor, Candidate, Proposer, Shape};
use crate::support::Interrupted;
use crate::tree::MAX_NODES;

/// A step whose tree the answer has not yet left.
struct OpenStep {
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
    open_step: Option<OpenStep>,
}

impl BudgetRun {
    pub fn new(shape: Shape, policy: Option<(Policy, Curve)>) -> Self {
        Self { shape, policy, steps: [0; MAX_NODES], draft_time: Duration::ZERO, open_step: None }
    }

    fn wants_draft(&mut self, position: usize) -> bool {
        self.policy.as_mut().is_none_or(|(policy, _)| policy.start_step(position))
    }

    fn start_step(&mut self, proposal: Proposal, proposer: &dyn Proposer) {
        let size = proposal.growth.tree.size();
        self.steps[size - 1] += 1;
        self.draft_time += proposal.effort.as_ref().map_or(Duration::ZERO, |effort| effort.first + effort.further);
        let studied = if self.policy.is_some() { size } else { 0 };
        let candidates = (0..studied).map(|node| proposal.candidates(proposer, node).to_vec()).collect();
        self.open_step = Some(OpenStep { proposal, candidates, walked: Vec::new(), node: 0 });
    }

    fn follow(&mut self, token: u32) {
        let Some(mut open_step) = self.open_step.take() else { return };
        open_step.walked.push((open_step.node, token));
        let OpenStep { proposal: Proposal { growth, effort, .. }, candidates, walked, node } = &mut open_step;
        if let Some(child) = growth.tree.child(*node, token) {
            *node = child;
            self.open_step = Some(open_step);
        } else if let Some((policy, curve)) = &mut self.policy {
            let (rows, mut walk) =
                (growth.tree.size(), walked.iter().map(|&(node, token)| (&candidates[node][..], token)));
            let time = Duration::from_secs_f64(curve.at(rows) / 1e3);
            match effort {
                Some(effort) => policy.learn((rows, time), effort, &mut walk),
                None => policy.learn_plain(time),
            }
        }
    }
}

/// Answers a prompt, or as much of it as there is time for. Returns the tokens after the first, which is also how far the
/// caches then reach beyond the prompt. The shape of `answer` must hold that of every run.
pub fn shadow(decoder: &mut Decoder<'_>, mut answer: Run, runs: &mut [BudgetRun], deadline: Instant) -> Result<usize> {
    for run in runs.iter_mut() {
        run.open_step = None;
        run.policy.iter_mut().for_each(|(policy, _)| policy.start_prompt());
    }
    while answer.is_prefilling() {
        decoder.step(&mut answer);
    }
    let mut intake = Duration::ZERO;
    while answer.finish().is_none() && (answer.stats().steps() == 0 || Instant::now() < deadline) {
        let anchor = answer.anchor();
        start_steps(decoder, anchor, runs, intake)?;

        let mut root = Proposal::plain(anchor.token);
        root.effort = Some(Effort::default());
        let (choices, _) = decoder.verify(&mut answer, &root.growth.tree)?;
        answer.accept(&root, &choices)?;
        runs.iter_mut().for_each(|run| run.follow(choices[0].token));

        intake = decoder.commit(&mut answer, &root, &[0])?;
        decoder.devices.synchronize()?;
        intake += answer.clock.charge_wait(decoder.devices, |phases| &mut phases.draft);
    }
    let steps = answer.stats().steps();
    match answer.finish().is_some().then(|| answer.into_generation().finish) {
        Some(Finish::Error(error)) => Err(error),
        Some(Finish::Interrupted) => Err(Interrupted.into()),
        _ => Ok(steps),
    }
}

/// Starts a step in each run that has none. `intake` is what the draft took to follow the last token.
fn start_steps(decoder: &mut Decoder<'_>, anchor: Anchor, runs: &mut [BudgetRun], intake: Duration) -> Result<()> {
    let proposer = decoder.proposer.as_deref_mut().expect("a sweep has a draft");
    let mut drafter = Drafter { proposer, backlog: &mut Vec::new() };
    let mut begun = None;
    for run in runs.iter_mut().filter(|run| run.open_step.is_none()) {
        decoder.monitor.check()?;
        if !run.wants_draft(anchor.start) {
            run.start_step(Proposal::plain(anchor.token), drafter.proposer);
            continue;
        }
        // What a draft that pays for its passes has seen depends on the budget, so each run starts it over.
        let (own, pays) = (Anchor { shape: run.shape, ..anchor }, drafter.proposer.pays_to_explore());
        let (root, time) = match begun.filter(|_| !pays) {
            Some(shared) => shared,
            None => {
                let began = Instant::now();
                let root = drafter.proposer.begin(decoder.devices, if pays { own } else { anchor })?;
                *begun.insert((root, began.elapsed()))
            }
        };
        let sizing = run.policy.as_ref().map(|(policy, _)| policy as _);
        let mut proposal = drafter.develop(decoder.devices, own, root, sizing, &mut Clock::start())?;
        proposal.effort.iter_mut().for_each(|effort| effort.first += time + intake);
        run.start_step(proposal, drafter.proposer);
    }
    if begun.is_none() {
        drafter.proposer.begin(decoder.devices, anchor)?;
    }
    Ok(())
}
