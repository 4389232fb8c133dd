//! The sizes that a routine is made for. Kernels read the true ones from the card, so one routine serves many batches.

use std::ops::Range;

use super::attention::STRETCH;
use crate::backend::{Blueprint, EARLY_TOKENS, Pass, Program, batch_rows, with_first_rows};

/// Up to so many stretches of attention, a forest's launches leave out the blocks of the segments that no text reaches.
const FEW_STRETCHES: [usize; 3] = [4, 8, 16];

/// Mirrors `FEW_ROWS` in `kernels/int8/few.cuh`.
const FEW_ROWS: usize = 96;
/// In a larger pass, few late rows are rare, and their product would take too much memory.
const LARGEST_WITH_FEW: usize = 2 * EARLY_TOKENS;

/// The rows of a pass that come after their text's [`EARLY_TOKENS`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Late {
    None,
    Few,
    Many,
}

/// How the rows of a prompt's pass are shared between its matmuls.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Split {
    /// A bucket that reaches the last early row, or zero if there is none.
    pub early: usize,
    pub late: Late,
}

impl Split {
    /// That of every pass which has one kind of matmul.
    pub const NONE: Self = Self { early: 0, late: Late::Many };

    /// For a batch in this `bucket`, where `round` gives the bucket of a number of rows.
    pub fn of(batch: &[Pass<'_>], bucket: usize, round: fn(usize) -> usize) -> Self {
        let (rows, (end_early, first_late)) = (batch_rows(batch), early_and_late(batch));
        let is_few = rows - first_late / 32 * 32 <= FEW_ROWS && bucket <= LARGEST_WITH_FEW;
        let early = if batch.len() == 1 { bucket.min(EARLY_TOKENS) } else { round(end_early) };
        Self {
            early: if end_early == 0 { 0 } else { coarse(early) },
            late: if first_late == rows {
                Late::None
            } else if is_few {
                Late::Few
            } else {
                Late::Many
            },
        }
    }

    /// All that a lone text's pass in this bucket can have.
    pub fn all_lone(bucket: usize) -> impl Iterator<Item = Self> {
        let (early, is_large) = (coarse(bucket.min(EARLY_TOKENS)), bucket > FEW_ROWS);
        let cases = [
            (early, Late::None, bucket <= EARLY_TOKENS),
            (early, Late::Few, bucket <= LARGEST_WITH_FEW),
            (early, Late::Many, is_large),
            (0, Late::Few, !is_large),
            (0, Late::Many, is_large),
        ];
        cases.into_iter().filter(|case| case.2).map(|(early, late, _)| Self { early, late })
    }
}

/// Prompts do without the buckets that gain little, since each is a module to compile.
fn coarse(bucket: usize) -> usize {
    if bucket <= 8 { bucket } else { bucket.next_multiple_of(32) }
}

/// A member's rows in its batch that are early, and those that are late.
pub fn split_rows(first_row: usize, pass: &Pass<'_>) -> [Range<usize>; 2] {
    let first_late = first_row + pass.row_count().min(EARLY_TOKENS.saturating_sub(pass.start));
    [first_row..first_late, first_late..first_row + pass.row_count()]
}

/// The end of a batch's last early row, and its first late row or else its end.
pub fn early_and_late(batch: &[Pass<'_>]) -> (usize, usize) {
    let ranges = |side: usize| {
        with_first_rows(batch)
            .map(move |(row, pass)| split_rows(row, pass)[side].clone())
            .filter(|rows| !rows.is_empty())
    };
    (ranges(0).last().map_or(0, |rows| rows.end), ranges(1).next().map_or(batch_rows(batch), |rows| rows.start))
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Extent {
    /// The bucket of all rows, and that of the most rows of any member.
    pub bucket: usize,
    pub widest: usize,
    pub members: usize,
    /// The most stretches that any member's positions reach.
    pub stretches: usize,
    pub split: Split,
}

impl Extent {
    /// The extent of one text's passes. Only a prompt's split makes it depend on their position.
    pub fn lone(bucket: usize) -> Self {
        Self { bucket, widest: bucket, members: 1, stretches: usize::MAX, split: Split::NONE }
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
