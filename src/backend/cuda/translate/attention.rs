//! Attention and the KV cache (`kernels/attention.cu`, `kernels/kv_cache.cu`).

use super::translator::{Placed, Translator};
use crate::backend::cuda::arguments::{HeadForm, Partials, Partition, Reach};
use crate::backend::cuda::attention::{AttentionShape, STRETCH, WARP_PLACES};
use crate::backend::cuda::driver::Address;
use crate::backend::cuda::extent::Extent;
use crate::backend::cuda::head_layout::HeadLayout;
use crate::backend::cuda::memory_map::Use;
use crate::backend::cuda::sources::ModuleKind;
use crate::backend::cuda::variant::Mma;
use crate::backend::{Attention, Keys, Pairing, ProgramKind};

/// One segment would leave multiprocessors idle in a short pass, and each further one takes 25 MB for a 27B model.
const PROMPT_SEGMENTS: usize = 2;

impl Translator<'_> {
    pub fn head_layout(&self, keys: Keys) -> HeadLayout {
        let cache = self.placed.blueprint[keys.cache];
        HeadLayout::new(cache.head_size, self.placed.blueprint[cache.sequence].kv_type)
    }

    pub fn store_heads(&mut self, keys: Keys, attention: Option<Attention>, queries: Address) {
        let Placed { blueprint, map, .. } = self.placed;
        let cache = blueprint[keys.cache];
        let (heads, gated) = attention.map_or((0, false), |attention| (attention.heads, attention.gated));
        let (query_norm, query_epsilon) = self.placed.norm(attention.and_then(|attention| attention.query_norm));
        let (key_norm, key_epsilon) = self.placed.norm(keys.norm);
        let form = HeadForm {
            query_norm,
            key_norm,
            frequencies: map.vectors[keys.rope.frequencies.0],
            query_epsilon,
            key_epsilon,
            magnitude: keys.rope.magnitude,
            pairs: blueprint[keys.rope.frequencies].len() as u32,
            adjacent_pairs: (keys.rope.pairing == Pairing::Adjacent).into(),
            size: cache.head_size as u32,
        };
        let grid = [(heads + 2 * cache.kv_heads).div_ceil(8), self.rows, 1];
        let launch = self.placed.launch(ModuleKind::KvCache(self.head_layout(keys)), "store_heads", grid, 256);
        let launch = launch.with(self.product).with(form).int(heads).int(cache.head_size << u8::from(gated));
        self.launches.push(launch.with(queries).with(map.caches[keys.cache.0]));
    }

    pub fn attend(&mut self, attention: Attention) {
        let Placed { blueprint, map, hardware } = self.placed;
        let (cache, head, heads) = (blueprint[attention.keys.cache], self.head_layout(attention.keys), attention.heads);
        let queries = self.scratch.take(Use::Queries, 2 * self.rows * heads * head.width);
        self.store_heads(attention.keys, Some(attention), queries);

        let (shape, sequence) = (AttentionShape::new(hardware.variant, head), blueprint[cache.sequence]);
        let group = heads / cache.kv_heads;
        let Extent { widest, members, stretches, .. } = self.extent;
        let blocks_for = |rows: usize| (rows * group).div_ceil(shape.block(rows * group).places as usize);
        let (block, row_blocks) = (shape.block(widest * group), blocks_for(widest));
        // A forest never takes more segments than a lone text of its rows, and so no more scratch memory.
        let all_blocks = cache.kv_heads * blocks_for(self.rows).max(members * row_blocks);
        // The number of segments decides the bits, so only a draft's block may choose it by its rows.
        let (segments, used_as) = match self.kind {
            ProgramKind::Tree => (hardware.multiprocessors / cache.kv_heads, Use::Segments),
            ProgramKind::Block => (hardware.multiprocessors / all_blocks, Use::Mixed),
            ProgramKind::Prefill => (PROMPT_SEGMENTS, Use::Mixed),
        };
        // Only with warpgroups do half of the multiprocessors read the cache as fast as memory can give it.
        let has_ramp = self.is_tree() && hardware.variant.mma == Mma::Warpgroup && attention.window.is_none();
        let partition = Partition::new(segments, has_ramp, sequence.cells().div_ceil(STRETCH));
        let segments = partition.segments as usize;
        let results = segments * self.rows * heads;
        let sums = self.scratch.take(used_as, 4 * results * (head.width + 6));
        let scores = sums + (4 * results * head.width) as u64;
        let parts = scores + 8 * results as u64;
        let partials = Partials { sums, scores, parts, rows: self.rows as u32, heads: heads as u32 };
        let window = attention.window.unwrap_or(usize::MAX).min(1 << 30) as u32;
        let reach = Reach { window, causal: attention.causal.into(), partition };

        let grid = block.grid(row_blocks, members * cache.kv_heads, segments.min(stretches));
        let launch = self.placed.launch(ModuleKind::Attention(head), "attend", grid, shape.threads());
        let launch = launch.shared(shape.block_bytes(block)).with(queries).with(map.caches[attention.keys.cache.0]);
        self.launches.push(launch.with(reach).with(partials).with(block));

        if self.is_tree() {
            let grid = [cache.kv_heads, self.rows, group.div_ceil(WARP_PLACES)];
            let launch = self.placed.launch(ModuleKind::Attention(head), "attend_tail", grid, 256);
            let launch = launch.shared(shape.tail_bytes()).with(queries).with(map.caches[attention.keys.cache.0]);
            self.launches.push(launch.with(reach).with(partials));
        }

        let merge = if self.is_prompt() { "merge_prompt" } else { "merge_segments" };
        let operand = self.new_operand(heads * cache.head_size, None);
        let launch = self.per_chunk(ModuleKind::Attention(head), merge, operand.width as usize);
        let launch = launch.with(reach).with(partials).int(cache.head_size);
        self.launches.push(launch.with(self.product).int(attention.gated).with(operand));
    }
}
