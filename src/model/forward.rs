//! The forward pass of a layer, written once as operations that every back end runs.

use super::layer::{FeedForward, GatedDelta};
use super::{Layer, Mixer, SelfAttention};
use crate::backend::{
    Attention, Blueprint, BufferId, DeltaNet, DeltaState, Keys, KvCache, Matrix, MatrixId, Norm, Op, Rope, SequenceId,
};
use crate::format::Tensor;

/// Tensors that take the same input, stacked.
#[derive(Clone)]
pub struct Linear {
    pub parts: Vec<Tensor>,
    pub bias: Option<Vec<f32>>,
}

impl Linear {
    pub fn install(&self, blueprint: &mut Blueprint) -> MatrixId {
        let bias = self.bias.clone().map(|bias| blueprint.add_vector(bias));
        blueprint.add_matrix(Matrix { parts: self.parts.clone(), bias })
    }

    pub fn last_rows(&self, count: usize) -> Self {
        let mut skip = self.parts.iter().map(|part| part.rows).sum::<usize>() - count;
        let bias = self.bias.as_ref().map(|bias| bias[skip..].to_vec());
        let mut parts = Vec::new();
        for part in &self.parts {
            parts.extend((skip < part.rows).then(|| part.slice_rows(skip..part.rows)));
            skip = skip.saturating_sub(part.rows);
        }
        Self { parts, bias }
    }

    pub fn bytes(&self) -> usize {
        self.parts.iter().map(|part| part.rows * part.row_bytes()).sum()
    }
}

/// The weights of an RMS norm.
pub struct RmsNorm {
    pub weight: Vec<f32>,
    pub epsilon: f32,
}

impl RmsNorm {
    pub fn install(&self, blueprint: &mut Blueprint) -> Norm {
        Norm { weight: blueprint.add_vector(self.weight.clone()), epsilon: self.epsilon }
    }
}

/// What the layers of one model share on one device.
#[derive(Clone, Copy)]
pub struct Installed {
    pub stream: BufferId,
    pub sequence: SequenceId,
    pub rope: Rope,
}

impl Layer {
    /// Adds the layer's weights and its cache or state, and returns the operations that carry the stream through it.
    pub fn install(&self, blueprint: &mut Blueprint, shared: Installed) -> Vec<Op> {
        let (input, mix) = match &self.mixer {
            Mixer::Attention(attention) => (&attention.input, Op::Attend(attention.install(blueprint, shared))),
            Mixer::DeltaNet(delta) => (&delta.input, Op::DeltaNet(delta.install(blueprint, shared.sequence))),
        };
        let mut ops = vec![
            Op::Normalize { from: shared.stream, norm: self.mixer_norm.install(blueprint) },
            Op::Project { matrix: input.install(blueprint) },
            mix,
            Op::Project { matrix: self.mixer_output.install(blueprint) },
            Op::Add { to: shared.stream },
        ];
        ops.extend(self.feed_forward.install(blueprint, shared.stream));
        ops
    }

    /// The operations that only cache the keys and values of an operand, for an attention layer installed as `ops`.
    ///
    /// A matrix cannot be sliced once it is on a device, so k | v is held twice. That is 3% of a real DFlash draft, and
    /// spares each update from reading the queries' weights, which are twice as large.
    pub fn install_store_kv(&self, ops: &[Op], blueprint: &mut Blueprint) -> [Op; 2] {
        let keys = ops.iter().find_map(|op| if let Op::Attend(attention) = op { Some(attention.keys) } else { None });
        let (Mixer::Attention(attention), Some(keys)) = (&self.mixer, keys) else { unreachable!("not attention") };
        [Op::Project { matrix: attention.keys_and_values().install(blueprint) }, Op::StoreKv(keys)]
    }
}

impl FeedForward {
    fn install(&self, blueprint: &mut Blueprint, stream: BufferId) -> [Op; 5] {
        [
            Op::Normalize { from: stream, norm: self.norm.install(blueprint) },
            Op::Project { matrix: self.input.install(blueprint) },
            Op::SwiGlu,
            Op::Project { matrix: self.output.install(blueprint) },
            Op::Add { to: stream },
        ]
    }
}

impl SelfAttention {
    fn install(&self, blueprint: &mut Blueprint, Installed { sequence, rope, .. }: Installed) -> Attention {
        let cache = blueprint.add_cache(KvCache {
            sequence,
            kv_heads: self.kv_heads,
            head_size: self.head_size,
            window: self.window,
        });
        Attention {
            keys: Keys { cache, norm: self.key_norm.as_ref().map(|norm| norm.install(blueprint)), rope },
            heads: self.heads,
            query_norm: self.query_norm.as_ref().map(|norm| norm.install(blueprint)),
            gated: self.gated,
            window: self.window,
            causal: self.causal,
        }
    }
}

impl GatedDelta {
    fn install(&self, blueprint: &mut Blueprint, sequence: SequenceId) -> DeltaNet {
        DeltaNet {
            state: blueprint.add_state(DeltaState {
                sequence,
                key_heads: self.key_heads,
                value_heads: self.value_heads,
            }),
            convolution: blueprint.add_vector(self.convolution.clone()),
            decay_rate: blueprint.add_vector(self.decay_rate.clone()),
            decay_bias: blueprint.add_vector(self.decay_bias.clone()),
            norm: self.norm.install(blueprint),
        }
    }
}
