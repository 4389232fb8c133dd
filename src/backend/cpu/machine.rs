//! Runs programs, one operation at a time.

use std::sync::OnceLock;

use anyhow::{Context as _, Result, ensure};

use super::context::Context;
use super::memory::Allocator;
use super::pool::Pool;
use super::simd::{Variant, dispatch};
use super::store::Store;
use super::{attention, delta, math, select};
use crate::backend::{
    Backend, Blueprint, BufferId, Choice, Commit, Convolution, Meter, Op, Part, Pass, ProgramId, SequenceId,
};
use crate::format::Tensor;

pub struct Machine {
    pub blueprint: Blueprint,
    pub store: Store,
    pub pool: Pool,
    pub variant: Variant,
    pub allocator: Allocator,
}

impl Backend for Machine {
    fn write(&mut self, buffer: BufferId, values: &[f32]) -> Result<()> {
        let buffer = &mut self.store.buffers[buffer.0];
        let rows = values.len() / buffer.width;
        ensure!(rows * buffer.width == values.len() && rows <= buffer.capacity(), "the rows do not fit their buffer");
        buffer.rows_mut(rows).copy_from_slice(values);
        Ok(())
    }

    fn read(&mut self, buffer: BufferId, rows: usize) -> Result<Vec<f32>> {
        let buffer = &self.store.buffers[buffer.0];
        ensure!(rows <= buffer.capacity(), "cannot read {rows} rows from a buffer of {}", buffer.capacity());
        Ok(buffer.rows(rows).to_vec())
    }

    fn run_batch(&mut self, program: ProgramId, batch: &[Pass<'_>]) -> Result<Vec<Choice>> {
        let program = &self.blueprint[program];
        self.blueprint.check_room(program, batch)?;
        let owners =
            batch.iter().enumerate().flat_map(|(index, pass)| (0..pass.row_count()).map(move |row| (index, row)));
        let owners = &Vec::from_iter(owners);
        let context = Context { blueprint: &self.blueprint, batch, owners, pool: &self.pool, variant: self.variant };
        let (sights, steps) = (attention::Sight::of(batch), Vec::from_iter(batch.iter().map(delta::steps)));
        let store = &mut self.store;
        store.attention_work.begin_pass();
        for op in &program.ops {
            match *op {
                Op::Project { matrix } => store.weights.project(
                    context,
                    matrix,
                    &store.operand,
                    &mut store.product,
                    &mut store.matmul_work,
                )?,
                Op::StoreKv(keys) => {
                    let cache = &mut store.caches[keys.cache.0];
                    store.attention_work.store_kv(context, &keys, cache, &store.product)?
                }
                Op::Attend(layer) => {
                    let cache = &mut store.caches[layer.keys.cache.0];
                    store.attention_work.attend(context, &layer, &sights, cache, &store.product, &mut store.operand)?
                }
                Op::DeltaNet(layer) => {
                    let state = &mut store.states[layer.state.0];
                    store.delta_work.run(context, &layer, &steps, state, &store.product, &mut store.operand)?
                }
                Op::Experts { from, norm, experts } => {
                    store.experts.run(context, experts, &store.buffers[from.0], norm, &mut store.product)?
                }
                Op::Convolve(convolution) => convolve(context, convolution, store)?,
                Op::Rescore { matrix } => return choose(context, store, Some(&self.blueprint[matrix].parts[0])),
                Op::Select => return choose(context, store, None),
                _ => move_rows(context, op, store)?,
            }
        }
        Ok(Vec::new())
    }

    fn commit_batch(&mut self, sequence: SequenceId, commits: &[Commit<'_>]) -> Result<()> {
        for commit in commits {
            self.blueprint.check_commit(sequence, commit)?;
            for cache in self.store.caches.iter_mut().filter(|cache| cache.shape.sequence == sequence) {
                cache.commit(commit);
            }
            for state in self.store.states.iter_mut().filter(|state| state.shape.sequence == sequence) {
                state.commit(commit, &self.pool, self.variant);
            }
        }
        Ok(())
    }

    /// Caches need nothing, as no cell is read before it is written again.
    fn reset(&mut self, sequence: SequenceId, slot: usize) -> Result<()> {
        let states = self.store.states.iter_mut().filter(|state| state.shape.sequence == sequence);
        states.flat_map(|state| state.committed_bytes(slot)).for_each(|bytes| bytes.fill(0));
        Ok(())
    }

    fn part_bytes(&mut self, sequence: SequenceId, part: Part) -> usize {
        self.store.pieces(sequence, part).map(|piece| piece.len()).sum()
    }

    fn save(&mut self, sequence: SequenceId, first: Part, copies: &mut [&mut [u8]]) -> Result<()> {
        for (part, mut bytes) in first.onwards().zip(copies.iter_mut().map(|copy| &mut **copy)) {
            for piece in self.store.pieces(sequence, part) {
                bytes.split_off_mut(..piece.len()).context("too little room to save in")?.copy_from_slice(piece);
            }
        }
        Ok(())
    }

    fn restore(&mut self, sequence: SequenceId, first: Part, copies: &[&[u8]]) -> Result<()> {
        for (part, mut bytes) in first.onwards().zip(copies.iter().copied()) {
            for piece in self.store.pieces(sequence, part) {
                piece.copy_from_slice(bytes.split_off(..piece.len()).context("too few bytes to restore")?);
            }
        }
        Ok(())
    }

    fn synchronize(&mut self) -> Result<()> {
        Ok(())
    }

    fn meter(&self) -> &Meter {
        &self.allocator.meter
    }
}

/// The operations that make each row from one other row.
fn move_rows(context: Context<'_>, op: &Op, store: &mut Store) -> Result<()> {
    let Context { blueprint, pool, variant, .. } = context;
    let Store { buffers, operand, product, .. } = store;
    let rows = context.rows();
    match *op {
        Op::Load { from } => {
            let from = &buffers[from.0];
            operand.reshape(rows, from.width).copy_from_slice(from.rows(rows));
        }
        Op::Normalize { from, norm } => {
            let from = &buffers[from.0];
            pool.run_chunks(operand.reshape(rows, from.width), from.width, |task, row| {
                row.copy_from_slice(from.row(task.index));
                dispatch!(variant, |simd| math::rms_norm(simd, row, &blueprint[norm.weight], norm.epsilon));
            })?;
        }
        Op::NormalizeInto { from, norm, to, column } => {
            let [from, to] = buffers.get_disjoint_mut([from.0, to.0])?;
            let (from, width) = (&*from, to.width);
            pool.run_chunks(to.rows_mut(rows), width, |task, row| {
                let row = &mut row[column..][..from.width];
                row.copy_from_slice(from.row(task.index));
                dispatch!(variant, |simd| math::rms_norm(simd, row, &blueprint[norm.weight], norm.epsilon));
            })?;
        }
        Op::Store { to } => buffers[to.0].rows_mut(rows).copy_from_slice(product.rows(rows)),
        Op::Add { to } => pool.run_chunks(buffers[to.0].rows_mut(rows), product.width, |task, row| {
            row.iter_mut().zip(product.row(task.index)).for_each(|(sum, term)| *sum += term);
        })?,
        Op::Copy { from, to, column } => {
            let [from, to] = buffers.get_disjoint_mut([from.0, to.0])?;
            let width = to.width;
            for (index, row) in to.rows_mut(rows).chunks_exact_mut(width).enumerate() {
                row[column..][..from.width].copy_from_slice(from.row(index));
            }
        }
        Op::Gather { from, to } => {
            let [from, to] = buffers.get_disjoint_mut([from.0, to.0])?;
            let sources = Vec::from_iter(context.batch.iter().flat_map(|pass| pass.sources).copied());
            ensure!(sources.len() == rows && sources.iter().all(|&row| row < from.capacity()), "no such rows");
            for (row, source) in to.rows_mut(rows).chunks_exact_mut(from.width).zip(sources) {
                row.copy_from_slice(from.row(source));
            }
        }
        Op::SwiGlu => {
            let width = product.width / 2;
            pool.run_chunks(operand.reshape(rows, width), width, |task, row| {
                dispatch!(variant, |simd| math::swiglu(simd, product.row(task.index), row));
            })?;
        }
        _ => unreachable!("{op:?} is not row by row"),
    }
    Ok(())
}

fn convolve(context: Context<'_>, convolution: Convolution, store: &mut Store) -> Result<()> {
    let Convolution { from, to, add, base, dynamic, column, group } = convolution;
    let [from, dynamic, to] = store.buffers.get_disjoint_mut([from.0, dynamic.0, to.0])?;
    let (from, dynamic, width) = (&*from, &*dynamic, to.width);
    context.pool.run_chunks(to.rows_mut(context.rows()), width, |task, row| {
        if !add {
            row.fill(0.0);
        }
        let (_, own_row) = context.owner(task.index);
        for (tap, base) in context.blueprint[base].chunks_exact(width).take(own_row + 1).enumerate() {
            let dynamic = &dynamic.row(task.index)[column + tap * width / group..];
            for (at, (sum, value)) in row.iter_mut().zip(from.row(task.index - tap)).enumerate() {
                *sum += (base[at] + dynamic[at / group]) * value;
            }
        }
    })?;
    Ok(())
}

fn choose(context: Context<'_>, store: &mut Store, rescorer: Option<&Tensor>) -> Result<Vec<Choice>> {
    let make_masks = |pass: &Pass<'_>| pass.steering.and_then(|steering| steering.masks).map(|make| make());
    let (masks, vocabulary) = (Vec::from_iter(context.batch.iter().map(make_masks)), store.product.width);
    let choices = vec![OnceLock::new(); context.rows()];
    context.pool.run_chunks(store.product.rows_mut(choices.len()), vocabulary, |task, logits| {
        let (index, row) = context.owners[task.index];
        let (variant, pass) = (context.variant, &context.batch[index]);
        let choice = match rescorer {
            Some(matrix) => select::rescored(variant, logits, pass, row, matrix, store.operand.row(task.index)),
            None => select::choose(variant, logits, pass, row, masks[index].as_ref()),
        };
        choices[task.index].get_or_init(|| choice);
    })?;
    Ok(choices.into_iter().filter_map(OnceLock::into_inner).collect())
}
