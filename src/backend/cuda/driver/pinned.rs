//! Much page-locked memory, which only the card reads and writes.

use std::ops::Range;
use std::ptr::null_mut;
use std::rc::Rc;

use anyhow::Result;
use cudarc::driver::sys;

use super::gpu::{Address, Gpu, Release};
use super::status::{acquire, call, call_on};

/// The host never looks at it, so it need be neither initialised nor waited for. Whoever copies from it on another stream
/// than its own must let that stream finish before it is dropped.
pub struct Pinned {
    bytes: *mut u8,
    length: usize,
    _release: Release,
}

impl Pinned {
    fn at(&self, range: &Range<usize>) -> *mut u8 {
        assert!(range.start <= range.end && range.end <= self.length);
        self.bytes.wrapping_add(range.start)
    }
}

impl Gpu {
    pub fn pin(self: &Rc<Self>, length: usize) -> Result<Pinned> {
        let mut bytes = null_mut();
        acquire!(self, cuMemHostAlloc(&mut bytes, length, sys::CU_MEMHOSTALLOC_PORTABLE))?;
        Ok(Pinned { bytes: bytes.cast(), length, _release: self.on_drop(move || call!(cuMemFreeHost(bytes))) })
    }

    pub fn upload_pinned(&self, address: Address, pinned: &Pinned, range: Range<usize>) -> Result<()> {
        call_on!(self, cuMemcpyHtoDAsync_v2(address, pinned.at(&range).cast(), range.len(), self.stream))
    }

    pub fn download_pinned(&self, address: Address, pinned: &Pinned, range: Range<usize>) -> Result<()> {
        call_on!(self, cuMemcpyDtoHAsync_v2(pinned.at(&range).cast(), address, range.len(), self.stream))
    }
}
