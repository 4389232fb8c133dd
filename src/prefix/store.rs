//! Which blocks and checkpoints there are, where each is, and what is dropped to keep the host's share under its limit.

use std::cmp::Reverse;
use std::collections::{HashMap, VecDeque};

/// Names a block by all the tokens up to its end.
pub type Digest = [u8; 32];

/// So many of the latest losses are remembered, to explain a miss.
const REMEMBERED_LOSSES: usize = 1024;

/// What ranks lowest is dropped first. A checkpoint goes before its block, and a block before those that lead to it.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    /// The store's time when a request last wanted it.
    pub used: u64,
    /// False for a checkpoint that was only a guess.
    pub is_wanted: bool,
    pub index: Reverse<usize>,
}

pub struct Checkpoint {
    pub state: Vec<u8>,
    pub rank: Rank,
}

/// A block has a page, or its keys on the host, or both. It never ranks below a block after it.
pub struct Block {
    pub rank: Rank,
    pub page: Option<u32>,
    pub keys: Option<Vec<u8>>,
    pub checkpoint: Option<Checkpoint>,
}

#[derive(Default)]
pub struct Store {
    pub limit: u64,
    pub held: u64,
    /// The time, which moves on whenever a request comes or goes.
    pub now: u64,
    pub blocks: HashMap<Digest, Block>,
    /// The blocks that could once be resumed from.
    losses: VecDeque<Digest>,
}

impl Store {
    pub fn was_lost(&self, digest: &Digest) -> bool {
        self.losses.contains(digest)
    }

    pub fn note_loss(&mut self, digest: Digest) {
        self.losses.truncate(REMEMBERED_LOSSES - 1);
        self.losses.push_front(digest);
    }

    /// Marks a prompt's blocks as used now, and its checkpoints after so many blocks as `wanted` lists.
    pub fn touch(&mut self, path: &[Digest], wanted: &[usize]) {
        self.now += 1;
        for (index, digest) in path.iter().enumerate() {
            let Some(block) = self.blocks.get_mut(digest) else { continue };
            block.rank.used = self.now;
            if let Some(checkpoint) = block.checkpoint.as_mut().filter(|_| wanted.contains(&(index + 1))) {
                checkpoint.rank = block.rank;
            }
        }
    }

    /// Drops what ranks lowest, up to `most`, until `bytes` more fit. False if they cannot. No block loses its page.
    pub fn make_room(&mut self, bytes: usize, most: Rank) -> bool {
        while self.held + bytes as u64 > self.limit {
            if bytes as u64 > self.limit || !self.evict(most) {
                return false;
            }
        }
        true
    }

    pub fn remove(&mut self, digest: &Digest) {
        let Some(block) = self.blocks.remove(digest) else { return };
        self.release(block.keys);
        self.release(block.checkpoint.map(|checkpoint| checkpoint.state));
        self.note_loss(*digest);
    }

    fn release(&mut self, bytes: Option<Vec<u8>>) {
        self.held -= bytes.map_or(0, |bytes| bytes.len() as u64);
    }

    fn evict(&mut self, most: Rank) -> bool {
        let candidates = self.blocks.iter().filter_map(|(&digest, block)| match block {
            // The host's copy of a block that has a page only saves time.
            Block { page: Some(_), keys: Some(_), .. } => Some((Rank::default(), digest)),
            Block { checkpoint: Some(checkpoint), .. } => Some((checkpoint.rank, digest)),
            Block { rank, page, .. } => page.is_none().then_some((*rank, digest)),
        });
        let Some((_, digest)) = candidates.min().filter(|&(rank, _)| rank <= most) else { return false };
        let block = self.blocks.get_mut(&digest).expect("the block was just found");
        if let Some(keys) = block.keys.take_if(|_| block.page.is_some()) {
            self.release(Some(keys));
        } else if let Some(checkpoint) = block.checkpoint.take() {
            self.release(Some(checkpoint.state));
            self.note_loss(digest);
        } else {
            self.remove(&digest);
        }
        true
    }
}
