//! Checks of the router and the experts' matmuls.

use rand::{SeedableRng, rngs::StdRng};

use super::bench::{Bench, Observed};
use super::random;
use crate::backend::{Expert, ExpertLayer, ExpertStack, MAX_ROWS, Op, Pass, ProgramKind, Rows};
use crate::format::TensorType::{self, F16, F32, Q8_0};
use crate::tree::Tree;

pub fn add_checks(bench: &mut Bench) {
    add_quick_checks(bench, &TensorType::ALL);
    // Widths that are no whole strip or chunk, and more experts than a lane has room for in the router's short form.
    layer(bench, [F32, F16, F16], [100, 36], 300, false);
    layer(bench, [Q8_0; 3], [2080, 64], 4, true);
}

/// The kernels are compiled for a blueprint's set of types, so these use all of that set and no other.
pub fn add_quick_checks(bench: &mut Bench, types: &[TensorType]) {
    for (index, three) in types.chunks(3).enumerate() {
        layer(bench, [0, 1, 2].map(|role| three[role % three.len()]), [512, 256], 4, index == 0);
    }
}

/// `kinds` are those of gate, up and down.
fn layer(bench: &mut Bench, kinds: [TensorType; 3], [width, inner]: [usize; 2], count: usize, has_shared: bool) {
    let mut experts = |count: usize| {
        let shapes = [(width, inner), (width, inner), (inner, width)];
        let [gate, up, down] =
            [0, 1, 2].map(|role| random::tensor(kinds[role], shapes[role].0, count * shapes[role].1, &mut bench.rng));
        Expert { gate, up, down }
    };
    let (Expert { gate, up, down }, shared) = (experts(count), has_shared.then(|| experts(1)));
    let router =
        [count].into_iter().chain(has_shared.then_some(1)).map(|rows| random::tensor(F32, width, rows, &mut bench.rng));
    let layer = ExpertLayer { router: router.collect(), used: 2, input: ExpertStack::Split { gate, up }, down, shared };
    let (from, to, experts) = (bench.buffer(width), bench.buffer(width), bench.blueprint.add_experts(layer));
    let ops = [Op::Experts { from, norm: bench.norm(width), experts }, Op::Store { to }];
    let [step, prompt] = [ProgramKind::Tree, ProgramKind::Prefill].map(|kind| bench.program(kind, MAX_ROWS, &ops));
    let mut inputs = random::values(70 * width, &mut bench.rng);
    inputs[width..2 * width].iter_mut().for_each(|value| *value *= 1e4);
    bench.add(format!("{count} experts of {kinds:?}"), 3.0, move |backend| {
        let mut observed = Observed::default();
        for (program, many) in [(step, 19), (prompt, 70)] {
            let mut run = |first: usize, count: usize| {
                let tree = Tree::random(count, 1, &mut StdRng::seed_from_u64(0));
                let rows =
                    if program == step { Rows::Nodes { tree: &tree, first: 0 } } else { Rows::Consecutive(count) };
                backend.write(from, &inputs[first * width..][..count * width])?;
                backend.run(program, &Pass::new(0, rows))?;
                backend.read(to, count)
            };
            let all = run(0, many)?;
            observed.expect_same_bits(&run(11, 1)?, &all[11 * width..][..width]);
            observed.rows.extend(all.chunks_exact(width).map(<[f32]>::to_vec));
        }
        Ok(observed)
    });
}
