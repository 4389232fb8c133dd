//! The operations on rows between two matmuls (`kernels/rows.cu`).

use super::translator::{Placed, Translator};
use crate::backend::cuda::arguments::{Operand, Product};
use crate::backend::cuda::launch::Launch;
use crate::backend::cuda::sources::ModuleKind;
use crate::backend::cuda::tiling::CHUNK;
use crate::backend::{BufferId, Op};

const MOST_WARPS: usize = 32;
/// What has registers beside a matmul of up to 32 rows, so that the next matmul can start early too.
const WARPS_BESIDE_MATMUL: usize = 12;

impl Translator<'_> {
    /// One launch does as many of these as come in this order, on one buffer: take in the product; copy; make the operand.
    pub fn update_rows<'o>(&mut self, buffer: BufferId, mut ops: &'o [Op]) -> &'o [Op] {
        let Placed { blueprint, map, .. } = self.placed;
        let width = blueprint[buffer].width;
        let (mut keep, mut product) = (true, Product::default());
        if let [first @ (Op::Store { .. } | Op::Add { .. }), rest @ ..] = ops {
            (keep, product, ops) = (matches!(first, Op::Add { .. }), self.product, rest);
        }
        // After a gather, the rows in hand are those of the buffer gathered into.
        let (mut in_hand, mut copy, mut gather) = (buffer, (0, 0), false);
        match *ops {
            [Op::Copy { from, to, column }, ref rest @ ..] if from == buffer => {
                (copy, ops) = ((map.buffers[to.0] + 4 * column as u64, blueprint[to].width), rest);
            }
            [Op::Gather { from, to }, ref rest @ ..] if from == buffer && product.slices == 0 => {
                (in_hand, copy, gather, ops) = (to, (map.buffers[to.0], width), true, rest);
            }
            _ => {}
        }
        let (mut weight, mut operand) = (0, Operand::default());
        match *ops {
            [Op::Load { from }, ref rest @ ..] if from == in_hand => {
                (operand, ops) = (self.new_operand(width, None), rest)
            }
            [Op::Normalize { from, norm }, ref rest @ ..] if from == in_hand => {
                (weight, operand, ops) = (map.vectors[norm.weight.0], self.new_operand(width, Some(norm)), rest);
            }
            _ => {}
        }
        let launch = if self.is_prompt() {
            self.placed.launch(ModuleKind::PromptRows, "update_prompt_rows", [1, self.rows, 1], 256)
        } else {
            self.warp_per_item("update_rows", self.rows * width.div_ceil(CHUNK))
        };
        let launch = launch.with(map.buffers[buffer.0]).int(width);
        self.launches
            .push(launch.int(keep).int(gather).with(product).with(copy.0).int(copy.1).with(weight).with(operand));
        ops
    }

    pub fn swiglu(&mut self, hidden: Operand, is_interleaved: bool) {
        let kernel = if is_interleaved { "swiglu_interleaved" } else { "swiglu" };
        let launch = self.warp_per_item(kernel, self.rows * (hidden.chunks as usize).div_ceil(2));
        self.launches.push(launch.with(self.product).with(hidden));
    }

    /// A launch whose warps share so many items, in even rounds.
    fn warp_per_item(&self, kernel: &'static str, items: usize) -> Launch {
        let blocks = items.min(self.placed.hardware.multiprocessors);
        let starts_early = self.placed.hardware.variant.early_launch && self.bucket <= 32;
        let rounds = items.div_ceil(blocks * if starts_early { WARPS_BESIDE_MATMUL } else { MOST_WARPS });
        self.placed.launch(ModuleKind::Rows, kernel, [blocks, 1, 1], 32 * items.div_ceil(blocks * rounds))
    }
}
