//! Checks of attention and the delta rule: a prompt, then trees and commits, then the prompt in other passes and
//! the same paths a token at a time, and then several texts at once.

use anyhow::Result;
use rand::{Rng, SeedableRng, rngs::StdRng};

use super::bench::{Bench, Observed};
use super::forests::{CAPACITY, Mixer};
use super::prompts::two_cuttings;
use super::random;
use crate::backend::{
    Attention, Backend, BufferId, CONV_TAPS, CacheType, DELTA_HEAD, DeltaNet, DeltaState, Keys, KvCache, MAX_ROWS, Op,
    Pairing, Pass, Precision, ProgramId, ProgramKind, Rope, Rows, Sequence, SequenceId,
};
use crate::format::TensorType::F16;
use crate::tree::{MAX_NODES, Tree};

const WIDTH: usize = 64;

/// The size of each tree, and how far back its nodes' parents may be: bushy, deep, a chain, and the largest.
const TREES: [(usize, usize); 4] = [(23, 20), (45, 2), (5, 1), (MAX_NODES, 60)];

struct Heads {
    heads: usize,
    kv_heads: usize,
    size: usize,
    pairs: usize,
    pairing: Pairing,
    /// Head norms and a gate.
    like_qwen: bool,
    kv_type: CacheType,
    prompt: usize,
}

pub fn add_checks(bench: &mut Bench) {
    use {CacheType as Kv, Pairing::*};
    // The prompts end just short of a tile or a segment, so that the trees cross it.
    for (heads, kv_heads, size, pairs, pairing, like_qwen, kv_type, prompt) in [
        (6, 1, 256, 32, Halves, true, Kv::F16, 122),
        (2, 2, 256, 32, Halves, true, Kv::Q8_0, 3),
        (6, 2, 64, 32, Adjacent, false, Kv::Q8_0, 190),
        (3, 1, 128, 32, Halves, true, Kv::Q4_0, 250),
        (4, 1, 256, 32, Halves, true, Kv::Q8_0_Q4_0, 125),
        (3, 1, 96, 48, Halves, false, Kv { keys: Precision::F16, values: Precision::Q4_0 }, 70),
        (18, 1, 192, 64, Halves, false, Kv::F16, 30),
        (2, 1, 40, 20, Adjacent, false, Kv::F16, 3965),
    ] {
        attention(bench, &Heads { heads, kv_heads, size, pairs, pairing, like_qwen, kv_type, prompt });
    }
    draft_attention(bench);
    for (key_heads, value_heads, prompt) in [(1, 1, 1), (2, 6, 194)] {
        delta_net(bench, key_heads, value_heads, prompt);
    }
}

/// The fewest heads of this size that make a whole input for a matrix, after a prompt that ends just short of a segment.
pub fn add_quick_attention(bench: &mut Bench, size: usize, kv_type: CacheType) {
    let heads = (2..).find(|heads| bench.width(heads * size) == heads * size).expect("a block's length would do");
    let (pairs, pairing) = (size / 4, Pairing::Halves);
    attention(bench, &Heads { heads, kv_heads: 1, size, pairs, pairing, like_qwen: true, kv_type, prompt: 122 });
}

fn add_sequence(bench: &mut Bench, prompt: usize, kv_type: CacheType) -> SequenceId {
    bench.blueprint.capacity = CAPACITY;
    bench.blueprint.add_sequence(Sequence {
        context: prompt + 100,
        tree_nodes: MAX_NODES,
        forest_nodes: MAX_NODES,
        kv_type,
    })
}

fn attention_op(bench: &mut Bench, shape: &Heads, sequence: SequenceId, window: Option<usize>) -> Attention {
    let cache =
        bench.blueprint.add_cache(KvCache { sequence, kv_heads: shape.kv_heads, head_size: shape.size, window });
    let frequencies = (0..shape.pairs).map(|pair| 1e4f32.powf(-(pair as f32) / shape.pairs as f32)).collect();
    let rope = Rope { frequencies: bench.blueprint.add_vector(frequencies), pairing: shape.pairing, magnitude: 1.25 };
    let [norm, query_norm] = [(); 2].map(|()| shape.like_qwen.then(|| bench.norm(shape.size)));
    let keys = Keys { cache, norm, rope };
    Attention { keys, heads: shape.heads, query_norm, gated: shape.like_qwen, window, causal: true }
}

fn attention(bench: &mut Bench, shape: &Heads) {
    let sequence = add_sequence(bench, shape.prompt, shape.kv_type);
    let mixer = Op::Attend(attention_op(bench, shape, sequence, None));
    let inputs = ((shape.heads << u8::from(shape.like_qwen)) + 2 * shape.kv_heads) * shape.size;
    let layer = Layer::new(bench, sequence, mixer, inputs, shape.heads * shape.size);
    let name =
        format!("attention, {}/{} heads of {}, {} cache", shape.heads, shape.kv_heads, shape.size, shape.kv_type);
    // A value near the edge between two quants can round either way.
    let slack = match shape.kv_type.keys.max(shape.kv_type.values) {
        Precision::F16 => 4.0,
        Precision::Q8_0 => 10.0,
        Precision::Q4_0 => 100.0,
    };
    let prompt = shape.prompt;
    bench.add(name, slack, move |backend| layer.observe(backend, prompt));
}

/// A DFlash layer: cached context, and a block that sees all of itself through a window.
fn draft_attention(bench: &mut Bench) {
    let (heads, size, prompt, kv_type) = (4, 128, 700, CacheType::F16);
    let shape =
        Heads { heads, kv_heads: 2, size, pairs: 64, pairing: Pairing::Halves, like_qwen: false, kv_type, prompt };
    let sequence = add_sequence(bench, prompt, kv_type);
    for (window, causal) in [(None, false), (Some(24), true), (Some(150), false)] {
        let op = attention_op(bench, &shape, sequence, window);
        let layer = Layer::new(bench, sequence, Op::Attend(Attention { causal, ..op }), 8 * size, heads * size);
        let matrix = bench.matrix(WIDTH, &[(F16, 4 * size)], false);
        let ops = [Op::Load { from: layer.stream }, Op::Project { matrix }, Op::StoreKv(op.keys)];
        let store_kv = bench.program(ProgramKind::Block, MAX_ROWS, &ops);
        let window = window.map_or("none".to_owned(), |window| window.to_string());
        bench.add(format!("draft attention, window {window}"), 4.0, move |backend| {
            let (mut observed, mut rng, mut start) = (Observed::default(), StdRng::seed_from_u64(1), 0);
            // Enough to go round the ring of a windowed cache.
            for rows in [10, 190, 3, MAX_ROWS, 241] {
                backend.write(layer.stream, &random::values(rows * WIDTH, &mut rng))?;
                backend.run(store_kv, &Pass::new(start, Rows::Consecutive(rows)))?;
                start += rows;
                let block = random::values(16 * WIDTH, &mut rng);
                observed.rows.extend(layer.run(backend, layer.prefill, start, Rows::Consecutive(16), &block)?);
            }
            Ok(observed)
        });
    }
}

pub fn delta_net(bench: &mut Bench, key_heads: usize, value_heads: usize, prompt: usize) {
    let sequence = add_sequence(bench, prompt, CacheType::F16);
    let shape = DeltaState { sequence, key_heads, value_heads };
    let mixer = Op::DeltaNet(DeltaNet {
        state: bench.blueprint.add_state(shape),
        convolution: bench.vector(CONV_TAPS * shape.channels(), 0.0, 0.5),
        decay_rate: bench.vector(value_heads, -0.1, 0.05),
        decay_bias: bench.vector(value_heads, 0.0, 0.5),
        norm: bench.norm(DELTA_HEAD),
    });
    let inputs = shape.channels() + value_heads * (DELTA_HEAD + 2);
    let layer = Layer::new(bench, sequence, mixer, inputs, value_heads * DELTA_HEAD);
    let name = format!("delta rule, {key_heads}/{value_heads} heads");
    bench.add(name, 4.0, move |backend| layer.observe(backend, prompt));
}

/// A mixer between two projections.
#[derive(Clone, Copy)]
struct Layer {
    sequence: SequenceId,
    stream: BufferId,
    width: usize,
    prefill: ProgramId,
    /// Absent for a mixer that cannot take a tree.
    verify: Option<ProgramId>,
}

impl Layer {
    fn new(bench: &mut Bench, sequence: SequenceId, mixer: Op, inputs: usize, outputs: usize) -> Self {
        let (width, kind) = (bench.width(WIDTH), bench.filler(F16));
        let stream = bench.buffer(width);
        let ops = [
            Op::Load { from: stream },
            Op::Project { matrix: bench.matrix(width, &[(kind, inputs)], true) },
            mixer,
            Op::Project { matrix: bench.matrix(outputs, &[(kind, width)], false) },
            Op::Store { to: stream },
        ];
        let takes_trees =
            !matches!(mixer, Op::Attend(Attention { causal: false, .. } | Attention { window: Some(_), .. }));
        let verify = takes_trees.then(|| bench.program(ProgramKind::Tree, MAX_NODES, &ops));
        let kind = if takes_trees { ProgramKind::Prefill } else { ProgramKind::Block };
        Self { sequence, stream, width, prefill: bench.program(kind, MAX_ROWS, &ops), verify }
    }

    fn run(
        self,
        backend: &mut dyn Backend,
        program: ProgramId,
        start: usize,
        rows: Rows<'_>,
        inputs: &[f32],
    ) -> Result<Vec<Vec<f32>>> {
        backend.write(self.stream, inputs)?;
        // A short prompt's product has slices for the mixer to add up.
        backend.run(program, &Pass { is_short_prompt: true, ..Pass::new(start, rows) })?;
        Ok(backend
            .read(self.stream, inputs.len() / self.width)?
            .chunks_exact(self.width)
            .map(<[f32]>::to_vec)
            .collect())
    }

    fn prefill(self, backend: &mut dyn Backend, prompt: &[f32], passes: &[usize]) -> Result<Vec<Vec<f32>>> {
        backend.reset(self.sequence, 0)?;
        let mut outputs = Vec::new();
        for &rows in passes {
            let (start, inputs) = (outputs.len(), &prompt[outputs.len() * self.width..][..rows * self.width]);
            outputs.extend(self.run(backend, self.prefill, start, Rows::Consecutive(rows), inputs)?);
        }
        Ok(outputs)
    }

    fn observe(self, backend: &mut dyn Backend, prompt_length: usize) -> Result<Observed> {
        let verify = self.verify.expect("a causal mixer takes trees");
        let mut rng = StdRng::seed_from_u64(prompt_length as u64);
        let prompt = random::values(prompt_length * self.width, &mut rng);
        let [few_passes, many_passes] = two_cuttings(prompt_length);
        let mut observed = Observed { rows: self.prefill(backend, &prompt, &few_passes)?, ..Observed::default() };

        // The input and output of each node that was committed.
        let mut accepted: Vec<(Vec<f32>, Vec<f32>)> = Vec::new();
        for (size, reach) in TREES {
            let (start, seed) = (prompt_length + accepted.len(), rng.random());
            let inputs = random::values(size * self.width, &mut rng);
            // The deep tree is evaluated in two passes, as a draft extends its own.
            let (mut outputs, mut tree) = (Vec::new(), Tree::new(0));
            for grown in if reach == 2 { vec![size / 3, size] } else { vec![size] } {
                tree = Tree::random(grown, reach, &mut StdRng::seed_from_u64(seed));
                let (first, tree) = (outputs.len(), &tree);
                outputs.extend(self.run(
                    backend,
                    verify,
                    start,
                    Rows::Nodes { tree, first },
                    &inputs[first * self.width..grown * self.width],
                )?);
            }
            let path = tree.path(size - 1);
            backend.commit(self.sequence, start, &path)?;
            accepted.extend(
                path.iter().map(|&node| (inputs[node * self.width..][..self.width].to_vec(), outputs[node].clone())),
            );
            observed.rows.extend(outputs);
        }

        for (index, row) in self.prefill(backend, &prompt, &many_passes)?.iter().enumerate() {
            observed.expect_same_bits(row, &observed.rows[index].clone());
        }
        for (start, (input, in_tree)) in (prompt_length..).zip(&accepted) {
            let alone = self.run(backend, verify, start, Rows::Nodes { tree: &Tree::new(0), first: 0 }, input)?;
            backend.commit(self.sequence, start, &[0])?;
            observed.expect_same_bits(&alone[0], in_tree);
        }
        let Self { sequence, stream, width, prefill, .. } = self;
        Mixer { sequence, stream, width, prefill, verify }.observe_forest(backend, &mut observed)?;
        Ok(observed)
    }
}
