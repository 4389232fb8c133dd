//! Turns a program into kernel launches, for one bucket of row counts.

mod attention;
mod commit;
mod delta_tree;
mod drafts;
mod experts;
mod gemm;
mod int8;
mod matmul;
mod prompt;
mod rows;
mod select;
mod translator;

pub use self::translator::Placed;
use self::translator::Translator;
use super::arguments::{Operand, Product};
use super::extent::Extent;
use super::launch::Launch;
use super::memory_map::Scratch;
use super::routes::Routing;
use super::selector::Selector;
use crate::backend::{Op, Program};

impl<'a> Placed<'a> {
    pub fn translate(self, program: &Program, extent: Extent, scratch: &mut Scratch) -> Vec<Launch> {
        self.translated(program, extent, scratch).launches
    }

    pub fn routing(self, program: &Program, extent: Extent) -> Option<Routing> {
        Routing::of(self.blueprint, program, extent, self.hardware.variant, self.hardware.multiprocessors)
    }

    /// Where a program leaves its logits, if it selects. That is the same for every bucket.
    pub fn selector(self, program: &Program, scratch: &mut Scratch) -> Option<Selector> {
        self.translated(program, Extent::lone(program, self.hardware.variant, 1, false), scratch).selector
    }

    fn translated(self, program: &Program, extent: Extent, scratch: &'a mut Scratch) -> Translator<'a> {
        let mut translator = Translator {
            placed: self,
            scratch,
            kind: program.kind,
            bucket: extent.bucket,
            extent: Extent { widest: extent.widest.min(program.rows), ..extent },
            routing: self.routing(program, extent),
            rows: extent.bucket.min(program.rows),
            operand: Operand::default(),
            product: Product::default(),
            product_width: 0,
            launches: Vec::new(),
            selector: None,
        };
        let mut ops = &program.ops[..];
        while !ops.is_empty() {
            ops = translator.next(ops);
        }
        translator
    }
}

impl Translator<'_> {
    /// Translates the first operation, and any that fuse with it. Returns the rest.
    fn next<'o>(&mut self, ops: &'o [Op]) -> &'o [Op] {
        let rest = &ops[1..];
        match ops[0] {
            Op::Store { to } | Op::Add { to } => return self.update_rows(to, ops),
            Op::Load { from } | Op::Normalize { from, .. } | Op::Copy { from, .. } | Op::Gather { from, .. } => {
                return self.update_rows(from, ops);
            }
            Op::Project { matrix } if self.extent.uses_gemm => return self.gemm(matrix, rest),
            Op::Project { matrix } => return self.project(matrix, rest),
            Op::SwiGlu => {
                let hidden = self.new_operand(self.product_width / 2, None);
                self.swiglu(hidden, false);
            }
            Op::Attend(attention) => self.attend(attention),
            Op::StoreKv(keys) => self.store_heads(keys, None, 0),
            Op::DeltaNet(delta_net) => match self.routing {
                Some(routing) => self.delta_tree(delta_net, routing),
                None => self.delta_chunks(delta_net),
            },
            Op::NormalizeInto { from, norm, to, column } => self.normalize_into(from, norm, to, column),
            Op::Convolve(convolution) => self.convolve(convolution),
            Op::Experts { from, norm, experts } => self.experts(from, norm, experts),
            Op::Rescore { matrix } => {
                self.select(Some(matrix));
                return &rest[1..];
            }
            Op::Select => self.select(None),
        }
        rest
    }
}
