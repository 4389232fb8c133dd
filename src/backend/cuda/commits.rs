//! When a commit is launched, and how long it took.
//!
//! Replaying a path reads and writes all recurrent state, and the draft's next pass needs none of that. So where a draft
//! shares the card, the commit waits until that pass has been queued, and then runs while the host builds the tree.

use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;

use super::driver::{Address, Gpu, Timer};
use super::kernels::Kernels;
use super::launch::Launch;
use super::pass::encode_commits;
use super::translate::Placed;
use crate::backend::{Blueprint, Commit, Op, Program, ProgramId, SequenceId};

/// What commits one sequence.
struct Launches {
    caches: Vec<Launch>,
    states: Vec<Launch>,
    /// By program: whether it uses the sequence.
    used_by: Vec<bool>,
    /// Whether it has recurrent state, and a program that does not use it makes the host wait for choices.
    may_wait: bool,
}

struct Pending {
    sequence: SequenceId,
    pass: Vec<u8>,
    members: usize,
    moves_keys: bool,
}

pub struct Commits {
    sequences: Vec<Launches>,
    pass: Address,
    pending: Option<Pending>,
    timer: Timer,
}

impl Commits {
    pub fn new(placed: Placed<'_>, gpu: &Rc<Gpu>) -> Result<Self> {
        let blueprint = placed.blueprint;
        let sequences = (0..blueprint.sequences.len()).map(SequenceId).map(|sequence| {
            let (caches, states) = placed.commit(sequence);
            let used_by: Vec<_> = blueprint.programs.iter().map(|program| uses(blueprint, program, sequence)).collect();
            let is_draft = |(program, used): (&Program, &bool)| {
                !used && program.rows > 1 && matches!(program.ops.last(), Some(Op::Select))
            };
            let may_wait = !states.is_empty() && blueprint.programs.iter().zip(&used_by).any(is_draft);
            Launches { caches, states, used_by, may_wait }
        });
        Ok(Self { sequences: sequences.collect(), pass: placed.map.pass, pending: None, timer: gpu.timer()? })
    }

    /// `drafting` says whether a draft's pass is likely to come next.
    pub fn add(
        &mut self,
        sequence: SequenceId,
        commits: &[Commit<'_>],
        drafting: bool,
        kernels: &Kernels,
    ) -> Result<()> {
        let launches = &self.sequences[sequence.0];
        // Along a chain, the keys and values are already in their cells.
        let moves_keys = |commit: &&Commit<'_>| commit.path.iter().enumerate().any(|(depth, &node)| node != depth);
        let has_work =
            |commit: &&Commit<'_>| !commit.path.is_empty() && (moves_keys(commit) || !launches.states.is_empty());
        let commits = Vec::from_iter(commits.iter().filter(has_work));
        if commits.is_empty() {
            return Ok(());
        }
        let (pass, moves_keys) = (encode_commits(&commits), commits.iter().any(moves_keys));
        let commit = Pending { sequence, pass, members: commits.len(), moves_keys };
        let waits = drafting && launches.may_wait;
        if waits || self.pending.as_ref().is_some_and(|pending| pending.sequence == sequence) {
            self.settle(kernels)?;
        }
        if waits {
            self.pending = Some(commit);
            return Ok(());
        }
        self.launch(&commit, kernels)
    }

    /// Launches the commit that waits, if the program needs it.
    pub fn settle_for(&mut self, program: ProgramId, kernels: &Kernels) -> Result<()> {
        let needed = self.pending.as_ref().is_some_and(|pending| self.sequences[pending.sequence.0].used_by[program.0]);
        if needed { self.settle(kernels) } else { Ok(()) }
    }

    /// Launches the commit that waits, if there is one. That overwrites the description of the latest pass.
    pub fn settle(&mut self, kernels: &Kernels) -> Result<()> {
        self.pending.take().map_or(Ok(()), |commit| self.launch(&commit, kernels))
    }

    pub fn take_time(&mut self) -> Duration {
        self.timer.take()
    }

    fn launch(&mut self, commit: &Pending, kernels: &Kernels) -> Result<()> {
        let Launches { caches, states, .. } = &self.sequences[commit.sequence.0];
        kernels.gpu.upload(self.pass, &commit.pass)?;
        let mut launches = Vec::from_iter(caches.iter().filter(|_| commit.moves_keys).chain(states).cloned());
        launches.iter_mut().for_each(|launch| launch.geometry.grid[2] = commit.members);
        self.timer.time(|| kernels.launch(&launches))
    }
}

fn uses(blueprint: &Blueprint, program: &Program, sequence: SequenceId) -> bool {
    program.ops.iter().any(|op| blueprint.sequence_of(op) == Some(sequence))
}
