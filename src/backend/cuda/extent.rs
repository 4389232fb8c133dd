//! The sizes that a routine is made for. Kernels read the true ones from the card, so one routine serves many batches.

use super::attention::STRETCH;
use crate::backend::{Blueprint, EARLY_TOKENS, Pass, Program, batch_rows};

/// Up to so many stretches of attention, a forest's launches leave out the blocks of the segments that no text reaches.
const FEW_STRETCHES: [usize; 3] = [4, 8, 16];

/// Whether a pass has rows among a text's [`EARLY_TOKENS`], after them, or both. Without int8, all rows count as early.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Positions {
    Early,
    Late,
    Both,
}

impl Positions {
    pub const ALL: [Self; 3] = [Self::Early, Self::Late, Self::Both];

    pub fn of(batch: &[Pass<'_>]) -> Self {
        let has_early = batch.iter().any(|pass| pass.start < EARLY_TOKENS);
        match batch.iter().any(|pass| pass.start + pass.row_count() > EARLY_TOKENS) {
            false => Self::Early,
            true if has_early => Self::Both,
            true => Self::Late,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Extent {
    /// The bucket of all rows, and that of the most rows of any member.
    pub bucket: usize,
    pub widest: usize,
    pub members: usize,
    /// The most stretches that any member's positions reach.
    pub stretches: usize,
    pub positions: Positions,
}

impl Extent {
    /// The extent of one text's passes. Only a prompt's matmuls in int8 make it depend on their position.
    pub fn lone(bucket: usize) -> Self {
        Self { bucket, widest: bucket, members: 1, stretches: usize::MAX, positions: Positions::Early }
    }

    /// The forest that needs most, of the launches and of scratch memory.
    pub fn largest(blueprint: &Blueprint, program: &Program, bucket: fn(usize) -> usize) -> Self {
        Self { members: blueprint.capacity.slots, ..Self::lone(bucket(program.rows)) }
    }

    /// `bucket` rounds a number of rows up.
    pub fn of(blueprint: &Blueprint, batch: &[Pass<'_>], bucket: fn(usize) -> usize) -> Self {
        let lone = Self::lone(bucket(batch_rows(batch)));
        if batch.len() == 1 {
            return lone;
        }
        let most = |count: fn(&Pass<'_>) -> usize| batch.iter().map(count).max().unwrap_or(0);
        let reached = most(|pass| pass.start + pass.first_node() + pass.row_count()).div_ceil(STRETCH);
        Self {
            widest: bucket(most(|pass| pass.row_count())),
            members: batch.len().next_power_of_two().min(blueprint.capacity.slots),
            stretches: FEW_STRETCHES.into_iter().find(|&stretches| stretches >= reached).unwrap_or(usize::MAX),
            ..lone
        }
    }
}
