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
use crate::backend::{
    Choice, MAX_ROWS, MAX_TOP, Masks, Occurrences, Pass, RESCORED, Rows, Rule, Selection, Steering, batch_rows,
    with_first_rows,
};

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
    /// A row for each of a pass's, and then so many rescored logits for each.
    pub choices: Address,
    rescored: usize,
    /// Where a pass's steering is uploaded, after the room for the saved logits.
    steering: Address,
}

impl Selector {
    /// For up to `rows` rows of `size` logits.
    pub fn new(frame: Frame, logits: Product, size: usize, rows: usize, rescores: bool, scratch: &mut Scratch) -> Self {
        let vocabulary = Vocabulary {
            stretches: scratch.take(Use::Stretches, rows * STRETCHES * STRETCH_BYTES),
            size: size as u32,
            stretch_length: size.div_ceil(STRETCHES).next_multiple_of(256) as u32,
        };
        let words = SAVED_ROWS * size + 2 * MAX_ROWS + rows * size.div_ceil(32);
        let steering = scratch.take(Use::Steering, 4 * words + size * size_of::<Occurrences>());
        let rescored = if rescores { RESCORED } else { 0 };
        let choices = scratch.take(Use::Choices, 4 * rows * (choice_words(MAX_TOP) + rescored));
        Self { frame, logits, vocabulary, choices, rescored, steering }
    }

    pub fn plain(&self, rows: usize) -> [Launch; 2] {
        [
            self.reduce_logits(self.logits, 0, rows),
            self.launch("choose", [rows, 1, 1], STRETCHES, self.logits).with(self.choices),
        ]
    }

    /// For some rows of a pass whose plain choices have been made.
    pub fn steered(&self, steering: SteeringArguments, rows: usize) -> [Launch; 3] {
        // The first reduction has added the slices and the bias into the first slice.
        let logits = Product { slices: 1, bias: 0, ..self.logits };
        let blocks = (self.vocabulary.size as usize).div_ceil(256 * STEERED_PER_THREAD);
        [
            self.launch("steer", [blocks, rows, 1], 256, logits).with(steering),
            self.reduce_logits(logits, steering.first_row as usize, rows),
            self.launch("choose_steered", [rows, 1, 1], STRETCHES, logits).with(steering).with(self.choices),
        ]
    }

    /// The batch as its program should see it. The plain choices of a pass that is steered need not be sampled.
    pub fn encode(&self, batch: &[Pass<'_>], members: usize, routing: Option<Routing>) -> Vec<u8> {
        let plain = batch.iter().map(|pass| {
            let rule = if pass.steering.is_some() { Rule::Greedy } else { pass.selection.rule };
            Pass { selection: Selection { rule, ..pass.selection }, ..*pass }
        });
        encode(&Vec::from_iter(plain), members, self.top(batch), routing)
    }

    /// Steers the passes of a batch that has been started, if they ask for that, and waits for its choices.
    pub fn choices(&self, kernels: &Kernels, batch: &[Pass<'_>]) -> Result<Vec<Choice>> {
        let steered = with_first_rows(batch).filter(|(_, pass)| pass.given.is_empty());
        let steered = steered.filter_map(|(first_row, pass)| Some((first_row, pass, pass.steering?)));
        // All masks are made before anything is uploaded, which may wait for the card.
        let steered = Vec::from_iter(steered.map(|own| (own, own.2.masks.map(|make| make()).unwrap_or_default())));
        if !steered.is_empty() {
            kernels.gpu.upload(self.frame.pass, &encode(batch, batch.len(), self.top(batch), None))?;
        }
        for ((first_row, pass, steering), masks) in &steered {
            self.steer(kernels, (*first_row, pass), steering, masks)?;
        }
        let row_words = choice_words(self.top(batch));
        let mut words = vec![0; batch_rows(batch) * (row_words + self.rescored)];
        kernels.gpu.download(self.choices, cast_slice_mut(&mut words))?;
        let (rows, logits) = words.split_at(batch_rows(batch) * row_words);
        let tops = batch.iter().flat_map(|pass| std::iter::repeat_n(pass.selection.top, pass.row_count()));
        let decode = |(index, (row, top)): (usize, (&[u32], usize))| {
            let listed = row_words.min(choice_words(top.max(self.rescored)));
            decode_choice(&row[..listed], &logits[index * self.rescored..][..self.rescored], top)
        };
        Ok(rows.chunks_exact(row_words).zip(tops).enumerate().map(decode).collect())
    }

    /// The card lists as many tokens for each row as any pass wants.
    fn top(&self, batch: &[Pass<'_>]) -> usize {
        batch.iter().map(|pass| pass.selection.top).fold(self.rescored, usize::max).min(self.vocabulary.size as usize)
    }

    fn steer(
        &self,
        kernels: &Kernels,
        (first_row, pass): (usize, &Pass<'_>),
        steering: &Steering<'_>,
        masks: &Masks,
    ) -> Result<()> {
        let (size, rows, occurrences) = (self.vocabulary.size as usize, pass.row_count(), steering.occurrences);
        let tokens = if let Rows::Nodes { tree, .. } = pass.rows { tree.tokens() } else { &[] };
        assert!(occurrences.len() <= size && masks.words.len() <= rows * size.div_ceil(32));

        let parts: [&[u32]; 4] = [tokens, cast_slice(occurrences), &masks.starts, &masks.words];
        let first = self.steering + (4 * SAVED_ROWS * size) as u64;
        let address = |part: usize| first + parts[..part].iter().map(|words| 4 * words.len() as u64).sum::<u64>();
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
            let arguments = SteeringArguments { first_row: (first_row + first) as u32, ..arguments };
            kernels.launch(&self.steered(arguments, turn.min(rows - first)))
        })
    }

    fn reduce_logits(&self, logits: Product, first_row: usize, rows: usize) -> Launch {
        let blocks = self.vocabulary.size.div_ceil(8 * self.vocabulary.stretch_length) as usize;
        self.launch("reduce_logits", [blocks, rows, 1], 256, logits).int(first_row)
    }

    fn launch(&self, kernel: &'static str, grid: [usize; 3], threads: usize, logits: Product) -> Launch {
        Launch::new(ModuleKind::Select, kernel, grid, threads).with(self.frame).with(logits).with(self.vocabulary)
    }
}
