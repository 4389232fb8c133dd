//! Which expert each slot of the cache holds. The one that was used least recently gives way.

use std::collections::HashMap;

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
    turn: u64,
}

impl Slots {
    pub fn new(count: usize) -> Self {
        Self { slots: vec![Slot::default(); count], places: HashMap::new(), turn: 1 }
    }

    /// Lets go of the slots that the last turn held.
    pub fn next_turn(&mut self) {
        self.turn += 1;
    }

    /// Holds an expert's slot, if it has one. A long prompt goes through all experts in turn, which would leave the cache
    /// with only its last layers, so what is only `passing` is not made recent.
    pub fn find(&mut self, key: Key, passing: bool) -> Option<usize> {
        let place = *self.places.get(&key)?;
        let slot = &mut self.slots[place];
        (slot.held, slot.used) = (self.turn, if passing { slot.used.max(1) } else { self.turn });
        Some(place)
    }

    /// Gives a slot to an expert that has none, and holds it. `None` if all are held.
    pub fn take(&mut self, key: Key, passing: bool) -> Option<usize> {
        let free = self.slots.iter_mut().enumerate().filter(|(_, slot)| slot.held < self.turn);
        let (place, slot) = free.min_by_key(|(_, slot)| slot.used)?;
        if let Some(evicted) = slot.key {
            self.places.remove(&evicted);
        }
        *slot = Slot { key: Some(key), ..Slot::default() };
        self.places.insert(key, place);
        self.find(key, passing)
    }

    /// For an expert whose bytes did not arrive.
    pub fn forget(&mut self, key: Key) {
        if let Some(place) = self.places.remove(&key) {
            self.slots[place] = Slot::default();
        }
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
