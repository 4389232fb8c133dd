//! The MTP head: one layer that guesses the next token from a token and the *state* at the position before it.
//!
//! A state is a hidden state after the final norm: the target's where that has run, and deeper in the tree the head's
//! own. Only what was made from the target's states is committed, so accepted tokens are run again in the next step.

mod weights;

use anyhow::Result;

pub use weights::Head;

use super::exploration::Exploration;
use super::taps::TapFeed;
use super::{Anchor, Candidate, DraftNode, Frontier, FrontierNode, Proposer, Room, install_output};
use crate::backend::{
    Blueprint, Buffer, BufferId, MAX_ROWS, Op, Pass, Program, ProgramId, ProgramKind, Rows, Sequence, SequenceId,
};
use crate::format::Tensor;
use crate::model::{Devices, Holder, Installed, Model, Site, Staged, embed};
use crate::tree::Tree;

pub struct Mtp {
    site: Site,
    sequence: SequenceId,
    feed: TapFeed,
    /// The states of the latest pass, the target's or the head's. Between steps the last belongs to the next anchor.
    states: BufferId,
    /// The rows of the taps that the target's latest states were made from, and whether a guess has replaced those.
    adopted: Vec<usize>,
    has_guessed: bool,
    embedded: BufferId,
    /// Makes states of some rows of the taps.
    adopt: ProgramId,
    /// Caches the keys and values of prompt tokens.
    store_kv: ProgramId,
    guess: ProgramId,
    explored: Exploration,
    /// The node whose state is in row 0.
    latest_pass: usize,
    embedding: Tensor,
    decoded: Vec<f32>,
}

impl Mtp {
    pub fn install(head: &Head, target: (&Model, &Staged), room: Room, blueprints: &mut [Blueprint]) -> Self {
        let ((model, staged), site, rows) = (target, room.site, room.budget + 1);
        let (width, explored) = (model.width, Exploration::new(room.budget, model.vocabulary()));
        let feed = TapFeed::install(&staged.taps, width, rows, room, blueprints);
        let blueprint = &mut blueprints[site.0];
        let sequence = Sequence { context: room.context, tree_nodes: explored.capacity, kv_type: room.kv_type };
        let sequence = blueprint.add_sequence(sequence);
        let [states, picked, embedded, stream, joined] =
            [1, 1, 1, 1, 2].map(|widths| blueprint.add_buffer(Buffer { rows: MAX_ROWS, width: widths * width }));

        let target_norm = model.output_norm.install(blueprint);
        let final_norm = head.own_norm.as_ref().map_or(target_norm, |own| own.install(blueprint));
        let (embedding_norm, state_norm) = (head.embedding_norm.install(blueprint), head.state_norm.install(blueprint));
        let fuse = head.fuse.install(blueprint);
        let enter = |from| {
            [
                Op::NormalizeInto { from, norm: state_norm, to: joined, column: width },
                Op::NormalizeInto { from: embedded, norm: embedding_norm, to: joined, column: 0 },
                Op::Load { from: joined },
                Op::Project { matrix: fuse },
                Op::Store { to: stream },
            ]
        };
        let shared = Installed { stream, sequence, rope: head.rotation.install(blueprint) };
        let layer = head.layer.install(blueprint, shared);
        let leave = [
            Op::NormalizeInto { from: stream, norm: final_norm, to: states, column: 0 },
            Op::Load { from: states },
            Op::Project { matrix: install_output(head.own_output.as_ref(), target, site, blueprint) },
            Op::Select,
        ];
        let guess = [&[Op::Gather { from: states, to: picked }][..], &enter(picked), &layer, &leave].concat();
        // Nothing reads the layer's result for a prompt token, so its norm, keys and values are enough.
        let store_kv = [&enter(states)[..], &layer[..1], &head.layer.install_store_kv(&layer, blueprint)].concat();
        let adopt = vec![
            Op::Gather { from: feed.buffer, to: picked },
            Op::NormalizeInto { from: picked, norm: target_norm, to: states, column: 0 },
        ];
        let mut program = |kind, rows, ops| blueprint.add_program(Program { kind, rows, ops });
        Self {
            adopt: program(ProgramKind::Block, MAX_ROWS, adopt),
            store_kv: program(ProgramKind::Prefill, MAX_ROWS, store_kv),
            guess: program(ProgramKind::Tree, rows, guess),
            adopted: Vec::new(),
            has_guessed: false,
            latest_pass: 0,
            embedding: head.embedding.clone(),
            decoded: Vec::new(),
            site,
            sequence,
            feed,
            states,
            embedded,
            explored,
        }
    }

    fn adopt(&mut self, devices: &mut Devices, sources: Vec<usize>) -> Result<()> {
        let pass = Pass { sources: &sources, ..Pass::new(0, Rows::Consecutive(sources.len())) };
        devices[self.site].run(self.adopt, &pass)?;
        (self.adopted, self.has_guessed) = (sources, false);
        Ok(())
    }

    fn store_kv(&mut self, devices: &mut Devices, start: usize, tokens: &[u32]) -> Result<()> {
        devices[self.site].write(self.embedded, embed(&self.embedding, tokens, &mut self.decoded))?;
        devices[self.site].run(self.store_kv, &Pass::new(start, Rows::Consecutive(tokens.len())))?;
        Ok(())
    }

    /// Runs the nodes that have no candidates yet, each from its row of the states.
    fn evaluate(&mut self, devices: &mut Devices, sources: &[usize]) -> Result<()> {
        let (Exploration { start, tree, selection, .. }, first) = (&self.explored, self.explored.evaluated());
        devices[self.site].write(self.embedded, embed(&self.embedding, &tree.tokens()[first..], &mut self.decoded))?;
        let pass = Pass { sources, selection: *selection, ..Pass::new(*start, Rows::Nodes { tree, first }) };
        let choices = devices[self.site].run(self.guess, &pass)?;
        self.explored.learn(choices);
        (self.latest_pass, self.has_guessed) = (first, true);
        Ok(())
    }
}

impl Proposer for Mtp {
    /// The state before the first token is zero.
    fn reset(&mut self, devices: &mut Devices) -> Result<()> {
        self.explored.pending.clear();
        self.feed.reset();
        devices[self.site].reset(self.sequence)?;
        devices[self.site].write(self.states, &vec![0.0; self.embedding.columns])
    }

    fn holders(&self) -> Vec<Holder> {
        vec![Holder::Sequence(self.site, self.sequence), Holder::Row(self.site, self.states, self.embedding.columns)]
    }

    /// Any pending tokens and the first of these go with the states that were left, and the last state is left in turn.
    fn prefill(&mut self, devices: &mut Devices, start: usize, tokens: &[u32]) -> Result<()> {
        let last = tokens.len() - 1;
        self.feed.fetch_chunk(devices, tokens.len())?;
        let pending = std::mem::take(&mut self.explored.pending);
        self.store_kv(devices, start - pending.len(), &[&pending, &tokens[..1]].concat())?;
        for (first, piece) in (0..).step_by(MAX_ROWS).zip(tokens[1..].chunks(MAX_ROWS)) {
            self.adopt(devices, Vec::from_iter(first..first + piece.len()))?;
            self.store_kv(devices, start + first + 1, piece)?;
        }
        self.adopt(devices, vec![last])
    }

    fn set_aside(&mut self, devices: &mut Devices, path: &[usize]) -> Result<()> {
        self.feed.set_aside(devices, path)
    }

    fn begin(&mut self, devices: &mut Devices, anchor: Anchor) -> Result<DraftNode> {
        if self.has_guessed {
            self.adopt(devices, self.adopted.clone())?;
        }
        let draft_node = self.explored.begin(anchor);
        self.evaluate(devices, &Vec::from_iter(0..=draft_node.0))?;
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

    /// Only the latest pass's states are kept. A frontier node below an older node was passed over once, and is no likelier now.
    fn can_explore(&self, leaf: &FrontierNode) -> bool {
        leaf.parent.0 >= self.latest_pass
    }

    fn explore(&mut self, devices: &mut Devices, frontier: &Frontier) -> Result<bool> {
        if !self.explored.extend(frontier, self.latest_pass) {
            return Ok(false);
        }
        let tree = &self.explored.tree;
        let parents = (self.explored.evaluated()..tree.size()).filter_map(|node| tree.parent(node));
        let sources: Vec<usize> = parents.map(|parent| parent - self.latest_pass).collect();
        self.evaluate(devices, &sources)?;
        Ok(true)
    }

    fn commit(&mut self, devices: &mut Devices, _start: usize, tree: &Tree, path: &[usize]) -> Result<()> {
        let Exploration { start, anchor_node, .. } = self.explored;
        devices[self.site].commit(self.sequence, start, &Vec::from_iter(0..=anchor_node))?;
        self.explored.pending = path[1..].iter().map(|&node| tree.tokens()[node]).collect();
        let sources = self.feed.fetch_nodes(devices, path)?;
        self.adopt(devices, sources)
    }
}
