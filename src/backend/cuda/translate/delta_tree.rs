//! The gated delta rule over a tree (`kernels/delta_tree.cu`).

use super::translator::{Placed, Translator};
use crate::backend::cuda::arguments::{DeltaWeights, Prepared};
use crate::backend::cuda::memory_map::Use;
use crate::backend::cuda::routes::Routing;
use crate::backend::cuda::sources::ModuleKind;
use crate::backend::{DELTA_HEAD, DeltaNet};

impl Translator<'_> {
    pub fn delta_tree(&mut self, delta_net: DeltaNet, routing: Routing) {
        let Placed { blueprint, map, .. } = self.placed;
        let heads = blueprint[delta_net.state].value_heads;
        let [convolution, decay_rate, decay_bias] =
            [delta_net.convolution, delta_net.decay_rate, delta_net.decay_bias].map(|vector| map.vectors[vector.0]);
        let (norm, epsilon) = self.placed.norm(Some(delta_net.norm));
        let weights = DeltaWeights { convolution, decay_rate, decay_bias, norm, epsilon, padding: 0 };

        let (layer, grid) = (map.states[delta_net.state.0], [heads, routing.routes, self.extent.members]);
        let state_bytes = 4 * heads * DELTA_HEAD * DELTA_HEAD;
        if routing.is_wide {
            let prepared = self.prepare_nodes(delta_net, weights);
            let outputs = self.scratch.take(Use::Mixed, 4 * self.rows * heads * DELTA_HEAD);
            let launch = self.placed.launch(ModuleKind::DeltaTree, "delta_walk", [2 * heads, grid[1], grid[2]], 128);
            let launch = launch.shared(routing.shared_bytes()).described(String::new(), state_bytes);
            self.launches.push(launch.with(layer).with(prepared).with(outputs).int(routing.batch_visits));
            return self.gate_outputs(delta_net, outputs);
        }
        let kernel = if routing.has_spare { "delta_verify" } else { "delta_verify_few" };
        let launch = self.placed.launch(ModuleKind::DeltaTree, kernel, grid, 256);
        let launch = launch.shared(routing.shared_bytes()).described(String::new(), state_bytes);
        let launch = launch.with(layer).with(weights).with(self.product);
        let operand = self.new_operand(heads * DELTA_HEAD, None);
        self.launches.push(launch.with(operand).int(routing.batch_visits));
    }

    fn prepare_nodes(&mut self, delta_net: DeltaNet, weights: DeltaWeights) -> Prepared {
        let Placed { blueprint, map, hardware } = self.placed;
        let shape = blueprint[delta_net.state];
        let [keys, values] = [shape.key_heads, shape.value_heads].map(|heads| self.rows * heads);
        let halves = self.scratch.take(Use::Prepared, 4 * (DELTA_HEAD * (keys + values) + keys));
        let after = |vectors: usize| halves + (4 * DELTA_HEAD * vectors) as u64;
        let prepared = Prepared { halves, values: after(keys), key_dot_query: after(keys + values) };
        // Two blocks fit a multiprocessor, and one wave of them takes all rows.
        let units = shape.key_heads + shape.value_heads.div_ceil(2);
        let block_rows = self.rows.div_ceil((2 * hardware.multiprocessors / units).max(1)).next_multiple_of(8);
        let grid = [units, self.rows.div_ceil(block_rows), 1];
        let launch = self.placed.launch(ModuleKind::DeltaTree, "delta_prepare", grid, 256);
        self.launches.push(
            launch.with(map.states[delta_net.state.0]).with(weights).with(self.product).with(prepared).int(block_rows),
        );
        prepared
    }
}
