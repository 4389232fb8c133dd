//! The guessing side of the loop: it makes each step's tree, and lets the model draft follow the text through the
//! steps that it sits out.

use anyhow::Result;

use super::clock::Clock;
use super::sizing::{DraftTraits, Effort, Outlook, Sizing};
use crate::backend::{MAX_ROWS, Rule};
use crate::constraint::Rules;
use crate::draft::{
    Anchor, Candidate, DraftNode, Ending, FrontierNode, Growth, Judge, Lookup, Odds, Proposer, Shape, Source, Sources,
    Trusting, grow,
};
use crate::model::Devices;

/// The most tokens of a step that the model draft sits out. Its backlog always has room for so many more.
const MOST_SET_ASIDE: usize = 64;

/// One step's tree.
pub struct Proposal {
    pub growth: Growth,
    /// `None` if the model draft did not run.
    pub effort: Option<Effort>,
    /// Whether the draft had any guess at the next token, even one that was not worth a node.
    pub has_candidates: bool,
}

impl Proposal {
    pub fn plain(anchor: u32) -> Self {
        Self { growth: Growth::root(anchor), effort: None, has_candidates: false }
    }

    /// What the model draft proposed after a node. This must be its latest proposal.
    pub fn candidates<'a>(&'a self, proposer: Option<&'a dyn Proposer>, node: usize) -> &'a [Candidate] {
        self.growth.expansions[node].candidates(proposer)
    }

    /// Who guessed a node's token.
    pub fn source(&self, node: usize) -> Source {
        self.growth.sources[node]
    }

    /// Tells lookup's odds what the target chose at each node that it reached.
    pub fn teach(&self, odds: &mut Odds, walk: impl Iterator<Item = (usize, u32)>) {
        odds.age();
        walk.for_each(|(node, token)| self.growth.expansions[node].teach(odds, token));
    }

    /// The model draft's effort, with what it brought to the accepted path.
    pub fn take_effort(&mut self, path: &[usize]) -> Option<Effort> {
        let (mut effort, Growth { tree, expansions, .. }) = (self.effort.take()?, &self.growth);
        for (depth, (&parent, &node)) in (1..).zip(path.iter().zip(&path[1..])) {
            effort.undrafted += usize::from(!expansions[node].is_drafted);
            effort.own_depths.extend((!expansions[parent].is_offered(tree.tokens()[node])).then_some(depth));
        }
        Some(effort)
    }
}

pub struct Drafter<'a, 'p> {
    pub proposer: Option<&'a mut (dyn Proposer + 'p)>,
    /// The tokens of the steps that the model draft sat out. It takes them in together, as it does a prompt, which
    /// costs far less than a pass for each.
    pub backlog: &'a mut Vec<u32>,
    pub lookup: Option<(&'a Lookup, &'a Odds)>,
    pub rules: &'a mut Rules,
    pub ending: Ending<'a>,
}

impl<'a> Drafter<'a, '_> {
    /// Without a sizing, the budget is filled.
    pub fn propose(
        &mut self,
        devices: &mut Devices,
        mut anchor: Anchor,
        mut sizing: Option<&mut (dyn Sizing + 'static)>,
        clock: &mut Clock,
    ) -> Result<Proposal> {
        let is_wanted = sizing.as_mut().is_none_or(|sizing| sizing.start_step(self.outlook(anchor.start)));
        let sizing = sizing.as_deref();
        if !is_wanted || self.proposer.is_none() {
            return Ok(self.without_draft(anchor, sizing, clock));
        }
        if self.proposer.as_mut().is_some_and(|proposer| proposer.sits_out()) {
            return Ok(Proposal::plain(anchor.token));
        }
        if !self.backlog.is_empty() {
            self.catch_up(devices, anchor.start)?;
            clock.charge_wait(devices, |phases| &mut phases.draft);
        }
        anchor.long_block = sizing.is_some_and(Sizing::wants_long_block);
        let budget = anchor.shape.budget.min(sizing.map_or(usize::MAX, Sizing::breadth));
        let root = self.begin(devices, Anchor { shape: Shape { budget, ..anchor.shape }, ..anchor })?;
        self.develop(devices, anchor, root, sizing, clock)
    }

    pub fn outlook(&self, position: usize) -> Outlook {
        let draft = self.proposer.as_deref();
        let draft = draft.map(|own| DraftTraits {
            pays_to_explore: own.pays_to_explore(),
            reads_runs: own.reads_runs(),
            block_depth: own.block_depth(),
        });
        let looked_up = self.lookup.map_or(0.0, |(lookup, odds)| lookup.best_chance(odds));
        Outlook { position, looked_up, draft }
    }

    /// Runs the model draft's first pass of a step.
    pub fn begin(&mut self, devices: &mut Devices, anchor: Anchor) -> Result<DraftNode> {
        let is_mixed = self.lookup.is_some() || self.rules.affects_guesses();
        let proposer = self.proposer.as_mut().expect("only a model draft is begun");
        proposer.begin(devices, Anchor { shape: if is_mixed { anchor.shape.mixed() } else { anchor.shape }, ..anchor })
    }

    /// Grows the tree of a step that has been begun.
    pub fn develop(
        &mut self,
        devices: &mut Devices,
        anchor: Anchor,
        root: DraftNode,
        sizing: Option<&(dyn Sizing + 'static)>,
        clock: &mut Clock,
    ) -> Result<Proposal> {
        let judge = judge(sizing, anchor.shape);
        let mut effort = Effort { first: clock.charge_wait(devices, |phases| &mut phases.draft), ..Effort::default() };
        loop {
            let mut growth = self.grow(anchor, Some(root), &*judge, self.ending_for(sizing));
            let proposer = self.proposer.as_deref_mut().expect("the step has been begun");
            // A fixed budget is filled whatever the draft thinks of lookup's guesses.
            if let Some((lookup, odds)) = self.lookup.filter(|_| sizing.is_some() && proposer.reads_runs()) {
                growth.add_runs(lookup, odds, anchor.shape.budget, self.ending);
            }
            if proposer.pays_to_explore() {
                judge.narrow_frontier(&mut growth, proposer);
            }
            effort.first += clock.charge(|phases| &mut phases.tree);
            if !proposer.explore(devices, &growth.frontier)? {
                growth.truncate(judge.best_size(&growth));
                let has_candidates = !proposer.candidates(root).is_empty();
                return Ok(Proposal { growth, effort: Some(effort), has_candidates });
            }
            effort.further += clock.charge(|phases| &mut phases.draft);
            effort.passes.push(growth.frontier.nodes.iter().map(FrontierNode::rows).sum());
        }
    }

    /// The tree of a step without the model draft. Lookup and a grammar's forced tokens cost next to nothing.
    pub fn without_draft(
        &mut self,
        mut anchor: Anchor,
        sizing: Option<&(dyn Sizing + 'static)>,
        clock: &mut Clock,
    ) -> Proposal {
        if self.proposer.is_some() {
            anchor.shape.budget = anchor.shape.budget.min(MOST_SET_ASIDE - 1);
        }
        let judge = judge(sizing, anchor.shape);
        let mut growth = self.grow(anchor, None, &*judge, self.ending_for(sizing));
        growth.truncate(judge.best_size(&growth));
        clock.charge(|phases| &mut phases.tree);
        Proposal { growth, effort: None, has_candidates: false }
    }

    /// A fixed budget is filled up to the last step, so that its steps can be timed and compared with published ones.
    fn ending_for(&self, sizing: Option<&(dyn Sizing + 'static)>) -> Ending<'a> {
        sizing.map_or(Ending::NEVER, |_| self.ending)
    }

    fn grow(&mut self, anchor: Anchor, root: Option<DraftNode>, judge: &dyn Judge, ending: Ending<'_>) -> Growth {
        let proposer = self.proposer.as_deref().map(|own| own as &dyn Proposer);
        let mut sources = Sources {
            draft: proposer.zip(root),
            lookup: self.lookup.filter(|_| proposer.is_none_or(|own| own.shares_tree())),
            rules: self.rules,
            ending,
            temperature: if let Rule::SharedNoise(sampling) = anchor.rule { sampling.temperature } else { 1.0 },
        };
        grow(&mut sources, anchor.token, anchor.shape, judge)
    }

    /// The target has kept this path of the proposal that it verified at `start`.
    pub fn commit(&mut self, devices: &mut Devices, start: usize, proposal: &Proposal, path: &[usize]) -> Result<()> {
        let (Some(proposer), tree) = (&mut self.proposer, &proposal.growth.tree) else { return Ok(()) };
        if proposal.effort.is_some() {
            return proposer.commit(devices, start, tree, path);
        }
        proposer.set_aside(devices, path)?;
        self.backlog.extend(path.iter().map(|&node| tree.tokens()[node]));
        if self.backlog.len() + MOST_SET_ASIDE > MAX_ROWS {
            self.catch_up(devices, start + path.len())?;
        }
        Ok(())
    }

    fn catch_up(&mut self, devices: &mut Devices, end: usize) -> Result<()> {
        if let Some(proposer) = &mut self.proposer {
            proposer.prefill(devices, end - self.backlog.len(), self.backlog)?;
        }
        self.backlog.clear();
        // Otherwise the next pass would be blamed for this time.
        devices.synchronize()
    }
}

fn judge<'a>(sizing: Option<&'a (dyn Sizing + 'static)>, shape: Shape) -> Box<dyn Judge + 'a> {
    sizing.map_or_else(|| Box::new(Trusting) as _, |sizing| sizing.judge(shape.budget))
}
