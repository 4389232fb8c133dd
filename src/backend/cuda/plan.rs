//! A blueprint, planned for a card.

use std::rc::Rc;

use anyhow::{Context, Result, bail};

use super::compile_all::checked_form;
use super::device::CudaDevice;
use super::driver::Gpu;
use super::kernels::{Kernels, Needs};
use super::loaded::Loaded;
use super::memory_map::{MemoryMap, Scratch};
use super::requirements::{Requirements, each_launch};
use super::self_test::SelfTest;
use super::translate::Placed;
use super::variant::Mma;
use crate::backend::{
    Backend, Blueprint, Device, DevicePlan, ExpertShare, FaultInjector, Footprint, MAX_PREFILL_ROWS, MAX_ROWS,
};
use crate::support::setting::DEVICE;

struct CudaPlan {
    device: CudaDevice,
    blueprint: Blueprint,
    requirements: Requirements,
}

impl Device for CudaDevice {
    fn describe(&self) -> String {
        format!("{}, {} kernels", self.card.name, self.variant.name)
    }

    fn most_prefill_rows(&self) -> usize {
        if self.variant.has_gemm() { MAX_PREFILL_ROWS } else { MAX_ROWS }
    }

    fn short_prompt_tokens(&self) -> usize {
        self.variant.short_prompt_tokens()
    }

    /// Hopper's memory is so quick that expanding three bits takes nearly as long as reading six.
    fn gains_from_scanning(&self) -> bool {
        self.variant.mma != Mma::Warpgroup
    }

    fn plan(&self, blueprint: Blueprint) -> Result<Box<dyn DevicePlan>> {
        let requirements = Requirements::new(&blueprint, self.hardware())?;
        Ok(Box::new(CudaPlan { device: self.clone(), blueprint, requirements }))
    }
}

impl DevicePlan for CudaPlan {
    fn footprint(&self) -> Footprint {
        self.requirements.footprint
    }

    fn experts(&self) -> Option<ExpertShare> {
        self.requirements.experts
    }

    fn uses_int8(&self) -> bool {
        self.requirements.uses_int8
    }

    fn self_test(&self, command: &[String]) -> Result<Option<Rc<dyn Device>>> {
        let Self { device, blueprint, requirements } = self;
        if device.forced || blueprint.matrices.is_empty() {
            return Ok(None);
        }
        let self_test = SelfTest::new(device, blueprint, &requirements.needs)?;
        let Some(fault) = self_test.fault(command)? else { return Ok(None) };
        let failure = format!("the {} kernels failed their check on {}", device.variant.name, device.card.name);
        if device.is_portable() {
            bail!("{failure}: {fault}. {DEVICE} cpu needs no kernels; please report what `draftree doctor` prints");
        }
        // If the check ran in this process and touched an illegal address, this process can no longer use the card.
        let usable = Gpu::new(&device.connection, FaultInjector::default()).and_then(|gpu| gpu.synchronize());
        usable.with_context(|| format!("{failure}: {fault}. The next start will use the portable ones"))?;
        let retry = self_test.record().map(|path| format!(" Delete {} to check again.", path.display()));
        device.monitor.notice(&format!(
            "{failure}, so it gets the slower portable ones: {fault}. Please report what `draftree doctor` prints.{}",
            retry.unwrap_or_default()
        ));
        Ok(Some(Rc::new(device.fallback())))
    }

    fn rehearse(&self) -> Result<()> {
        let Self { device, blueprint, .. } = self;
        let (gpu, hardware) = (Gpu::new(&device.connection, FaultInjector::default())?, device.hardware());
        let map = &MemoryMap::new(blueprint, hardware, &mut Footprint::default())?;
        let (mut needs, mut launches) = (Needs::default(), Vec::new());
        each_launch(Placed { blueprint, map, hardware }, &mut Scratch::default(), |mut launch| {
            launch.module = checked_form(launch.module, device.variant, device.card.architecture());
            needs.add(launch.clone());
            launches.push(launch);
        });
        let kernels = Kernels::load(&needs, device, &gpu)?;
        // The driver checks a launch when it is captured, and this graph of null addresses is never replayed.
        gpu.capture(|| launches.iter().try_for_each(|launch| kernels.launch([launch]))).map(drop)
    }

    fn load(self: Box<Self>) -> Result<Box<dyn Backend>> {
        Ok(Box::new(Loaded::new(&self.device, self.blueprint, self.requirements)?))
    }
}
