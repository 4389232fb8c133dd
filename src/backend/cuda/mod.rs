//! The CUDA back end: our own kernels (`kernels/`), compiled for the card at run time and replayed as graphs.

mod arguments;
mod attention;
mod compile_all;
mod compiler;
mod driver;
mod kernels;
mod link;
mod loaded;
mod memory_map;
mod pass;
mod plan;
mod profile;
mod requirements;
mod self_test;
mod sources;
mod tiling;
mod translate;
mod upload;
mod variant;

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use anyhow::Result;

pub use self::compile_all::compile_everything;
use self::compiler::{Compiler, Target};
use self::driver::Connection;
pub use self::driver::{Card, cards, driver_path, remedy};
pub use self::link::Link;
use self::memory_map::Hardware;
use self::plan::CudaPlan;
use self::requirements::Requirements;
pub use self::self_test::answer as answer_self_test;
use self::variant::{VARIANTS, Variant};
use super::{Blueprint, Checks, Defect, Device, DevicePlan};
use crate::support::{Monitor, refuse, system};

/// Left free for what the driver allocates by itself: modules, graphs, and its rounding of our allocations.
const DRIVER_RESERVE: u64 = 192 << 20;
/// Under WSL2 no allocation fails on a full card: Windows moves it to system memory, and each token takes many times longer.
/// The desktop's share of the card also comes and goes.
const WSL_RESERVE: u64 = 1 << 30;

/// Bounds the relative error of one matmul: about three times what rounding operands and weights to f16 gives on average.
pub const ROUNDING: f64 = 1.5e-3;

#[derive(Clone)]
pub struct CudaDevice {
    card: Card,
    variant: &'static Variant,
    /// Whether the variant was asked for by name, and so may never give way to another.
    forced: bool,
    connection: Arc<Connection>,
    /// For this variant. It is looked for only when it is needed, which a dry run never does.
    compiler: Arc<OnceLock<Compiler>>,
    checks: Checks,
    monitor: Arc<dyn Monitor>,
}

impl Card {
    /// The names of the sets of kernels that this card can run, its own first.
    pub fn variants(&self) -> Vec<&'static str> {
        let own = Variant::for_architecture(self.architecture());
        let others = VARIANTS.iter().rev().filter(|&variant| variant != own && variant.runs_on(self.architecture()));
        std::iter::once(own).chain(others).map(|variant| variant.name).collect()
    }
}

impl CudaDevice {
    /// `variant` forces a set of kernels by name.
    pub fn open(card: &Card, variant: Option<&str>, checks: Checks, monitor: Arc<dyn Monitor>) -> Result<Self> {
        let names = card.variants();
        let name = variant.unwrap_or(names[0]);
        let Some(chosen) = VARIANTS.iter().find(|variant| variant.name == name && names.contains(&name)) else {
            refuse!("{} cannot run the kernels {name:?}; it can run {}", card.name, names.join(", "));
        };
        if variant.is_none() && chosen == &VARIANTS[0] {
            monitor.notice(&format!(
                "there are no tensor-core kernels for {}, so it gets the slower portable ones",
                card.name
            ));
        }
        let (connection, compiler) = (Arc::new(Connection::open(card)?), Arc::default());
        Ok(Self {
            card: card.clone(),
            variant: chosen,
            forced: variant.is_some(),
            connection,
            compiler,
            checks,
            monitor,
        })
    }

    /// The bytes that blueprints may take.
    pub fn free_bytes(&self) -> Result<u64> {
        Ok(self.connection.free_bytes()?.saturating_sub(if system::is_wsl() { WSL_RESERVE } else { DRIVER_RESERVE }))
    }

    /// The version and path of the NVRTC that compiles for this card.
    pub fn compiler(&self) -> Result<((u32, u32), PathBuf)> {
        let compiler = self.find_compiler()?;
        Ok((compiler.version(), compiler.path().to_owned()))
    }

    fn find_compiler(&self) -> Result<&Compiler> {
        if let Some(compiler) = self.compiler.get() {
            return Ok(compiler);
        }
        let found = Compiler::find(self.target(), Some(self.card.driver_version), &*self.monitor)?;
        Ok(self.compiler.get_or_init(|| found))
    }

    fn target(&self) -> Target {
        sources::target(self.variant, self.card.architecture())
    }

    fn is_portable(&self) -> bool {
        self.variant == &VARIANTS[0]
    }

    fn defect(&self) -> Option<Defect> {
        self.checks.defect.filter(|_| !self.is_portable())
    }

    fn hardware(&self) -> Hardware {
        Hardware { variant: self.variant, multiprocessors: self.card.multiprocessors, l2_bytes: self.card.l2_bytes }
    }
}

impl Device for CudaDevice {
    fn describe(&self) -> String {
        format!("{}, {} kernels", self.card.name, self.variant.name)
    }

    fn plan(&self, blueprint: Blueprint) -> Result<Box<dyn DevicePlan>> {
        let requirements = Requirements::new(&blueprint, self.hardware())?;
        Ok(Box::new(CudaPlan { device: self.clone(), blueprint, requirements }))
    }
}
