//! One answer serves every budget.
//!
//! The answer does not depend on the draft, so it is made by plain steps. Beside it, each *run* has the draft propose
//! wherever a run with its budget would start a step, and follows that tree as the tokens come. A run's steps are thus
//! those of a real run, and its draft's time is real. Only the target's passes are left out, to be priced by their rows.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::auto::{Curve, Policy};
use crate::decode::{
    AcceptedBy, Clock, Decoder, DraftCost, Drafter, Finish, Guesser, Profile, Proposal, RunState, Sizing,
};
use crate::draft::{Anchor, DraftModel, DraftState, Growth, Odds, Shape};
use crate::support::Interrupted;
use crate::tree::MAX_NODES;

/// A step whose tree the answer has not yet left.
struct OpenStep {
    proposal: Proposal,
    cost: Option<DraftCost>,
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

    fn start_step(&mut self, mut proposal: Proposal, cost: Option<DraftCost>, draft: Option<&dyn DraftModel>) {
        self.steps[proposal.growth.tree.size() - 1] += 1;
        self.draft_time += cost.as_ref().map_or(Duration::ZERO, |cost| cost.first + cost.further);
        if self.policy.is_some() {
            proposal.growth.keep_candidates(draft.zip(proposal.member).map(|(draft, member)| draft.candidates(member)));
        }
        self.open_step = Some(OpenStep { proposal, cost, walked: Vec::new(), node: 0 });
    }

    fn follow(&mut self, token: u32) {
        let Some(mut open_step) = self.open_step.take() else { return };
        open_step.walked.push((open_step.node, token));
        let OpenStep { proposal, cost, walked, node } = &mut open_step;
        if let Some(child) = proposal.growth.tree.child(*node, token) {
            *node = child;
            self.accepted_by.count(proposal.source(child));
            self.open_step = Some(open_step);
            return;
        }
        proposal.teach(&mut self.odds, walked);
        let Some((policy, curve)) = &mut self.policy else { return };
        let rows = proposal.growth.tree.size();
        policy.learn(
            (rows, Duration::from_secs_f64(curve.at(rows) / 1e3)),
            cost.as_ref(),
            &[proposal.walk(None, walked)],
        );
    }
}

/// Answers a prompt, or as much of it as there is time for. Returns the tokens after the first, which is also how far the
/// caches then reach beyond the prompt. The shape of `answer` must hold that of every run. It takes the first slot and pages.
pub fn shadow(decoder: &mut Decoder, mut answer: RunState, runs: &mut [BudgetRun], deadline: Instant) -> Result<usize> {
    for run in runs.iter_mut() {
        (run.open_step, run.odds) = (None, Odds::beside(decoder.draft.as_deref().map(DraftModel::traits)));
        run.policy.iter_mut().for_each(|(policy, _)| policy.start_prompt(Profile::default()));
    }
    decoder.holders().reset(&mut decoder.devices, 0)?;
    answer.draft = DraftState::empty(decoder.draft_traits());
    while answer.is_prefilling() {
        if Instant::now() >= deadline {
            decoder.monitor.prompt_progress(answer.position, answer.position);
            return Ok(0);
        }
        let tokens = decoder.target.pass_rows(&answer.prompt).min(answer.prompt.len() - answer.position);
        decoder
            .prefill(&mut [(&mut answer, tokens)], false)
            .unwrap_or_else(|error| answer.fail(error, &*decoder.monitor));
    }
    let mut intake = Duration::ZERO;
    while answer.finish().is_none() && Instant::now() < deadline {
        start_steps(decoder, &mut answer, runs, intake)?;

        let (growth, member) = (Growth::root(answer.guesser().anchor.token), decoder.draft.as_ref().map(|_| 0));
        let (root, answer) = (&[Proposal { growth, member, is_sized: false }], &mut [&mut answer]);
        let (choices, _) = decoder.verify(answer, root)?;
        let walked = decoder.accept(answer, root, choices);
        walked[0].iter().for_each(|&(_, token)| runs.iter_mut().for_each(|run| run.follow(token)));

        intake = decoder.commit(answer, root, &walked)?;
        decoder.devices.synchronize()?;
        intake += decoder.clock.charge_wait(&mut decoder.devices, |phases| &mut phases.draft);
    }
    let steps = answer.stats().steps();
    match answer.finish().is_some().then(|| answer.into_generation().finish) {
        Some(Finish::Error(error)) => Err(error),
        Some(Finish::Interrupted) => Err(Interrupted.into()),
        _ => Ok(steps),
    }
}

/// Starts a step in each run that has none. `intake` is what the draft took to follow the last token.
fn start_steps(decoder: &mut Decoder, answer: &mut RunState, runs: &mut [BudgetRun], intake: Duration) -> Result<()> {
    let (widest, traits, has_draft) = (answer.shape, decoder.draft_traits(), decoder.draft.is_some());
    // Whether the block that the draft ran last was the long one, and its time.
    let mut begun: Option<(bool, Duration)> = None;
    for run in runs.iter_mut().filter(|run| run.open_step.is_none()) {
        decoder.monitor.check()?;
        let (uses_lookup, clock) = (answer.request().uses_lookup(run.shape.chain, has_draft), &mut Clock::start());
        let own = answer.guesser();
        let lookup = own.lookup.filter(|_| uses_lookup).map(|(lookup, _)| (lookup, &run.odds));
        let (anchor, profile) =
            (Anchor { shape: run.shape, ..own.anchor }, run.policy.as_ref().map(|_| Profile::default()));
        let (devices, draft, rows) = (&mut decoder.devices, decoder.draft.as_deref_mut(), decoder.target.rows);
        let mut drafter =
            Drafter { devices, draft, clock, rows, guessers: vec![Guesser { anchor, lookup, profile, ..own }] };
        let is_wanted = run.policy.as_mut().is_some_and(|(policy, _)| policy.start_step(drafter.context()));
        let sizing = run.policy.as_ref().map(|(policy, _)| policy as &dyn Sizing);
        let (long_block, is_drafted) = (sizing.is_some_and(Sizing::wants_long_block), drafter.enrol(is_wanted) > 0);
        // What a draft that pays for its passes has seen depends on the budget, so each run starts it over.
        if is_drafted && (traits.pays_to_explore || begun.is_none_or(|(was_long, _)| was_long != long_block)) {
            drafter.guessers[0].anchor.shape = if traits.pays_to_explore { run.shape } else { widest };
            drafter.begin(usize::MAX, long_block)?;
            begun = Some((long_block, drafter.clock.charge(|phases| &mut phases.draft)));
            drafter.guessers[0].anchor.shape = run.shape;
        }
        let (mut proposals, mut cost) = drafter.develop(sizing)?;
        match cost.as_mut().zip(begun) {
            Some((cost, (_, time))) => cost.first += time + intake,
            None => run.draft_time += clock.phases.tree,
        }
        run.start_step(proposals.remove(0), cost, decoder.draft.as_deref());
    }
    if let (None, Some(draft)) = (begun, &mut decoder.draft) {
        let own = answer.guesser();
        draft.begin(&mut decoder.devices, &[(own.anchor, own.state)], false)?;
    }
    Ok(())
}
