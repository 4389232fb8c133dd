//! The state of a translation, and what all operations share.

use crate::backend::cuda::arguments::{Frame, Operand, Product};
use crate::backend::cuda::driver::Address;
use crate::backend::cuda::extent::Extent;
use crate::backend::cuda::launch::Launch;
use crate::backend::cuda::memory_map::{Hardware, MemoryMap, Scratch, Use};
use crate::backend::cuda::routes::Routing;
use crate::backend::cuda::selector::Selector;
use crate::backend::cuda::sources::ModuleKind;
use crate::backend::cuda::tiling::{CHUNK, operand_chunk_bytes};
use crate::backend::{Blueprint, MAX_ROWS, Norm, ProgramKind};

/// Columns that a block of 256 threads covers, at four a thread.
const BLOCK_COLUMNS: usize = 1024;

/// A blueprint and its place on a card.
#[derive(Clone, Copy)]
pub struct Placed<'a> {
    pub blueprint: &'a Blueprint,
    pub map: &'a MemoryMap,
    pub hardware: Hardware,
}

impl Placed<'_> {
    /// Every kernel of a pass takes a `Frame` first.
    pub fn launch(self, module: ModuleKind, kernel: &'static str, grid: [usize; 3], threads: usize) -> Launch {
        Launch::new(module, kernel, grid, threads).with(Frame { pass: self.map.pass, stamp: 0 })
    }

    pub fn norm(self, norm: Option<Norm>) -> (Address, f32) {
        norm.map_or((0, 0.0), |norm| (self.map.vectors[norm.weight.0], norm.epsilon))
    }
}

pub struct Translator<'a> {
    pub placed: Placed<'a>,
    pub scratch: &'a mut Scratch,
    pub kind: ProgramKind,
    pub bucket: usize,
    pub extent: Extent,
    /// The most rows that a pass of this bucket can have.
    pub rows: usize,
    pub routing: Option<Routing>,
    pub operand: Operand,
    pub product: Product,
    pub product_width: usize,
    pub launches: Vec<Launch>,
    pub selector: Option<Selector>,
}

impl Translator<'_> {
    pub fn is_tree(&self) -> bool {
        self.kind == ProgramKind::Tree
    }

    pub fn is_prompt(&self) -> bool {
        self.kind == ProgramKind::Prefill
    }

    /// A launch with a warp for each chunk of each row.
    pub fn per_chunk(&self, module: ModuleKind, kernel: &'static str, width: usize) -> Launch {
        self.placed.launch(module, kernel, [width.div_ceil(BLOCK_COLUMNS), self.rows, 1], 256)
    }

    pub fn new_operand(&mut self, width: usize, norm: Option<Norm>) -> Operand {
        self.new_operand_in(Use::Operand, width, norm)
    }

    pub fn new_operand_in(&mut self, region: Use, width: usize, norm: Option<Norm>) -> Operand {
        let (chunks, slab_rows) = (width.div_ceil(CHUNK), self.placed.hardware.variant.slab_rows);
        // A prompt's norms are finished before its matmul.
        let late_norm = norm.filter(|_| !self.is_prompt());
        self.operand = Operand {
            data: self.scratch.take(region, self.rows.div_ceil(slab_rows) * chunks * operand_chunk_bytes(slab_rows)),
            squares: late_norm.map_or(0, |_| self.scratch.take(Use::Squares, 4 * MAX_ROWS * chunks)),
            chunks: chunks as u32,
            width: width as u32,
            epsilon: self.placed.norm(norm).1,
            padding: 0,
        };
        self.operand
    }
}
