//! The Hadamard transform that a rotated cache applies to each head. `kernels/common/rotation.cuh` is its twin.

/// On a GPU one warp must hold a whole block, and in attention's last kernel it holds this many values.
const LARGEST_BLOCK: usize = 128;

/// Rotates a head in place, in the largest blocks that divide it. The transform is its own inverse.
#[inline(always)]
pub fn rotate(head: &mut [f32]) {
    let block = LARGEST_BLOCK.min(1 << head.len().trailing_zeros());
    for distance in (0..block.ilog2()).map(|power| 1 << power) {
        for pair in head.chunks_exact_mut(2 * distance) {
            let (lows, highs) = pair.split_at_mut(distance);
            lows.iter_mut().zip(highs).for_each(|(low, high)| (*low, *high) = (*low + *high, *low - *high));
        }
    }
    crate::backend::cpu::math::scale(head, 1.0 / (block as f32).sqrt());
}
