//! Checks of a prompt's matmul and of the operations on rows around it, each with the prompt cut in two ways.

use anyhow::Result;

use super::bench::{Bench, Observed};
use super::projection::awkward_rows;
use crate::backend::{Backend, BufferId, MAX_ROWS, Op, PREFILL_GRID, Pass, ProgramId, ProgramKind, Rows};
use crate::format::TensorType::{self, F16, IQ2_XS, IQ3_S, Q4_0, Q4_K, Q6_K, Q8_0};

/// More than one tile of rows, and no whole number of anything.
const ROWS: usize = 203;

pub fn add_checks(bench: &mut Bench) {
    every_type(bench, &TensorType::ALL);
    // With more tiles than a large card has multiprocessors, blocks hand their sums on.
    matmul(bench, "prompt matmul, many tiles", 256, &[(Q4_0, 25_000)], 130);
    feed_forward(bench, "fused", 160, [Q4_K, Q6_K]);
    feed_forward(bench, "two codebooks", 64, [IQ2_XS, IQ3_S]);
    feed_forward(bench, "not fused", 100, [Q8_0, F16]);
}

pub fn add_quick_checks(bench: &mut Bench, types: &[TensorType]) {
    every_type(bench, types);
    feed_forward(bench, "fused", 160, [Q4_K, Q6_K]);
}

/// The rows of each pass over a prompt, when it is cut as seldom as possible and when it is cut often.
pub fn two_cuttings(length: usize) -> [Vec<usize>; 2] {
    [&[MAX_ROWS][..], &[PREFILL_GRID, 2 * PREFILL_GRID, 3 * PREFILL_GRID]].map(|sizes| {
        let passes = sizes.iter().cycle().scan(length, |left, &size| {
            let rows = size.min(*left);
            *left -= rows;
            (rows > 0).then_some(rows)
        });
        passes.collect()
    })
}

fn every_type(bench: &mut Bench, types: &[TensorType]) {
    // The parts start on odd columns, and one has several bands.
    let parts: Vec<_> = types.iter().enumerate().map(|(at, &kind)| (kind, if at == 1 { 299 } else { 37 })).collect();
    let rows: usize = parts.iter().map(|part| part.1).sum();
    let parts = [&parts[..], &[(types[0], 4 - rows % 4)]].concat();
    matmul(bench, "prompt matmul, every type", 512, &parts, ROWS);
}

fn matmul(bench: &mut Bench, name: &str, width: usize, parts: &[(TensorType, usize)], rows: usize) {
    let matrix = bench.matrix(width, parts, false);
    let outputs = bench.blueprint[matrix].outputs();
    let (from, to) = (bench.buffer(width), bench.buffer(outputs));
    add(bench, name.to_owned(), 1.0, &[Op::Load { from }, Op::Project { matrix }, Op::Store { to }], [from, to], rows);
}

fn feed_forward(bench: &mut Bench, name: &str, hidden: usize, kinds: [TensorType; 2]) {
    let ([gate, up], down) = (kinds.map(|kind| bench.filler(kind)), bench.filler(F16));
    let (width, hidden) = (256, bench.width(hidden));
    let (stream, taps) = (bench.buffer(width), bench.buffer(2 * width));
    let ops = [
        Op::Copy { from: stream, to: taps, column: 0 },
        Op::Normalize { from: stream, norm: bench.norm(width) },
        Op::Project { matrix: bench.matrix(width, &[(gate, hidden), (up, hidden)], true) },
        Op::SwiGlu,
        Op::Project { matrix: bench.matrix(hidden, &[(down, width)], true) },
        Op::Add { to: stream },
        Op::Copy { from: stream, to: taps, column: width },
    ];
    add(bench, format!("prompt SwiGLU, {name}"), 2.0, &ops, [stream, taps], ROWS);
}

fn add(bench: &mut Bench, name: String, slack: f64, ops: &[Op], ends: [BufferId; 2], rows: usize) {
    let program = bench.program(ProgramKind::Prefill, MAX_ROWS, ops);
    let [width, outputs] = ends.map(|buffer| bench.blueprint[buffer].width);
    let inputs = awkward_rows(width, &mut bench.rng);
    bench.add(name, slack, move |backend| {
        let [whole, cut] = two_cuttings(rows).map(|passes| run(backend, program, ends, &inputs, width, &passes));
        let (whole, cut, mut observed) = (whole?, cut?, Observed::default());
        for (row, again) in whole.chunks_exact(outputs).zip(cut.chunks_exact(outputs)) {
            observed.expect_same_bits(row, again);
            observed.rows.push(row.to_vec());
        }
        Ok(observed)
    });
}

fn run(
    backend: &mut dyn Backend,
    program: ProgramId,
    [from, to]: [BufferId; 2],
    inputs: &[f32],
    width: usize,
    passes: &[usize],
) -> Result<Vec<f32>> {
    let (mut start, mut outputs) = (0, Vec::new());
    for &rows in passes {
        backend.write(from, &inputs[start * width..][..rows * width])?;
        backend.run(program, &Pass::new(start, Rows::Consecutive(rows)))?;
        outputs.extend(backend.read(to, rows)?);
        start += rows;
    }
    Ok(outputs)
}
