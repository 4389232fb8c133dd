//! The gated delta rule.
//!
//! A node's output follows from its parent's state, and what the node adds to the state is logged. So a pass over a
//! tree never writes the committed state, and a commit only replays the log. The columns of a head's state do not mix,
//! so it is walked in strips that fit the first-level cache.

use std::ops::Range;

use anyhow::Result;
use bytemuck::{Pod, Zeroable};

use super::context::Context;
use super::math;
use super::memory::{Account, Allocator, Array, largest};
use super::pool::{Divided, Pool};
use super::simd::{LANES, Simd, Variant, dispatch};
use super::table::Table;
use crate::backend::{Blueprint, CONV_TAPS, Commit, DELTA_HEAD, DeltaNet, DeltaState, Op, Pass, Rows, with_first_rows};
use crate::tree::{Step, route};

/// The inputs before a token that its convolution takes.
const HISTORY: usize = CONV_TAPS - 1;
/// Vectors across a strip.
const SPAN: usize = 2;
const STRIPS: usize = DELTA_HEAD / (SPAN * LANES);

type Head = [f32; DELTA_HEAD];
type Columns = [[f32; LANES]; SPAN];
/// Some columns of the state, for each element of the key.
type Strip = [Columns; DELTA_HEAD];

/// What one token does to one head: state = decay · state + key · deltaᵀ.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Update {
    key: Head,
    delta: [Columns; STRIPS],
    decay: f32,
}

pub struct State {
    pub shape: DeltaState,
    forest_nodes: usize,
    /// By slot, then value head.
    matrices: Array<[Strip; STRIPS]>,
    /// By slot: the last inputs of the convolution, oldest first.
    histories: Array<f32>,
    /// The convolution's input, by entry of the log.
    inputs: Array<f32>,
    /// By value head, then entry of the log.
    updates: Array<Update>,
}

impl State {
    pub fn new(shape: &DeltaState, blueprint: &Blueprint, allocator: &mut Allocator) -> Result<Self> {
        let (slots, forest_nodes) = (blueprint.capacity.slots, blueprint[shape.sequence].forest_nodes);
        Ok(Self {
            shape: *shape,
            forest_nodes,
            matrices: allocator.zeroed(Account::State, &[slots, shape.value_heads])?,
            histories: allocator.zeroed(Account::State, &[slots, HISTORY, shape.channels()])?,
            inputs: allocator.fresh(Account::State, &[forest_nodes, shape.channels()])?,
            updates: allocator.fresh(Account::State, &[shape.value_heads, forest_nodes])?,
        })
    }

    /// Where a slot's history lies among all.
    fn history(&self, slot: usize) -> Range<usize> {
        slot * HISTORY * self.shape.channels()..(slot + 1) * HISTORY * self.shape.channels()
    }

    pub fn committed_bytes(&mut self, slot: usize) -> [&mut [u8]; 2] {
        let (heads, history) = (self.shape.value_heads, self.history(slot));
        let matrices = &mut self.matrices[slot * heads..][..heads];
        [bytemuck::cast_slice_mut(matrices), bytemuck::cast_slice_mut(&mut self.histories[history])]
    }

    pub fn commit(&mut self, &Commit { place, log_offset, path, .. }: &Commit<'_>, pool: &Pool, variant: Variant) {
        let (channels, heads, history) = (self.shape.channels(), self.shape.value_heads, self.history(place.slot));
        let history = &mut self.histories[history];
        for node in &path[path.len().saturating_sub(HISTORY)..] {
            push_history(history, &self.inputs[(log_offset + node) * channels..][..channels]);
        }
        let matrices = Divided::new(&mut self.matrices[place.slot * heads..][..heads]);
        pool.run_to_end(heads, &|task| {
            // SAFETY: each task has a head of its own.
            let strips = unsafe { &mut matrices.part(task.index..task.index + 1)[0] };
            let updates = &self.updates[task.index * self.forest_nodes + log_offset..];
            dispatch!(variant, |simd| for (index, strip) in strips.iter_mut().enumerate() {
                for &node in path {
                    advance(simd, strip, index, &updates[node]);
                }
            });
        });
    }

    /// The inputs that the convolution of a row of the batch spans, oldest first.
    fn window<'a>(&'a self, context: Context<'_>, product: &'a Table, row: usize) -> [&'a [f32]; CONV_TAPS] {
        let (channels, (pass, own_row)) = (self.shape.channels(), context.owner(row));
        let mut window: [&[f32]; CONV_TAPS] = [&[]; CONV_TAPS];
        let mut committed = self.histories[self.history(pass.place.slot)].chunks_exact(channels).rev();
        let mut next = Some(own_row + pass.first_node());
        for input in window.iter_mut().rev() {
            (*input, next) = match (next, pass.rows) {
                (Some(at), Rows::Consecutive(_)) => (&product.row(row - own_row + at)[..channels], at.checked_sub(1)),
                (Some(node), Rows::Nodes { tree, .. }) => {
                    (&self.inputs[(pass.log_offset + node) * channels..][..channels], tree.parent(node))
                }
                (None, _) => (committed.next().unwrap_or_default(), None),
            };
        }
        window
    }
}

fn push_history(history: &mut [f32], input: &[f32]) {
    history.copy_within(input.len().., 0);
    history[(HISTORY - 1) * input.len()..].copy_from_slice(input);
}

/// The order in which a pass visits its nodes.
pub fn steps(pass: &Pass<'_>) -> Vec<Step> {
    match pass.rows {
        Rows::Consecutive(count) => (0..count).map(|row| Step { output: true, ..Step::replay(row) }).collect(),
        Rows::Nodes { tree, first } => route(tree, first),
    }
}

pub struct Work {
    /// The queries, keys and values of each row, after the convolution.
    mixed: Table,
    /// The log of a pass over consecutive rows, by value head and then row.
    updates: Array<Update>,
}

impl Work {
    pub fn new(blueprint: &Blueprint, allocator: &mut Allocator) -> Result<Self> {
        let most = |need: fn(&DeltaState) -> usize| {
            largest(
                blueprint,
                |op, rows| if let Op::DeltaNet(layer) = op { rows * need(&blueprint[layer.state]) } else { 0 },
            )
        };
        Ok(Self {
            mixed: Table::new(1, most(DeltaState::channels), allocator)?,
            updates: allocator.fresh(Account::Work, &[most(|shape| shape.value_heads)])?,
        })
    }

    pub fn run(
        &mut self,
        context: Context<'_>,
        layer: &DeltaNet,
        steps: &[Vec<Step>],
        state: &mut State,
        product: &Table,
        operand: &mut Table,
    ) -> Result<()> {
        self.convolve(context, layer, state, product)?;
        let (shape, heads) = (state.shape, state.shape.value_heads);
        let outputs = Divided::new(operand.reshape(context.rows(), heads * DELTA_HEAD).as_chunks_mut().0);
        for ((first_row, pass), steps) in with_first_rows(context.batch).zip(steps) {
            let rows = first_row..first_row + pass.row_count();
            let (updates, logged, log_offset) = match pass.rows {
                Rows::Consecutive(count) => (&mut self.updates[..heads * count], count, 0),
                Rows::Nodes { .. } => (&mut state.updates[..], state.forest_nodes, pass.log_offset),
            };
            let matrices = Divided::new(&mut state.matrices[pass.place.slot * heads..][..heads]);
            let walk = Walk { context, pass, first_row, layer, shape, steps, mixed: &self.mixed, product };
            context.pool.run_chunks(updates, logged, |task, updates| {
                let own = |at: usize| at + task.index..at + task.index + 1;
                // SAFETY: each task has a head of its own, in the state and in each row of the operand.
                let (strips, mut outputs): (_, Vec<&mut Head>) = unsafe {
                    let outputs = rows.clone().map(|row| &mut outputs.part(own(row * heads))[0]);
                    (&mut matrices.part(own(0))[0], outputs.collect())
                };
                let updates = &mut updates[log_offset..];
                dispatch!(context.variant, |simd| walk.head(simd, task.index, strips, updates, &mut outputs));
            })?;
        }
        Ok(())
    }

    fn convolve(&mut self, context: Context<'_>, layer: &DeltaNet, state: &mut State, product: &Table) -> Result<()> {
        let Context { blueprint, batch, pool, variant, .. } = context;
        let channels = state.shape.channels();
        for (row, (pass, own_row)) in (0..context.rows()).map(|row| (row, context.owner(row))) {
            if let Rows::Nodes { first, .. } = pass.rows {
                let input = &mut state.inputs[(pass.log_offset + first + own_row) * channels..][..channels];
                input.copy_from_slice(&product.row(row)[..channels]);
            }
        }
        let weights = &blueprint[layer.convolution].as_chunks::<CONV_TAPS>().0[..channels];
        pool.run_chunks(self.mixed.reshape(context.rows(), channels), channels, |task, mixed| {
            let window = state.window(context, product, task.index);
            dispatch!(variant, |simd| mix(simd, weights, window, 2 * state.shape.key_heads, layer.norm.epsilon, mixed));
        })?;
        for (first_row, pass) in with_first_rows(batch) {
            let Rows::Consecutive(count) = pass.rows else { continue };
            for row in count.saturating_sub(HISTORY)..count {
                let history = state.history(pass.place.slot);
                push_history(&mut state.histories[history], &product.row(first_row + row)[..channels]);
            }
        }
        Ok(())
    }
}

/// Convolves one row, and brings its first `unit_heads` heads to unit length.
#[inline(always)]
fn mix<S: Simd>(
    simd: S,
    weights: &[[f32; CONV_TAPS]],
    [oldest, older, old, own]: [&[f32]; CONV_TAPS],
    unit_heads: usize,
    epsilon: f32,
    mixed: &mut [f32],
) {
    let inputs = oldest.iter().zip(older).zip(old).zip(own);
    for ((value, taps), (((oldest, &older), &old), &own)) in mixed.iter_mut().zip(weights).zip(inputs) {
        let sum = simd.fused(taps[2], old, simd.fused(taps[1], older, taps[0] * oldest));
        *value = math::silu(simd, simd.fused(taps[3], own, sum));
    }
    for head in mixed.chunks_exact_mut(DELTA_HEAD).take(unit_heads) {
        math::scale(head, 1.0 / (math::dot(simd, head, head) + epsilon).sqrt());
    }
}

/// One layer's pass, as each value head sees it.
struct Walk<'a> {
    context: Context<'a>,
    pass: &'a Pass<'a>,
    first_row: usize,
    layer: &'a DeltaNet,
    shape: DeltaState,
    steps: &'a [Step],
    mixed: &'a Table,
    product: &'a Table,
}

/// One row's inputs to one head, besides the key and the decay.
struct Token<'a> {
    query: &'a Head,
    value: &'a [Columns; STRIPS],
    beta: f32,
    /// query · key.
    overlap: f32,
}

impl Walk<'_> {
    #[inline(always)]
    fn head<S: Simd>(
        &self,
        simd: S,
        head: usize,
        strips: &mut [Strip; STRIPS],
        updates: &mut [Update],
        outputs: &mut [&mut Head],
    ) {
        let (blueprint, pass, first) = (self.context.blueprint, self.pass, self.pass.first_node());
        let mut tokens = Vec::with_capacity(outputs.len());
        for row in 0..outputs.len() {
            tokens.push(self.token(simd, head, self.first_row + row, &mut updates[first + row]));
        }
        let borrows = matches!(pass.rows, Rows::Nodes { .. }) && self.steps.iter().any(|step| step.advance);
        for (index, committed) in strips.iter_mut().enumerate() {
            let (mut working, mut spare);
            let strip = if borrows {
                working = *committed;
                &mut working
            } else {
                committed
            };
            spare = None;
            for step in self.steps {
                if let Some(saved) = spare.as_ref().filter(|_| step.restore) {
                    *strip = *saved;
                }
                if step.output {
                    let output: &mut [Columns; STRIPS] = bytemuck::cast_mut(outputs[step.node - first]);
                    output[index] = observe(simd, strip, index, &tokens[step.node - first], &mut updates[step.node]);
                }
                if step.advance {
                    advance(simd, strip, index, &updates[step.node]);
                }
                if step.save {
                    spare = Some(*strip);
                }
            }
        }
        for (row, output) in outputs.iter_mut().enumerate() {
            math::rms_norm(simd, *output, &blueprint[self.layer.norm.weight], self.layer.norm.epsilon);
            let gates = &self.product.row(self.first_row + row)[self.shape.channels() + head * DELTA_HEAD..];
            for (value, &gate) in output.iter_mut().zip(gates) {
                *value *= math::silu(simd, gate);
            }
        }
    }

    /// Reads a row of the batch, and logs its key and its decay.
    #[inline(always)]
    fn token<S: Simd>(&self, simd: S, head: usize, row: usize, update: &mut Update) -> Token<'_> {
        let (blueprint, DeltaState { key_heads, value_heads, .. }) = (self.context.blueprint, self.shape);
        let heads: &[Head] = self.mixed.row(row).as_chunks().0;
        let (betas, alphas) =
            self.product.row(row)[self.shape.channels() + value_heads * DELTA_HEAD..].split_at(value_heads);
        let alpha = alphas[head] + blueprint[self.layer.decay_bias][head];
        let softplus = if alpha > 20.0 { alpha } else { alpha.exp().ln_1p() };
        update.decay = (blueprint[self.layer.decay_rate][head] * softplus).exp();
        update.key = heads[key_heads + head % key_heads];
        let query = &heads[head % key_heads];
        Token {
            query,
            value: bytemuck::cast_ref(&heads[2 * key_heads + head]),
            beta: math::sigmoid(simd, betas[head]),
            overlap: math::dot(simd, query, &update.key),
        }
    }
}

/// A token's output in one strip, from the state before it. Logs its delta.
#[inline(always)]
fn observe<S: Simd>(simd: S, strip: &Strip, index: usize, token: &Token<'_>, update: &mut Update) -> Columns {
    let mut sums = [[simd.splat(0.0); SPAN]; 2];
    let terms = math::Terms { matrix: strip.as_flattened(), first: 0, stride: SPAN, lookahead: size_of::<Strip>() / 8 };
    math::accumulate(simd, &mut sums, [&update.key, token.query], terms);
    let mut output = [[0.0; LANES]; SPAN];
    for at in 0..SPAN {
        let surprise = simd.mul_add(simd.splat(-update.decay), sums[0][at], simd.load(&token.value[index][at]));
        let delta = simd.mul(simd.splat(token.beta), surprise);
        let answer = simd.mul_add(simd.splat(token.overlap), delta, simd.mul(simd.splat(update.decay), sums[1][at]));
        update.delta[index][at] = simd.unload(delta);
        output[at] = simd.unload(simd.mul(answer, simd.splat(1.0 / (DELTA_HEAD as f32).sqrt())));
    }
    output
}

#[inline(always)]
fn advance<S: Simd>(simd: S, strip: &mut Strip, index: usize, update: &Update) {
    let (decay, delta) = (simd.splat(update.decay), update.delta[index]);
    for (columns, &key) in strip.iter_mut().zip(&update.key) {
        for at in 0..SPAN {
            let decayed = simd.mul(decay, simd.load(&columns[at]));
            columns[at] = simd.unload(simd.mul_add(simd.splat(key), simd.load(&delta[at]), decayed));
        }
    }
}
