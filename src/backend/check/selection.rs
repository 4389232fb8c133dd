//! Checks of top-k lists and sampling. The logits come in as a bias, so every device sees the very same ones.

use super::bench::{Bench, Observed};
use super::random;
use crate::backend::{MAX_TOP, Matrix, Op, Pass, ProgramKind, Rows, Rule, Selection};
use crate::format::TensorType;
use crate::tree::Sampling;

const INPUTS: usize = 32;
const ROWS: usize = 6;

pub fn add_quick_check(bench: &mut Bench) {
    let peaked = random::values(301, &mut bench.rng).into_iter().map(|value| 2.0 * value.powi(3)).collect();
    selection(bench, "selection, peaked", peaked);
}

pub fn add_checks(bench: &mut Bench) {
    add_quick_check(bench);
    // Many tokens share each value, so every cut falls inside a tie.
    let tied = random::values(20_001, &mut bench.rng).into_iter().map(|value| (3.0 * value).round() / 2.0).collect();
    selection(bench, "selection, ties", tied);
    let mut broken = random::values(1000, &mut bench.rng);
    broken[777] = f32::NAN;
    selection(bench, "selection, not finite", broken);
}

fn selections() -> Vec<Selection> {
    let plain = Sampling { temperature: 0.8, top_k: 0, top_p: 1.0, min_p: 0.0, seed: 5 };
    let samplings = [
        plain,
        Sampling { top_k: 20, top_p: 0.93, ..plain },
        Sampling { top_k: 1, ..plain },
        Sampling { top_k: 2500, ..plain },
        Sampling { top_p: 0.31, ..plain },
        Sampling { min_p: 0.2, temperature: 3.0, ..plain },
    ];
    let listing = [(Rule::Greedy, 1), (Rule::Greedy, 9), (Rule::Greedy, MAX_TOP), (Rule::SharedNoise(plain), 4)];
    let sampled =
        samplings.into_iter().zip([2, 0].into_iter().cycle()).map(|(sampling, top)| (Rule::Sample(sampling), top));
    listing.into_iter().chain(sampled).map(|(rule, top)| Selection { rule, top, lead: 1 }).collect()
}

fn selection(bench: &mut Bench, name: &str, logits: Vec<f32>) {
    let inputs = bench.width(INPUTS);
    let parts = vec![random::tensor(bench.filler(TensorType::Q8_0), inputs, logits.len(), &mut bench.rng)];
    let bias = Some(bench.blueprint.add_vector(logits));
    let (matrix, from) = (bench.blueprint.add_matrix(Matrix { parts, bias }), bench.buffer(inputs));
    let program = bench.program(ProgramKind::Block, ROWS, &[Op::Load { from }, Op::Project { matrix }, Op::Select]);
    bench.add(name.to_owned(), 0.01, move |backend| {
        let mut observed = Observed::default();
        backend.write(from, &vec![0.0; ROWS * inputs])?;
        for (index, selection) in selections().into_iter().enumerate() {
            for choice in
                backend.run(program, &Pass { selection, ..Pass::new(index * ROWS, Rows::Consecutive(ROWS)) })?
            {
                observed.tokens.push(choice.range.is_some().into());
                let Some((lowest, highest)) = choice.range else { continue };
                observed.tokens.extend(choice.top.iter().map(|&(token, _)| token).chain([choice.token]));
                observed.rows.push(choice.top.iter().map(|&(_, logprob)| logprob).chain([lowest, highest]).collect());
            }
        }
        Ok(observed)
    });
}
