//! Memory that is counted, can be refused, and becomes resident only when it is written.

use std::io::ErrorKind;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use anyhow::{Context, Result};
use bytemuck::Pod;
use memmap2::MmapMut;

use crate::backend::{Blueprint, Charge, Checks, Footprint, Meter, Op};

/// The line of a [`Footprint`] that an allocation is charged to.
#[derive(Clone, Copy)]
pub enum Account {
    Weights,
    Caches,
    State,
    Work,
}

/// Hands out all of a back end's arrays. An estimate runs the same code, and gets empty ones.
pub struct Allocator {
    pub footprint: Footprint,
    pub meter: Meter,
    /// Absent in an estimate.
    checks: Option<Checks>,
    /// For the bytes that are held elsewhere, as long as the allocator lives.
    charges: Vec<Charge>,
}

impl Allocator {
    pub fn estimating() -> Self {
        Self { footprint: Footprint::default(), meter: Meter::default(), checks: None, charges: Vec::new() }
    }

    pub fn allocating(checks: Checks) -> Self {
        Self { checks: Some(checks), ..Self::estimating() }
    }

    /// Counts bytes that are held elsewhere.
    pub fn charge(&mut self, account: Account, bytes: usize) {
        self.enter(account, bytes);
        self.charges.push(self.meter.charge(bytes));
    }

    fn enter(&mut self, account: Account, bytes: usize) {
        *match account {
            Account::Weights => &mut self.footprint.weights,
            Account::Caches => &mut self.footprint.caches,
            Account::State => &mut self.footprint.state,
            Account::Work => &mut self.footprint.work,
        } += bytes as u64;
    }

    /// An array that must be written before it is read.
    pub fn fresh<T: Pod>(&mut self, account: Account, shape: &[usize]) -> Result<Array<T>> {
        let mut array = self.zeroed(account, shape)?;
        if let Some(map) = array.map.as_mut().filter(|_| self.checks.as_ref().is_some_and(|checks| checks.poison)) {
            map.fill(0xff);
        }
        Ok(array)
    }

    pub fn zeroed<T: Pod>(&mut self, account: Account, shape: &[usize]) -> Result<Array<T>> {
        // No address space is larger, and the bound keeps the footprint's sums from overflowing.
        const LIMIT: u64 = 1 << 48;
        let bytes = (shape.iter().try_fold(size_of::<T>(), |bytes, &length| bytes.checked_mul(length)))
            .filter(|&bytes| bytes as u64 <= LIMIT)
            .with_context(|| format!("out of memory: an array of shape {shape:?} is too large for any machine"))?;
        self.enter(account, bytes);
        let map = self.checks.as_ref().filter(|_| bytes > 0).map(|checks| match checks.allocation.trips() {
            true => Err(ErrorKind::OutOfMemory.into()),
            false => MmapMut::map_anon(bytes),
        });
        let map =
            map.transpose().with_context(|| format!("out of memory: cannot allocate {bytes} bytes for the CPU"))?;
        Ok(Array { _charge: self.meter.charge(map.as_deref().map_or(0, <[u8]>::len)), map, item: PhantomData })
    }
}

/// A slice on pages of its own.
pub struct Array<T> {
    map: Option<MmapMut>,
    _charge: Charge,
    item: PhantomData<T>,
}

impl<T> Array<T> {
    /// For an array that is filled from the front and then streamed. It is only a hint, so a refusal does not matter.
    pub fn prefer_huge_pages(&self) {
        #[cfg(target_os = "linux")]
        if let Some(map) = &self.map {
            let _ = map.advise(memmap2::Advice::HugePage);
        }
    }
}

impl<T: Pod> Deref for Array<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        self.map.as_deref().map_or(&[], bytemuck::cast_slice)
    }
}

impl<T: Pod> DerefMut for Array<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        self.map.as_deref_mut().map_or(&mut [], bytemuck::cast_slice_mut)
    }
}

/// The most that any operation needs, given the most rows of its program.
pub fn largest(blueprint: &Blueprint, need: impl Fn(&Op, usize) -> usize) -> usize {
    let needs = blueprint.programs.iter().flat_map(|program| program.ops.iter().map(|op| need(op, program.rows)));
    needs.max().unwrap_or(0)
}
