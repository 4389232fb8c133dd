//! Which matrices stream, and where each lies in the ring on the card that they pass through.

use std::ops::Range;

use crate::backend::MatrixId;

/// The ring holds so many of the largest matrix. Two would let one arrive while another is multiplied, and the third makes
/// up for the room that is lost where the ring wraps. Each byte of the ring is one more to stream.
const LARGEST_IN_RING: usize = 3;

/// One streamed matrix.
pub struct Turn {
    pub matrix: MatrixId,
    /// Its place in the ring is the same in every pass.
    pub bytes: Range<usize>,
    /// How many turns earlier any of those bytes were last in use, counting on into the pass before.
    pub lag: usize,
}

#[derive(Default)]
pub struct Ring {
    pub bytes: usize,
    /// The turns are in the order in which a pass takes them.
    pub turns: Vec<Turn>,
}

impl Ring {
    /// Keeps at most `room` bytes of matrices with these sizes on the card. Nothing streams if they would all fit in that
    /// room together with the room that streaming itself needs, for the ring and for the `landing`.
    pub fn new(sizes: &[usize], room: usize, landing: usize) -> Self {
        let bytes = LARGEST_IN_RING * sizes.iter().max().unwrap_or(&0);
        if sizes.iter().sum::<usize>() <= room.saturating_add(bytes + landing) {
            return Self::default();
        }
        let (resident, mut end) = (choose_resident(sizes, room), 0);
        let places = Vec::from_iter((0..sizes.len()).filter(|&index| !resident[index]).map(|index| {
            let start = if end + sizes[index] <= bytes { end } else { 0 };
            end = start + sizes[index];
            (MatrixId(index), start..end)
        }));
        let turns = places.iter().enumerate().map(|(turn, (matrix, own))| {
            let mut earlier = places[..turn].iter().rev().chain(places[turn..].iter().rev());
            let between = earlier.position(|(_, other)| other.start < own.end && own.start < other.end);
            Turn { matrix: *matrix, bytes: own.clone(), lag: 1 + between.unwrap_or(0) }
        });
        Self { bytes, turns: turns.collect() }
    }

    pub fn turn_of(&self, matrix: MatrixId) -> Option<usize> {
        self.turns.binary_search_by_key(&matrix.0, |turn| turn.matrix.0).ok()
    }

    /// The bytes that one pass uploads.
    pub fn streamed_bytes(&self) -> usize {
        self.turns.iter().map(|turn| turn.bytes.len()).sum()
    }
}

/// Spreads the resident matrices evenly, so that the card has work beside each upload and the bus never waits for it.
fn choose_resident(sizes: &[usize], room: usize) -> Vec<bool> {
    let (total, mut resident) = (sizes.iter().sum::<usize>(), vec![false; sizes.len()]);
    let (mut seen, mut kept) = (0, 0);
    for (&size, is_resident) in sizes.iter().zip(&mut resident) {
        seen += size;
        *is_resident = (kept + size) as u128 * total as u128 <= room as u128 * seen as u128;
        kept += usize::from(*is_resident) * size;
    }
    // What is left of the room may still hold a smaller one.
    for (&size, is_resident) in sizes.iter().zip(&mut resident).rev() {
        if !*is_resident && kept + size <= room {
            (*is_resident, kept) = (true, kept + size);
        }
    }
    resident
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng, rngs::StdRng};

    use super::*;

    #[test]
    fn the_room_is_filled_and_no_upload_can_overwrite_a_matrix_that_is_still_to_be_read() {
        let mut rng = StdRng::seed_from_u64(8);
        for _ in 0..300 {
            let sizes = Vec::from_iter((0..rng.random_range(1..60)).map(|_| rng.random_range(1..40)));
            let (total, room) = (sizes.iter().sum::<usize>(), rng.random_range(0..600));
            let ring = Ring::new(&sizes, room, 5);
            let Some(smallest) = ring.turns.iter().map(|turn| turn.bytes.len()).min() else {
                assert!(total <= room + 5 + LARGEST_IN_RING * sizes.iter().max().unwrap());
                continue;
            };
            let kept = total - ring.streamed_bytes();
            assert!(kept <= room && kept + smallest > room);

            // Each byte is marked with the upload that wrote it, and every upload runs as early as its lag lets it.
            let (count, mut marks, mut asked) = (ring.turns.len(), vec![usize::MAX; ring.bytes], 0);
            for used in 0..3 * count {
                while asked < used + ring.turns[asked % count].lag {
                    marks[ring.turns[asked % count].bytes.clone()].fill(asked);
                    asked += 1;
                }
                assert!(marks[ring.turns[used % count].bytes.clone()].iter().all(|&mark| mark == used));
            }
        }
    }
}
