//! A small language model with the target's vocabulary.

use anyhow::Result;

use super::exploration::Exploration;
use super::{Anchor, Candidate, DraftNode, Frontier, Proposer, Room};
use crate::backend::{Blueprint, Sequence};
use crate::model::{Devices, Holder, Model, StagePlan, Staged};
use crate::tree::Tree;

pub struct SmallModel {
    model: Staged,
    explored: Exploration,
}

impl SmallModel {
    pub fn install(model: &Model, target: &Model, room: Room, blueprints: &mut [Blueprint]) -> Self {
        let explored = Exploration::new(room.budget, target.vocabulary());
        let layout = StagePlan {
            stages: &[(room.site, model.layers.len())],
            sequence: Sequence { context: room.context, tree_nodes: explored.capacity, kv_type: room.kv_type },
            rows: room.budget + 1,
            prefill_rows: room.prefill_rows,
            taps: &[],
        };
        Self { model: Staged::install(model, &layout, blueprints), explored }
    }

    /// Runs the nodes that have no candidates yet.
    fn evaluate(&mut self, devices: &mut Devices) -> Result<()> {
        let Self { model, explored } = self;
        let choices =
            model.evaluate(devices, explored.start, &explored.tree, explored.evaluated(), explored.selection, None);
        explored.learn(choices?);
        Ok(())
    }
}

impl Proposer for SmallModel {
    fn reset(&mut self, devices: &mut Devices) -> Result<()> {
        self.explored.pending.clear();
        self.model.reset(devices)
    }

    fn holders(&self) -> Vec<Holder> {
        self.model.holders()
    }

    fn prefill(&mut self, devices: &mut Devices, start: usize, tokens: &[u32]) -> Result<()> {
        let pending = std::mem::take(&mut self.explored.pending);
        let (start, tokens) = (start - pending.len(), [&pending, tokens].concat());
        let rows = self.model.prefill_rows;
        let mut chunks = (start..).step_by(rows).zip(tokens.chunks(rows));
        chunks.try_for_each(|(start, chunk)| self.model.prefill(devices, start, chunk))
    }

    fn begin(&mut self, devices: &mut Devices, anchor: Anchor) -> Result<DraftNode> {
        let draft_node = self.explored.begin(anchor);
        self.evaluate(devices)?;
        Ok(draft_node)
    }

    fn candidates(&self, draft_node: DraftNode) -> &[Candidate] {
        self.explored.candidates(draft_node)
    }

    fn follow(&self, draft_node: DraftNode, rank: usize) -> Option<DraftNode> {
        self.explored.follow(draft_node, rank)
    }

    fn follow_unlisted(&self, draft_node: DraftNode, token: u32) -> Option<DraftNode> {
        self.explored.follow_token(draft_node, token)
    }

    fn pays_to_explore(&self) -> bool {
        true
    }

    fn reads_runs(&self) -> bool {
        true
    }

    fn was_led_to(&self, draft_node: DraftNode) -> bool {
        self.explored.in_runs.contains(&draft_node.0)
    }

    fn explore(&mut self, devices: &mut Devices, frontier: &Frontier) -> Result<bool> {
        let extended = self.explored.extend(frontier, 0);
        if extended {
            self.evaluate(devices)?;
        }
        Ok(extended)
    }

    fn commit(&mut self, devices: &mut Devices, _start: usize, tree: &Tree, path: &[usize]) -> Result<()> {
        let Self { model, explored } = self;
        let mut accepted = path[1..].iter().map(|&node| tree.tokens()[node]).peekable();
        let mut reached = explored.anchor_node;
        while let Some(child) = accepted.peek().and_then(|&token| explored.tree.child(reached, token)) {
            reached = child;
            accepted.next();
        }
        explored.pending = accepted.collect();
        model.commit(devices, explored.start, &explored.tree.path(reached))
    }
}
