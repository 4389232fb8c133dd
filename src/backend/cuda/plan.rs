//! A blueprint, priced for a card.

use std::rc::Rc;

use anyhow::{Context, Result, bail};

use super::CudaDevice;
use super::driver::Gpu;
use super::loaded::Loaded;
use super::requirements::Requirements;
use super::self_test::SelfTest;
use super::variant::VARIANTS;
use crate::backend::{Backend, Blueprint, Device, DevicePlan, FaultInjector, Footprint};

pub struct CudaPlan {
    pub device: CudaDevice,
    pub blueprint: Blueprint,
    pub requirements: Requirements,
}

impl DevicePlan for CudaPlan {
    fn footprint(&self) -> Footprint {
        self.requirements.footprint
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
            bail!("{failure}: {fault}. --device cpu needs no kernels; please report what `draftree doctor` prints");
        }
        // An illegal address in a check that ran in this process has ended its use of the card.
        let usable = Gpu::new(&device.connection, FaultInjector::default()).and_then(|gpu| gpu.synchronize());
        usable.with_context(|| format!("{failure}: {fault}. The next start will use the portable ones"))?;
        let retry = self_test.record().map(|path| format!(" Delete {} to check again.", path.display()));
        device.monitor.notice(&format!(
            "{failure}, so it gets the slower portable ones: {fault}. Please report what `draftree doctor` prints.{}",
            retry.unwrap_or_default()
        ));
        Ok(Some(Rc::new(CudaDevice { variant: &VARIANTS[0], compiler: Default::default(), ..device.clone() })))
    }

    fn load(self: Box<Self>) -> Result<Box<dyn Backend>> {
        Ok(Box::new(Loaded::new(&self.device, self.blueprint, self.requirements)?))
    }
}
