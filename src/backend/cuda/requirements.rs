//! What a blueprint needs of a card, worked out before anything is allocated.

use std::rc::Rc;

use anyhow::Result;

use super::driver::{Address, Gpu, Memory};
use super::experts::{landing_bytes, repacks};
use super::extent::Extent;
use super::inputs::{EMBEDDING_TYPES, embed_launch};
use super::kernels::Needs;
use super::launch::Launch;
use super::memory_map::{Allocator, Hardware, MemoryMap, Purpose, Scratch, Use, aligned};
use super::translate::Placed;
use super::upload::batches;
use crate::backend::{Blueprint, Checks, ExpertShare, Footprint, MatrixId, SequenceId};

impl Allocator for Footprint {
    fn allocate(&mut self, purpose: Purpose, bytes: usize) -> Result<Address> {
        *match purpose {
            Purpose::Weights => &mut self.weights,
            Purpose::Caches => &mut self.caches,
            Purpose::State => &mut self.state,
            Purpose::Work => &mut self.work,
        } += aligned(bytes) as u64;
        Ok(0)
    }
}

pub struct Requirements {
    pub footprint: Footprint,
    /// Sized, but not yet placed.
    pub scratch: Scratch,
    pub needs: Needs,
    pub experts: Option<ExpertShare>,
    pub uses_int8: bool,
}

impl Requirements {
    pub fn new(blueprint: &Blueprint, hardware: Hardware) -> Result<Self> {
        let (mut footprint, mut scratch, mut needs) = (Footprint::default(), Scratch::default(), Needs::default());
        let placed = Placed { blueprint, map: &MemoryMap::new(blueprint, hardware, &mut footprint)?, hardware };
        each_launch(placed, &mut scratch, |launch| needs.add(launch));
        scratch.place(&mut footprint)?;
        footprint.streamed = placed.map.ring.streamed_bytes() as u64;
        let uses_int8 = blueprint.programs.iter().any(|program| placed.uses_int8(program));
        Ok(Self { footprint, scratch, needs, experts: placed.map.experts.share(), uses_int8 })
    }
}

/// Visits a launch of each kind that loading and running a blueprint can make, and sizes the scratch memory for them.
pub fn each_launch(placed: Placed<'_>, scratch: &mut Scratch, mut visit: impl FnMut(Launch)) {
    visit(embed_launch([0; 2], EMBEDDING_TYPES[0], 1, 1.0));
    for program in &placed.blueprint.programs {
        let forest = Extent::largest(placed.blueprint, program, placed.hardware.variant);
        let extents = Extent::all_lone(program, placed.hardware.variant).into_iter();
        let extents = extents.chain((forest.members > 1).then_some(forest));
        extents.flat_map(|extent| placed.translate(program, extent, scratch)).for_each(&mut visit);
        let steered = placed.selector(program, scratch).map(|selector| selector.steered(Default::default(), 1));
        steered.into_iter().flatten().for_each(&mut visit);
    }
    for (caches, states) in (0..placed.blueprint.sequences.len()).map(|sequence| placed.commit(SequenceId(sequence))) {
        caches.into_iter().chain(states).for_each(&mut visit);
    }
    for batch in (0..placed.map.matrices.len()).flat_map(|index| batches(placed, MatrixId(index), 0)) {
        scratch.take(Use::Product, batch.bytes());
        visit(batch.launch);
    }
    for layer in &placed.map.experts.layers {
        scratch.take(Use::Product, landing_bytes(layer));
        let layouts = layer.shared.iter().map(|(layout, _)| layout).chain([&layer.routed]);
        layouts.flat_map(|layout| repacks(layout, 1, 0, 0, 0)).for_each(&mut visit);
    }
}

/// Real memory. The weights share one allocation, as the driver would round each of their hundreds up to 2 MiB.
pub struct Heap {
    gpu: Rc<Gpu>,
    /// What fresh memory is filled with.
    pub filler: u8,
    next_weights: Address,
    held: Vec<Memory>,
}

impl Heap {
    pub fn new(gpu: &Rc<Gpu>, footprint: Footprint, checks: &Checks) -> Result<Self> {
        let filler = if checks.poison { 0xff } else { 0 };
        let mut heap = Self { gpu: Rc::clone(gpu), filler, next_weights: 0, held: Vec::new() };
        if footprint.weights > 0 {
            heap.next_weights = heap.fresh(footprint.weights as usize)?;
        }
        Ok(heap)
    }

    fn fresh(&mut self, bytes: usize) -> Result<Address> {
        let memory = self.gpu.allocate(bytes)?;
        let address = memory.address;
        self.held.push(memory);
        self.gpu.fill(address, bytes, self.filler)?;
        Ok(address)
    }
}

impl Allocator for Heap {
    fn allocate(&mut self, purpose: Purpose, bytes: usize) -> Result<Address> {
        if purpose != Purpose::Weights {
            return self.fresh(aligned(bytes));
        }
        self.next_weights += aligned(bytes) as u64;
        Ok(self.next_weights - aligned(bytes) as u64)
    }
}
