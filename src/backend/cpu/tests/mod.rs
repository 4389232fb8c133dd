//! Seeded properties of the back end as a whole.

mod attention;
mod exactness;
mod matmul;
mod resources;
mod selection;

use std::sync::Arc;

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use super::CpuDevice;
use crate::backend::check::random::tensor;
use crate::backend::*;
use crate::format::{Tensor, TensorType};
use crate::support::Silent;
use crate::tree::Tree;

fn device(variant: &str, threads: usize) -> CpuDevice {
    CpuDevice::new(threads, Checks::POISONED, Arc::new(Silent)).with_variant(variant).unwrap()
}

fn numbers(count: usize, rng: &mut StdRng) -> Vec<f32> {
    (0..count).map(|_| rng.random_range(-1.0..1.0)).collect()
}

fn bits(values: &[f32]) -> Vec<u32> {
    assert!(values.iter().all(|value| value.is_finite()), "a result is not finite");
    values.iter().map(|value| value.to_bits()).collect()
}

/// The length of the difference, relative to that of `expected`.
fn error(found: &[f32], expected: &[f32]) -> f32 {
    assert_eq!(found.len(), expected.len());
    let wrong: f32 = found.iter().zip(expected).map(|(found, expected)| (found - expected).powi(2)).sum();
    (wrong / expected.iter().map(|value| value * value).sum::<f32>()).sqrt()
}

/// Adds the operations that copy a buffer into the product.
fn identity(blueprint: &mut Blueprint, from: BufferId) -> Vec<Op> {
    let width = blueprint[from].width;
    let values: Vec<f32> = (0..width * width).map(|at| f32::from(at / width == at % width)).collect();
    let part = Tensor::from_bytes("identity", TensorType::F32, width, bytemuck::cast_slice(&values).to_vec());
    vec![Op::Load { from }, Op::Project { matrix: blueprint.add_matrix(Matrix { parts: vec![part], bias: None }) }]
}

const WIDTH: usize = 256;
const PREFILL: ProgramId = ProgramId(0);
const TREE: ProgramId = ProgramId(1);
const STREAM: BufferId = BufferId(0);
const SEQUENCE: SequenceId = SequenceId(0);

/// Makes a model of random shape, with a layer of each kind.
struct Builder {
    blueprint: Blueprint,
    rng: StdRng,
}

impl Builder {
    fn model(seed: u64, context: usize) -> Blueprint {
        let mut builder = Self { blueprint: Blueprint::default(), rng: StdRng::seed_from_u64(seed) };
        let kv_type = if seed.is_multiple_of(2) { CacheType::F16 } else { CacheType::Q8_0 };
        builder.blueprint.add_sequence(Sequence { context, tree_nodes: MAX_ROWS, forest_nodes: MAX_ROWS, kv_type });
        builder.blueprint.add_buffer(Buffer { rows: MAX_ROWS, width: WIDTH });
        let ops = [builder.attention(), builder.delta_net(), builder.layer(&[96, 96], Op::SwiGlu, 96)].concat();
        for kind in [ProgramKind::Prefill, ProgramKind::Tree] {
            builder.blueprint.add_program(Program { kind, rows: MAX_ROWS, ops: ops.clone() });
        }
        builder.blueprint
    }

    fn vector(&mut self, length: usize, range: std::ops::Range<f32>) -> VectorId {
        self.blueprint.add_vector((0..length).map(|_| self.rng.random_range(range.clone())).collect())
    }

    fn norm(&mut self, width: usize) -> Norm {
        Norm { weight: self.vector(width, 0.5..1.5), epsilon: 1e-6 }
    }

    fn project(&mut self, inputs: usize, parts: &[usize]) -> Op {
        let kinds: Vec<_> = TensorType::ALL.into_iter().filter(|kind| inputs.is_multiple_of(kind.block().0)).collect();
        let bias = self.rng.random_bool(0.3).then(|| self.vector(parts.iter().sum(), -0.1..0.1));
        let rng = &mut self.rng;
        let parts = parts.iter().map(|&rows| tensor(*kinds.choose(rng).unwrap(), inputs, rows, rng)).collect();
        Op::Project { matrix: self.blueprint.add_matrix(Matrix { parts, bias }) }
    }

    fn layer(&mut self, parts: &[usize], mixer: Op, mixed: usize) -> Vec<Op> {
        let normalize = Op::Normalize { from: STREAM, norm: self.norm(WIDTH) };
        vec![normalize, self.project(WIDTH, parts), mixer, self.project(mixed, &[WIDTH]), Op::Add { to: STREAM }]
    }

    fn attention(&mut self) -> Vec<Op> {
        let head_size = *[12, 64, 80, 256].choose(&mut self.rng).unwrap();
        let (kv_heads, gated) = (self.rng.random_range(1..=2), self.rng.random());
        let heads = kv_heads * self.rng.random_range(1..=3);
        let pairing = if self.rng.random() { Pairing::Adjacent } else { Pairing::Halves };
        let rope = Rope { frequencies: self.vector(head_size / 4, 0.0..1.0), pairing, magnitude: 1.0 };
        let cache = self.blueprint.add_cache(KvCache { sequence: SEQUENCE, kv_heads, head_size, window: None });
        let norm = self.rng.random_bool(0.5).then(|| self.norm(head_size));
        let window = self.rng.random_bool(0.3).then(|| self.rng.random_range(1..100));
        let layer =
            Attention { keys: Keys { cache, norm, rope }, heads, query_norm: norm, gated, window, causal: true };
        let parts = [heads * head_size * (1 + usize::from(gated)), kv_heads * head_size, kv_heads * head_size];
        self.layer(&parts, Op::Attend(layer), heads * head_size)
    }

    fn delta_net(&mut self) -> Vec<Op> {
        let shape = DeltaState { sequence: SEQUENCE, key_heads: self.rng.random_range(1..=2), value_heads: 2 };
        let layer = DeltaNet {
            state: self.blueprint.add_state(shape),
            convolution: self.vector(CONV_TAPS * shape.channels(), -1.0..1.0),
            decay_rate: self.vector(2, -0.2..0.0),
            decay_bias: self.vector(2, -1.0..1.0),
            norm: self.norm(DELTA_HEAD),
        };
        self.layer(&[shape.channels(), 2 * DELTA_HEAD, 2, 2], Op::DeltaNet(layer), 2 * DELTA_HEAD)
    }
}

/// Takes rows through a [`Builder`]'s model.
fn forward(backend: &mut dyn Backend, start: usize, rows: Rows<'_>, inputs: &[f32]) -> Vec<f32> {
    backend.write(STREAM, inputs).unwrap();
    backend.run(if let Rows::Nodes { .. } = rows { TREE } else { PREFILL }, &Pass::new(start, rows)).unwrap();
    backend.read(STREAM, inputs.len() / WIDTH).unwrap()
}

fn prefill(backend: &mut dyn Backend, prompt: &[f32]) {
    backend.reset(SEQUENCE, 0).unwrap();
    for (index, chunk) in prompt.chunks(MAX_ROWS * WIDTH).enumerate() {
        forward(backend, index * MAX_ROWS, Rows::Consecutive(chunk.len() / WIDTH), chunk);
    }
}
