//! Copies between rows that lie apart on a card, and the same rows side by side on the host.

use std::ptr::null_mut;

use anyhow::Result;
use cudarc::driver::sys::{self, CUDA_MEMCPY2D, CUmemorytype};

use super::gpu::{Address, Gpu};
use super::status::{call, call_on};

/// `count` rows of `width` bytes, each `pitch` bytes after the one before.
#[derive(Clone, Copy)]
pub struct PitchedRows {
    pub address: Address,
    pub width: usize,
    pub pitch: usize,
    pub count: usize,
}

impl PitchedRows {
    pub fn bytes(self) -> usize {
        self.width * self.count
    }

    /// Both ends are these rows, until the caller replaces one.
    fn copy(self, host_bytes: usize) -> CUDA_MEMCPY2D {
        assert_eq!(host_bytes, self.bytes());
        CUDA_MEMCPY2D {
            srcXInBytes: 0,
            srcY: 0,
            srcMemoryType: CUmemorytype::CU_MEMORYTYPE_DEVICE,
            srcHost: null_mut(),
            srcDevice: self.address,
            srcArray: null_mut(),
            srcPitch: self.pitch,
            dstXInBytes: 0,
            dstY: 0,
            dstMemoryType: CUmemorytype::CU_MEMORYTYPE_DEVICE,
            dstHost: null_mut(),
            dstDevice: self.address,
            dstArray: null_mut(),
            dstPitch: self.pitch,
            WidthInBytes: self.width,
            Height: self.count,
        }
    }
}

/// Both wait for the copy, so the host's bytes may be pinned or not.
impl Gpu {
    pub fn download_rows(&self, rows: PitchedRows, bytes: &mut [u8]) -> Result<()> {
        let mut copy = rows.copy(bytes.len());
        (copy.dstMemoryType, copy.dstPitch) = (CUmemorytype::CU_MEMORYTYPE_HOST, rows.width);
        copy.dstHost = bytes.as_mut_ptr().cast();
        call_on!(self, cuMemcpy2DAsync_v2(&copy, self.stream))?;
        self.synchronize()
    }

    pub fn upload_rows(&self, rows: PitchedRows, bytes: &[u8]) -> Result<()> {
        let mut copy = rows.copy(bytes.len());
        (copy.srcMemoryType, copy.srcPitch) = (CUmemorytype::CU_MEMORYTYPE_HOST, rows.width);
        copy.srcHost = bytes.as_ptr().cast();
        call_on!(self, cuMemcpy2DAsync_v2(&copy, self.stream))?;
        self.synchronize()
    }
}
