//! A small language model with the target's vocabulary.

use anyhow::Result;

use super::candidates::Candidates;
use super::exploration::Explorations;
use super::forest::Frontier;
use super::model::{Anchor, DraftModel, DraftState, DraftTraits, Kept, Room};
use super::taps::TapFeed;
use crate::backend::{Blueprint, Place};
use crate::model::{Chunk, Devices, Holder, Model, StagePlan, Staged};

pub struct SmallModel {
    model: Staged,
    explored: Explorations,
}

impl SmallModel {
    pub fn install(model: &Model, target: &Model, room: Room, blueprints: &mut [Blueprint]) -> Self {
        let explored = Explorations::new(room, target.vocabulary());
        let layout = StagePlan {
            stages: &[(room.site, model.layers.len())],
            sequence: explored.sequence,
            rows: room.rows,
            prefill_rows: room.prefill_rows,
            // The target decides which prompts are short.
            short_prompt_tokens: 0,
            taps: &[],
        };
        Self { model: Staged::install(model, &layout, blueprints), explored }
    }

    /// Runs the nodes that have no candidates yet.
    fn evaluate(&mut self, devices: &mut Devices, places: Vec<Place<'_>>) -> Result<()> {
        let choices = self.model.evaluate(devices, &self.explored.passes(places.iter().copied()))?;
        self.explored.learn(choices);
        Ok(())
    }
}

impl DraftModel for SmallModel {
    fn traits(&self) -> DraftTraits {
        DraftTraits { pays_to_explore: true, reads_runs: true, ..DraftTraits::default() }
    }

    fn holders(&self) -> Vec<Holder> {
        self.model.holders()
    }

    fn feed(&self) -> Option<&TapFeed> {
        None
    }

    /// The chunks of prompts share a pass as they did the target's. A backlog may need several, and follows pending tokens.
    fn prefill(&mut self, devices: &mut Devices, chunks: &mut [(Chunk<'_>, &mut DraftState)]) -> Result<()> {
        let [(chunk, state)] = chunks else {
            return self.model.prefill(devices, &Vec::from_iter(chunks.iter().map(|(chunk, _)| *chunk)));
        };
        let (pending, rows) = (std::mem::take(&mut state.pending), self.model.prefill_rows);
        let (start, tokens) = (chunk.start - pending.len(), [&pending, chunk.tokens].concat());
        let mut pieces = (start..).step_by(rows).zip(tokens.chunks(rows));
        pieces.try_for_each(|(start, tokens)| self.model.prefill(devices, &[Chunk { start, tokens, ..*chunk }]))
    }

    fn begin(&mut self, devices: &mut Devices, anchors: &[(Anchor<'_>, &DraftState)], _: bool) -> Result<()> {
        self.explored.begin(anchors);
        self.evaluate(devices, anchors.iter().map(|(anchor, _)| anchor.place).collect())
    }

    fn candidates(&self, member: usize) -> &dyn Candidates {
        &self.explored.members[member]
    }

    fn explore(&mut self, devices: &mut Devices, frontiers: &[(Place<'_>, &Frontier)]) -> Result<bool> {
        let is_extended = self.explored.extend(frontiers);
        if is_extended {
            self.evaluate(devices, frontiers.iter().map(|(place, _)| *place).collect())?;
        }
        Ok(is_extended)
    }

    fn commit(&mut self, devices: &mut Devices, kept: &mut [Kept<'_>]) -> Result<()> {
        let mut paths = Vec::new();
        for kept in kept.iter_mut() {
            let explored = &self.explored.members[kept.member];
            let (mut accepted, mut reached) =
                (Vec::from_iter(kept.tokens().skip(1)).into_iter().peekable(), explored.root().0);
            while let Some(child) = accepted.peek().and_then(|&token| explored.tree.child(reached, token)) {
                reached = child;
                accepted.next();
            }
            kept.state.pending = accepted.collect();
            paths.push(explored.tree.path(reached));
        }
        let commits =
            kept.iter().zip(&paths).map(|(kept, path)| self.explored.members[kept.member].commit(kept.place, path));
        self.model.commit(devices, &Vec::from_iter(commits))
    }
}
