//! The cards that the driver offers.

use std::ffi::CStr;

use anyhow::{Context, Result, bail, ensure};
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};

use super::absence::Absence;
use super::library;
use super::status::call;
use crate::backend::cuda::card_model::CardModel;

const OLDEST_DRIVER: u32 = 12_000;
const OLDEST_ARCHITECTURE: u32 = 70;

/// A GPU, as the driver describes it.
#[derive(Clone, Debug)]
pub struct Card {
    pub ordinal: usize,
    pub name: String,
    pub capability: (u32, u32),
    pub memory_bytes: u64,
    /// The CUDA version that the driver supports: 13000 for 13.0.
    pub driver_version: u32,
    pub(in crate::backend::cuda) multiprocessors: usize,
    pub(in crate::backend::cuda) l2_bytes: usize,
    /// The most shared memory that a block may take.
    pub(in crate::backend::cuda) shared_bytes: usize,
    /// Whether its memory is the host's.
    pub(in crate::backend::cuda) is_integrated: bool,
    /// The card of the table that it stands in for, whose limits have replaced its own.
    pub(in crate::backend::cuda) model: Option<CardModel>,
    pub(super) handle: sys::CUdevice,
}

impl Card {
    /// The compute capability without its dot.
    pub fn architecture(&self) -> u32 {
        self.capability.0 * 10 + self.capability.1
    }

    /// This card, made to choose its kernels, tile and plan as the card of the table with that name would.
    pub fn standing_in_for(self, name: Option<&str>) -> Result<Self> {
        let Some(model) = name.map(CardModel::named).transpose()? else { return Ok(self) };
        Ok(Self {
            name: format!("{} standing in for the {}", self.name, model.title),
            memory_bytes: self.memory_bytes.min(model.memory_bytes),
            multiprocessors: model.multiprocessors,
            l2_bytes: model.l2_bytes,
            shared_bytes: self.shared_bytes.min(model.shared_bytes),
            is_integrated: model.is_integrated,
            model: Some(model),
            ..self
        })
    }

    /// Whether the driver offers peer copies to another card.
    pub fn can_reach(&self, peer: &Self) -> Result<bool> {
        can_reach(self.handle, peer.handle)
    }

    fn describe(ordinal: i32, driver_version: u32) -> Result<Self> {
        let (mut handle, mut name, mut memory_bytes) = (0, [0u8; 256], 0);
        call!(cuDeviceGet(&mut handle, ordinal))?;
        call!(cuDeviceGetName(name.as_mut_ptr().cast(), 255, handle))?;
        call!(cuDeviceTotalMem_v2(&mut memory_bytes, handle))?;
        let attribute = |which| {
            let mut value = 0;
            call!(cuDeviceGetAttribute(&mut value, which, handle)).map(|()| value as u32)
        };
        Ok(Self {
            ordinal: ordinal as usize,
            name: CStr::from_bytes_until_nul(&name)?.to_string_lossy().into_owned(),
            capability: (
                attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
                attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
            ),
            memory_bytes: memory_bytes as u64,
            driver_version,
            multiprocessors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
            l2_bytes: attribute(Attribute::CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)? as usize,
            shared_bytes: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)? as usize,
            is_integrated: attribute(Attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED)? != 0,
            model: None,
            handle,
        })
    }
}

/// The cards that we can use: at least one, or an error that says why there is none.
pub fn cards() -> Result<Vec<Card>> {
    ensure!(library::load(), Absence::Library);
    let (mut version, mut count) = (0, 0);
    call!(cuInit(0)).context(Absence::Start)?;
    call!(cuDriverGetVersion(&mut version))?;
    let version = version as u32;
    ensure!(version >= OLDEST_DRIVER, Absence::OldDriver(version));
    call!(cuDeviceGetCount(&mut count))?;
    let all = (0..count).map(|ordinal| Card::describe(ordinal, version)).collect::<Result<Vec<_>>>()?;
    let (usable, too_old): (Vec<_>, Vec<_>) =
        all.into_iter().partition(|card| card.architecture() >= OLDEST_ARCHITECTURE);
    match (usable.is_empty(), too_old.first()) {
        (false, _) => Ok(usable),
        (true, Some(card)) => bail!(Absence::OldCard(card.name.clone())),
        (true, None) => bail!(Absence::NoCard),
    }
}

pub(super) fn can_reach(device: sys::CUdevice, peer: sys::CUdevice) -> Result<bool> {
    let mut possible = 0;
    call!(cuDeviceCanAccessPeer(&mut possible, device, peer)).map(|()| possible != 0)
}
