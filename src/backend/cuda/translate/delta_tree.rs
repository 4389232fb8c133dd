//! The gated delta rule over a tree (`kernels/delta_tree.cu`).

use super::translator::{Placed, Translator};
use crate::backend::cuda::arguments::DeltaWeights;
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

        let kernel = if routing.has_spare { "delta_verify" } else { "delta_verify_few" };
        let launch =
            self.placed.launch(ModuleKind::DeltaTree, kernel, [heads, routing.routes, self.extent.members], 256);
        let launch =
            launch.shared(routing.shared_bytes()).described(String::new(), 4 * heads * DELTA_HEAD * DELTA_HEAD);
        let launch = launch.with(map.states[delta_net.state.0]).with(weights).with(self.product);
        let operand = self.new_operand(heads * DELTA_HEAD, None);
        self.launches.push(launch.with(operand).int(routing.batch_visits));
    }
}
