//! Attention against its definition, as the reference device has no kernel of its own for it.

use std::ops::Range;

use super::*;

const HEADS: usize = 4;
const KV_HEADS: usize = 2;
const FREQUENCIES: [f32; 2] = [0.5, 0.001];

/// Head `index` of `[q | k | v]`.
fn head(tokens: &[Vec<f32>], position: usize, index: usize) -> Vec<f64> {
    let size = tokens[0].len() / (HEADS + 2 * KV_HEADS);
    let mut head: Vec<f64> = tokens[position][index * size..][..size].iter().map(|&value| value.into()).collect();
    for (pair, &frequency) in FREQUENCIES.iter().enumerate().filter(|_| index < HEADS + KV_HEADS) {
        let (sine, cosine) = (position as f64 * f64::from(frequency)).sin_cos();
        (head[pair], head[pair + 2]) =
            (head[pair] * cosine - head[pair + 2] * sine, head[pair] * sine + head[pair + 2] * cosine);
    }
    head
}

fn attend_plainly(tokens: &[Vec<f32>], position: usize, seen: Range<usize>) -> Vec<f32> {
    let attend = |index: usize| {
        let (query, shared) = (head(tokens, position, index), index / (HEADS / KV_HEADS));
        let (mut sums, mut total) = (vec![0.0; query.len()], 0.0);
        for other in seen.clone() {
            let score: f64 = head(tokens, other, HEADS + shared).iter().zip(&query).map(|(k, q)| k * q).sum();
            let weight = (score / (query.len() as f64).sqrt()).exp();
            sums.iter_mut().zip(head(tokens, other, HEADS + KV_HEADS + shared)).for_each(|(sum, v)| *sum += weight * v);
            total += weight;
        }
        sums.into_iter().map(move |sum| (sum / total) as f32)
    };
    (0..HEADS).flat_map(attend).collect()
}

fn blueprint(head_size: usize, kv_type: CacheType, window: Option<usize>, causal: bool) -> Blueprint {
    let mut blueprint = Blueprint::default();
    let sequence = blueprint.add_sequence(Sequence { context: 2400, tree_nodes: 0, forest_nodes: 0, kv_type });
    let [from, to] =
        [HEADS + 2 * KV_HEADS, HEADS].map(|heads| blueprint.add_buffer(Buffer { rows: 100, width: heads * head_size }));
    let cache = blueprint.add_cache(KvCache { sequence, kv_heads: KV_HEADS, head_size, window });
    let rope =
        Rope { frequencies: blueprint.add_vector(FREQUENCIES.to_vec()), pairing: Pairing::Halves, magnitude: 1.0 };
    let keys = Keys { cache, norm: None, rope };
    let attend = Op::Attend(Attention { keys, heads: HEADS, query_norm: None, gated: false, window, causal });
    let ops =
        [identity(&mut blueprint, from), vec![attend, identity(&mut blueprint, to)[1], Op::Store { to }]].concat();
    blueprint.add_program(Program { kind: ProgramKind::Block, rows: 100, ops });
    blueprint
}

/// The tolerances are a few times the rounding of the cache: 2^-11, or 1/255.
#[test]
fn attention_follows_its_definition() {
    let rng = &mut StdRng::seed_from_u64(1);
    let cases = [(4, 2400, None, true), (20, 700, Some(300), true), (80, 300, Some(70), false), (64, 200, None, false)];
    for (head_size, length, window, causal) in cases {
        let width = (HEADS + 2 * KV_HEADS) * head_size;
        let tokens: Vec<Vec<f32>> =
            (0..length).map(|_| numbers(width, rng).iter().map(|value| 2.0 * value).collect()).collect();
        let seen =
            |own: usize| (own + 1).saturating_sub(window.unwrap_or(length))..if causal { own + 1 } else { length };
        let expected: Vec<f32> =
            (length - 100..length).flat_map(|own| attend_plainly(&tokens, own, seen(own))).collect();
        for (kv_type, tolerance) in [
            ("f16", 0.001),
            ("q8_0", 0.015),
            ("q4_0", 0.25),
            ("q8_0,q4_0", 0.15),
            ("f16,q8_0", 0.015),
            ("q4_0,f16", 0.25),
        ] {
            let kv_type: CacheType = kv_type.parse().unwrap();
            for variant in CpuDevice::variants() {
                let mut backend = device(variant, 2).load(blueprint(head_size, kv_type, window, causal)).unwrap();
                for (index, chunk) in tokens.chunks(100).enumerate() {
                    backend.write(BufferId(0), &chunk.concat()).unwrap();
                    backend.run(ProgramId(0), &Pass::new(100 * index, Rows::Consecutive(100))).unwrap();
                }
                let error = error(&backend.read(BufferId(1), 100).unwrap(), &expected);
                assert!(error < tolerance, "{variant}, {kv_type:?}, heads of {head_size}: {error}");
            }
        }
    }
}
