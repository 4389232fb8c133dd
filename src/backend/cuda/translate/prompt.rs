//! The delta rule over a prompt (`kernels/delta_chunks.cu`).

use super::translator::{Placed, Translator};
use crate::backend::cuda::arguments::Chunks;
use crate::backend::cuda::driver::Address;
use crate::backend::cuda::memory_map::Use;
use crate::backend::cuda::pass::CHUNK_TOKENS;
use crate::backend::cuda::sources::ModuleKind;
use crate::backend::{DELTA_HEAD, DeltaNet};

/// These mirror the structs of `kernels/delta_chunks.cu`.
const KEY_CHUNK_BYTES: usize = 16384;
const VALUE_CHUNK_BYTES: usize = 12544;
const SCAN_STAGE_BYTES: usize = 24832;

impl Translator<'_> {
    /// The delta rule over consecutive rows, which it commits.
    pub fn delta_chunks(&mut self, delta_net: DeltaNet) {
        let Placed { blueprint, map, hardware } = self.placed;
        let (shape, layer) = (blueprint[delta_net.state], map.states[delta_net.state.0]);
        let (members, own_count) = (self.extent.members, self.extent.widest.div_ceil(CHUNK_TOKENS));
        // Each member begins a chunk of its own.
        let count = self.rows.div_ceil(CHUNK_TOKENS) + members - 1;
        let key_bytes = count * shape.key_heads * KEY_CHUNK_BYTES;
        let keys = self.scratch.take(Use::Prepared, key_bytes + count * shape.value_heads * VALUE_CHUNK_BYTES);
        let chunks = Chunks { keys, values: keys + key_bytes as u64 };

        let launch = self.placed.launch(
            ModuleKind::DeltaChunks,
            "prepare_chunks",
            [2 * shape.key_heads, own_count, members],
            128,
        );
        let mut launch = launch.with(layer).with(self.product);
        for vector in [delta_net.convolution, delta_net.decay_rate, delta_net.decay_bias] {
            launch = launch.with(map.vectors[vector.0]);
        }
        self.launches.push(launch.with(delta_net.norm.epsilon).with(chunks));

        let width = shape.value_heads * DELTA_HEAD;
        let outputs = self.scratch.take(Use::Mixed, 4 * self.rows * width);
        let launch = self.placed.launch(ModuleKind::DeltaChunks, "scan_chunks", [2, shape.value_heads, members], 128);
        let launch =
            launch.shared(hardware.variant.scan_stages() * SCAN_STAGE_BYTES).spread(2 * shape.value_heads, hardware);
        self.launches.push(launch.with(layer).with(self.product).with(chunks).with(outputs));
        self.gate_outputs(delta_net, outputs);
    }

    /// Makes the next operand from the delta rule's outputs.
    pub fn gate_outputs(&mut self, delta_net: DeltaNet, outputs: Address) {
        let shape = self.placed.blueprint[delta_net.state];
        let width = shape.value_heads * DELTA_HEAD;
        let (operand, (weight, epsilon)) = (self.new_operand(width, None), self.placed.norm(Some(delta_net.norm)));
        let launch = self.per_chunk(ModuleKind::DeltaChunks, "gate_outputs", width).with(outputs).with(self.product);
        self.launches.push(launch.int(shape.channels()).with(weight).with(epsilon).with(operand));
    }
}
