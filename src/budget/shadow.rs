//! One answer serves every budget.
//!
//! The answer does not depend on the draft, so it is made by plain steps. Beside it, each *run* has the draft propose
//! wherever a run with its budget would start a step, and follows that tree as the tokens come. A run's steps are thus
//! those of a real run, and its draft's time is real. Only the target's passes are left out, to be priced by their rows.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::auto::{Curve, Policy};
use crate::decode::{AcceptedBy, Clock, Decoder, Drafter, Effort, Finish, Proposal, Run, Sizing};
use crate::draft::{Anchor, Candidate, DraftNode, Odds, Proposer, Shape};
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
    pub accepted_by: AcceptedBy,
    pub draft_time: Duration,
    odds: Odds,
    open_step: Option<OpenStep>,
}

impl BudgetRun {
    pub fn new(shape: Shape, policy: Option<(Policy, Curve)>) -> Self {
        Self {
            shape,
            policy,
            steps: [0; MAX_NODES],
            accepted_by: AcceptedBy::default(),
            draft_time: Duration::ZERO,
            odds: Odds::default(),
            open_step: None,
        }
    }

    fn start_step(&mut self, proposal: Proposal, proposer: Option<&dyn Proposer>) {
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
        let OpenStep { proposal, candidates, walked, node } = &mut open_step;
        if let Some(child) = proposal.growth.tree.child(*node, token) {
            *node = child;
            self.accepted_by.count(proposal.source(child));
            self.open_step = Some(open_step);
            return;
        }
        proposal.teach(&mut self.odds, walked.iter().copied());
        let Some((policy, curve)) = &mut self.policy else { return };
        let (rows, path): (_, Vec<usize>) = (proposal.growth.tree.size(), walked.iter().map(|step| step.0).collect());
        let target = (rows, Duration::from_secs_f64(curve.at(rows) / 1e3));
        let mut walk = walked.iter().map(|&(node, token)| (&candidates[node][..], token));
        match proposal.take_effort(&path) {
            Some(effort) => policy.learn(target, &effort, &mut walk),
            None => policy.learn_undrafted(target, path.len()),
        }
    }
}

/// Answers a prompt, or as much of it as there is time for. Returns the tokens after the first, which is also how far the
/// caches then reach beyond the prompt. The shape of `answer` must hold that of every run.
pub fn shadow(decoder: &mut Decoder<'_>, mut answer: Run, runs: &mut [BudgetRun], deadline: Instant) -> Result<usize> {
    for run in runs.iter_mut() {
        (run.open_step, run.odds) = (None, Odds::beside(decoder.proposer.as_deref()));
        run.policy.iter_mut().for_each(|(policy, _)| policy.start_prompt());
    }
    while answer.is_prefilling() {
        if Instant::now() >= deadline {
            decoder.monitor.prompt_progress(answer.position, answer.position);
            return Ok(0);
        }
        decoder.step(&mut answer);
    }
    let mut intake = Duration::ZERO;
    while answer.finish().is_none() && Instant::now() < deadline {
        let anchor = answer.anchor();
        start_steps(decoder, &mut answer, runs, intake)?;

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
fn start_steps(decoder: &mut Decoder<'_>, answer: &mut Run, runs: &mut [BudgetRun], intake: Duration) -> Result<()> {
    let (anchor, has_draft, backlog) = (answer.anchor(), decoder.proposer.is_some(), &mut Vec::new());
    // The block that the draft ran last, with its root and its time.
    let mut begun: Option<(bool, DraftNode, Duration)> = None;
    for run in runs.iter_mut().filter(|run| run.open_step.is_none()) {
        decoder.monitor.check()?;
        let uses_lookup = answer.request().uses_lookup(run.shape.chain, has_draft);
        let lookup = answer.lookup.as_ref().filter(|_| uses_lookup).map(|lookup| (lookup, &run.odds));
        let mut drafter = Drafter {
            proposer: decoder.proposer.as_deref_mut(),
            backlog,
            lookup,
            rules: &mut answer.rules,
            ending: answer.output.ending(),
        };
        let outlook = drafter.outlook(anchor.start);
        let is_wanted = run.policy.as_mut().is_none_or(|(policy, _)| policy.start_step(outlook));
        let sizing = run.policy.as_ref().map(|(policy, _)| policy as &dyn Sizing);
        let long_block = sizing.is_some_and(Sizing::wants_long_block);
        let (own, clock) = (Anchor { shape: run.shape, long_block, ..anchor }, &mut Clock::start());
        let proposal = match outlook.draft.filter(|_| is_wanted) {
            None => {
                let proposal = drafter.without_draft(own, sizing, clock);
                run.draft_time += clock.phases.tree;
                proposal
            }
            Some(draft) => {
                // What a draft that pays for its passes has seen depends on the budget, so each run starts it over.
                let (_, root, time) =
                    match begun.filter(|&(was_long, ..)| !draft.pays_to_explore && was_long == long_block) {
                        Some(shared) => shared,
                        None => {
                            let (began, shape) =
                                (Instant::now(), if draft.pays_to_explore { own.shape } else { anchor.shape });
                            let root = drafter.begin(decoder.devices, Anchor { shape, ..own })?;
                            *begun.insert((long_block, root, began.elapsed()))
                        }
                    };
                let mut proposal = drafter.develop(decoder.devices, own, root, sizing, &mut Clock::start())?;
                proposal.effort.iter_mut().for_each(|effort| effort.first += time + intake);
                proposal
            }
        };
        run.start_step(proposal, decoder.proposer.as_deref());
    }
    if let (None, Some(proposer)) = (begun, &mut decoder.proposer) {
        proposer.begin(decoder.devices, anchor)?;
    }
    Ok(())
}
