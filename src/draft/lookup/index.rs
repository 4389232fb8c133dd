//! Finds where the end of a text has occurred before, in a time that does not grow with the text.
//!
//! As in LZ77, positions that follow the same n-gram are chained, the latest first. There is a set of chains for each of
//! a few lengths, so that a long match is found even where its last tokens are common.

/// The lengths of the n-grams that are indexed.
const ORDERS: [usize; 5] = [1, 2, 4, 8, 16];
/// Longer matches count as this long.
pub const LONGEST: usize = 64;
const FEWEST_BUCKETS: usize = 1 << 10;

/// An earlier occurrence of the end of the text.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Occurrence {
    /// The position that follows it.
    pub next: usize,
    pub length: usize,
}

pub struct Index {
    text: Vec<u32>,
    /// By bucket and order: the latest position that follows such an n-gram. Zero, which follows nothing, ends a chain.
    latest: Vec<[u32; ORDERS.len()]>,
    /// By position and order: the position before it in its chain.
    earlier: Vec<[u32; ORDERS.len()]>,
}

impl Index {
    pub fn new(text: &[u32]) -> Self {
        let buckets = (text.len() + FEWEST_BUCKETS).next_power_of_two();
        let mut index = Self {
            text: Vec::with_capacity(buckets),
            latest: vec![Default::default(); buckets],
            earlier: Vec::with_capacity(buckets),
        };
        text.iter().for_each(|&token| index.push(token));
        index
    }

    pub fn text(&self) -> &[u32] {
        &self.text
    }

    pub fn push(&mut self, token: u32) {
        if self.text.len() == self.latest.len() {
            *self = Self::new(&self.text);
        }
        let (position, mut links) = (self.text.len() as u32, [0; ORDERS.len()]);
        for (order, bucket) in self.buckets(self.text.iter().rev()).into_iter().enumerate() {
            links[order] = std::mem::replace(&mut self.latest[bucket][order], position);
        }
        self.earlier.push(links);
        self.text.push(token);
    }

    /// Up to `most` occurrences of at least `shortest` tokens, of the text with `guesses` after it. The longest come
    /// first, and of equals the latest.
    pub fn search(&self, guesses: &[u32], shortest: usize, most: usize) -> Vec<Occurrence> {
        let backwards = || guesses.iter().rev().chain(self.text.iter().rev());
        let (buckets, mut found) = (self.buckets(backwards()), Vec::<Occurrence>::new());
        for order in (0..ORDERS.len()).rev().take_while(|&order| ORDERS[order] >= shortest) {
            let mut next = self.latest[buckets[order]][order] as usize;
            // A chain also holds other n-grams of the same hash, and the positions that a higher order has given.
            for _ in 0..2 * most {
                if next == 0 || found.len() == most {
                    break;
                }
                if found.iter().all(|known| known.next != next) {
                    let pairs = self.text[..next].iter().rev().zip(backwards()).take(LONGEST);
                    let length = pairs.take_while(|(old, new)| old == new).count();
                    found.extend((length >= ORDERS[order]).then_some(Occurrence { next, length }));
                }
                next = self.earlier[next][order] as usize;
            }
        }
        found.sort_unstable_by_key(|occurrence| std::cmp::Reverse((occurrence.length, occurrence.next)));
        found
    }

    /// The bucket of each order's n-gram, for tokens that are given from the last to the first.
    fn buckets<'a>(&self, mut backwards: impl Iterator<Item = &'a u32>) -> [usize; ORDERS.len()] {
        let (mut hash, mut taken) = (0u64, 0);
        ORDERS.map(|order| {
            for &token in backwards.by_ref().take(order - std::mem::replace(&mut taken, order)) {
                hash = (hash.rotate_left(23) ^ u64::from(token)).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            }
            (hash >> (64 - self.latest.len().ilog2())) as usize
        })
    }
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng, rngs::StdRng};

    use super::*;

    #[test]
    fn a_growing_index_finds_what_a_scan_finds() {
        let mut rng = StdRng::seed_from_u64(5);
        let (mut index, mut searches, mut misses) = (Index::new(&[]), 0, 0);
        while index.text.len() < 5000 {
            // New tokens and copied passages alternate, past several doublings of the table.
            let from = rng.random_range(0..=index.text.len());
            let copied = index.text[from..].iter().copied().take(rng.random_range(0..40));
            for token in copied.chain([rng.random_range(0..50)]).collect::<Vec<_>>() {
                index.push(token);
                let text = &index.text;
                let length = |next: usize| {
                    text[..next].iter().rev().zip(text.iter().rev()).take(LONGEST).take_while(|(a, b)| a == b).count()
                };
                let found = index.search(&[], 1, 16);
                assert!(found.iter().all(|one| one.length == length(one.next) && one.next < text.len()));
                // Only so many of a chain's positions are looked at, so the very longest may be missed now and then.
                let longest = (1..text.len()).map(length).max().unwrap_or(0);
                searches += 1;
                misses += usize::from(found.first().map_or(0, |one| one.length) != longest);
            }
        }
        assert!(misses * 50 < searches, "{misses} of {searches}");
    }

    #[test]
    fn guesses_extend_the_text_that_is_searched_for() {
        let index = Index::new(&[1, 2, 3, 4, 9, 1]);
        assert_eq!(index.search(&[2, 3], 2, 4), [Occurrence { next: 3, length: 3 }]);
        assert_eq!(index.search(&[3], 2, 4), []);
    }
}
