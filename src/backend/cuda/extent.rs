//! The sizes that a routine is made for. Kernels read the true ones from the card, so one routine serves many batches.

use super::attention::STRETCH;
use crate::backend::{Blueprint, Pass, Program, batch_rows};

/// Up to so many stretches of attention, a forest's launches leave out the blocks of the segments that no text reaches.
const FEW_STRETCHES: [usize; 3] = [4, 8, 16];

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Extent {
    /// The bucket of all rows, and that of the most rows of any member.
    pub bucket: usize,
    pub widest: usize,
    pub members: usize,
    /// The most stretches that any member's positions reach.
    pub stretches: usize,
}

impl Extent {
    /// The extent of one text's passes, which does not depend on their position.
    pub fn lone(bucket: usize) -> Self {
        Self { bucket, widest: bucket, members: 1, stretches: usize::MAX }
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
