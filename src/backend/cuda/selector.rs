//! The launches of `kernels/select.cu`. A program's own ones make the plain choices. A pass with penalties or masks is
//! followed by more, outside its graph, so that the host can make the masks while the card runs the layers.

use anyhow::Result;
use bytemuck::{cast_slice, cast_slice_mut};

use super::arguments::{Frame, Product, Steering as SteeringArguments, Vocabulary};
use super::driver::Address;
use super::kernels::Kernels;
use super::launch::Launch;
use super::memory_map::{Scratch, Use};
use super::pass::{choice_words, decode_choice, encode};
use super::routes::Routing;
use super::sources::ModuleKind;
use crate::backend::{Choice, MAX_ROWS, MAX_TOP, Occurrences, Pass, Rows, Rule, Selection, Steering};

/// Mirror `THREADS` and `Stretch` in `kernels/select.cu`.
const STRETCHES: usize = 1024;
const STRETCH_BYTES: usize = 32;
/// Penalised logits are saved in as much room as this many whole rows take. If they need more, the rows take turns.
const SAVED_ROWS: usize = 2;
/// Logits for each thread of `steer`.
const STEERED_PER_THREAD: usize = 32;

#[derive(Clone, Copy)]
pub struct Selector {
    frame: Frame,
    logits: Product,
    vocabulary: Vocabulary,
    choices: Address,
    /// Where a pass's steering is uploaded, after the room for the saved logits.
    steering: Address,
}

impl Selector {
    /// For up to `rows` rows of `size` logits.
    pub fn new(frame: Frame, logits: Product, size: usize, rows: usize, scratch: &mut Scratch) -> Self {
        let vocabulary = Vocabulary {
            stretches: scratch.take(Use::Stretches, rows * STRETCHES * STRETCH_BYTES),
            size: size as u32,
            stretch_length: size.div_ceil(STRETCHES).next_multiple_of(256) as u32,
        };
        let words = SAVED_ROWS * size + 2 * MAX_ROWS + rows * size.div_ceil(32);
        let steering = scratch.take(Use::Steering, 4 * words + size * size_of::<Occurrences>());
        let choices = scratch.take(Use::Choices, 4 * rows * choice_words(MAX_TOP));
        Self { frame, logits, vocabulary, choices, steering }
    }

    pub fn plain(&self, rows: usize) -> [Launch; 2] {
        [
            self.survey(self.logits, 0, rows),
            self.launch("choose", [rows, 1, 1], STRETCHES, self.logits).with(self.choices),
        ]
    }

    /// For some rows of a pass whose plain choices have been made.
    pub fn steered(&self, steering: SteeringArguments, rows: usize) -> [Launch; 3] {
        // The first survey has added the slices and the bias into the first slice.
        let logits = Product { slices: 1, bias: 0, ..self.logits };
        let blocks = (self.vocabulary.size as usize).div_ceil(256 * STEERED_PER_THREAD);
        [
            self.launch("steer", [blocks, rows, 1], 256, logits).with(steering),
            self.survey(logits, steering.first_row as usize, rows),
            self.launch("choose_steered", [rows, 1, 1], STRETCHES, logits).with(steering).with(self.choices),
        ]
    }

    /// The pass as its program should see it. If it is steered, the plain choices need not be sampled.
    pub fn encode(&self, pass: &Pass<'_>, routing: Option<Routing>) -> Vec<u8> {
        let rule = if pass.steering.is_some() { Rule::Greedy } else { pass.selection.rule };
        encode(&Pass { selection: Selection { rule, ..pass.selection }, ..*pass }, self.top(pass), routing)
    }

    /// Steers a pass that has been started, if it asks for that, and waits for its choices.
    pub fn choices(&self, kernels: &Kernels, pass: &Pass<'_>) -> Result<Vec<Choice>> {
        if let Some(steering) = pass.steering.as_ref().filter(|_| pass.given.is_empty()) {
            self.steer(kernels, pass, steering)?;
        }
        let row_words = choice_words(self.top(pass));
        let mut words = vec![0; pass.row_count() * row_words];
        kernels.gpu.download(self.choices, cast_slice_mut(&mut words))?;
        Ok(words.chunks_exact(row_words).map(decode_choice).collect())
    }

    fn top(&self, pass: &Pass<'_>) -> usize {
        pass.selection.top.min(self.vocabulary.size as usize)
    }

    fn steer(&self, kernels: &Kernels, pass: &Pass<'_>, steering: &Steering<'_>) -> Result<()> {
        let (size, rows, occurrences) = (self.vocabulary.size as usize, pass.row_count(), steering.occurrences);
        let masks = steering.masks.map(|make| make()).unwrap_or_default();
        let tokens = if let Rows::Nodes { tree, .. } = pass.rows { tree.tokens() } else { &[] };
        assert!(occurrences.len() <= size && masks.words.len() <= rows * size.div_ceil(32));

        let parts: [&[u32]; 4] = [tokens, cast_slice(occurrences), &masks.starts, &masks.words];
        let first = self.steering + (4 * SAVED_ROWS * size) as u64;
        let address = |part: usize| first + parts[..part].iter().map(|words| 4 * words.len() as u64).sum::<u64>();
        kernels.gpu.upload(self.frame.pass, &encode(pass, self.top(pass), None))?;
        kernels.gpu.upload(first, cast_slice(&parts.concat()))?;

        let arguments = SteeringArguments {
            tokens: address(0),
            occurrences: address(1),
            mask_starts: address(2),
            masks: if masks.words.is_empty() { 0 } else { address(3) },
            originals: self.steering,
            first_row: 0,
            occurrence_count: occurrences.len() as u32,
            window: steering.penalties.window() as u32,
            presence: steering.penalties.presence,
            frequency: steering.penalties.frequency,
            repeat: steering.penalties.repeat,
        };
        let turn = SAVED_ROWS * size / occurrences.len().max(1);
        (0..rows).step_by(turn).try_for_each(|first| {
            let arguments = SteeringArguments { first_row: first as u32, ..arguments };
            kernels.launch(&self.steered(arguments, turn.min(rows - first)))
        })
    }

    fn survey(&self, logits: Product, first_row: usize, rows: usize) -> Launch {
        let blocks = self.vocabulary.size.div_ceil(8 * self.vocabulary.stretch_length) as usize;
        self.launch("survey", [blocks, rows, 1], 256, logits).int(first_row)
    }

    fn launch(&self, kernel: &'static str, grid: [usize; 3], threads: usize, logits: Product) -> Launch {
        Launch::new(ModuleKind::Select, kernel, grid, threads).with(self.frame).with(logits).with(self.vocabulary)
    }
}
