//! Routed experts: the rows of a pass are sorted by expert, so that each expert's weights are read once.

use std::ops::Range;

use anyhow::Result;

use super::context::Context;
use super::math;
use super::matmul::{self, Group, PackedWeights};
use super::memory::Allocator;
use super::pool::Pool;
use super::simd::{Portable, dispatch};
use super::table::Table;
use crate::backend::{Blueprint, Expert, ExpertLayer, ExpertsId, Matrix, Norm, Op};
use crate::support::Monitor;

/// All layers' weights, and the room that they share to work in.
pub struct Experts {
    /// For each layer its router, and then gate | up and down of each expert, the shared one last.
    matrices: Vec<Matrix>,
    /// Where each layer's matrices begin.
    routers: Vec<usize>,
    weights: PackedWeights,
    normed: Table,
    /// A row for each pair of a row and an expert.
    operand: Table,
    product: Table,
    work: matmul::Work,
}

/// Where the rows of a pass go.
struct Routing {
    /// For each pair of a row and one of its experts, in the order of the experts: that row.
    rows: Vec<usize>,
    /// The experts in use, and their pairs.
    experts: Vec<(usize, Range<usize>)>,
    /// For each row and rank: the pair and its weight.
    terms: Vec<(usize, f32)>,
}

impl Experts {
    /// The weights are left to be filled.
    pub fn new(blueprint: &Blueprint, reference: bool, allocator: &mut Allocator) -> Result<Self> {
        let (mut matrices, mut routers) = (Vec::new(), Vec::new());
        for layer in &blueprint.experts {
            routers.push(matrices.len());
            let experts = (0..layer.count()).map(|index| layer.routed(index)).chain(layer.shared.clone());
            let parts = experts.flat_map(|Expert { gate, up, down }| [vec![gate, up], vec![down]]);
            matrices.extend([layer.router.clone()].into_iter().chain(parts).map(|parts| Matrix { parts, bias: None }));
        }
        let (mut normed, mut values) = (0, 0);
        for program in &blueprint.programs {
            for op in &program.ops {
                let Op::Experts { experts, .. } = *op else { continue };
                normed = normed.max(program.rows * blueprint[experts].width());
                values = values.max(program.rows * values_per_row(&blueprint[experts]));
            }
        }
        Ok(Self {
            weights: PackedWeights::new(&matrices, reference, allocator)?,
            normed: Table::new(1, normed, allocator)?,
            operand: Table::new(1, values, allocator)?,
            product: Table::new(1, values, allocator)?,
            work: matmul::Work::new(values, allocator)?,
            matrices,
            routers,
        })
    }

    pub fn fill(&mut self, pool: &Pool, monitor: &dyn Monitor) -> Result<()> {
        self.weights.fill(&self.matrices, "loading experts", pool, monitor)
    }

    pub fn run(&mut self, context: Context<'_>, id: ExpertsId, from: &Table, norm: Norm, to: &mut Table) -> Result<()> {
        let Context { blueprint, pool, variant, .. } = context;
        let (layer, rows, router) = (&blueprint[id], context.rows(), self.routers[id.0]);
        let (count, width) = (layer.count(), layer.width());
        pool.run_chunks(self.normed.reshape(rows, width), width, |task, row| {
            row.copy_from_slice(from.row(task.index));
            dispatch!(variant, |simd| math::rms_norm(simd, row, &blueprint[norm.weight], norm.epsilon));
        })?;
        let group = Group { index: router, matrix: &self.matrices[router], rows: 0..rows };
        self.weights.project_groups(context, &[group], &self.normed, &mut self.product, &mut self.work)?;
        let logits = |row| self.product.row(row);
        let routing = Routing::new((0..rows).map(|row| &logits(row)[..count]), layer.used);
        let gate = |row| logits(row).get(count).map_or(1.0, |&logit| math::sigmoid(Portable, logit));
        let shared = Routing {
            rows: (0..rows).collect(),
            experts: vec![(count, 0..rows)],
            terms: (0..rows).map(|row| (row, gate(row))).collect(),
        };

        to.reshape(rows, width).fill(0.0);
        self.add_experts(context, router, &routing, to)?;
        if layer.shared.is_some() {
            self.add_experts(context, router, &shared, to)?;
        }
        Ok(())
    }

    /// Adds the weighted results of experts that all have one shape.
    fn add_experts(&mut self, context: Context<'_>, router: usize, routing: &Routing, sums: &mut Table) -> Result<()> {
        let Self { matrices, weights, normed, operand, product, work, .. } = self;
        let (pool, pairs, width) = (context.pool, routing.rows.len(), normed.width);
        let groups = |second: usize| {
            Vec::from_iter(routing.experts.iter().map(|(expert, pairs)| {
                let index = router + 1 + 2 * expert + second;
                Group { index, matrix: &matrices[index], rows: pairs.clone() }
            }))
        };
        pool.run_chunks(operand.reshape(pairs, width), width, |task, row| {
            row.copy_from_slice(normed.row(routing.rows[task.index]));
        })?;
        weights.project_groups(context, &groups(0), operand, product, work)?;
        let inner = product.width / 2;
        pool.run_chunks(operand.reshape(pairs, inner), inner, |task, row| {
            dispatch!(context.variant, |simd| math::swiglu(simd, product.row(task.index), row));
        })?;
        weights.project_groups(context, &groups(1), operand, product, work)?;
        let rows = context.rows();
        let used = pairs / rows;
        Ok(pool.run_chunks(sums.rows_mut(rows), width, |task, row| {
            for &(pair, weight) in &routing.terms[task.index * used..][..used] {
                row.iter_mut().zip(product.row(pair)).for_each(|(sum, term)| *sum += weight * term);
            }
        })?)
    }
}

/// The most values that one row of a pass puts into the operand or the product.
fn values_per_row(layer: &ExpertLayer) -> usize {
    let shared = layer.shared.as_ref().map_or(0, |shared| 2 * shared.gate.rows);
    (layer.used * layer.width().max(2 * layer.down.columns)).max(shared).max(layer.count() + 1)
}

impl Routing {
    fn new<'a>(logits: impl Iterator<Item = &'a [f32]>, used: usize) -> Self {
        let chosen: Vec<(usize, f32)> = logits.flat_map(|logits| choose(logits, used)).collect();
        let mut order: Vec<usize> = (0..chosen.len()).collect();
        order.sort_by_key(|&term| chosen[term].0);
        let (mut terms, mut experts, mut first) = (chosen.clone(), Vec::new(), 0);
        for (pair, &term) in order.iter().enumerate() {
            terms[term].0 = pair;
        }
        for alike in order.chunk_by(|&a, &b| chosen[a].0 == chosen[b].0) {
            experts.push((chosen[alike[0]].0, first..first + alike.len()));
            first += alike.len();
        }
        Self { rows: order.iter().map(|term| term / used).collect(), experts, terms }
    }
}

/// One row's experts by rank, with their weights.
fn choose(logits: &[f32], used: usize) -> Vec<(usize, f32)> {
    // Adding zero makes the two zeros one.
    let mut ranked: Vec<(usize, f32)> = logits.iter().map(|logit| logit + 0.0).enumerate().collect();
    let by_rank = |a: &(usize, f32), b: &(usize, f32)| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0));
    ranked.select_nth_unstable_by(used - 1, by_rank);
    ranked.truncate(used);
    ranked.sort_unstable_by(by_rank);
    let highest = ranked[0].1;
    ranked.iter_mut().for_each(|(_, logit)| *logit = math::exp(Portable, *logit - highest));
    let sum: f32 = ranked.iter().map(|&(_, weight)| weight).sum();
    ranked.iter_mut().for_each(|(_, weight)| *weight /= sum);
    ranked
}
