//! The gated delta rule (`kernels/delta_net.cu`).

use super::translator::{Placed, Translator};
use crate::backend::cuda::memory_map::Use;
use crate::backend::cuda::sources::ModuleKind;
use crate::backend::{DELTA_HEAD, DeltaNet};

impl Translator<'_> {
    pub fn delta_net(&mut self, delta_net: DeltaNet) {
        let Placed { blueprint, map, .. } = self.placed;
        let (shape, mut layer) = (blueprint[delta_net.state], map.states[delta_net.state.0]);
        layer.log_pitch = (2 * shape.channels() + 2 * shape.value_heads).next_multiple_of(32) as u32;
        layer.log = self.scratch.take(Use::Log, 4 * self.rows * layer.log_pitch as usize);
        let gate_blocks = (self.rows.min(32) * shape.value_heads).div_ceil(512);
        let grid = [shape.channels() / DELTA_HEAD + gate_blocks, self.rows.div_ceil(32), 1];
        let mut launch =
            self.placed.launch(ModuleKind::DeltaNet, "delta_prepare", grid, 512).with(layer).with(self.product);
        for vector in [delta_net.convolution, delta_net.decay_rate, delta_net.decay_bias] {
            launch = launch.with(map.vectors[vector.0]);
        }
        let (weight, epsilon) = self.placed.norm(Some(delta_net.norm));
        self.launches.push(launch.with(epsilon));

        let width = shape.value_heads * DELTA_HEAD;
        let outputs = self.scratch.take(Use::Mixed, 4 * self.rows * width);
        let launch = self.placed.launch(ModuleKind::DeltaNet, "delta_walk", [2, shape.value_heads, 1], 256);
        let launch = launch.described(String::new(), 4 * width * DELTA_HEAD);
        self.launches.push(launch.with(layer).with(outputs).int(!self.is_tree()));

        let operand = self.new_operand(width, None);
        let launch = self.per_chunk(ModuleKind::DeltaNet, "delta_gate", width).with(outputs).with(self.product);
        self.launches.push(launch.int(shape.channels()).with(weight).with(epsilon).with(operand));
    }
}
