//! A layer of experts (`kernels/router.cu`, `kernels/experts.cu`).

use std::array::from_fn;

use super::translator::{Placed, Translator};
use crate::backend::cuda::arguments::{ExpertRows, Experts, Product, Router, Routes, SlotTable};
use crate::backend::cuda::driver::Address;
use crate::backend::cuda::experts::{ExpertLayout, PROMPT_GROUP_ROWS, STEP_GROUP_ROWS};
use crate::backend::cuda::launch::ExpertStage;
use crate::backend::cuda::memory_map::Use;
use crate::backend::cuda::sources::ModuleKind;
use crate::backend::cuda::tiling::{STRIP_ROWS, operand_chunk_bytes};
use crate::backend::{BufferId, ExpertLayer, ExpertsId, MAX_EXPERTS, Norm};

impl Translator<'_> {
    /// The product gets a slice for each rank.
    pub fn experts(&mut self, from: BufferId, norm: Norm, id: ExpertsId) {
        let Placed { blueprint, map, hardware } = self.placed;
        let (layer, placed, stream) = (&blueprint[id], &map.experts.layers[id.0], map.buffers[from.0]);
        let routes = self.route(layer, placed.router, stream, norm.epsilon);

        let (ranks, shared) = (layer.ranks(), placed.shared.map(|(layout, _)| layout));
        let layouts = || shared.iter().chain([&placed.routed]);
        let half = layouts().map(|layout| layout.matrices[0].rows).max().unwrap_or(0).next_multiple_of(STRIP_ROWS);
        let hidden = self.scratch.take(Use::Mixed, 4 * ranks * self.rows * 2 * half);
        let (width, pitch) = (layer.width(), layer.width().next_multiple_of(STRIP_ROWS));
        let data = self.scratch.take(Use::Product, 4 * ranks * self.rows * pitch);
        let slice_stride = (self.rows * pitch) as u64;
        self.product = Product { data, bias: 0, slice_stride, slices: ranks as u32, pitch: pitch as u32 };
        self.product_width = width;

        let (rows, types) = (routes.group_rows as usize, &map.experts.stored_types);
        let codebook_bytes = types.iter().map(|kind| 4 * kind.codebook().len()).max().unwrap_or(0);
        let shared_bytes = if self.is_prompt() { 1 } else { 8 } * operand_chunk_bytes(rows) + codebook_bytes;
        let ends = [("experts_in", stream, width, hidden, 2 * half), ("experts_out", hidden, 2 * half, data, pitch)];
        for (index, (kernel, inputs, input_pitch, outputs, output_pitch)) in ends.into_iter().enumerate() {
            let shape = |layout: ExpertLayout| layout.shapes(!self.is_prompt())[index];
            let experts = Experts {
                slots: placed.slots,
                shared: placed.shared.map_or(0, |(_, address)| address),
                slot_bytes: placed.slot_bytes as u64,
                codebooks: map.codebooks,
                of_routed: shape(placed.routed),
                of_shared: shared.map(shape).unwrap_or_default(),
            };
            let [input_pitch, output_pitch, half] = [input_pitch, output_pitch, half].map(|count| count as u32);
            let norm = map.vectors[norm.weight.0];
            let io = ExpertRows { inputs, norm, outputs, input_pitch, output_pitch, half, padding: 0 };
            let items = (routes.most_groups * experts.of_routed.tiles * experts.of_routed.matrices) as usize;
            let grid = [items.min(hardware.multiprocessors * hardware.variant.expert_blocks(rows)), 1, 1];
            let launch = self.placed.launch(ModuleKind::Experts { rows, types: types.clone() }, kernel, grid, 256);
            let resident = SlotTable { slots: from_fn(|expert| expert as u16), shared: 0 };
            let mut launch = launch.shared(shared_bytes).with(experts).with(routes).with(io).with(resident);
            launch.experts = Some(ExpertStage { layer: id.0, is_needed: routes.is_needed });
            self.launches.push(launch);
        }
    }

    fn route(&mut self, layer: &ExpertLayer, weights: Address, stream: Address, epsilon: f32) -> Routes {
        let (rows, outputs, is_prompt) = (self.rows, layer.router_outputs(), self.is_prompt());
        let group_rows = if is_prompt { PROMPT_GROUP_ROWS } else { STEP_GROUP_ROWS };
        let (routed, terms) = (rows * layer.used, rows * layer.ranks());
        let most_groups = routed.min(layer.count() + routed / group_rows) + rows.div_ceil(group_rows);
        let words = [rows * (outputs + 1), most_groups * (2 + group_rows), 1, terms, terms, rows, MAX_EXPERTS / 4];
        let first = self.scratch.take(Use::Routes, 4 * words.iter().sum::<usize>());
        let [logits, groups, group_count, experts, term_weights, inverse_norms, is_needed] =
            from_fn(|part| first + 4 * words[..part].iter().sum::<usize>() as u64);
        let routes = Routes {
            groups,
            group_count,
            experts,
            weights: term_weights,
            inverse_norms,
            is_needed,
            rows: rows as u32,
            group_rows: group_rows as u32,
            most_groups: most_groups as u32,
            padding: 0,
        };
        let [width, experts, used] = [layer.width(), layer.count(), layer.used].map(|count| count as u32);
        let has_shared = layer.shared.is_some().into();
        let router =
            Router { weights, stream, logits, width, experts, outputs: outputs as u32, used, has_shared, epsilon };

        let launch = |kernel, grid, threads| self.placed.launch(ModuleKind::Router, kernel, grid, threads).with(router);
        if is_prompt {
            self.launches.push(launch("route_prompt_logits", [outputs.div_ceil(32) + 1, rows.div_ceil(8), 1], 256));
            self.launches.push(launch("choose_experts", [rows.div_ceil(8), 1, 1], 256).with(routes));
        } else {
            self.launches.push(launch("route_logits", [outputs.div_ceil(8) + 1, rows.div_ceil(2), 1], 256));
        }
        self.launches.push(launch("group_terms", [1, 1, 1], MAX_EXPERTS).with(routes).int(is_prompt));
        routes
    }
}
