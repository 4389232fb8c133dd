//! The compiled kernels that one blueprint needs, ready to launch.

use std::collections::HashMap;
use std::rc::Rc;

use anyhow::{Context, Result};

use super::device::CudaDevice;
use super::driver::{Function, Gpu};
use super::launch::Launch;
use super::sources::ModuleKind;

/// For each module, its kernels in use, and the most dynamic shared memory that each is launched with.
#[derive(Default)]
pub struct Needs(HashMap<ModuleKind, HashMap<&'static str, usize>>);

impl Needs {
    pub fn add(&mut self, launch: Launch) {
        let shared_bytes = self.0.entry(launch.module).or_default().entry(launch.kernel).or_default();
        *shared_bytes = launch.geometry.shared_bytes.max(*shared_bytes);
    }

    /// Each module's name and text.
    pub fn sources(&self, device: &CudaDevice) -> Vec<(String, String)> {
        self.0.keys().map(|kind| device.source(kind)).collect()
    }
}

pub struct Kernels {
    pub gpu: Rc<Gpu>,
    early_launch: bool,
    functions: HashMap<ModuleKind, HashMap<&'static str, Function>>,
}

impl Kernels {
    pub fn load(needs: &Needs, device: &CudaDevice, gpu: &Rc<Gpu>) -> Result<Self> {
        let images =
            device.find_compiler()?.build_cached(&needs.sources(device), device.target()?, &*device.monitor)?;
        let mut functions = HashMap::new();
        for ((kind, kernels), image) in needs.0.iter().zip(images) {
            // SAFETY: the image is the compiler's whole output, fresh or from a cache that has verified its checksum.
            let module = unsafe { gpu.load_module(&image) };
            let module = module.with_context(|| format!("cannot load the kernels of {kind:?}"))?;
            let own = kernels.iter().map(|(&name, &shared_bytes)| Ok((name, module.function(name, shared_bytes)?)));
            functions.insert(kind.clone(), own.collect::<Result<_>>()?);
        }
        Ok(Self { gpu: Rc::clone(gpu), early_launch: device.variant.early_launch, functions })
    }

    /// The first starts only when all earlier work has ended, so the others may read that work's results at once.
    pub fn launch<'a>(&self, launches: impl IntoIterator<Item = &'a Launch>) -> Result<()> {
        self.launch_on(&self.gpu, launches)
    }

    /// The same, on another stream of the card.
    pub fn launch_on<'a>(&self, gpu: &Gpu, launches: impl IntoIterator<Item = &'a Launch>) -> Result<()> {
        for (index, launch) in launches.into_iter().enumerate() {
            let (function, early) = (&self.functions[&launch.module][launch.kernel], self.early_launch && index > 0);
            let launched = gpu.launch(function, &launch.geometry, &launch.arguments, early);
            launched.with_context(|| format!("cannot launch the kernel {}", launch.kernel))?;
        }
        Ok(())
    }
}
