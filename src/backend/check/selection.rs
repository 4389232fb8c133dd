//! Checks of top-k lists, sampling, penalties and masks.
//! The logits come in as a bias, so every device sees the very same ones.

use anyhow::Result;
use rand::{Rng, SeedableRng, rngs::StdRng};

use super::bench::{Bench, Observed};
use super::random;
use crate::backend::{
    Backend, Choice, MAX_ROWS, MAX_TOP, Masks, Matrix, Occurrences, Op, Pass, Penalties, ProgramId, ProgramKind,
    RESCORED, Rows, Rule, Selection, Steering,
};
use crate::format::TensorType;
use crate::tree::{Sampling, Tree};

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
    for kind in [TensorType::Q5_K, TensorType::Q6_K, TensorType::Q8_0, TensorType::BF16] {
        add_rescoring(bench, kind);
    }
}

/// A scan of a rough matrix, whose best tokens are scored again. They lead by so much that rounding cannot change which they are.
pub fn add_rescoring(bench: &mut Bench, kind: TensorType) {
    const SIZE: usize = 300;
    let width = 512;
    let (matrix, from) = (bench.matrix(width, &[(kind, SIZE)], false), bench.buffer(width));
    let parts = vec![random::tensor(kind, width, SIZE, &mut bench.rng)];
    let leads = (0..SIZE).map(|token| if token % 9 == 4 && token / 9 < RESCORED { 0.0 } else { -200.0 });
    let bias = Some(bench.blueprint.add_vector(leads.collect()));
    let rough = bench.blueprint.add_matrix(Matrix { parts, bias });
    let ops = [
        Op::Normalize { from, norm: bench.norm(width) },
        Op::Project { matrix: rough },
        Op::Rescore { matrix },
        Op::Select,
    ];
    let (program, inputs) =
        (bench.program(ProgramKind::Block, MAX_ROWS, &ops), random::values(MAX_ROWS * width, &mut bench.rng));
    bench.add(format!("rescoring with {kind:?}"), 1.0, move |backend| {
        let mut observed = Observed::default();
        backend.write(from, &inputs)?;
        for (selection, rows) in [(selections()[0], 3), (selections()[3], 140)] {
            let pass =
                Pass { selection: Selection { top: RESCORED, ..selection }, ..Pass::new(9, Rows::Consecutive(rows)) };
            for mut choice in backend.run(program, &pass)? {
                choice.top.sort_by_key(|&(token, _)| token);
                observed.tokens.extend(choice.top.iter().map(|&(token, _)| token));
                observed.rows.push(choice.top.iter().map(|&(_, logprob)| logprob).collect());
            }
        }
        Ok(observed)
    });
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
    let (inputs, size) = (bench.width(INPUTS), logits.len());
    let parts = vec![random::tensor(bench.filler(TensorType::Q8_0), inputs, size, &mut bench.rng)];
    let bias = Some(bench.blueprint.add_vector(logits));
    let (matrix, from) = (bench.blueprint.add_matrix(Matrix { parts, bias }), bench.buffer(inputs));
    let ops = [Op::Load { from }, Op::Project { matrix }, Op::Select];
    let [block, tree] = [ProgramKind::Block, ProgramKind::Tree].map(|kind| bench.program(kind, ROWS, &ops));
    bench.add(name.to_owned(), 0.01, move |backend| {
        let mut observed = Observed::default();
        backend.write(from, &vec![0.0; ROWS * inputs])?;
        for (index, selection) in selections().into_iter().enumerate() {
            let pass = Pass { selection, ..Pass::new(index * ROWS, Rows::Consecutive(ROWS)) };
            observe(&mut observed, backend.run(block, &pass)?);
        }
        let given: Vec<u32> = (0..ROWS).map(|row| (row * (size - 1) / (ROWS - 1)) as u32).collect();
        let pass = Pass { selection: selections()[0], given: &given, ..Pass::new(0, Rows::Consecutive(ROWS)) };
        observe(&mut observed, backend.run(block, &pass)?);
        Ok(observed)
    });
    bench.add(format!("{name}, steered"), 0.01, move |backend| {
        backend.write(from, &vec![0.0; ROWS * inputs])?;
        steered(backend, tree, size)
    });
}

/// Each rule with penalties, masks or both, over a tree whose guesses are the likeliest tokens, so that they matter.
fn steered(backend: &mut dyn Backend, program: ProgramId, size: usize) -> Result<Observed> {
    const START: usize = 100;
    let (mut observed, mut rng, mut tree) = (Observed::default(), StdRng::seed_from_u64(11), Tree::new(0));
    let selection = Selection { top: 3, ..Selection::default() };
    let root = backend.run(program, &Pass { selection, ..Pass::new(START, Rows::Nodes { tree: &tree, first: 0 }) })?;
    let best = |rank: usize| root[0].top.get(rank).filter(|_| root[0].range.is_some()).map_or(0, |own| own.0);
    for (parent, rank) in [(0, 0), (1, 1), (2, 0), (0, 1), (3, 2)] {
        tree.push(parent, best(rank));
    }
    let selections = selections().into_iter().filter(|own| !matches!(own.rule, Rule::SharedNoise(_)));
    for (index, selection) in selections.enumerate() {
        // With every token in the text, the saved logits need more room than there is, and the rows take turns.
        let (is_penalised, is_masked, share) = (index % 3 != 1, index % 3 != 0, [0.1, 1.0][index % 2]);
        let mut occurrences = Vec::new();
        for token in (0..size as u32).filter(|_| is_penalised) {
            if tree.tokens().contains(&token) {
                occurrences.push(Occurrences { token, ..Occurrences::default() });
            } else if rng.random_bool(share) {
                let window_end = START as u32 + rng.random_range(0..4);
                occurrences.push(Occurrences { token, count: rng.random_range(0..3), window_end });
            }
        }
        // From one token, which is fewer than top-k keeps, to nearly all.
        let mut masks = Masks::default();
        for share in [0.0, 0.0005, 0.02, 0.5, 0.99, 0.0] {
            let mut mask = vec![0; size.div_ceil(32)];
            for token in (0..size).filter(|&token| token == size - 1 || rng.random_bool(share)) {
                mask[token / 32] |= 1 << (token % 32);
            }
            let start = masks.add(&mask);
            masks.starts.push(start);
        }
        let (make, penalties) =
            (|| masks.clone(), Penalties { presence: 0.75, frequency: 0.5, repeat: 2.0, repeat_last_n: 2 });
        let steering = Some(Steering { penalties, occurrences: &occurrences, masks: is_masked.then_some(&make) });
        let pass = Pass { selection, steering, ..Pass::new(START, Rows::Nodes { tree: &tree, first: 0 }) };
        observe(&mut observed, backend.run(program, &pass)?);
    }
    Ok(observed)
}

fn observe(observed: &mut Observed, choices: Vec<Choice>) {
    for choice in choices {
        observed.tokens.push(choice.range.is_some().into());
        let Some((lowest, highest)) = choice.range else { continue };
        observed.tokens.extend(choice.top.iter().map(|&(token, _)| token).chain([choice.token]));
        observed.rows.push(choice.top.iter().map(|&(_, logprob)| logprob).chain([lowest, highest]).collect());
        observed.rows.extend((!choice.top.is_empty()).then(|| vec![choice.logprob, 1.0]));
    }
}
