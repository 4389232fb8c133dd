//! A small language model with the target's vocabulary. It explores a tree of its own, one frontier per pass.

use anyhow::Result;

use super::{Anchor, Frontier, Offer, Place, Proposer, Room, offers_of};
use crate::backend::{Blueprint, Selection, Sequence};
use crate::model::{Devices, Layout, Model, Staged};
use crate::tree::{MAX_NODES, Tree};

/// The probability that we expect of a place's best offer, before looking.
const LIKELY_BEST: f32 = 0.8;

pub struct SmallModel {
    model: Staged,
    target_vocabulary: usize,
    capacity: usize,
    /// Tokens that the target has committed and this model has not run. They open its next tree.
    pending: Vec<u32>,
    /// What this step has run. A place is a node of it.
    explored: Tree,
    offers: Vec<Vec<Offer>>,
    /// The position of that tree's root, and its node for the anchor.
    start: usize,
    anchor_node: usize,
    selection: Selection,
    pass_cost: f32,
}

impl SmallModel {
    pub fn install(model: &Model, target: &Model, room: Room, blueprints: &mut [Blueprint]) -> Self {
        // Some explored nodes are later pushed out of the target's tree by better ones.
        let capacity = (2 * room.budget + 2).min(MAX_NODES);
        let layout = Layout {
            stages: &[(room.site, model.layers.len())],
            sequence: Sequence { context: room.context, tree_nodes: capacity, kv_type: room.kv_type },
            rows: room.budget + 1,
            taps: &[],
        };
        Self {
            model: Staged::install(model, &layout, blueprints),
            target_vocabulary: target.vocabulary(),
            capacity,
            pending: Vec::new(),
            explored: Tree::new(0),
            offers: Vec::new(),
            start: 0,
            anchor_node: 0,
            selection: Selection::default(),
            pass_cost: 0.0,
        }
    }

    /// Runs the nodes that have no offers yet.
    fn evaluate(&mut self, devices: &mut Devices) -> Result<()> {
        let choices = self.model.evaluate(devices, self.start, &self.explored, self.offers.len(), self.selection)?;
        self.offers.extend(choices.into_iter().map(|choice| offers_of(choice, self.target_vocabulary)));
        Ok(())
    }
}

impl Proposer for SmallModel {
    fn reset(&mut self, devices: &mut Devices) -> Result<()> {
        self.pending.clear();
        self.model.reset(devices)
    }

    fn prefill(&mut self, devices: &mut Devices, start: usize, tokens: &[u32]) -> Result<()> {
        self.model.prefill(devices, start, tokens)
    }

    fn begin(&mut self, devices: &mut Devices, anchor: Anchor) -> Result<Place> {
        self.start = anchor.start - self.pending.len();
        self.anchor_node = self.pending.len();
        self.pending.push(anchor.token);
        self.explored = Tree::new(self.pending[0]);
        for (parent, token) in self.pending.drain(..).skip(1).enumerate() {
            self.explored.push(parent, token);
        }
        self.offers.clear();
        self.selection = Selection { rule: anchor.rule, top: anchor.shape.siblings(), lead: 1 };
        self.pass_cost = anchor.shape.pass_cost;
        self.evaluate(devices)?;
        Ok(Place(self.anchor_node))
    }

    fn offers(&self, place: Place) -> &[Offer] {
        &self.offers[place.0]
    }

    fn follow(&self, place: Place, rank: usize) -> Option<Place> {
        self.explored.child(place.0, self.offers[place.0][rank].0).map(Place)
    }

    /// A pass pays if it adds a larger share to the step's tokens than to its time.
    fn explore(&mut self, devices: &mut Devices, frontier: &Frontier) -> Result<bool> {
        let gain = |probability: f32| probability * LIKELY_BEST - frontier.threshold;
        let openings = frontier.openings.iter().take_while(|opening| gain(opening.probability) >= 0.0);
        let openings = openings.take(self.capacity - self.explored.size());
        let total_gain: f32 = openings.clone().map(|opening| gain(opening.probability)).sum();
        if openings.clone().next().is_none() || total_gain < self.pass_cost * frontier.expected_tokens {
            return Ok(false);
        }
        for opening in openings {
            self.explored.push(opening.parent.0, self.offers[opening.parent.0][opening.rank].0);
        }
        self.evaluate(devices)?;
        Ok(true)
    }

    fn commit(&mut self, devices: &mut Devices, _start: usize, tree: &Tree, path: &[usize]) -> Result<()> {
        let mut accepted = path[1..].iter().map(|&node| tree.tokens()[node]).peekable();
        let mut reached = self.anchor_node;
        while let Some(child) = accepted.peek().and_then(|&token| self.explored.child(reached, token)) {
            reached = child;
            accepted.next();
        }
        self.pending.extend(accepted);
        self.model.commit(devices, self.start, &self.explored.path(reached))
    }
}
