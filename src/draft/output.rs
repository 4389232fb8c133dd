//! How a draft gets from its last hidden state to tokens.

use anyhow::Result;

use super::model::Room;
use crate::backend::{Blueprint, Op};
use crate::format::Tensor;
use crate::model::{Linear, Model, Source, Staged};

/// Rescoring takes about as long as reading a quarter of this.
const LEAST_BYTES_TO_SAVE: usize = 256 << 20;

/// A draft's output matrix. A *scan* reads a copy of it in three bits, and then only the rows of the best tokens.
pub struct Output {
    /// `None` for the target's.
    own: Option<Linear>,
    /// What the user has asked for.
    scans: Option<bool>,
}

impl Output {
    pub fn read(source: &Source<'_>, own: Option<Linear>) -> Result<Self> {
        Ok(Self { own, scans: source.get("scan")? })
    }

    /// The operations that end a program. The target's matrix is borrowed if it is on the same site, and otherwise copied.
    pub fn install(&self, (model, staged): (&Model, &Staged), room: Room, blueprint: &mut Blueprint) -> Vec<Op> {
        let linear = self.own.as_ref().unwrap_or(&model.output);
        let matrix = match (&self.own, staged.output) {
            (None, (holder, borrowed)) if holder == room.site => borrowed,
            _ => linear.install(blueprint),
        };
        let pays = |copy: &Tensor| room.has_spare_memory && linear.bytes() - copy.byte_count() >= LEAST_BYTES_TO_SAVE;
        let copy = if let ([whole], None) = (&linear.parts[..], &linear.bias) { whole.coarsened() } else { None };
        let Some(copy) = copy.filter(|copy| self.scans.unwrap_or_else(|| pays(copy))) else {
            return vec![Op::Project { matrix }, Op::Select];
        };
        let copy = Linear { parts: vec![copy], bias: None }.install(blueprint);
        vec![Op::Project { matrix: copy }, Op::Rescore { matrix }, Op::Select]
    }
}
