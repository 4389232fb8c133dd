//! Host memory that is made ready for blocks before they need it.
//!
//! The first write to fresh memory waits for the system to find its pages, which takes longer than the copy from a card.
//! A thread of its own does that while the card is busy with a prefill.

use std::io;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;

pub struct Spares {
    orders: Sender<()>,
    ready: Receiver<Vec<u8>>,
    /// Those that were ordered and not yet taken.
    count: usize,
    length: usize,
}

impl Spares {
    pub fn new(length: usize) -> io::Result<Self> {
        let ((orders, ordered), (deliveries, ready)) = (channel(), channel());
        // Zeros would leave the pages untouched.
        let work = move || ordered.iter().try_for_each(|()| deliveries.send(vec![1; length]));
        thread::Builder::new().name("spares".to_owned()).spawn(work)?;
        Ok(Self { orders, ready, count: 0, length })
    }

    pub fn bytes(&self) -> u64 {
        (self.count * self.length) as u64
    }

    /// Adds one, unless they would then take more than `room` bytes.
    pub fn order(&mut self, room: u64) {
        if self.bytes() + self.length as u64 <= room && self.orders.send(()).is_ok() {
            self.count += 1;
        }
    }

    pub fn take(&mut self) -> Option<Vec<u8>> {
        self.count = self.count.checked_sub(1)?;
        self.ready.recv().ok()
    }

    pub fn shrink_to(&mut self, room: u64) {
        while self.bytes() > room {
            self.take();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn they_keep_within_their_room() {
        let mut spares = Spares::new(100).unwrap();
        (0..5).for_each(|_| spares.order(350));
        assert_eq!(spares.bytes(), 300);
        spares.shrink_to(199);
        assert_eq!(spares.take().map(|bytes| bytes.len()), Some(100));
        assert_eq!((spares.take(), spares.bytes()), (None, 0));
    }
}
