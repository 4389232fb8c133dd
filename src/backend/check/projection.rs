//! Checks of the matmul for every type, and of the operations on rows around it.

use rand::{SeedableRng, rngs::StdRng};

use super::bench::{Bench, Observed};
use super::random;
use crate::backend::{MAX_ROWS, Op, Pass, ProgramKind, Rows, WIDTH_UNIT};
use crate::format::TensorType::{self, F16, F32, IQ1_S, IQ2_S, IQ2_XXS, IQ3_S, Q4_K, Q5_K, Q6_K, Q8_0};
use crate::tree::Tree;

/// One in each bucket, and none a whole bucket but the last.
const ROW_COUNTS: [usize; 12] = [1, 7, 13, 23, 27, 41, 50, 70, 100, 129, 200, MAX_ROWS];

pub fn add_checks(bench: &mut Bench) {
    each_type(bench, &TensorType::ALL);
    // Long enough to go round the ring, with parts that start on odd columns.
    matmul(
        bench,
        "matmul, mixed types".into(),
        5120,
        &[(Q6_K, 70), (Q4_K, 20), (Q4_K, 25), (F32, 7), (Q5_K, 6), (Q8_0, 4)],
    );
    // One block passes from one codebook to another.
    matmul(
        bench,
        "matmul, mixed codebooks".into(),
        256,
        &[(IQ2_S, 40), (IQ3_S, 40), (Q4_K, 8), (IQ1_S, 40), (IQ2_XXS, 8)],
    );
    [Q4_K, IQ2_S].into_iter().for_each(|kind| interleaved(bench, kind));
    feed_forward(bench);
}

pub fn add_quick_checks(bench: &mut Bench, types: &[TensorType], interleaved_types: &[TensorType]) {
    each_type(bench, types);
    let parts: Vec<_> = types.iter().map(|&kind| (kind, WIDTH_UNIT * (1 + 16 / types.len()))).collect();
    matmul(bench, "matmul, mixed types".into(), 5120, &parts);
    interleaved_types.iter().for_each(|&kind| interleaved(bench, kind));
    feed_forward(bench);
}

fn each_type(bench: &mut Bench, types: &[TensorType]) {
    for &kind in types {
        // The width is no multiple of a chunk, unless the type forces it.
        matmul(bench, format!("matmul {kind:?}"), 420usize.next_multiple_of(kind.block().0), &[(kind, 300)]);
    }
}

/// Rows of ordinary size, rows far beyond the range of f16 either way, and rows with one outlier.
pub fn awkward_rows(width: usize, rng: &mut StdRng) -> Vec<f32> {
    let mut inputs = random::values(MAX_ROWS * width, rng);
    for (index, row) in inputs.chunks_exact_mut(width).enumerate() {
        match index % 6 {
            1 => row.iter_mut().for_each(|value| *value *= 1e7),
            2 => row.iter_mut().for_each(|value| *value *= 1e-8),
            3 => row[(index * 37 + 100) % width] = 1e5,
            4 => row[..width / 2].iter_mut().for_each(|value| *value *= 1e-6),
            _ => {}
        }
    }
    inputs
}

fn matmul(bench: &mut Bench, name: String, width: usize, parts: &[(TensorType, usize)]) {
    let matrix = bench.matrix(width, parts, false);
    add(bench, name, 1.0, [width, bench.blueprint[matrix].outputs()], &[Op::Project { matrix }]);
}

/// A card finishes this SwiGLU in its matmul, except with the fewest rows.
fn interleaved(bench: &mut Bench, kind: TensorType) {
    let [width, hidden, outputs] = [1536, 256, 64];
    let first = bench.matrix(width, &[(kind, hidden); 2], false);
    let second = bench.matrix(hidden, &[(kind, outputs)], false);
    let ops = [Op::Project { matrix: first }, Op::SwiGlu, Op::Project { matrix: second }];
    add(bench, format!("interleaved SwiGLU in {kind:?}"), 3.0, [width, outputs], &ops);
}

/// Runs some operations from an operand to a product, with every bucket of rows. A SwiGLU would square awkward rows beyond the range
/// of an operand, so its rows are normed.
fn add(bench: &mut Bench, name: String, slack: f64, [width, outputs]: [usize; 2], ops: &[Op]) {
    let (from, to) = (bench.buffer(width), bench.buffer(outputs));
    let load = if ops.len() > 1 { Op::Normalize { from, norm: bench.norm(width) } } else { Op::Load { from } };
    let program = bench.program(ProgramKind::Tree, MAX_ROWS, &[&[load], ops, &[Op::Store { to }]].concat());
    let inputs = awkward_rows(width, &mut bench.rng);
    bench.add(name, slack, move |backend| {
        let mut observed = Observed::default();
        let mut multiply = |first: usize, rows: usize| {
            let tree = Tree::random(rows, 1, &mut StdRng::seed_from_u64(0));
            backend.write(from, &inputs[first * width..][..rows * width])?;
            backend.run(program, &Pass::new(0, Rows::Nodes { tree: &tree, first: 0 }))?;
            backend.read(to, rows)
        };
        let all = multiply(0, MAX_ROWS)?;
        for rows in ROW_COUNTS {
            let first = (MAX_ROWS - rows).min(3);
            observed.expect_same_bits(&multiply(first, rows)?, &all[first * outputs..][..rows * outputs]);
        }
        observed.rows.extend(all.chunks_exact(outputs).map(<[f32]>::to_vec));
        Ok(observed)
    });
}

/// Gather, norm, SwiGLU, bias, residual and a tap, as a model strings them together.
fn feed_forward(bench: &mut Bench) {
    let ([width, hidden], [gate, other]) =
        ([1120, 100].map(|size| bench.width(size)), [Q8_0, F16].map(|kind| bench.filler(kind)));
    let [source, stream] = [bench.buffer(width), bench.buffer(width)];
    let taps = bench.buffer(2 * width);
    let ops = [
        Op::Gather { from: source, to: stream },
        Op::Copy { from: stream, to: taps, column: 0 },
        Op::Normalize { from: stream, norm: bench.norm(width) },
        Op::Project { matrix: bench.matrix(width, &[(gate, hidden), (other, hidden)], true) },
        Op::SwiGlu,
        Op::Project { matrix: bench.matrix(hidden, &[(other, width)], true) },
        Op::Add { to: stream },
        Op::Copy { from: stream, to: taps, column: width },
    ];
    let program = bench.program(ProgramKind::Block, MAX_ROWS, &ops);
    let inputs = awkward_rows(width, &mut bench.rng);
    bench.add("norm, SwiGLU, residual, taps".into(), 2.0, move |backend| {
        let mut observed = Observed::default();
        backend.write(source, &inputs)?;
        for rows in [5, 150] {
            let sources: Vec<_> = (0..rows).map(|row| row * 101 % MAX_ROWS).collect();
            backend.run(program, &Pass { sources: &sources, ..Pass::new(0, Rows::Consecutive(rows)) })?;
            observed.rows.extend(backend.read(taps, rows)?.chunks_exact(width).map(<[f32]>::to_vec));
        }
        Ok(observed)
    });
}
