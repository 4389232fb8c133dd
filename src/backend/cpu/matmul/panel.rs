//! The order in which weights are held: panels of 16 rows, with one row in each lane.
//!
//! A panel is its rows' blocks in turn, and takes the same bytes as in the file. The 16 blocks at one place are
//! interleaved: first by f16, then by 32-bit word. So one load brings the same field of 16 rows.

use super::formats::{Format, by_type};
use crate::backend::cpu::simd::LANES;
use crate::format::TensorType;

/// Interleaves 16 rows, as the file has them, into a panel of the same size.
pub fn pack(kind: TensorType, rows: &[u8], panel: &mut [u8]) {
    let row_bytes = rows.len() / LANES;
    by_type!(kind, |F| pack_blocks::<F>(rows, row_bytes, panel), |N| {
        interleave::<{ size_of::<N>() }>(rows, row_bytes, panel)
    })
}

fn pack_blocks<F: Format>(rows: &[u8], row_bytes: usize, panel: &mut [u8]) {
    let block_bytes = F::BLOCK.1;
    let first_word = if F::HALVES.start == 0 { F::HALVES.end } else { 0 };
    for (index, block) in panel.chunks_exact_mut(block_bytes * LANES).enumerate() {
        let (halves, words) = block.split_at_mut(F::HALVES.len() * LANES);
        let interleave_halves = if F::HALVES.len() == 1 { interleave::<1> } else { interleave::<2> };
        interleave_halves(&rows[index * block_bytes + F::HALVES.start..], row_bytes, halves);
        interleave::<4>(&rows[index * block_bytes + first_word..], row_bytes, words);
    }
}

/// Fills `out` with the first field of each row, then the second, and so on.
#[inline(always)]
fn interleave<const FIELD: usize>(rows: &[u8], row_bytes: usize, out: &mut [u8]) {
    let out = out.as_chunks_mut::<FIELD>().0.as_chunks_mut::<LANES>().0;
    for (lane, row) in rows.chunks(row_bytes).take(LANES).enumerate() {
        let fields = &row.as_chunks::<FIELD>().0[..out.len()];
        for (vector, field) in out.iter_mut().zip(fields) {
            vector[lane] = *field;
        }
    }
}
