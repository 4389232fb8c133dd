//! The MTP head: one layer that guesses the next token from a token and the *state* at the position before it.
//!
//! A state is a hidden state after the final norm: the target's where that has run, and deeper in the tree the head's
//! own. Only what was made from the target's states is committed, so accepted tokens are run again in the next step.

mod weights;

use anyhow::Result;

pub use weights::Head;

use super::candidates::Candidates;
use super::exploration::Explorations;
use super::forest::Frontier;
use super::model::{Anchor, DraftModel, DraftState, DraftTraits, Kept, Room};
use super::taps::TapFeed;
use crate::backend::{
    Blueprint, Buffer, BufferId, Embedded, MAX_ROWS, Op, Pass, Place, Program, ProgramId, ProgramKind, Rows,
    SequenceId, with_first_rows,
};
use crate::format::Tensor;
use crate::model::{Chunk, Devices, Holder, Installed, Model, Site, Staged};

pub struct Mtp {
    site: Site,
    sequence: SequenceId,
    feed: TapFeed,
    /// The states of the latest pass, the target's or the head's. Between steps each request has its own on the host.
    states: BufferId,
    embedded: BufferId,
    /// The program that makes states of some rows of the taps.
    adopt: ProgramId,
    /// The program that caches the keys and values of prompt tokens.
    store_kv: ProgramId,
    guess: ProgramId,
    explored: Explorations,
    /// For each member, the row of the states that belongs to the first node of its latest pass.
    first_rows: Vec<usize>,
    embedding: Tensor,
}

impl Mtp {
    pub fn install(head: &Head, target: (&Model, &Staged), room: Room, blueprints: &mut [Blueprint]) -> Self {
        let ((model, staged), site, rows) = (target, room.site, room.rows);
        let (width, explored) = (model.width, Explorations::new(room, model.vocabulary()));
        let feed = TapFeed::install(&staged.taps, width, rows, site, blueprints);
        let blueprint = &mut blueprints[site.0];
        let sequence = blueprint.add_sequence(explored.sequence);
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
        let leave =
            [Op::NormalizeInto { from: stream, norm: final_norm, to: states, column: 0 }, Op::Load { from: states }];
        let output = head.output.install(target, room, blueprint);
        let guess = [&[Op::Gather { from: states, to: picked }][..], &enter(picked), &layer, &leave, &output].concat();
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
            first_rows: Vec::new(),
            embedding: head.embedding.clone(),
            site,
            sequence,
            feed,
            states,
            embedded,
            explored,
        }
    }

    /// Makes the first rows of the states from these rows of the taps.
    fn adopt(&self, devices: &mut Devices, sources: &[usize]) -> Result<()> {
        let pass = Pass { sources, ..Pass::new(0, Rows::Consecutive(sources.len())) };
        devices[self.site].run(self.adopt, &pass).map(drop)
    }

    fn store_kv(&mut self, devices: &mut Devices, chunk: Chunk<'_>) -> Result<()> {
        devices[self.site]
            .embed(self.embedded, Embedded { table: &self.embedding, tokens: chunk.tokens, scale: 1.0 })?;
        devices[self.site].run(self.store_kv, &chunk.pass()).map(drop)
    }

    /// Runs the nodes that have no candidates yet, each from its row of the states. Only this pass's states are kept. A
    /// frontier node below an older node was passed over once, and is no likelier now.
    fn evaluate(&mut self, devices: &mut Devices, places: Vec<Place<'_>>, sources: &[usize]) -> Result<()> {
        let passes = self.explored.passes(places.iter().copied());
        let tokens = Vec::from_iter(passes.iter().flat_map(Pass::tokens).copied());
        devices[self.site].embed(self.embedded, Embedded { table: &self.embedding, tokens: &tokens, scale: 1.0 })?;
        let sourced =
            with_first_rows(&passes).map(|(row, pass)| Pass { sources: &sources[row..][..pass.row_count()], ..*pass });
        let choices = devices[self.site].run_batch(self.guess, &Vec::from_iter(sourced))?;
        self.first_rows.clear();
        let mut row = 0;
        for member in &mut self.explored.members {
            self.first_rows.push(row);
            member.first_parent = member.evaluated();
            row += member.tree.size() - member.evaluated();
        }
        self.explored.learn(choices);
        Ok(())
    }
}

impl DraftModel for Mtp {
    fn traits(&self) -> DraftTraits {
        DraftTraits { pays_to_explore: true, state_width: self.embedding.columns, ..DraftTraits::default() }
    }

    fn holders(&self) -> Vec<Holder> {
        vec![Holder { site: self.site, sequence: self.sequence }]
    }

    fn feed(&self) -> Option<&TapFeed> {
        Some(&self.feed)
    }

    /// Any pending tokens and the first of a chunk go with the states that were left, and the last state is left in turn.
    fn prefill(&mut self, devices: &mut Devices, chunks: &mut [(Chunk<'_>, &mut DraftState)]) -> Result<()> {
        let mut first_row = 0;
        for (chunk, state) in chunks {
            let (Chunk { start, tokens, .. }, pending) = (*chunk, std::mem::take(&mut state.pending));
            devices[self.site].write(self.states, &state.states)?;
            let opening = &[&pending, &tokens[..1]].concat();
            self.store_kv(devices, Chunk { start: start - pending.len(), tokens: opening, ..*chunk })?;
            for (first, tokens) in (0..).step_by(MAX_ROWS).zip(tokens[1..].chunks(MAX_ROWS)) {
                self.adopt(devices, &Vec::from_iter((first_row + first..).take(tokens.len())))?;
                self.store_kv(devices, Chunk { start: start + first + 1, tokens, ..*chunk })?;
            }
            first_row += tokens.len();
            self.adopt(devices, &[first_row - 1])?;
            state.states = devices[self.site].read(self.states, 1)?;
        }
        Ok(())
    }

    fn begin(&mut self, devices: &mut Devices, anchors: &[(Anchor<'_>, &DraftState)], _: bool) -> Result<()> {
        let states = Vec::from_iter(anchors.iter().map(|(_, state)| &state.states[..])).concat();
        devices[self.site].write(self.states, &states)?;
        self.explored.begin(anchors);
        let sources = Vec::from_iter(0..states.len() / self.embedding.columns);
        self.evaluate(devices, anchors.iter().map(|(anchor, _)| anchor.place).collect(), &sources)
    }

    fn candidates(&self, member: usize) -> &dyn Candidates {
        &self.explored.members[member]
    }

    fn explore(&mut self, devices: &mut Devices, frontiers: &[(Place<'_>, &Frontier)]) -> Result<bool> {
        if !self.explored.extend(frontiers) {
            return Ok(false);
        }
        let mut sources = Vec::new();
        for (member, first_row) in self.explored.members.iter().zip(&self.first_rows) {
            let parents = (member.evaluated()..member.tree.size()).filter_map(|node| member.tree.parent(node));
            sources.extend(parents.map(|parent| first_row + parent - member.first_parent));
        }
        self.evaluate(devices, frontiers.iter().map(|(place, _)| *place).collect(), &sources)?;
        Ok(true)
    }

    fn commit(&mut self, devices: &mut Devices, kept: &mut [Kept<'_>]) -> Result<()> {
        let chain = Vec::from_iter(0..MAX_ROWS);
        let commits = kept.iter().map(|kept| {
            let explored = &self.explored.members[kept.member];
            explored.commit(kept.place, &chain[..=explored.root().0])
        });
        devices[self.site].commit_batch(self.sequence, &Vec::from_iter(commits))?;
        let sources = self.feed.fetch_nodes(devices, &Vec::from_iter(kept.iter().flat_map(Kept::rows)))?;
        self.adopt(devices, &sources)?;
        let states = devices[self.site].read(self.states, sources.len())?;
        let mut rest = &states[..];
        for kept in kept {
            let own = rest.split_off(..kept.path.len() * self.embedding.columns).expect("each node has a state");
            (kept.state.pending, kept.state.states) = (kept.tokens().skip(1).collect(), own.to_vec());
        }
        Ok(())
    }
}
