//! Carries rows from one back end to another.
//!
//! Between two GPUs the host never waits. Their streams shake hands, whether the rows go directly or through the host:
//!
//! ```text
//! receiver   earlier work ─► free ─┐              ┌─► (copy out of pinned memory) ─► later work
//! sender     earlier work ─────────┴─► copy ─► sent ─► later work
//! ```
//!
//! `free` keeps the copy off rows that the receiver still reads, in its buffer or in the pinned one. The copy runs on the
//! sender's stream, so the sender cannot overwrite its rows too early either.

use std::any::Any;
use std::rc::Rc;

use anyhow::{Result, ensure};

use super::driver::{Address, Event, Gpu, Staging};
use super::loaded::Loaded;
use crate::backend::{Backend, BufferId};

/// The way from one back end to one other.
pub struct Link(Way);

enum Way {
    /// A read and a write. Between CPUs, or when nothing better could be had.
    Plain,
    /// Between a GPU and the CPU.
    Pinned(Staging),
    Gpus(Bridge),
}

struct Bridge {
    sender: Rc<Gpu>,
    receiver: Rc<Gpu>,
    free: Event,
    sent: Event,
    /// Absent if the sender writes to the receiver's memory.
    staging: Option<Staging>,
}

fn on_gpu(backend: &dyn Backend) -> Option<&Loaded> {
    (backend as &dyn Any).downcast_ref()
}

impl Link {
    /// Takes the best way that works for up to `bytes` at a time, and says so if that is not the best there is.
    pub fn open(sender: &dyn Backend, receiver: &dyn Backend, bytes: usize) -> Self {
        let (way, loaded) = match (on_gpu(sender), on_gpu(receiver)) {
            (None, None) => return Self(Way::Plain),
            (Some(sender), Some(receiver)) => (Bridge::open(sender, receiver, bytes).map(Way::Gpus), sender),
            (Some(loaded), None) | (None, Some(loaded)) => (loaded.gpu.staging(bytes).map(Way::Pinned), loaded),
        };
        Self(way.unwrap_or_else(|error| {
            loaded
                .monitor
                .notice(&format!("going on without pinned memory between devices, which is slower: {error:#}"));
            Way::Plain
        }))
    }

    pub fn describe(&self) -> &'static str {
        match &self.0 {
            Way::Plain => "ordinary memory",
            Way::Gpus(Bridge { staging: None, .. }) => "peer copies",
            Way::Gpus(_) | Way::Pinned(_) => "pinned memory",
        }
    }

    /// Overwrites the first rows of a buffer with those of one of the same width, in order with both ends' other work.
    pub fn carry(
        &mut self,
        (sender, from): (&mut dyn Backend, BufferId),
        (receiver, to): (&mut dyn Backend, BufferId),
        rows: usize,
    ) -> Result<()> {
        let source = on_gpu(sender).map(|loaded| (loaded, loaded.rows(from, rows)));
        let target = on_gpu(receiver).map(|loaded| (loaded, loaded.rows(to, rows)));
        match (&mut self.0, source, target) {
            (Way::Gpus(bridge), Some((_, (from, bytes))), Some((_, (to, room)))) => {
                assert_eq!(bytes, room);
                bridge.copy(to, from, bytes)
            }
            (Way::Pinned(staging), Some((loaded, (from, bytes))), None) => {
                loaded.gpu.download_staged(from, staging, bytes)?;
                receiver.write(to, bytemuck::cast_slice(&staging.bytes_mut()?[..bytes]))
            }
            (Way::Pinned(staging), None, Some((loaded, (to, bytes)))) => {
                staging.bytes_mut()?[..bytes].copy_from_slice(bytemuck::cast_slice(&sender.read(from, rows)?));
                loaded.gpu.upload_staged(to, staging, bytes)
            }
            _ => receiver.write(to, &sender.read(from, rows)?),
        }
    }
}

impl Bridge {
    fn open(sender: &Loaded, receiver: &Loaded, bytes: usize) -> Result<Self> {
        let (free, sent) = (receiver.gpu.event()?, sender.gpu.event()?);
        let direct = Self { sender: sender.gpu.clone(), receiver: receiver.gpu.clone(), free, sent, staging: None };
        if !sender.checks.no_peer_copies {
            let Err(cause) = sender.gpu.reach(&receiver.gpu).and_then(|()| direct.probe(sender, receiver)) else {
                return Ok(direct);
            };
            let [from, to] = [sender, receiver].map(|end| end.gpu.connection.ordinal);
            sender.monitor.notice(&format!(
                "going on without peer copies from cuda:{from} to cuda:{to}, through pinned memory: {cause:#}"
            ));
        }
        Ok(Self { staging: Some(receiver.gpu.staging(bytes)?), ..direct })
    }

    /// Some boards lose peer writes although every call succeeds. A pass's description is free to try them on, as each
    /// pass begins by writing its own.
    fn probe(&self, sender: &Loaded, receiver: &Loaded) -> Result<()> {
        let bytes = sender.map.pass_bytes.min(receiver.map.pass_bytes);
        let pattern: Vec<u8> = (0..bytes).map(|at| (at % 251) as u8).collect();
        let (from, to, mut arrived) = (sender.map.pass, receiver.map.pass, vec![0; bytes]);
        self.receiver.fill(to, bytes, 0)?;
        self.sender.upload(from, &pattern)?;
        self.copy(to, from, bytes)?;
        self.receiver.download(to, &mut arrived)?;
        for end in [sender, receiver] {
            end.gpu.fill(end.map.pass, bytes, end.heap.filler)?;
        }
        ensure!(arrived == pattern, "a trial copy did not arrive intact");
        Ok(())
    }

    fn copy(&self, to: Address, from: Address, bytes: usize) -> Result<()> {
        let Self { sender, receiver, free, sent, staging } = self;
        receiver.record(free)?;
        sender.wait_for(free)?;
        match staging {
            // SAFETY: a bridge never reads its staging memory on the host.
            Some(staging) => unsafe { sender.download_for_peer(from, staging, bytes) }?,
            None => sender.copy_to_peer(receiver, to, from, bytes)?,
        }
        sender.record(sent)?;
        receiver.wait_for(sent)?;
        staging.as_ref().map_or(Ok(()), |staging| receiver.upload_staged(to, staging, bytes))
    }
}
