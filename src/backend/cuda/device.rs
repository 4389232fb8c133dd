//! A card, with the set of kernels chosen for it and their compiler.

use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use anyhow::Result;

use super::compiler::{Compiler, Target};
use super::driver::{Card, Connection};
use super::memory_map::Hardware;
use super::sources::ModuleKind;
use super::variant::{VARIANTS, Variant};
use crate::backend::{Checks, Defect};
use crate::support::{Monitor, refuse, system};

/// Left free for what the driver allocates by itself: modules, graphs, and its rounding of our allocations.
const DRIVER_RESERVE: u64 = 192 << 20;
/// Under WSL2 no allocation fails on a full card: Windows moves it to system memory, and each token takes many times longer.
/// The desktop's share of the card also comes and goes.
const WSL_RESERVE: u64 = 1 << 30;
/// An integrated card shares its memory with this process and the rest of the system.
const HOST_RESERVE: u64 = 2 << 30;
/// About what a context takes on a GeForce, for a card that only stands in for one.
const CONTEXT_BYTES: u64 = 384 << 20;

/// Bounds the relative error of one matmul: about three times what rounding operands and weights to f16 gives on average.
pub const ROUNDING: f64 = 1.5e-3;

#[derive(Clone)]
pub struct CudaDevice {
    pub(super) card: Card,
    pub(super) variant: &'static Variant,
    /// Whether the variant was asked for by name, and so may never give way to another.
    pub(super) forced: bool,
    pub(super) connection: Arc<Connection>,
    /// For this variant. It is looked for only when it is needed, which a dry run never does.
    compiler: Arc<OnceLock<(Compiler, Target)>>,
    pub(super) checks: Checks,
    pub(super) monitor: Arc<dyn Monitor>,
}

impl Card {
    /// The names of the sets of kernels that this card can run, its own first.
    pub fn variants(&self) -> Vec<&'static str> {
        let own = self.own_variant();
        let others =
            VARIANTS.iter().rev().filter(|&variant| variant != own && variant.runs_on(self.shown_architecture()));
        let runnable = std::iter::once(own).chain(others).filter(|variant| variant.runs_on(self.architecture()));
        runnable.map(|variant| variant.name).collect()
    }

    fn own_variant(&self) -> &'static Variant {
        Variant::for_architecture(self.shown_architecture())
    }

    fn shown_architecture(&self) -> u32 {
        self.model.map_or(self.architecture(), |model| model.architecture)
    }
}

impl CudaDevice {
    /// `variant` forces a set of kernels by name.
    pub fn open(card: &Card, variant: Option<&str>, checks: Checks, monitor: Arc<dyn Monitor>) -> Result<Self> {
        let names = card.variants();
        let name = variant.unwrap_or(card.own_variant().name);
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
        // An integrated card's driver counts the page cache as used, although the system gives that up when asked.
        let pretended = self.checks.host_memory.as_ref().map(|bytes| bytes.load(Relaxed));
        if let Some(available) = pretended.or_else(system::free_bytes).filter(|_| self.card.is_integrated) {
            return Ok(available.saturating_sub(HOST_RESERVE));
        }
        let most = self.card.model.map_or(u64::MAX, |model| model.memory_bytes - CONTEXT_BYTES);
        let reserve = if system::is_wsl() { WSL_RESERVE } else { DRIVER_RESERVE };
        Ok(self.connection.free_bytes()?.min(most).saturating_sub(reserve))
    }

    /// The version and path of the NVRTC that compiles for this card.
    pub fn compiler(&self) -> Result<((u32, u32), PathBuf)> {
        let compiler = self.find_compiler()?;
        Ok((compiler.version(), compiler.path().to_owned()))
    }

    pub(super) fn find_compiler(&self) -> Result<&Compiler> {
        Ok(&self.compiler_and_target()?.0)
    }

    pub(super) fn target(&self) -> Result<Target> {
        Ok(self.compiler_and_target()?.1)
    }

    /// A cubin whenever some NVRTC knows the card, because a driver reads no PTX that is newer than itself.
    fn compiler_and_target(&self) -> Result<&(Compiler, Target)> {
        if let Some(found) = self.compiler.get() {
            return Ok(found);
        }
        let (variant, architecture) = (self.variant, self.card.architecture());
        let find =
            |target| anyhow::Ok((Compiler::find(target, Some(self.card.driver_version), &*self.monitor)?, target));
        let found = find(variant.cubin_for(architecture)).or_else(|error| {
            self.monitor.check()?;
            variant.ptx_for(architecture).map_or(Err(error), find)
        })?;
        Ok(self.compiler.get_or_init(|| found))
    }

    /// A module's name for messages, and its text.
    pub(super) fn source(&self, kind: &ModuleKind) -> (String, String) {
        match (kind, self.defect()) {
            (ModuleKind::Rows, Some(Defect::Source)) => ("rows.cu".to_owned(), "#error broken, as asked\n".to_owned()),
            _ => kind.source(self.variant),
        }
    }

    pub(super) fn is_portable(&self) -> bool {
        self.variant == &VARIANTS[0]
    }

    /// The same card with the portable kernels.
    pub(super) fn fallback(&self) -> Self {
        Self { variant: &VARIANTS[0], compiler: Arc::default(), ..self.clone() }
    }

    /// The same card and kernels with other switches for checks.
    pub(super) fn with_checks(&self, checks: Checks) -> Self {
        Self { checks, ..self.clone() }
    }

    pub(super) fn defect(&self) -> Option<Defect> {
        self.checks.defect.filter(|_| !self.is_portable())
    }

    pub(super) fn hardware(&self) -> Hardware {
        let Card { multiprocessors, l2_bytes, shared_bytes, .. } = self.card;
        Hardware { variant: self.variant, multiprocessors, l2_bytes, shared_bytes }
    }
}
