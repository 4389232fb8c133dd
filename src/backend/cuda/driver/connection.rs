//! A card's context.

use std::ptr::null_mut;

use anyhow::{Context, Result};
use cudarc::driver::sys;

use super::card::Card;
use super::status::call;

/// A hold on a card's primary context. It may cross threads, unlike the `Gpu` made from it.
pub struct Connection {
    pub ordinal: usize,
    pub(super) device: sys::CUdevice,
    pub(super) context: usize,
}

impl Connection {
    pub fn open(card: &Card) -> Result<Self> {
        Self::retain(card.ordinal, card.handle).with_context(|| format!("cannot open {}", card.name))
    }

    pub(super) fn retain(ordinal: usize, device: sys::CUdevice) -> Result<Self> {
        let mut context = null_mut();
        call!(cuDevicePrimaryCtxRetain(&mut context, device))?;
        Ok(Self { ordinal, device, context: context as usize })
    }

    /// Directs this thread's calls to this card.
    pub(super) fn bind(&self) -> Result<()> {
        call!(cuCtxSetCurrent(self.context as sys::CUcontext))
    }

    pub fn free_bytes(&self) -> Result<u64> {
        let (mut free, mut total) = (0, 0);
        self.bind()?;
        call!(cuMemGetInfo_v2(&mut free, &mut total))?;
        Ok(free as u64)
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let _ = call!(cuDevicePrimaryCtxRelease_v2(self.device));
    }
}
