//! Which expert each slot of the cache holds. The one that was used least recently gives way.

use std::collections::{BTreeSet, HashMap};

/// A layer, and an expert's index in it.
pub type Key = (usize, usize);

#[derive(Clone, Copy, Default)]
struct Slot {
    key: Option<Key>,
    /// Zero if empty, and one for an expert that only a long prompt has wanted.
    used: u64,
    /// The last turn in which it could not be given away.
    held: u64,
}

pub struct Slots {
    slots: Vec<Slot>,
    places: HashMap<Key, usize>,
    /// Each slot's `used` and its place, so that the next to give way comes first.
    by_age: BTreeSet<(u64, usize)>,
    turn: u64,
}

impl Slots {
    pub fn new(count: usize) -> Self {
        let by_age = (0..count).map(|place| (0, place)).collect();
        Self { slots: vec![Slot::default(); count], places: HashMap::new(), by_age, turn: 1 }
    }

    /// Lets go of the slots that the last turn held.
    pub fn next_turn(&mut self) {
        self.turn += 1;
    }

    /// Holds an expert's slot, if it has one. A long prompt goes through all experts in turn, which would leave the cache
    /// with only its last layers, so what is only `passing` is not made recent.
    pub fn find(&mut self, key: Key, passing: bool) -> Option<usize> {
        let place = *self.places.get(&key)?;
        self.hold(place, key, if passing { self.slots[place].used } else { self.turn });
        Some(place)
    }

    /// Gives a slot to an expert that has none, and holds it. `None` if all are held.
    pub fn take(&mut self, key: Key, passing: bool) -> Option<usize> {
        let &(_, place) = self.by_age.iter().find(|&&(_, place)| self.slots[place].held < self.turn)?;
        if let Some(evicted) = self.slots[place].key {
            self.places.remove(&evicted);
        }
        self.places.insert(key, place);
        self.hold(place, key, if passing { 1 } else { self.turn });
        Some(place)
    }

    /// For an expert whose bytes did not arrive.
    pub fn forget(&mut self, key: Key) {
        if let Some(place) = self.places.remove(&key) {
            self.replace(place, Slot::default());
        }
    }

    fn hold(&mut self, place: usize, key: Key, used: u64) {
        self.replace(place, Slot { key: Some(key), used, held: self.turn });
    }

    fn replace(&mut self, place: usize, slot: Slot) {
        self.by_age.remove(&(std::mem::replace(&mut self.slots[place], slot).used, place));
        self.by_age.insert((slot.used, place));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_slot_that_is_not_held_gives_way_and_a_long_prompt_recycles_its_own() {
        let mut slots = Slots::new(3);
        for expert in 0..3 {
            assert_eq!(slots.take((0, expert), false), Some(expert));
        }
        assert_eq!(slots.take((0, 3), false), None);
        slots.next_turn();
        assert_eq!([slots.find((0, 0), false), slots.take((1, 0), false)], [Some(0), Some(1)]);
        for expert in 0..9 {
            slots.next_turn();
            assert_eq!(slots.take((2, expert), true), Some(2));
        }
        assert_eq!([(0, 0), (0, 1), (1, 0), (2, 7)].map(|key| slots.find(key, false)), [Some(0), None, Some(1), None]);
    }
}
