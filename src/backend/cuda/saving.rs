//! Copies parts of a sequence to the host and back, for the prefix cache and for swapping.

use std::cell::OnceCell;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::Result;
use rayon::prelude::*;

use super::arguments::Cache;
use super::driver::{Address, Gpu, PitchedRows, Staging};
use super::memory_map::MemoryMap;
use crate::backend::{PAGE_TOKENS, Part, SequenceId};
use crate::support::Monitor;

const STAGING_BYTES: usize = 16 << 20;
/// One thread's copy.
const PIECE_BYTES: usize = 256 << 10;

/// Where the state or a run of pages lies, in pieces that fit the staging memory. A row has one head's keys
/// or values, of every page.
pub fn pieces(map: &MemoryMap, sequence: SequenceId, part: Part, pages: usize) -> Vec<PitchedRows> {
    let mut pieces = Vec::new();
    for group in map.cache_groups.iter().filter(|group| group.sequence == sequence) {
        let (cells, heads) = (group.first.cells as usize, group.layers * group.first.kv_heads as usize);
        let ([key_bytes, value_bytes], pitch) = (group.head.vector_bytes(), cells * group.head.cell_bytes());
        match part {
            Part::Page(index) if group.first.slot_stride == 0 => {
                for (side_start, vector_bytes) in [(0, key_bytes), (cells * key_bytes, value_bytes)] {
                    let first = side_start + index * PAGE_TOKENS * vector_bytes;
                    let width = pages * PAGE_TOKENS * vector_bytes;
                    pieces.extend((0..heads).step_by(STAGING_BYTES / width).map(|head| PitchedRows {
                        address: group.first.data + (first + head * pitch) as u64,
                        width,
                        pitch,
                        count: (heads - head).min(STAGING_BYTES / width),
                    }));
                }
            }
            Part::State(slot) => {
                let Cache { data, slot_stride, .. } = group.first;
                pieces.extend(contiguous(data + slot as u64 * slot_stride, slot_stride as usize));
            }
            _ => {}
        }
    }
    if let Part::State(slot) = part {
        let states = map.state_groups.iter().filter(|group| group.sequence == sequence);
        pieces.extend(states.flat_map(|group| contiguous(group.state_of(slot), group.state_bytes)));
    }
    pieces
}

fn contiguous(address: Address, bytes: usize) -> impl Iterator<Item = PitchedRows> {
    (0..bytes).step_by(STAGING_BYTES).map(move |at| {
        let width = STAGING_BYTES.min(bytes - at);
        PitchedRows { address: address + at as u64, width, pitch: width, count: 1 }
    })
}

/// The driver moves ordinary memory with one thread. Through pinned memory, with many, it goes several times as fast.
pub struct Saver {
    gpu: Rc<Gpu>,
    monitor: Arc<dyn Monitor>,
    /// Asked for at first use.
    staging: OnceCell<Option<Staging>>,
    /// Takes its place if that fails.
    unpinned: Vec<u8>,
}

impl Saver {
    pub fn new(gpu: &Rc<Gpu>, monitor: &Arc<dyn Monitor>) -> Self {
        Self { gpu: Rc::clone(gpu), monitor: Arc::clone(monitor), staging: OnceCell::new(), unpinned: Vec::new() }
    }

    pub fn save(&mut self, pieces: &[PitchedRows], copies: &mut [&mut [u8]]) -> Result<()> {
        let mut rests = Vec::from_iter(copies.iter_mut().map(|copy| &mut **copy));
        for &rows in pieces {
            let (gpu, staging) = self.ends(rows.bytes())?;
            gpu.download_rows(rows, staging)?;
            let (shares, mut moves) = (staging.chunks(rows.width / rests.len()), Vec::new());
            for (page, share) in (0..rests.len()).cycle().zip(shares) {
                moves.push((rests[page].split_off_mut(..share.len()).expect("there is room for every piece"), share));
            }
            copy_in_parallel(moves);
        }
        Ok(())
    }

    pub fn restore(&mut self, pieces: &[PitchedRows], copies: &[&[u8]]) -> Result<()> {
        let mut rests = copies.to_vec();
        for &rows in pieces {
            let (gpu, staging) = self.ends(rows.bytes())?;
            let (shares, mut moves) = (staging.chunks_mut(rows.width / rests.len()), Vec::new());
            for (page, share) in (0..rests.len()).cycle().zip(shares) {
                let saved = rests[page].split_off(..share.len()).expect("every piece was saved");
                moves.push((share, saved));
            }
            copy_in_parallel(moves);
            gpu.upload_rows(rows, staging)?;
        }
        Ok(())
    }

    fn ends(&mut self, bytes: usize) -> Result<(&Gpu, &mut [u8])> {
        self.staging.get_or_init(|| {
            let notice =
                |error: &_| format!("going on without pinned memory for conversations, which is slower: {error:#}");
            self.gpu.staging(STAGING_BYTES).inspect_err(|error| self.monitor.notice(&notice(error))).ok()
        });
        let staging = match self.staging.get_mut().and_then(Option::as_mut) {
            Some(staging) => staging.bytes_mut()?,
            None => {
                self.unpinned.resize(STAGING_BYTES, 0);
                &mut self.unpinned
            }
        };
        Ok((&self.gpu, &mut staging[..bytes]))
    }
}

/// Each pair is a destination and its source.
fn copy_in_parallel(moves: Vec<(&mut [u8], &[u8])>) {
    let pieces = moves.into_iter().flat_map(|(to, from)| to.chunks_mut(PIECE_BYTES).zip(from.chunks(PIECE_BYTES)));
    Vec::from_iter(pieces).into_par_iter().for_each(|(to, from)| to.copy_from_slice(from));
}
