//! The compiled kernels that one blueprint needs, ready to launch.

use std::collections::HashMap;
use std::rc::Rc;

use anyhow::{Context, Result, ensure};

use super::device::CudaDevice;
use super::driver::{Function, Gpu};
use super::launch::Launch;
use super::sources::ModuleKind;

/// The most dynamic shared memory that any launch of one kernel uses, and that any asks for.
#[derive(Clone, Copy, Default)]
struct SharedBytes {
    used: usize,
    asked: usize,
}

/// The kernels in use, by module.
#[derive(Default)]
pub struct Needs(HashMap<ModuleKind, HashMap<&'static str, SharedBytes>>);

impl Needs {
    pub fn add(&mut self, launch: Launch) {
        let SharedBytes { used, asked } = self.0.entry(launch.module).or_default().entry(launch.kernel).or_default();
        (*used, *asked) = (launch.used_shared_bytes.max(*used), launch.geometry.shared_bytes.max(*asked));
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
            let own = kernels.iter().map(|(&name, shared)| {
                let function = module.function(name, shared.asked);
                let function = function.with_context(|| format!("cannot prepare the kernel {name}"))?;
                // A roomy card refuses what the smallest card with these kernels would, so that any card shows the fault.
                let (bytes, limit) = (function.static_shared_bytes + shared.used, device.variant.shared_bytes);
                ensure!(
                    bytes <= limit,
                    "the kernel {name} takes {bytes} bytes of shared memory, where a card may have {limit}"
                );
                Ok((name, function))
            });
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
