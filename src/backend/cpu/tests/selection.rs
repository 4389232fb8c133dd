//! Selection against the rule as it is written, with a full sort.

use super::*;
use crate::backend::cpu::select::choose;
use crate::backend::cpu::simd::Variant;
use crate::tree::{Noise, Sampling};

fn ranked(logits: &[f32]) -> Vec<(u32, f32)> {
    let mut ranked: Vec<(u32, f32)> = (0..).zip(logits.iter().copied()).collect();
    ranked.sort_by(|a, b| b.1.partial_cmp(&a.1).unwrap());
    ranked
}

fn sample_plainly(logits: &[f32], sampling: &Sampling, noise: Noise) -> u32 {
    let mut kept = ranked(logits);
    let best = kept[0].1;
    let scaled = |logit: f32| (logit - best) / sampling.temperature;
    kept.truncate(if sampling.top_k == 0 { usize::MAX } else { sampling.top_k });
    let total: f64 = kept.iter().map(|token| f64::from(scaled(token.1)).exp()).sum();
    let mut before = 0.0;
    kept.retain(|token| {
        let weight = f64::from(scaled(token.1)).exp();
        let stays =
            (sampling.top_p == 1.0 || before < f64::from(sampling.top_p) * total) && weight >= sampling.min_p.into();
        before += weight;
        stays
    });
    let score = |token: &(u32, f32)| scaled(token.1) + noise.gumbel(token.0);
    kept.iter().max_by(|a, b| score(a).total_cmp(&score(b))).unwrap().0
}

#[test]
fn choices_follow_the_rule() {
    let rng = &mut StdRng::seed_from_u64(1);
    for case in 0..1500 {
        // Few distinct values, so that ties abound.
        let (levels, spread) = (*[3, 20, 100_000].choose(rng).unwrap(), rng.random_range(0.1..30.0));
        let logits: Vec<f32> = (0..rng.random_range(1..3000))
            .map(|_| (rng.random_range(0..levels) as f32 / levels as f32 - 0.5) * spread)
            .collect();
        let sampling = Sampling {
            temperature: rng.random_range(0.05..2.0),
            top_k: *[0, 0, 1, 5, 400, 5000].choose(rng).unwrap(),
            top_p: if rng.random() { 1.0 } else { rng.random_range(0.001..1.0) },
            min_p: if rng.random() { 0.0 } else { rng.random_range(0.0..1.0) },
            seed: rng.random(),
        };
        let noise = Noise::new(sampling.seed, case);
        let noisy: Vec<f32> =
            (0..).zip(&logits).map(|(id, logit)| logit / sampling.temperature + noise.approximate_gumbel(id)).collect();
        let (rule, token, listed) = match case % 4 {
            0 => (Rule::Greedy, ranked(&logits)[0].0, ranked(&logits)),
            1 => (Rule::SharedNoise(sampling), ranked(&noisy)[0].0, ranked(&noisy)),
            _ => (Rule::Sample(sampling), sample_plainly(&logits, &sampling, noise), ranked(&logits)),
        };
        let log_total = listed.iter().map(|token| f64::from(token.1).exp()).sum::<f64>().ln() as f32;
        let selection = Selection { rule, top: *[0, 1, 8, MAX_TOP].choose(rng).unwrap(), lead: 0 };
        for variant in Variant::available() {
            let choice = choose(
                variant,
                &mut logits.clone(),
                &Pass { selection, ..Pass::new(case, Rows::Consecutive(1)) },
                0,
                None,
            );
            assert_eq!((choice.token, choice.top.len()), (token, selection.top.min(logits.len())), "case {case}");
            assert_eq!(choice.range, Some((listed[listed.len() - 1].1, listed[0].1)));
            for (found, expected) in choice.top.iter().zip(&listed) {
                assert!(found.0 == expected.0 && (found.1 + log_total - expected.1).abs() < 1e-4, "case {case}");
            }
        }
    }
}

#[test]
fn each_row_has_its_own_noise_and_its_own_verdict() {
    let mut blueprint = Blueprint::default();
    let from = blueprint.add_buffer(Buffer { rows: 4, width: 300 });
    let ops = [identity(&mut blueprint, from), vec![Op::Select]].concat();
    let program = blueprint.add_program(Program { kind: ProgramKind::Tree, rows: 4, ops });
    let mut backend = device("portable", 2).load(blueprint).unwrap();
    let mut logits = vec![0.0; 4 * 300];
    logits[300 + 299] = f32::NEG_INFINITY;
    backend.write(from, &logits).unwrap();
    let mut tree = Tree::new(0);
    for parent in [0, 1, 0] {
        tree.push(parent, 0);
    }
    let sampling = Sampling { temperature: 1.0, top_k: 0, top_p: 1.0, min_p: 0.0, seed: 5 };
    let selection = Selection { rule: Rule::Sample(sampling), top: 0, lead: 1 };
    let choices =
        backend.run(program, &Pass { selection, ..Pass::new(10, Rows::Nodes { tree: &tree, first: 0 }) }).unwrap();
    let found: Vec<_> = choices.iter().map(|choice| choice.range.map(|_| choice.token)).collect();
    let at = |position| Some(sample_plainly(&logits[..300], &sampling, Noise::new(5, position)));
    assert_eq!(found, [at(11), None, at(13), at(12)]);
}
