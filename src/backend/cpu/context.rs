//! The surroundings of one batch.

use super::pool::Pool;
use super::simd::Variant;
use crate::backend::{Blueprint, Pass};

/// What every operation of one batch works with.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub blueprint: &'a Blueprint,
    pub batch: &'a [Pass<'a>],
    /// For each row of the batch, the index of its pass and its row in that pass.
    pub owners: &'a [(usize, usize)],
    pub pool: &'a Pool,
    pub variant: Variant,
}

impl<'a> Context<'a> {
    pub fn rows(&self) -> usize {
        self.owners.len()
    }

    /// The pass that a row of the batch belongs to, and its row there.
    pub fn owner(&self, row: usize) -> (&'a Pass<'a>, usize) {
        (&self.batch[self.owners[row].0], self.owners[row].1)
    }

    pub fn position(&self, row: usize) -> usize {
        let (pass, row) = self.owner(row);
        pass.position(row)
    }
}
