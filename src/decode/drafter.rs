//! The draft's side of the loop: it makes each step's tree, and follows the text through plain steps.

use anyhow::Result;

use super::auto::{Effort, Policy};
use super::stats::Clock;
use crate::draft::{Anchor, Candidate, DraftNode, Growth, Proposer, Shape, Trusting, grow};
use crate::model::{Devices, PREFILL_CHUNK};

/// One step's tree.
pub struct Proposal {
    pub growth: Growth,
    /// `None` in a plain step.
    pub effort: Option<Effort>,
}

impl Proposal {
    pub fn plain(anchor: u32) -> Self {
        Self { growth: Growth::root(anchor, None), effort: None }
    }
}

pub struct Drafter<'a> {
    pub proposer: &'a mut dyn Proposer,
    /// The anchors of plain steps. The draft takes them in together, as it does a prompt, which costs far less than a
    /// pass for each.
    backlog: Vec<u32>,
}

impl<'a> Drafter<'a> {
    pub fn new(proposer: &'a mut dyn Proposer) -> Self {
        Self { proposer, backlog: Vec::new() }
    }

    /// Without a policy, the budget is filled.
    pub fn propose(
        &mut self,
        devices: &mut Devices,
        anchor: Anchor,
        policy: Option<&Policy>,
        clock: &mut Clock,
    ) -> Result<Proposal> {
        if self.proposer.sits_out() {
            return Ok(Proposal::plain(anchor.token));
        }
        if !self.backlog.is_empty() {
            self.catch_up(devices, anchor.start)?;
            clock.charge(|phases| &mut phases.draft);
        }
        let budget = anchor.shape.budget.min(policy.map_or(usize::MAX, Policy::breadth));
        let root = self.proposer.begin(devices, Anchor { shape: Shape { budget, ..anchor.shape }, ..anchor })?;
        self.develop(devices, anchor, root, policy, clock)
    }

    /// Grows the tree of a step that has been begun.
    pub fn develop(
        &mut self,
        devices: &mut Devices,
        anchor: Anchor,
        root: DraftNode,
        policy: Option<&Policy>,
        clock: &mut Clock,
    ) -> Result<Proposal> {
        let (proposer, prices) = (&mut *self.proposer, policy.map(|policy| policy.prices(anchor.shape.budget)));
        let mut effort = Effort { first: clock.charge(|phases| &mut phases.draft), ..Effort::default() };
        loop {
            let mut growth = match &prices {
                Some(prices) => grow(proposer, anchor.token, root, anchor.shape, prices),
                None => grow(proposer, anchor.token, root, anchor.shape, &Trusting),
            };
            if let Some(prices) = prices.as_ref().filter(|_| proposer.pays_to_explore()) {
                prices.narrow_frontier(&mut growth, proposer);
            }
            effort.first += clock.charge(|phases| &mut phases.tree);
            if !proposer.explore(devices, &growth.frontier)? {
                if let Some(prices) = &prices {
                    growth.truncate(prices.best_size(&growth));
                }
                return Ok(Proposal { growth, effort: Some(effort) });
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

    /// What the draft proposed after a node of its latest proposal.
    pub fn candidates(&self, proposal: &Proposal, node: usize) -> &[Candidate] {
        proposal.growth.draft_nodes[node].map_or(&[], |draft_node| self.proposer.candidates(draft_node))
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
        self.proposer.prefill(devices, end - self.backlog.len(), &self.backlog)?;
        self.backlog.clear();
        // Otherwise the next pass would be blamed for this time.
        devices.synchronize()
    }
}
