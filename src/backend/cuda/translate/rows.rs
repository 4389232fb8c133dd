//! The operations on rows between two matmuls (`kernels/rows.cu`).

use super::translator::{Placed, Translator};
use crate::backend::cuda::arguments::{Operand, Product};
use crate::backend::cuda::sources::ModuleKind;
use crate::backend::{BufferId, Op};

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
            self.per_chunk(ModuleKind::Rows, "update_rows", width)
        };
        let launch = launch.with(map.buffers[buffer.0]).int(width);
        self.launches
            .push(launch.int(keep).int(gather).with(product).with(copy.0).int(copy.1).with(weight).with(operand));
        ops
    }

    pub fn swiglu(&mut self) {
        let operand = self.new_operand(self.product_width / 2, None);
        let launch = self.per_chunk(ModuleKind::Rows, "swiglu", operand.width as usize);
        self.launches.push(launch.with(self.product).with(operand));
    }
}
