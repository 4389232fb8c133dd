//! The CPU back end.
//!
//! Kernels are written once, over the 16-lane vectors of [`simd`], and compiled for each instruction set. Threads share
//! out a result's values, never the terms of one sum, so the bits do not depend on how many there are.

mod attention;
mod context;
mod delta;
mod experts;
mod machine;
mod math;
mod matmul;
mod memory;
mod pool;
mod select;
mod simd;
mod store;
mod table;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use anyhow::Result;

use self::machine::Machine;
use self::memory::Allocator;
use self::pool::Pool;
use self::simd::Variant;
use self::store::Store;
use super::{Backend, Blueprint, Checks, Device, DevicePlan, Footprint};
use crate::support::{Monitor, refuse, workers};

/// Bounds the relative error of one matmul: about three times what rounding operands to 8 bits gives on average.
pub const ROUNDING: f64 = 1.5e-2;

#[derive(Clone)]
pub struct CpuDevice {
    threads: usize,
    variant: Variant,
    /// Whether matrices are multiplied the plain way.
    reference: bool,
    checks: Checks,
    monitor: Arc<dyn Monitor>,
}

impl CpuDevice {
    /// Uses the fastest kernels that this CPU can run.
    pub fn new(threads: usize, checks: Checks, monitor: Arc<dyn Monitor>) -> Self {
        Self { threads: threads.max(1), variant: Variant::available()[0], reference: false, checks, monitor }
    }

    /// The oracle for all other kernels: portable code, with exactly decoded weights and f32 operands.
    pub fn reference(monitor: Arc<dyn Monitor>) -> Self {
        let threads = workers::count();
        Self { threads, variant: Variant::Portable, reference: true, checks: Checks::POISONED, monitor }
    }

    /// The names of the sets of kernels that this CPU can run, fastest first.
    pub fn variants() -> Vec<&'static str> {
        Variant::available().into_iter().map(Variant::name).collect()
    }

    /// Forces one of [`variants`](Self::variants).
    pub fn with_variant(self, name: &str) -> Result<Self> {
        match Variant::available().into_iter().find(|variant| variant.name() == name) {
            Some(variant) => Ok(Self { variant, ..self }),
            None => refuse!("this CPU has no kernels named {name:?}; it can run {}", Self::variants().join(", ")),
        }
    }

    /// The name of the set of kernels in use.
    pub fn variant(&self) -> &'static str {
        if self.reference { "reference" } else { self.variant.name() }
    }
}

impl Device for CpuDevice {
    fn describe(&self) -> String {
        format!("{} threads, {} kernels", self.threads, self.variant())
    }

    fn plan(&self, blueprint: Blueprint) -> Result<Box<dyn DevicePlan>> {
        let mut allocator = Allocator::estimating();
        Store::new(&blueprint, self.threads, self.reference, &mut allocator)?;
        Ok(Box::new(CpuPlan { device: self.clone(), blueprint, footprint: allocator.footprint }))
    }
}

struct CpuPlan {
    device: CpuDevice,
    blueprint: Blueprint,
    footprint: Footprint,
}

impl DevicePlan for CpuPlan {
    fn footprint(&self) -> Footprint {
        self.footprint
    }

    fn load(self: Box<Self>) -> Result<Box<dyn Backend>> {
        let Self { device: CpuDevice { threads, variant, reference, checks, monitor }, blueprint, .. } = *self;
        let mut allocator = Allocator::allocating(checks);
        let mut store = Store::new(&blueprint, threads, reference, &mut allocator)?;
        let pool = Pool::new(threads, monitor.clone())?;
        store.weights.fill(&blueprint.matrices, "loading weights", &pool, &*monitor)?;
        store.experts.fill(&pool, &*monitor)?;
        Ok(Box::new(Machine { blueprint, store, pool, variant, allocator }))
    }
}
