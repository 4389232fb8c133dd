//! What a device must do: plan a blueprint, load it, and run its programs.

use std::any::Any;
use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;

use super::blueprint::{Blueprint, MAX_ROWS};
use super::embedded::Embedded;
use super::experts::{ExpertShare, ExpertTraffic};
use super::ids::{BufferId, ProgramId, SequenceId};
use super::meter::Meter;
use super::pass::{Choice, Pass};
use super::place::{Commit, Place};

/// The bytes that a blueprint takes on a device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Footprint {
    pub weights: u64,
    /// Keys and values: the only part that grows with the context.
    pub caches: u64,
    /// Recurrent state, and the log that lets it follow any path of a tree.
    pub state: u64,
    pub work: u64,
    /// The weights that wait in host memory and are uploaded in each pass. They are no part of the total.
    pub streamed: u64,
}

impl Footprint {
    pub fn total(&self) -> u64 {
        self.weights + self.caches + self.state + self.work
    }
}

impl std::iter::Sum for Footprint {
    fn sum<I: Iterator<Item = Self>>(footprints: I) -> Self {
        footprints.fold(Self::default(), |sum, one| Self {
            weights: sum.weights + one.weights,
            caches: sum.caches + one.caches,
            state: sum.state + one.state,
            work: sum.work + one.work,
            streamed: sum.streamed + one.streamed,
        })
    }
}

/// What a text is saved in. Its first n pages, and its state as it was just after them, are all of it at that length.
#[derive(Clone, Copy, Debug)]
pub enum Part {
    /// The keys and values in one page.
    Page(usize),
    /// All that one slot holds.
    State(usize),
}

/// The most pages that move at once. Each transfer has a fixed cost, which is higher than that of one page's bytes.
pub const MAX_RUN_PAGES: usize = 16;

impl Part {
    /// This part, and then the pages that follow it.
    pub fn onwards(self) -> impl Iterator<Item = Self> {
        std::iter::successors(Some(self), |part| match part {
            Self::Page(page) => Some(Self::Page(page + 1)),
            Self::State(_) => None,
        })
    }
}

/// A device that holds nothing yet.
pub trait Device {
    /// What it is, and which kernels it runs.
    fn describe(&self) -> String;

    /// The most rows that it can take in one pass over a prompt.
    fn most_prefill_rows(&self) -> usize {
        MAX_ROWS
    }

    /// The longest prompt that it would rather read [as a short one](Pass::is_short_prompt). Zero if it reads all alike.
    fn short_prompt_tokens(&self) -> usize {
        0
    }

    /// Whether a draft gains from scanning a copy of the output matrix in fewer bits.
    fn gains_from_scanning(&self) -> bool {
        false
    }

    /// Works out what a blueprint needs. Reads no weights and allocates nothing.
    fn plan(&self, blueprint: Blueprint) -> Result<Box<dyn DevicePlan>>;

    fn footprint(&self, blueprint: &Blueprint) -> Result<Footprint> {
        Ok(self.plan(blueprint.clone())?.footprint())
    }

    fn load(&self, blueprint: Blueprint) -> Result<Box<dyn Backend>> {
        self.plan(blueprint)?.load()
    }
}

/// A blueprint, and what it needs of one device.
pub trait DevicePlan {
    /// What [`load`](Self::load) will take.
    fn footprint(&self) -> Footprint;

    /// `None` unless it is a card with routed experts.
    fn experts(&self) -> Option<ExpertShare> {
        None
    }

    /// Whether any of a prompt's matmuls will run in int8.
    fn uses_int8(&self) -> bool {
        false
    }

    /// Checks the kernels that it needs, if they are new to the device. If they fail, says so and returns the device with
    /// others. `command` can start a process for that; see [`answer_self_test`](super::cuda::answer_self_test).
    fn self_test(&self, _command: &[String]) -> Result<Option<Rc<dyn Device>>> {
        Ok(None)
    }

    /// Compiles its kernels and has the driver check each launch, without allocating or running anything.
    fn rehearse(&self) -> Result<()> {
        Ok(())
    }

    /// Allocates everything that the blueprint will ever need. Its sequences start empty.
    fn load(self: Box<Self>) -> Result<Box<dyn Backend>>;
}

/// A blueprint, loaded. Calls take effect in order, but may return before the device has finished.
///
/// **Exactness.** In a [`Tree`](super::ProgramKind::Tree) program, the bits of a row's result depend only on the tokens before it:
/// not on the number of rows, its place among them, the thread count, the capacity of a cache, the other texts of the
/// batch, its pages and slot, or on which of those tokens are committed and which are its ancestors in the tree.
pub trait Backend: Any {
    /// Overwrites the first rows of a buffer.
    fn write(&mut self, buffer: BufferId, values: &[f32]) -> Result<()>;

    /// Overwrites them with those of an embedding.
    fn embed(&mut self, buffer: BufferId, rows: Embedded<'_>) -> Result<()> {
        self.write(buffer, &rows.decode())
    }

    /// The first `rows` rows of a buffer.
    fn read(&mut self, buffer: BufferId, rows: usize) -> Result<Vec<f32>>;

    /// Runs the passes of different texts as one. Returns one choice per row if the program ends in
    /// [`Select`](super::Op::Select), and none otherwise.
    fn run_batch(&mut self, program: ProgramId, batch: &[Pass<'_>]) -> Result<Vec<Choice>>;

    fn run(&mut self, program: ProgramId, pass: &Pass<'_>) -> Result<Vec<Choice>> {
        self.run_batch(program, std::slice::from_ref(pass))
    }

    /// Makes each path part of its own text.
    fn commit_batch(&mut self, sequence: SequenceId, commits: &[Commit<'_>]) -> Result<()>;

    /// Commits a path of the only text.
    fn commit(&mut self, sequence: SequenceId, start: usize, path: &[usize]) -> Result<()> {
        self.commit_batch(sequence, &[Commit { place: Place::default(), start, log_offset: 0, path }])
    }

    /// The device's own time for the commits that have ended since the last call, where `commit` does not wait for them.
    fn commit_time(&mut self) -> Duration {
        Duration::ZERO
    }

    /// What its expert cache has done since the last call, outside prompts. `None` if it has none.
    fn take_expert_traffic(&mut self) -> Option<ExpertTraffic> {
        None
    }

    /// Empties a slot, for the next prompt.
    fn reset(&mut self, sequence: SequenceId, slot: usize) -> Result<()>;

    /// Waits for all work asked for so far, so that it is charged to the right phase.
    fn synchronize(&mut self) -> Result<()>;

    /// The bytes that a part of a sequence takes on the host.
    fn part_bytes(&mut self, sequence: SequenceId, part: Part) -> usize;

    /// Copies a part of the committed sequence into exactly so many bytes. Any further copies, up to [`MAX_RUN_PAGES`] in
    /// all, take the pages that follow it.
    fn save(&mut self, sequence: SequenceId, first: Part, copies: &mut [&mut [u8]]) -> Result<()>;

    /// Puts back what [`save`](Self::save) gave for the same parts.
    fn restore(&mut self, sequence: SequenceId, first: Part, copies: &[&[u8]]) -> Result<()>;

    /// Counts each allocation and each release.
    fn meter(&self) -> &Meter;

    /// The most bytes held at any time.
    fn peak_bytes(&self) -> u64 {
        self.meter().peak_bytes()
    }
}
