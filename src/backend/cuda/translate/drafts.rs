//! The operations that only drafts use (`kernels/drafts.cu`).

use super::translator::{Placed, Translator};
use crate::backend::cuda::sources::ModuleKind;
use crate::backend::{BufferId, Convolution, Norm};

impl Translator<'_> {
    pub fn normalize_into(&mut self, from: BufferId, norm: Norm, to: BufferId, column: usize) {
        let (Placed { blueprint, map, .. }, (weight, epsilon)) = (self.placed, self.placed.norm(Some(norm)));
        let launch = self.placed.launch(ModuleKind::Drafts, "normalize_into", [1, self.rows, 1], 256);
        let launch = launch.with(map.buffers[from.0]).int(blueprint[from].width).with(weight).with(epsilon);
        self.launches.push(launch.with(map.buffers[to.0] + 4 * column as u64).int(blueprint[to].width));
    }

    pub fn convolve(&mut self, Convolution { from, to, add, base, dynamic, column, group }: Convolution) {
        let Placed { blueprint, map, .. } = self.placed;
        let width = blueprint[from].width;
        let launch = self.per_chunk(ModuleKind::Drafts, "convolve_rows", width).with(map.buffers[from.0]).int(width);
        let launch = launch.with(map.vectors[base.0]).int(blueprint[base].len() / width);
        let launch = launch.with(map.buffers[dynamic.0] + 4 * column as u64).int(blueprint[dynamic].width);
        self.launches.push(launch.int(group).with(map.buffers[to.0]).int(add));
    }
}
