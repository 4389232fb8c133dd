//! Everything that a loaded blueprint holds.

use anyhow::Result;

use super::experts::Experts;
use super::matmul::{self, PackedWeights};
use super::memory::{Account, Allocator, largest};
use super::table::Table;
use super::{attention, delta};
use crate::backend::{Blueprint, DELTA_HEAD, Op, Part, SequenceId};

pub struct Store {
    pub weights: PackedWeights,
    pub experts: Experts,
    pub buffers: Vec<Table>,
    pub caches: Vec<attention::Cache>,
    pub states: Vec<delta::State>,
    pub operand: Table,
    pub product: Table,
    pub matmul_work: matmul::Work,
    pub attention_work: attention::Work,
    pub delta_work: delta::Work,
}

impl Store {
    /// The weights are left to be filled.
    pub fn new(blueprint: &Blueprint, threads: usize, reference: bool, allocator: &mut Allocator) -> Result<Self> {
        allocator.charge(Account::Weights, blueprint.vectors.iter().map(|vector| size_of_val(&vector[..])).sum());
        let operand = largest(blueprint, |op, rows| rows * operand_width(blueprint, op));
        let product = largest(blueprint, |op, rows| match *op {
            Op::Project { matrix } => rows * blueprint[matrix].outputs(),
            Op::Experts { experts, .. } => rows * blueprint[experts].width(),
            _ => 0,
        });
        Ok(Self {
            weights: PackedWeights::new(&blueprint.matrices, reference, allocator)?,
            experts: Experts::new(blueprint, reference, allocator)?,
            buffers: each(&blueprint.buffers, |buffer| Table::new(buffer.rows, buffer.width, allocator))?,
            caches: each(&blueprint.caches, |cache| attention::Cache::new(cache, blueprint, allocator))?,
            states: each(&blueprint.states, |state| delta::State::new(state, blueprint, allocator))?,
            operand: Table::new(1, operand, allocator)?,
            product: Table::new(1, product, allocator)?,
            matmul_work: matmul::Work::new(operand, allocator)?,
            attention_work: attention::Work::new(blueprint, threads, allocator)?,
            delta_work: delta::Work::new(blueprint, allocator)?,
        })
    }

    /// Where the bytes of a part of a sequence lie.
    pub fn pieces(&mut self, sequence: SequenceId, part: Part) -> impl Iterator<Item = &mut [u8]> {
        let caches = self.caches.iter_mut().filter(move |cache| cache.shape.sequence == sequence);
        let states = self.states.iter_mut().filter(move |state| state.shape.sequence == sequence);
        let slot = if let Part::State(slot) = part { Some(slot) } else { None };
        let states = states.filter_map(move |state| Some(state.committed_bytes(slot?))).flatten();
        caches.filter_map(move |cache| cache.piece(part)).chain(states)
    }
}

fn each<T, U>(items: &[T], make: impl FnMut(&T) -> Result<U>) -> Result<Vec<U>> {
    items.iter().map(make).collect()
}

/// Whatever else writes the operand, a matrix then takes it whole.
fn operand_width(blueprint: &Blueprint, op: &Op) -> usize {
    match *op {
        Op::Load { from } | Op::Normalize { from, .. } => blueprint[from].width,
        Op::Project { matrix } => blueprint[matrix].inputs(),
        Op::Attend(attention) => attention.heads * blueprint[attention.keys.cache].head_size,
        Op::DeltaNet(layer) => blueprint[layer.state].value_heads * DELTA_HEAD,
        _ => 0,
    }
}
