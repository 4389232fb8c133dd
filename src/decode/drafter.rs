//! The guessing side of the loop: it makes each step's forest, and lets the model draft follow each text through the steps
//! that it sits out.

use std::time::Duration;

use anyhow::Result;

use super::clock::Clock;
use super::proposal::Proposal;
use super::sizing::{DraftCost, Profile, Sizing, StepContext};
use crate::backend::{MAX_ROWS, Place};
use crate::constraint::Rules;
use crate::draft::{
    Anchor, Candidates, DraftModel, DraftState, Ending, FixedBudget, Forest, FrontierNode, Growth, Kept, Lookup, Odds,
    Seed, Shape, Sources, TreePolicy, grow,
};
use crate::model::{Chunk, Devices};

/// The most tokens of a step that the model draft sits out. A backlog of taps always has room for so many more.
const MOST_SET_ASIDE: usize = 64;

/// One run, as the drafter sees it.
pub struct Guesser<'a> {
    pub anchor: Anchor<'a>,
    pub state: &'a mut DraftState,
    pub lookup: Option<(&'a Lookup, &'a Odds)>,
    pub rules: &'a mut Rules,
    pub ending: Ending<'a>,
    /// The run's profile, if a sizing chooses its trees. Otherwise its budget is filled.
    pub profile: Option<Profile>,
    /// The run's number among the members of the model draft's step, once it has one.
    pub member: Option<usize>,
}

impl Guesser<'_> {
    fn seed<'s>(&'s mut self, draft: Option<&'s dyn Candidates>) -> Seed<'s> {
        // A fixed budget is filled up to the last step, so that its steps can be timed and compared with published ones.
        let (Anchor { token, shape, rule, .. }, ending) =
            (self.anchor, self.profile.map_or(Ending::NEVER, |_| self.ending));
        let sources = Sources { draft, lookup: self.lookup, rules: self.rules, ending, temperature: rule.divisor() };
        Seed { sources, anchor: token, shape }
    }
}

pub struct Drafter<'a, 'd> {
    pub devices: &'a mut Devices,
    pub draft: Option<&'a mut (dyn DraftModel + 'd)>,
    pub clock: &'a mut Clock,
    /// The most rows in the target's pass.
    pub rows: usize,
    pub guessers: Vec<Guesser<'a>>,
}

impl Drafter<'_, '_> {
    /// Makes a tree for each run. The cost is `None` if the model draft did not run.
    pub fn propose(&mut self, sizing: &mut dyn Sizing) -> Result<(Vec<Proposal>, Option<DraftCost>)> {
        let context = self.context();
        let is_wanted = !context.profiles.is_empty() && sizing.start_step(context);
        let mut catching_up = Duration::ZERO;
        if self.enrol(is_wanted) > 0 {
            catching_up = self.catch_up()?;
            self.begin(if is_wanted { sizing.breadth() } else { usize::MAX }, is_wanted && sizing.wants_long_block())?;
        }
        let (proposals, cost) = self.develop(Some(sizing))?;
        Ok((proposals, cost.map(|cost| DraftCost { catching_up, ..cost })))
    }

    pub fn context(&self) -> StepContext {
        let (runs, sized) = (self.guessers.len(), self.guessers.iter().filter(|own| own.profile.is_some()));
        let chance = |own: &Guesser<'_>| own.lookup.map_or(0.0, |(lookup, odds)| lookup.best_chance(odds));
        StepContext {
            runs,
            profiles: sized.clone().filter_map(|own| own.profile).collect(),
            position: self.guessers.iter().map(|own| own.anchor.start).sum::<usize>() / runs,
            backlog: sized.clone().map(|own| own.state.backlog.len()).sum(),
            looked_up: sized.map(chance).fold(1.0, f32::min),
            draft: self.draft.as_deref().map(DraftModel::traits),
        }
    }

    /// Chooses the members of the model draft's step, and returns their number. `is_wanted` is the sizing's word.
    pub fn enrol(&mut self, is_wanted: bool) -> usize {
        let (mut members, mut rows) = (0, 0);
        for own in self.guessers.iter_mut().filter(|_| self.draft.is_some()) {
            // Runs that last drafted in different steps may have more pending tokens than one pass takes.
            let own_rows = 1 + if own.state.backlog.is_empty() { own.state.pending.len() } else { 0 };
            if own.anchor.shape.budget > 0 && (is_wanted || own.profile.is_none()) && rows + own_rows <= self.rows {
                (own.member, members, rows) = (Some(members), members + 1, rows + own_rows);
            } else {
                own.anchor.shape.budget = own.anchor.shape.budget.min(MOST_SET_ASIDE - 1);
            }
        }
        members
    }

    /// Lets the draft take in the steps that it sat out for each member, and returns the time that this took.
    fn catch_up(&mut self) -> Result<Duration> {
        let draft = self.draft.as_deref_mut().expect("only a model draft has members");
        let mut behind =
            self.guessers.iter_mut().filter(|own| own.member.is_some() && !own.state.backlog.is_empty()).peekable();
        if behind.peek().is_none() {
            return Ok(Duration::ZERO);
        }
        behind
            .try_for_each(|own| take_in_backlog(self.devices, draft, own.anchor.place, own.anchor.start, own.state))?;
        Ok(self.clock.charge_wait(self.devices, |phases| &mut phases.draft))
    }

    /// Runs the model draft's first pass for its members. It lists a sized run's candidates for a budget of `breadth` at most.
    pub fn begin(&mut self, breadth: usize, long_block: bool) -> Result<()> {
        let anchors = self.guessers.iter().filter(|own| own.member.is_some()).map(|own| {
            let breadth = own.profile.map_or(usize::MAX, |_| breadth);
            let shape = Shape { budget: own.anchor.shape.budget.min(breadth), ..own.anchor.shape };
            let is_mixed = own.lookup.is_some() || own.rules.affects_guesses();
            (Anchor { shape: if is_mixed { shape.mixed() } else { shape }, ..own.anchor }, &*own.state)
        });
        let draft = self.draft.as_deref_mut().expect("only a model draft has members");
        draft.begin(self.devices, &Vec::from_iter(anchors), long_block)
    }

    /// Grows the trees, with as many further passes of the draft as they are worth. Any members must have been begun.
    /// Lookup and a grammar's forced tokens cost next to nothing, so they serve the other runs too.
    pub fn develop(&mut self, sizing: Option<&dyn Sizing>) -> Result<(Vec<Proposal>, Option<DraftCost>)> {
        let has_members = self.guessers.iter().any(|own| own.member.is_some());
        let traits = self.draft.as_deref().filter(|_| has_members).map(DraftModel::traits).unwrap_or_default();
        let mut cost = DraftCost::default();
        if has_members {
            cost.first = self.clock.charge_wait(self.devices, |phases| &mut phases.draft);
        }
        loop {
            let (fixed, mut sized, policy) = self.grow(sizing);
            // A fixed budget is filled whatever the draft thinks of lookup's guesses.
            let sized_runs = self.guessers.iter().filter(|own| own.profile.is_some() && traits.reads_runs);
            for (own, growth) in sized_runs.zip(&mut sized.trees) {
                own.lookup
                    .iter()
                    .for_each(|(lookup, odds)| growth.add_runs(lookup, odds, own.anchor.shape.budget, own.ending));
            }
            if traits.pays_to_explore {
                policy.narrow_frontier(&mut sized);
                cost.first += self.clock.charge(|phases| &mut phases.tree);
                let trees =
                    in_order(&self.guessers, &fixed.trees, &sized.trees).filter(|(own, _)| own.member.is_some());
                let frontiers = Vec::from_iter(trees.map(|(own, growth)| (own.anchor.place, &growth.frontier)));
                if self.draft.as_deref_mut().expect("the step has members").explore(self.devices, &frontiers)? {
                    cost.further += self.clock.charge(|phases| &mut phases.draft);
                    cost.passes.push(frontiers.iter().flat_map(|(_, own)| &own.nodes).map(FrontierNode::rows).sum());
                    continue;
                }
            }
            sized.truncate(policy.best_size(&sized));
            let proposals = in_order(&self.guessers, fixed.trees, sized.trees);
            let proposals =
                proposals.map(|(own, growth)| Proposal { growth, member: own.member, is_sized: own.profile.is_some() });
            cost.first += self.clock.charge(|phases| &mut phases.tree);
            return Ok((proposals.collect(), has_members.then_some(cost)));
        }
    }

    /// Grows the forest of the runs with fixed budgets, and then in the rows that are left that of the sized runs.
    fn grow<'s>(&mut self, sizing: Option<&'s dyn Sizing>) -> (Forest, Forest, Box<dyn TreePolicy + 's>) {
        let (draft, roots, mut seeds) = (self.draft.as_deref(), self.guessers.len(), [Vec::new(), Vec::new()]);
        for own in &mut self.guessers {
            let candidates = draft.zip(own.member).map(|(draft, member)| draft.candidates(member));
            seeds[usize::from(own.profile.is_some())].push(own.seed(candidates));
        }
        let [fixed, sized] = seeds;
        let fixed = grow(fixed, self.rows - roots, &FixedBudget);
        let other_rows = roots + fixed.order.len();
        let room = sized.iter().map(|seed| seed.shape.budget).sum::<usize>().min(self.rows - other_rows);
        let policy = match sizing.filter(|_| !sized.is_empty()) {
            Some(sizing) => sizing.tree_policy(other_rows, room),
            None => Box::new(FixedBudget),
        };
        (fixed, grow(sized, room, &*policy), policy)
    }

    /// The tree of a lone run whose guesses are these alone.
    pub fn grow_alone(&mut self, candidates: &dyn Candidates, sizing: &dyn Sizing) -> Growth {
        let (own, budget) = (&mut self.guessers[0], self.rows - 1);
        let budget = budget.min(own.anchor.shape.budget);
        let policy = if own.profile.is_some() { sizing.tree_policy(1, budget) } else { Box::new(FixedBudget) };
        let mut seed = own.seed(Some(candidates));
        seed.sources.lookup = None;
        let mut forest = grow(vec![seed], budget, &*policy);
        forest.truncate(policy.best_size(&forest));
        forest.trees[0].keep_candidates(Some(candidates));
        forest.trees.remove(0)
    }
}

/// Each run, and its tree from the fixed or the sized ones.
fn in_order<'g, 'a, T, I: IntoIterator<Item = T>>(
    guessers: &'g [Guesser<'a>],
    fixed: I,
    sized: I,
) -> impl Iterator<Item = (&'g Guesser<'a>, T)> {
    let mut trees = [fixed.into_iter(), sized.into_iter()];
    guessers
        .iter()
        .map(move |own| (own, trees[usize::from(own.profile.is_some())].next().expect("each run has a tree")))
}

/// Moves the draft to the end of each path. It commits those of its members, and sets the others aside.
///
/// A backlog costs a trip through the host for each token, and a commit one small pass for all runs together. So with several
/// runs, a draft that can commit what it has not drafted does that.
pub fn follow(
    devices: &mut Devices,
    draft: &mut dyn DraftModel,
    [members, others]: &mut [Vec<Kept<'_>>; 2],
) -> Result<()> {
    let commits_all = members.len() + others.len() > 1 && !draft.traits().pays_to_explore;
    members.extend(others.extract_if(.., |kept| commits_all && kept.state.backlog.is_empty()));
    if !members.is_empty() {
        draft.commit(devices, members)?;
    }
    let rows = others.iter().flat_map(Kept::rows).max().map(|last| last + 1);
    let taps = draft.feed().zip(rows).map(|(feed, rows)| feed.download(devices, rows)).transpose()?.unwrap_or_default();
    for kept in others {
        let (tokens, width) = (Vec::from_iter(kept.tokens()), taps.len() / rows.unwrap_or(1));
        let own_taps = Vec::from_iter(kept.rows().map(|row| &taps[row * width..][..width]));
        own_taps.into_iter().for_each(|row| kept.state.backlog_taps.extend_from_slice(row));
        kept.state.backlog.extend(tokens);
        // A draft without taps can wait until it is wanted again, which may be never.
        if commits_all || width > 0 && kept.state.backlog.len() + MOST_SET_ASIDE > MAX_ROWS {
            take_in_backlog(devices, draft, kept.place, kept.start + kept.path.len(), kept.state)?;
        }
    }
    Ok(())
}

/// `end` is the length of the text that the target has committed.
fn take_in_backlog(
    devices: &mut Devices,
    draft: &mut dyn DraftModel,
    place: Place<'_>,
    end: usize,
    state: &mut DraftState,
) -> Result<()> {
    let tokens = std::mem::take(&mut state.backlog);
    draft.feed().map_or(Ok(()), |feed| feed.upload(devices, &state.backlog_taps))?;
    // The memory is kept, since the first write to fresh pages takes longer than the copy.
    state.backlog_taps.clear();
    let chunk = Chunk { place, start: end - tokens.len(), tokens: &tokens, is_short_prompt: true };
    draft.prefill(devices, &mut [(chunk, state)])?;
    // Otherwise the next pass would be blamed for this time.
    devices.synchronize()
}
