//! The draft's side of the loop: it makes each step's tree, and follows the text through plain steps.

use anyhow::Result;

use super::clock::Clock;
use super::output::Source;
use super::sizing::{Effort, Sizing};
use crate::draft::{Anchor, Candidate, DraftNode, Growth, Proposer, Shape, Trusting, grow};
use crate::model::{Devices, PREFILL_CHUNK};

/// One step's tree.
pub struct Proposal {
    pub growth: Growth,
    /// `None` in a plain step.
    pub effort: Option<Effort>,
    /// Whether the draft had any guess at the next token, even one that was not worth a node.
    pub has_candidates: bool,
    is_lookup: bool,
}

impl Proposal {
    pub fn plain(anchor: u32) -> Self {
        Self { growth: Growth::root(anchor, None), effort: None, has_candidates: false, is_lookup: false }
    }

    /// What the draft proposed after a node. This must be its latest proposal.
    pub fn candidates<'a>(&self, proposer: &'a dyn Proposer, node: usize) -> &'a [Candidate] {
        self.growth.draft_nodes[node].map_or(&[], |draft_node| proposer.candidates(draft_node))
    }

    /// Who guessed a node's token.
    pub fn source(&self, node: usize) -> Source {
        match node {
            0 => Source::Target,
            _ if self.is_lookup => Source::Lookup,
            _ => Source::Draft,
        }
    }
}

pub struct Drafter<'a> {
    pub proposer: &'a mut dyn Proposer,
    /// The anchors of plain steps. The draft takes them in together, as it does a prompt, which costs far less than a
    /// pass for each.
    pub backlog: &'a mut Vec<u32>,
}

impl Drafter<'_> {
    /// Without a sizing, the budget is filled.
    pub fn propose(
        &mut self,
        devices: &mut Devices,
        anchor: Anchor,
        sizing: Option<&(dyn Sizing + 'static)>,
        clock: &mut Clock,
    ) -> Result<Proposal> {
        if self.proposer.sits_out() {
            return Ok(Proposal::plain(anchor.token));
        }
        if !self.backlog.is_empty() {
            self.catch_up(devices, anchor.start)?;
            clock.charge_wait(devices, |phases| &mut phases.draft);
        }
        let budget = anchor.shape.budget.min(sizing.map_or(usize::MAX, Sizing::breadth));
        let root = self.proposer.begin(devices, Anchor { shape: Shape { budget, ..anchor.shape }, ..anchor })?;
        self.develop(devices, anchor, root, sizing, clock)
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
        let proposer = &mut *self.proposer;
        let judge = sizing.map_or_else(|| Box::new(Trusting) as _, |sizing| sizing.judge(anchor.shape.budget));
        let mut effort = Effort { first: clock.charge_wait(devices, |phases| &mut phases.draft), ..Effort::default() };
        loop {
            let mut growth = grow(proposer, anchor.token, root, anchor.shape, &*judge);
            if proposer.pays_to_explore() {
                judge.narrow_frontier(&mut growth, proposer);
            }
            effort.first += clock.charge(|phases| &mut phases.tree);
            if !proposer.explore(devices, &growth.frontier)? {
                growth.truncate(judge.best_size(&growth));
                let (has_candidates, is_lookup) = (!proposer.candidates(root).is_empty(), proposer.is_lookup());
                return Ok(Proposal { growth, effort: Some(effort), has_candidates, is_lookup });
            }
            let time = clock.charge(|phases| &mut phases.draft);
            if proposer.pays_to_explore() {
                effort.further += time;
                effort.passes.push(growth.frontier.nodes.len());
            } else {
                effort.first += time;
            }
        }
    }

    /// The target has kept this path of the proposal that it verified at `start`.
    pub fn commit(&mut self, devices: &mut Devices, start: usize, proposal: &Proposal, path: &[usize]) -> Result<()> {
        let tree = &proposal.growth.tree;
        if proposal.effort.is_some() {
            return self.proposer.commit(devices, start, tree, path);
        }
        self.proposer.set_aside(devices)?;
        self.backlog.push(tree.tokens()[0]);
        if self.backlog.len() == PREFILL_CHUNK {
            self.catch_up(devices, start + 1)?;
        }
        Ok(())
    }

    fn catch_up(&mut self, devices: &mut Devices, end: usize) -> Result<()> {
        self.proposer.prefill(devices, end - self.backlog.len(), self.backlog)?;
        self.backlog.clear();
        // Otherwise the next pass would be blamed for this time.
        devices.synchronize()
    }
}
