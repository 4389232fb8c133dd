//! Which blocks and checkpoints there are, where each is, and what is dropped to keep the host's share under its limit.

use std::cmp::Reverse;
use std::collections::{HashMap, VecDeque};

/// Names a block by all the tokens up to its end.
pub type Digest = [u8; 32];

/// So many of the latest losses are remembered, to explain a miss.
const REMEMBERED_LOSSES: usize = 1024;

/// Bytes on the host, and the number of the last request that wanted them.
pub struct Checkpoint {
    pub state: Vec<u8>,
    pub used: u64,
}

/// It is resident, or has its keys on the host, or both.
pub struct Block {
    pub index: usize,
    /// The number of the last request that began with it, which is never below that of a block after it.
    pub used: u64,
    pub keys: Option<Vec<u8>>,
    pub checkpoint: Option<Checkpoint>,
}

#[derive(Default)]
pub struct Store {
    pub limit: u64,
    pub held: u64,
    /// The number of the current request.
    pub now: u64,
    pub blocks: HashMap<Digest, Block>,
    /// By index, the block that the devices hold there.
    pub resident: Vec<Option<Digest>>,
    /// The places that could once be resumed from.
    losses: VecDeque<Digest>,
}

impl Store {
    pub fn is_resident(&self, index: usize, digest: &Digest) -> bool {
        self.resident.get(index).is_some_and(|resident| resident.as_ref() == Some(digest))
    }

    pub fn make_resident(&mut self, index: usize, digest: Digest) {
        self.blocks.entry(digest).or_insert(Block { index, used: self.now, keys: None, checkpoint: None });
        self.resident.resize(self.resident.len().max(index + 1), None);
        self.resident[index] = Some(digest);
    }

    pub fn was_lost(&self, digest: &Digest) -> bool {
        self.losses.contains(digest)
    }

    pub fn note_loss(&mut self, digest: Digest) {
        self.losses.truncate(REMEMBERED_LOSSES - 1);
        self.losses.push_front(digest);
    }

    /// Drops what was used least recently until `bytes` more fit beside a block. False if they cannot, or if that block
    /// was itself the next to go.
    pub fn make_room(&mut self, bytes: usize, digest: &Digest) -> bool {
        while self.held + bytes as u64 > self.limit {
            if bytes as u64 > self.limit || !self.evict() || !self.blocks.contains_key(digest) {
                return false;
            }
        }
        true
    }

    pub fn remove(&mut self, digest: &Digest) {
        let Some(block) = self.blocks.remove(digest) else { return };
        if self.is_resident(block.index, digest) {
            self.resident[block.index] = None;
        }
        self.release(block.keys);
        self.release(block.checkpoint.map(|checkpoint| checkpoint.state));
        self.note_loss(*digest);
    }

    fn release(&mut self, bytes: Option<Vec<u8>>) {
        self.held -= bytes.map_or(0, |bytes| bytes.len() as u64);
    }

    /// False if only the current request's blocks are left.
    fn evict(&mut self) -> bool {
        // The host's copy of a resident block only saves time.
        let copied = self.resident.iter().flatten().find(|digest| self.blocks[*digest].keys.is_some());
        if let Some(keys) = copied.and_then(|digest| self.blocks.get_mut(digest)).map(|block| block.keys.take()) {
            self.release(keys);
            return true;
        }
        // A checkpoint goes before its block, and a block before those that lead to it.
        let candidates = self.blocks.iter().filter_map(|(&digest, block)| match &block.checkpoint {
            Some(checkpoint) => Some((checkpoint.used, Reverse(block.index), digest)),
            None => (block.used < self.now).then_some((block.used, Reverse(block.index), digest)),
        });
        let Some((_, _, digest)) = candidates.min() else { return false };
        match self.blocks.get_mut(&digest).and_then(|block| block.checkpoint.take()) {
            Some(checkpoint) => {
                self.release(Some(checkpoint.state));
                self.note_loss(digest);
            }
            None => self.remove(&digest),
        }
        true
    }
}
