//! Checks of a prompt's matmul and of the operations on rows around it, for a short and a long prompt that are
//! each cut in three ways.

use std::ops::Range;
use std::{mem, slice};

use super::bench::{Bench, Observed};
use super::forests::CAPACITY;
use super::projection::awkward_rows;
use crate::backend::{Arithmetic, BufferId, MAX_ROWS, Op, PREFILL_GRID, Pass, ProgramKind, Rows, batch_rows};
use crate::format::TensorType::{self, F16, IQ2_XS, IQ3_S, Q4_0, Q4_K, Q6_K, Q8_0};

/// More than one tile of rows, and no whole number of anything.
const ROWS: usize = 203;
const SHORT_ROWS: usize = PREFILL_GRID + 6;
/// Rounding both sides to int8 errs by about 1%, which is this many times what f16 is allowed, with a half to spare.
const INT8_SLACK: f64 = 10.0;

pub fn add_checks(bench: &mut Bench) {
    in_each(bench, &[Arithmetic::F16, Arithmetic::Int8], |bench| {
        every_type(bench, &TensorType::ALL);
        // With more tiles than a large card has multiprocessors, blocks hand their sums on.
        // A short prompt adds up several slices, and few rows in int8 take several rounds.
        matmul(bench, "matmul, many chunks", 2688, &[(Q4_0, 268)], 130);
        matmul(bench, "matmul, many tiles", 256, &[(Q4_0, 25_000)], 130);
        feed_forward(bench, "fused", 160, [Q4_K, Q6_K]);
        feed_forward(bench, "interleaved", 384, [Q4_K; 2]);
        feed_forward(bench, "two codebooks", 64, [IQ2_XS, IQ3_S]);
        feed_forward(bench, "not fused", 100, [Q8_0, Q4_0]);
    });
}

pub fn add_quick_checks(bench: &mut Bench, types: &[TensorType], interleaved_type: Option<TensorType>, has_int8: bool) {
    in_each(bench, &[Arithmetic::F16, Arithmetic::Int8][..1 + usize::from(has_int8)], |bench| {
        every_type(bench, types);
        feed_forward(bench, "fused", 160, [Q4_K, Q6_K]);
        interleaved_type.into_iter().for_each(|kind| feed_forward(bench, "interleaved", 256, [kind; 2]));
    });
}

/// Adds the same checks once for each arithmetic.
fn in_each(bench: &mut Bench, arithmetics: &[Arithmetic], add: impl Fn(&mut Bench)) {
    bench.blueprint.capacity = CAPACITY;
    for &arithmetic in arithmetics {
        let (first_matrix, first_check) = (bench.blueprint.matrices.len(), bench.checks.len());
        add(bench);
        let is_int8 = arithmetic == Arithmetic::Int8;
        if is_int8 {
            bench.blueprint.int8_matrices = first_matrix..bench.blueprint.matrices.len();
        }
        for check in &mut bench.checks[first_check..] {
            check.name = format!("prompt in {arithmetic}, {}", check.name);
            check.slack *= if is_int8 { INT8_SLACK } else { 1.0 };
        }
    }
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
    matmul(bench, "matmul, every type", 512, &parts, ROWS);
}

fn matmul(bench: &mut Bench, name: &str, width: usize, parts: &[(TensorType, usize)], rows: usize) {
    let matrix = bench.matrix(width, parts, false);
    let outputs = bench.blueprint[matrix].outputs();
    let (from, to) = (bench.buffer(width), bench.buffer(outputs));
    add(bench, name.to_owned(), 1.0, &[Op::Load { from }, Op::Project { matrix }, Op::Store { to }], [from, to], rows);
}

/// Only the gates and ups of two types have a bias, which would keep a card from interleaving the others.
fn feed_forward(bench: &mut Bench, name: &str, hidden: usize, kinds: [TensorType; 2]) {
    let is_interleaved = kinds[0] == kinds[1];
    let ([gate, up], down) =
        (kinds.map(|kind| if is_interleaved { kind } else { bench.filler(kind) }), bench.filler(F16));
    let (width, hidden) = (256, bench.width(hidden));
    let (stream, taps) = (bench.buffer(width), bench.buffer(2 * width));
    let ops = [
        Op::Copy { from: stream, to: taps, column: 0 },
        Op::Normalize { from: stream, norm: bench.norm(width) },
        Op::Project { matrix: bench.matrix(width, &[(gate, hidden), (up, hidden)], !is_interleaved) },
        Op::SwiGlu,
        Op::Project { matrix: bench.matrix(hidden, &[(down, width)], true) },
        Op::Add { to: stream },
        Op::Copy { from: stream, to: taps, column: width },
    ];
    add(bench, format!("SwiGLU, {name}"), 2.0, &ops, [stream, taps], ROWS);
}

fn add(bench: &mut Bench, name: String, slack: f64, ops: &[Op], ends: [BufferId; 2], rows: usize) {
    let program = bench.program(ProgramKind::Prefill, MAX_ROWS, ops);
    let [width, outputs] = ends.map(|buffer| bench.blueprint[buffer].width);
    let inputs = awkward_rows(width, &mut bench.rng);
    bench.add(name, slack, move |backend| {
        let mut observed = Observed::default();
        for (is_short_prompt, rows) in [(false, rows), (true, SHORT_ROWS)] {
            // Each piece is some rows of the prompt, and they share a pass as different texts would.
            let mut run = |pieces: &[Range<usize>]| {
                let pass = |own: &Range<usize>| Pass::new(own.start, Rows::Consecutive(own.len()));
                let batch = Vec::from_iter(pieces.iter().map(|own| Pass { is_short_prompt, ..pass(own) }));
                backend.write(ends[0], &gather(&inputs, width, pieces))?;
                backend.run_batch(program, &batch)?;
                backend.read(ends[1], batch_rows(&batch))
            };
            let (whole, [_, sizes]) = (run(slice::from_ref(&(0..rows)))?, two_cuttings(rows));
            let cut = Vec::from_iter(sizes.iter().scan(0, |end, size| Some(mem::replace(end, *end + size)..*end)));
            let together = [PREFILL_GRID..PREFILL_GRID + 6, 0..21, PREFILL_GRID..PREFILL_GRID + 2];
            for pieces in cut.chunks(1).chain([&together[..]]) {
                observed.expect_same_bits(&run(pieces)?, &gather(&whole, outputs, pieces));
            }
            observed.rows.extend(whole.chunks_exact(outputs).map(<[f32]>::to_vec));
        }
        Ok(observed)
    });
}

fn gather(rows: &[f32], width: usize, pieces: &[Range<usize>]) -> Vec<f32> {
    pieces.iter().flat_map(|own| &rows[own.start * width..own.end * width]).copied().collect()
}
