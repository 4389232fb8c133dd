//! A stream on a card, its memory, and copies to and from it.

use std::ptr::null_mut;
use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use cudarc::driver::sys;

use super::card;
use super::connection::Connection;
use super::status::{Status, acquire, call, call_on, has_status};
use crate::backend::{Charge, FaultInjector, Meter};

pub type Address = u64;

/// One stream on one card, and the count of the memory allocated through it.
pub struct Gpu {
    pub connection: Connection,
    pub(super) stream: sys::CUstream,
    pub meter: Meter,
    pub(super) allocation: FaultInjector,
}

/// Releases a handle when dropped, on its own card and after the work that may use it.
pub(super) struct Release {
    pub gpu: Rc<Gpu>,
    action: Box<dyn Fn() -> Result<()>>,
}

impl Drop for Release {
    fn drop(&mut self) {
        // After a device error these fail too, and the context's release frees everything.
        let _ = self.gpu.synchronize();
        let _ = (self.action)();
    }
}

pub struct Memory {
    pub address: Address,
    _release: Release,
    _charge: Charge,
}

/// A moment in the work of the stream that made it. Any stream may wait for it, on any card.
pub struct Event {
    pub(super) handle: sys::CUevent,
    release: Release,
}

/// Page-locked host memory, which every card reads and writes at full speed while the host goes on.
pub struct Staging {
    bytes: *mut u8,
    length: usize,
    /// Reached when the last copy into or out of it has ended.
    copied: Event,
    _release: Release,
}

impl Staging {
    /// Waits until the cards have done with it.
    pub fn bytes_mut(&mut self) -> Result<&mut [u8]> {
        call_on!(self.copied.release.gpu, cuEventSynchronize(self.copied.handle))?;
        // SAFETY: the allocation has this length, was initialised, lives as long as `self`, and is no longer in use.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.bytes, self.length) })
    }
}

impl Gpu {
    pub fn new(connection: &Connection, allocation: FaultInjector) -> Result<Rc<Self>> {
        let connection = Connection::retain(connection.ordinal, connection.device)?;
        connection.bind()?;
        let mut stream = null_mut();
        call!(cuStreamCreate(&mut stream, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32))?;
        Ok(Rc::new(Self { connection, stream, meter: Meter::default(), allocation }))
    }

    /// Another stream on the same card.
    pub fn second_stream(&self) -> Result<Rc<Self>> {
        Self::new(&self.connection, self.allocation.clone())
    }

    pub(super) fn on_drop(self: &Rc<Self>, action: impl Fn() -> Result<()> + 'static) -> Release {
        Release { gpu: Rc::clone(self), action: Box::new(action) }
    }

    pub fn allocate(self: &Rc<Self>, bytes: usize) -> Result<Memory> {
        let (mut address, ordinal) = (0, self.connection.ordinal);
        acquire!(self, cuMemAlloc_v2(&mut address, bytes))
            .with_context(|| format!("cannot get {bytes} bytes on cuda:{ordinal}"))?;
        let _release = self.on_drop(move || call!(cuMemFree_v2(address)));
        Ok(Memory { address, _release, _charge: self.meter.charge(bytes) })
    }

    pub fn event(self: &Rc<Self>) -> Result<Event> {
        self.event_with(sys::CUevent_flags::CU_EVENT_DISABLE_TIMING)
    }

    pub(super) fn event_with(self: &Rc<Self>, flags: sys::CUevent_flags) -> Result<Event> {
        let mut handle = null_mut();
        acquire!(self, cuEventCreate(&mut handle, flags as u32))?;
        Ok(Event { handle, release: self.on_drop(move || call!(cuEventDestroy_v2(handle))) })
    }

    /// It is never mapped into a card's addresses: under WSL2 those are wrong although every call succeeds.
    pub fn staging(self: &Rc<Self>, length: usize) -> Result<Staging> {
        let mut bytes = null_mut();
        acquire!(self, cuMemHostAlloc(&mut bytes, length, sys::CU_MEMHOSTALLOC_PORTABLE))?;
        let _release = self.on_drop(move || call!(cuMemFreeHost(bytes)));
        // SAFETY: the driver has just given us `length` writable bytes.
        unsafe { bytes.cast::<u8>().write_bytes(0, length) };
        Ok(Staging { bytes: bytes.cast(), length, copied: self.event()?, _release })
    }

    /// The event, which is this stream's own, is reached when the work asked for so far has ended.
    pub fn record(&self, event: &Event) -> Result<()> {
        call_on!(self, cuEventRecord(event.handle, self.stream))
    }

    /// Holds back later work until the event is reached. The host goes on.
    pub fn wait_for(&self, event: &Event) -> Result<()> {
        call_on!(self, cuStreamWaitEvent(self.stream, event.handle, 0))
    }

    pub fn fill(&self, address: Address, bytes: usize, value: u8) -> Result<()> {
        call_on!(self, cuMemsetD8Async(address, value, bytes, self.stream))
    }

    /// The driver copies ordinary memory aside before it returns, so `bytes` need not outlive the call.
    pub fn upload(&self, address: Address, bytes: &[u8]) -> Result<()> {
        call_on!(self, cuMemcpyHtoDAsync_v2(address, bytes.as_ptr().cast(), bytes.len(), self.stream))
    }

    pub fn upload_staged(&self, address: Address, staging: &Staging, length: usize) -> Result<()> {
        assert!(length <= staging.length);
        call_on!(self, cuMemcpyHtoDAsync_v2(address, staging.bytes.cast(), length, self.stream))?;
        self.record(&staging.copied)
    }

    pub fn download(&self, address: Address, bytes: &mut [u8]) -> Result<()> {
        call_on!(self, cuMemcpyDtoHAsync_v2(bytes.as_mut_ptr().cast(), address, bytes.len(), self.stream))?;
        self.synchronize()
    }

    pub fn download_staged(&self, address: Address, staging: &Staging, length: usize) -> Result<()> {
        // SAFETY: the event that `bytes_mut` waits for is recorded after the copy.
        unsafe { self.download_for_peer(address, staging, length) }?;
        self.record(&staging.copied)
    }

    /// Fills staging memory, which may be another stream's.
    ///
    /// # Safety
    /// [`Staging::bytes_mut`] does not wait for this copy. So it must not be called until the staging memory's own stream
    /// has waited for this one, and has then been asked for a copy of its own.
    pub unsafe fn download_for_peer(&self, address: Address, staging: &Staging, length: usize) -> Result<()> {
        assert!(length <= staging.length);
        call_on!(self, cuMemcpyDtoHAsync_v2(staging.bytes.cast(), address, length, self.stream))
    }

    pub fn copy(&self, to: Address, from: Address, bytes: usize) -> Result<()> {
        call_on!(self, cuMemcpyDtoDAsync_v2(to, from, bytes, self.stream))
    }

    /// Lets this card write to the memory of `peer`'s, which may be the same card.
    pub fn reach(&self, peer: &Self) -> Result<()> {
        let (own, other) = (&self.connection, &peer.connection);
        if own.device == other.device {
            return Ok(());
        }
        ensure!(card::can_reach(own.device, other.device)?, "the driver offers none between these cards");
        match acquire!(self, cuCtxEnablePeerAccess(other.context as sys::CUcontext, 0)) {
            Err(error) if has_status(&error, Status::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED) => Ok(()),
            outcome => outcome,
        }
    }

    pub fn copy_to_peer(&self, peer: &Self, to: Address, from: Address, bytes: usize) -> Result<()> {
        let [own, other] = [self, peer].map(|gpu| gpu.connection.context as sys::CUcontext);
        call_on!(self, cuMemcpyPeerAsync(to, other, from, own, bytes, self.stream))
    }

    pub fn synchronize(&self) -> Result<()> {
        call_on!(self, cuStreamSynchronize(self.stream))
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        let _ = call_on!(self, cuStreamDestroy_v2(self.stream));
    }
}
