//! Copies parts of a sequence to the host and back, for the prefix cache.

use std::cell::OnceCell;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::Result;
use rayon::prelude::*;

use super::driver::{Address, Gpu, PitchedRows, Staging};
use super::memory_map::MemoryMap;
use crate::backend::{PREFILL_GRID, Part, SequenceId};
use crate::support::Monitor;

const STAGING_BYTES: usize = 16 << 20;
/// One thread's copy.
const PIECE_BYTES: usize = 256 << 10;

/// Where a part lies, in pieces that fit the staging memory.
pub fn pieces(map: &MemoryMap, sequence: SequenceId, part: Part) -> Vec<PitchedRows> {
    let mut pieces = Vec::new();
    for group in map.cache_groups.iter().filter(|group| group.sequence == sequence) {
        let (slot_bytes, heads) = (2 * group.head.vector_bytes(), group.layers * group.first.kv_heads as usize);
        let (width, pitch) = (PREFILL_GRID * slot_bytes, group.first.slots as usize * slot_bytes);
        match part {
            Part::Block(index) if !group.has_window => {
                pieces.extend((0..heads).step_by(STAGING_BYTES / width).map(|head| PitchedRows {
                    address: group.first.data + (head * pitch + index * width) as u64,
                    width,
                    pitch,
                    count: (heads - head).min(STAGING_BYTES / width),
                }));
            }
            Part::State if group.has_window => pieces.extend(contiguous(group.first.data, heads * pitch)),
            _ => {}
        }
    }
    let states = map.state_groups.iter().filter(|group| group.sequence == sequence && matches!(part, Part::State));
    pieces.extend(states.flat_map(|group| contiguous(group.first.state, group.state_bytes)));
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
}

impl Saver {
    pub fn new(gpu: &Rc<Gpu>, monitor: &Arc<dyn Monitor>) -> Self {
        Self { gpu: Rc::clone(gpu), monitor: Arc::clone(monitor), staging: OnceCell::new() }
    }

    pub fn save(&mut self, pieces: &[PitchedRows], mut bytes: &mut [u8]) -> Result<()> {
        for &rows in pieces {
            let own = bytes.split_off_mut(..rows.bytes()).expect("there is room for every piece");
            let (gpu, staging) = self.ends(own.len())?;
            let Some(staging) = staging else {
                gpu.download_rows(rows, own)?;
                continue;
            };
            gpu.download_rows(rows, staging)?;
            copy_in_parallel(own, staging);
        }
        Ok(())
    }

    pub fn restore(&mut self, pieces: &[PitchedRows], mut bytes: &[u8]) -> Result<()> {
        for &rows in pieces {
            let own = bytes.split_off(..rows.bytes()).expect("every piece was saved");
            let (gpu, mut staging) = self.ends(own.len())?;
            staging.iter_mut().for_each(|staging| copy_in_parallel(staging, own));
            gpu.upload_rows(rows, staging.as_deref().unwrap_or(own))?;
        }
        Ok(())
    }

    fn ends(&mut self, bytes: usize) -> Result<(&Gpu, Option<&mut [u8]>)> {
        self.staging.get_or_init(|| {
            let notice =
                |error: &_| format!("going on without pinned memory for conversations, which is slower: {error:#}");
            self.gpu.staging(STAGING_BYTES).inspect_err(|error| self.monitor.notice(&notice(error))).ok()
        });
        let staging = self.staging.get_mut().and_then(Option::as_mut).map(Staging::bytes_mut).transpose()?;
        Ok((&self.gpu, staging.map(|staging| &mut staging[..bytes])))
    }
}

pub fn copy_in_parallel(to: &mut [u8], from: &[u8]) {
    to.par_chunks_mut(PIECE_BYTES).zip(from.par_chunks(PIECE_BYTES)).for_each(|(to, from)| to.copy_from_slice(from));
}
