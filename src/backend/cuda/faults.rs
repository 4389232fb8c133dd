//! The faults that hidden flags inject. They are built into routines at load, so a sound run never asks about them.

use anyhow::Result;

use super::device::CudaDevice;
use super::kernels::{Kernels, Needs};
use super::launch::Launch;
use super::routine::Routine;
use super::sources::ModuleKind;
use crate::backend::{Defect, FaultInjector};

pub struct Faults {
    defect: Option<Defect>,
    crash: FaultInjector,
}

impl Faults {
    /// Adds the kernel that the device's faults need, if it has any.
    pub fn new(device: &CudaDevice, needs: &mut Needs) -> Self {
        let (defect, crash) = (device.defect(), device.checks.pass.clone());
        if defect.is_some() || crash.is_set() {
            needs.add(stray_write());
        }
        Self { defect, crash }
    }

    /// Breaks the matmuls among the launches, as the defect says.
    pub fn spoil(&self, launches: Vec<Launch>) -> Vec<Launch> {
        let spoil = |launch: Launch| match (self.defect, &launch.module) {
            (Some(Defect::Results), ModuleKind::Matmul { rows: 16, .. }) => None,
            (Some(Defect::Address), ModuleKind::Matmul { .. }) => Some(stray_write()),
            _ => Some(launch),
        };
        launches.into_iter().filter_map(spoil).collect()
    }

    pub fn wrap(&self, routine: Box<dyn Routine>) -> Box<dyn Routine> {
        if self.crash.is_set() { Box::new(Crashing { routine, crash: self.crash.clone() }) } else { routine }
    }
}

/// Writes to an illegal address before the pass that the injector picks.
struct Crashing {
    routine: Box<dyn Routine>,
    crash: FaultInjector,
}

impl Routine for Crashing {
    fn start(&self, kernels: &Kernels) -> Result<()> {
        if self.crash.trips() {
            kernels.launch(&[stray_write()])?;
        }
        self.routine.start(kernels)
    }
}

/// A kernel that writes its time stamp to an address that no card has.
fn stray_write() -> Launch {
    Launch::end_of_pass(8)
}
