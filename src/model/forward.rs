//! The forward pass of a layer, written once as operations that every back end runs.

use super::layer::{GatedDelta, Layer, Mixer, SelfAttention};
use crate::backend::{Attention, Blueprint, BufferId, DeltaNet, DeltaState, Keys, KvCache, Op, Rope, SequenceId};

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

impl SelfAttention {
    fn install(&self, blueprint: &mut Blueprint, Installed { sequence, mut rope, .. }: Installed) -> Attention {
        if !self.has_rope {
            // A turn by zero leaves every value exactly as it is.
            let frequencies = blueprint.add_vector(vec![0.0; blueprint[rope.frequencies].len()]);
            rope = Rope { frequencies, magnitude: 1.0, ..rope };
        }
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
