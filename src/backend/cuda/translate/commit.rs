//! The launches of a commit.

use super::translator::Placed;
use crate::backend::SequenceId;
use crate::backend::cuda::launch::Launch;
use crate::backend::cuda::sources::ModuleKind;

impl Placed<'_> {
    /// The launches that commit paths: one for each group of caches, then one for each group of states. The grid is for one
    /// member, and has further ones along z.
    pub fn commit(self, sequence: SequenceId) -> (Vec<Launch>, Vec<Launch>) {
        let caches = self.map.cache_groups.iter().filter(|group| group.sequence == sequence).map(|group| {
            let grid = [group.layers * group.first.kv_heads as usize, 1, 1];
            self.launch(ModuleKind::KvCache(group.head), "commit_cache", grid, 64).with(group.first)
        });
        let states = self.map.state_groups.iter().filter(|group| group.sequence == sequence);
        let states = states.map(|group| {
            let grid = [1 + group.first.value_heads as usize, group.layers, 1];
            self.launch(ModuleKind::DeltaTree, "delta_commit", grid, 256).with(group.first)
        });
        (caches.collect(), states.collect())
    }
}
