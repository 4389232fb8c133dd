//! What the hidden flags switch on, so that a machine with no test tools can still show how failures end.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::support::system;

/// Switches for checks. None changes a token.
#[derive(Clone, Debug, Default)]
pub struct Checks {
    /// Fill fresh memory with NaN bits, so that a read of something unwritten shows.
    pub poison: bool,
    /// Time each GPU kernel, and give a notice with the table when the blueprint is dropped.
    pub profile: bool,
    /// Pass rows between GPUs through the host, as cards with no path between them must.
    pub no_peer_copies: bool,
    /// Refuse to pin host memory for experts and streamed weights.
    pub no_pinning: bool,
    /// Upload each pinned, streamed matrix so many more times, which stands in for a slower bus.
    pub upload_repeats: usize,
    /// Stands in for the host memory that is free, and is used up as weights are pinned.
    pub host_memory: Option<Arc<AtomicU64>>,
    /// The allocation that finds no memory.
    pub allocation: FaultInjector,
    /// Make the measurement of the budget's costs find no memory.
    pub fail_measurement: bool,
    /// The pass on a GPU that writes to an illegal address.
    pub pass: FaultInjector,
    /// What is wrong with every set of GPU kernels but the portable one.
    pub defect: Option<Defect>,
}

impl Checks {
    pub const POISONED: Self = Self {
        poison: true,
        profile: false,
        no_peer_copies: false,
        no_pinning: false,
        upload_repeats: 0,
        host_memory: None,
        fail_measurement: false,
        allocation: FaultInjector(None),
        pass: FaultInjector(None),
        defect: None,
    };

    /// Fails unless so many more bytes may be pinned. They can never be swapped out, so a quarter of the machine's memory,
    /// up to 8 GiB, is left for everything else.
    pub fn pin(&self, bytes: usize) -> Result<()> {
        ensure!(!self.no_pinning, "pinning was refused, as asked");
        let fits = match &self.host_memory {
            Some(left) => left.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(bytes as u64)).is_ok(),
            None => {
                let reserve = system::memory_bytes().map_or(0, |all| (all / 4).min(8 << 30));
                system::free_bytes().is_none_or(|free| free >= reserve + bytes as u64)
            }
        };
        ensure!(fits, "host memory is short");
        Ok(())
    }
}

/// The ways in which kernels can let a card down.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
pub enum Defect {
    /// They do not compile.
    Source,
    /// They give wrong numbers.
    Results,
    /// They write to an illegal address, after which the process cannot use the card.
    Address,
    /// Their check, in a process of its own, never ends.
    Stall,
}

/// Counts the events of one kind on all devices that share it, and picks the one that is to fail.
#[derive(Clone, Debug, Default)]
pub struct FaultInjector(Option<Arc<(usize, AtomicUsize)>>);

impl FaultInjector {
    /// Events are counted from one.
    pub fn at(event: Option<usize>) -> Self {
        Self(event.map(|event| Arc::new((event, AtomicUsize::new(0)))))
    }

    pub fn is_set(&self) -> bool {
        self.0.is_some()
    }

    /// Counts an event, and says whether it is the one.
    pub fn trips(&self) -> bool {
        self.0.as_deref().is_some_and(|(event, seen)| seen.fetch_add(1, Relaxed) + 1 == *event)
    }

    /// How many events there were, if the one was not among them.
    pub fn missed(&self) -> Option<usize> {
        let (event, seen) = self.0.as_deref()?;
        Some(seen.load(Relaxed)).filter(|seen| !(1..=*seen).contains(event))
    }
}
