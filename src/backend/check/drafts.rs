//! Checks of the operations that only drafts use.

use super::bench::{Bench, Observed};
use super::random;
use crate::backend::{Convolution, MAX_ROWS, Op, Pass, ProgramKind, Rows};

pub fn add_checks(bench: &mut Bench) {
    const WIDTH: usize = 1120;
    const GROUP: usize = 16;
    const TAPS: usize = 3;
    const SIDE: usize = TAPS * WIDTH / GROUP;
    let [stream, normed, mixed] = [(); 3].map(|()| bench.buffer(WIDTH));
    let (dynamic, joined) = (bench.buffer(2 * SIDE), bench.buffer(2 * WIDTH));
    let mut convolve = |from, to, column, add| {
        let base = bench.vector(TAPS * WIDTH, 0.3, 0.5);
        Op::Convolve(Convolution { from, to, add, base, dynamic, column, group: GROUP })
    };
    let (before, after) = (convolve(normed, mixed, 0, false), convolve(mixed, stream, SIDE, true));
    let ops = [
        Op::NormalizeInto { from: stream, norm: bench.norm(WIDTH), to: normed, column: 0 },
        before,
        after,
        Op::NormalizeInto { from: mixed, norm: bench.norm(WIDTH), to: joined, column: WIDTH },
        Op::Copy { from: stream, to: joined, column: 0 },
    ];
    let program = bench.program(ProgramKind::Block, MAX_ROWS, &ops);
    let [inputs, weights] = [WIDTH, 2 * SIDE].map(|width| random::values(MAX_ROWS * width, &mut bench.rng));
    bench.add("norm into a buffer, convolution".into(), 1.0, move |backend| {
        let mut observed = Observed::default();
        backend.write(dynamic, &weights)?;
        for rows in [1, 8, 37] {
            backend.write(stream, &inputs)?;
            backend.run(program, &Pass::new(0, Rows::Consecutive(rows)))?;
            observed.rows.extend(backend.read(joined, rows)?.chunks_exact(WIDTH).map(<[f32]>::to_vec));
        }
        Ok(observed)
    });
}
