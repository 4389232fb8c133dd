//! The compiled kernels that one blueprint needs, ready to launch.

use std::collections::HashMap;
use std::rc::Rc;

use anyhow::{Context, Result};

use super::arguments::Launch;
use super::compiler::Compiler;
use super::driver::{Card, Function, Gpu, Module};
use super::sources::{ModuleKind, target};
use super::variant::Variant;
use crate::support::Monitor;

/// For each module, its kernels in use, and the most dynamic shared memory that each is launched with.
#[derive(Default)]
pub struct Needs(HashMap<ModuleKind, HashMap<&'static str, usize>>);

impl Needs {
    pub fn add(&mut self, launch: Launch) {
        let shared_bytes = self.0.entry(launch.module).or_default().entry(launch.kernel).or_default();
        *shared_bytes = launch.geometry.shared_bytes.max(*shared_bytes);
    }
}

pub struct Kernels {
    gpu: Rc<Gpu>,
    early_launch: bool,
    modules: HashMap<ModuleKind, (Module, HashMap<&'static str, Function>)>,
}

impl Kernels {
    pub fn load(needs: &Needs, card: &Card, variant: &Variant, gpu: &Rc<Gpu>, monitor: &dyn Monitor) -> Result<Self> {
        let target = target(variant, card.architecture());
        let compiler = Compiler::find(target, Some(card.driver_version), monitor)?;
        let sources: Vec<_> = needs.0.keys().map(|kind| kind.source(variant)).collect();
        let mut modules = HashMap::new();
        for ((kind, kernels), image) in needs.0.iter().zip(compiler.build_cached(&sources, target, monitor)?) {
            let module = gpu.load_module(&image).with_context(|| format!("cannot load the kernels of {kind:?}"))?;
            let functions =
                kernels.iter().map(|(&name, &shared_bytes)| Ok((name, module.function(name, shared_bytes)?)));
            let functions = functions.collect::<Result<_>>()?;
            modules.insert(kind.clone(), (module, functions));
        }
        Ok(Self { gpu: Rc::clone(gpu), early_launch: variant.early_launch, modules })
    }

    /// The first starts only when all earlier work has ended, so the others may read that work's results at once.
    pub fn launch(&self, launches: &[Launch]) -> Result<()> {
        for (index, launch) in launches.iter().enumerate() {
            let (function, early) = (self.modules[&launch.module].1[launch.kernel], self.early_launch && index > 0);
            let launched = self.gpu.launch(function, &launch.geometry, &launch.arguments, early);
            launched.with_context(|| format!("cannot launch the kernel {}", launch.kernel))?;
        }
        Ok(())
    }
}
