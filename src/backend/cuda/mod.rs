//! The CUDA back end.

mod compiler;

use std::sync::Arc;

use anyhow::{Result, bail};

use super::{Backend, Blueprint, Checks, Device, Footprint};
use crate::support::Monitor;

/// A GPU, as the driver describes it.
#[derive(Clone, Debug)]
pub struct Card {
    pub ordinal: usize,
    pub name: String,
    pub capability: (u32, u32),
    pub memory_bytes: u64,
}

/// The cards that we can use: at least one, or an error that says why there is none.
pub fn cards() -> Result<Vec<Card>> {
    bail!("no NVIDIA driver was found")
}

pub struct CudaDevice;

impl CudaDevice {
    /// `variant` forces a set of kernels by name.
    pub fn open(_card: &Card, _variant: Option<&str>, _checks: Checks, _monitor: Arc<dyn Monitor>) -> Result<Self> {
        Ok(Self)
    }

    /// The name of the set of kernels in use.
    pub fn variant(&self) -> &'static str {
        "portable"
    }
}

impl Device for CudaDevice {
    fn footprint(&self, _blueprint: &Blueprint) -> Result<Footprint> {
        bail!("no NVIDIA driver was found")
    }

    fn free_bytes(&self) -> Result<Option<u64>> {
        bail!("no NVIDIA driver was found")
    }

    fn load(&self, _blueprint: Blueprint) -> Result<Box<dyn Backend>> {
        bail!("no NVIDIA driver was found")
    }
}
