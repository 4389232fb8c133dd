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

use std::iter::successors;

pub use self::translator::Placed;
use self::translator::Translator;
use super::arguments::{Operand, Product, Stripe};
use super::extent::{Extent, Split};
use super::launch::Launch;
use super::memory_map::Scratch;
use super::routes::Routing;
use super::selector::Selector;
use crate::backend::{Op, Program, ProgramKind};

/// The buckets up to the most rows of a step. A prompt's larger ones are the powers of two.
pub const STEP_BUCKETS: [usize; 11] = [8, 16, 24, 32, 48, 64, 96, 128, 192, 224, 256];

/// A pass is launched as if it had this many rows; kernels read the true number from the card.
pub fn bucket(rows: usize) -> usize {
    STEP_BUCKETS.into_iter().find(|&bucket| bucket >= rows).unwrap_or(rows.next_power_of_two())
}

fn buckets(program: &Program) -> impl Iterator<Item = usize> {
    successors(Some(bucket(1)), |&size| (size < program.rows).then(|| bucket(size + 1)))
}

impl<'a> Placed<'a> {
    pub fn translate(self, program: &Program, extent: Extent, scratch: &mut Scratch) -> Vec<Launch> {
        self.translated(program, extent, scratch).launches
    }

    /// Whether a program has one matmul for its early rows and another for its late ones.
    pub fn splits(self, program: &Program) -> bool {
        program.kind == ProgramKind::Prefill && self.hardware.variant.has_gemm()
    }

    /// Every extent that a lone text's pass can have.
    pub fn lone_extents(self, program: &Program) -> impl Iterator<Item = Extent> {
        let splits = self.splits(program);
        buckets(program).flat_map(move |bucket| {
            let all = if splits { Split::all_lone(bucket).collect() } else { vec![Split::NONE] };
            all.into_iter().map(move |split| Extent { split, ..Extent::lone(bucket) })
        })
    }

    pub fn routing(self, program: &Program, extent: Extent) -> Option<Routing> {
        Routing::of(self.blueprint, program, extent, self.hardware.variant, self.hardware.multiprocessors)
    }

    /// Where a program leaves its logits, if it selects. That is the same for every bucket.
    pub fn selector(self, program: &Program, scratch: &mut Scratch) -> Option<Selector> {
        self.translated(program, Extent::lone(bucket(1)), scratch).selector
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
            Op::Project { matrix } if self.uses_gemm() => return self.gemm(matrix, rest),
            Op::Project { matrix } => return self.project(matrix, rest),
            Op::SwiGlu => {
                let hidden = self.new_operand(self.product_width / 2, None);
                self.swiglu(hidden, false, Stripe::all(self.rows));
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
