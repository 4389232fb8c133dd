//! The sizes that a routine is made for. Kernels read the true ones from the card, so one routine serves many batches.

use std::iter::successors;

use super::attention::STRETCH;
use super::variant::Variant;
use crate::backend::{Blueprint, Pass, Program, ProgramKind, batch_rows};

/// The buckets up to the most rows of a step.
pub const STEP_BUCKETS: [usize; 11] = [8, 16, 24, 32, 48, 64, 96, 128, 192, 224, 256];
/// Prompts do without the buckets that gain little, since each is a module to compile. Larger ones are powers of two.
const PROMPT_BUCKETS: [usize; 11] = [8, 32, 64, 96, 128, 192, 224, 256, 320, 384, 448];
/// Up to so many stretches of attention, a forest's launches leave out the blocks of the segments that no text reaches.
const FEW_STRETCHES: [usize; 3] = [4, 8, 16];

/// A pass is launched as if it had this many rows.
fn bucket(program: &Program, rows: usize) -> usize {
    let buckets = if program.kind == ProgramKind::Prefill { PROMPT_BUCKETS } else { STEP_BUCKETS };
    buckets.into_iter().find(|&bucket| bucket >= rows).unwrap_or(rows.next_power_of_two())
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Extent {
    /// The bucket of all rows, and that of the most rows of any member.
    pub bucket: usize,
    pub widest: usize,
    pub members: usize,
    /// The most stretches that any member's positions reach.
    pub stretches: usize,
    /// Whether the rows take the matmul of a long prompt, and not that of a step.
    pub uses_gemm: bool,
}

impl Extent {
    /// The extent of one text's pass of so many rows, which does not depend on their position.
    pub fn lone(program: &Program, variant: &Variant, rows: usize, is_short_prompt: bool) -> Self {
        let bucket = bucket(program, rows);
        // A draft's card may have a lower limit than the target's.
        let is_short = is_short_prompt && bucket <= variant.short_prompt_tokens();
        let uses_gemm = program.kind == ProgramKind::Prefill && variant.has_gemm() && !is_short;
        Self { bucket, widest: bucket, members: 1, stretches: usize::MAX, uses_gemm }
    }

    /// Every extent that a lone text's pass can have.
    pub fn all_lone(program: &Program, variant: &Variant) -> Vec<Self> {
        let first_rows =
            successors(Some(1), |&rows| Some(bucket(program, rows) + 1).filter(|&next| next <= program.rows));
        let both = |rows| [true, false].map(|is_short_prompt| Self::lone(program, variant, rows, is_short_prompt));
        let mut all = Vec::from_iter(first_rows.flat_map(both));
        all.dedup();
        all
    }

    /// The forest that needs most, of the launches and of scratch memory.
    pub fn largest(blueprint: &Blueprint, program: &Program, variant: &Variant) -> Self {
        Self { members: blueprint.capacity.slots, ..Self::lone(program, variant, program.rows, false) }
    }

    pub fn of(blueprint: &Blueprint, program: &Program, variant: &Variant, batch: &[Pass<'_>]) -> Self {
        let lone = Self::lone(program, variant, batch_rows(batch), batch[0].is_short_prompt);
        if batch.len() == 1 {
            return lone;
        }
        let most = |count: fn(&Pass<'_>) -> usize| batch.iter().map(count).max().unwrap_or(0);
        let reached = most(|pass| pass.start + pass.first_node() + pass.row_count()).div_ceil(STRETCH);
        Self {
            widest: bucket(program, most(|pass| pass.row_count())),
            members: batch.len().next_power_of_two().min(blueprint.capacity.slots),
            stretches: FEW_STRETCHES.into_iter().find(|&stretches| stretches >= reached).unwrap_or(usize::MAX),
            ..lone
        }
    }
}
