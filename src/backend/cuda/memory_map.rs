//! Where a blueprint's weights, buffers, caches and states lie on the card.
//!
//! One function decides every size. The memory plan calls it with an allocator that only counts.

use std::collections::HashMap;
use std::rc::Rc;

use anyhow::Result;

use super::arguments::{Cache, DeltaLayer, Span, Weights};
use super::bands::Bands;
use super::driver::Address;
use super::experts::PlacedExperts;
use super::head_layout::HeadLayout;
use super::pass::pass_bytes;
use super::streaming::Ring;
use super::tiling::{Shape, Tiling, stored_type};
use super::upload::largest_batch;
use super::variant::Variant;
use crate::backend::{Blueprint, CONV_TAPS, DELTA_HEAD, DeltaState, MatrixId, PAGE_TOKENS, SequenceId};
use crate::format::{CODEBOOKS, TensorType};

/// What the memory map and the launches depend on.
#[derive(Clone, Copy)]
pub struct Hardware {
    pub variant: &'static Variant,
    pub multiprocessors: usize,
    pub l2_bytes: usize,
    /// The most that a block may take on this card, which can be far more than the variant counts on.
    pub shared_bytes: usize,
}

/// The line of the [`Footprint`](crate::backend::Footprint) that an allocation counts under.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Weights,
    Caches,
    State,
    Work,
}

/// The bytes that an allocation takes.
pub fn aligned(bytes: usize) -> usize {
    bytes.max(1).next_multiple_of(256)
}

pub trait Allocator {
    fn allocate(&mut self, purpose: Purpose, bytes: usize) -> Result<Address>;
}

pub struct PlacedMatrix {
    pub tiling: Rc<Tiling>,
    pub weights: Weights,
    pub bands: Rc<Bands>,
    /// The table of those bands.
    pub strips: Address,
}

/// The caches of one sequence that have one shape. They follow each other, so that one launch commits them all.
pub struct CacheGroup {
    pub sequence: SequenceId,
    pub head: HeadLayout,
    pub first: Cache,
    pub layers: usize,
}

/// The delta-net layers of one sequence that have one shape.
pub struct StateGroup {
    pub sequence: SequenceId,
    pub first: DeltaLayer,
    pub layers: usize,
    /// The bytes of one slot's states.
    pub state_bytes: usize,
}

impl StateGroup {
    pub fn state_of(&self, slot: usize) -> Address {
        self.first.state + (slot * self.state_bytes) as u64
    }
}

#[derive(Default)]
pub struct MemoryMap {
    pub pass: Address,
    pub pass_bytes: usize,
    pub matrices: Vec<PlacedMatrix>,
    pub ring: Ring,
    /// Where a streamed matrix lands before it is repacked into the ring. Null if no matrix streams.
    pub ring_landing: Address,
    pub experts: PlacedExperts,
    /// The types that the matmul must decode, and those among them of the interleaved matrices.
    pub stored_types: Vec<TensorType>,
    pub interleaved_types: Vec<TensorType>,
    /// Null unless one of those types needs them.
    pub codebooks: Address,
    pub vectors: Vec<Address>,
    pub buffers: Vec<Address>,
    pub caches: Vec<Cache>,
    pub cache_groups: Vec<CacheGroup>,
    pub states: Vec<DeltaLayer>,
    pub state_groups: Vec<StateGroup>,
}

impl MemoryMap {
    pub fn new(blueprint: &Blueprint, hardware: Hardware, allocator: &mut dyn Allocator) -> Result<Self> {
        let pass_bytes = pass_bytes(blueprint);
        let mut map = Self { pass: allocator.allocate(Purpose::Work, pass_bytes)?, pass_bytes, ..Self::default() };
        map.place_matrices(blueprint, hardware, allocator)?;
        map.experts = PlacedExperts::new(blueprint, allocator)?;
        if map.stored_types.iter().chain(&map.experts.stored_types).any(|kind| !kind.codebook().is_empty()) {
            map.codebooks = allocator.allocate(Purpose::Weights, size_of_val(&CODEBOOKS))?;
        }
        for vector in &blueprint.vectors {
            map.vectors.push(allocator.allocate(Purpose::Weights, 4 * vector.len().next_multiple_of(4))?);
        }
        for buffer in &blueprint.buffers {
            map.buffers.push(allocator.allocate(Purpose::Work, 4 * buffer.rows * buffer.width)?);
        }
        map.place_caches(blueprint, allocator)?;
        map.place_states(blueprint, allocator)?;
        Ok(map)
    }

    fn place_matrices(
        &mut self,
        blueprint: &Blueprint,
        hardware: Hardware,
        allocator: &mut dyn Allocator,
    ) -> Result<()> {
        // Layers of one shape share their table of spans, which then stays in L2.
        let mut known: HashMap<Shape, (Rc<Tiling>, Address, Rc<Bands>, Address)> = HashMap::new();
        let interleaved = blueprint.interleaved();
        self.interleaved_types = interleaved.iter().map(|&id| stored_type(blueprint[id].parts[0].kind)).collect();
        for (id, matrix) in (0..).map(MatrixId).zip(&blueprint.matrices) {
            let shape = Shape::of(matrix, interleaved.contains(&id));
            if !known.contains_key(&shape) {
                let tiling = Tiling::new(&shape, hardware.variant, hardware.multiprocessors);
                let table_bytes = tiling.shares.len() * tiling.spans_per_block() * size_of::<Span>();
                let spans = allocator.allocate(Purpose::Weights, table_bytes)?;
                let bands = Bands::new(&tiling, matrix.inputs());
                let strips =
                    allocator.allocate(Purpose::Weights, Bands::bytes(bands.plain.len() + bands.paired.len()))?;
                known.insert(shape.clone(), (Rc::new(tiling), spans, Rc::new(bands), strips));
            }
            let (tiling, spans, bands, strips) = known[&shape].clone();
            let weights = Weights {
                records: 0,
                row_scales: allocator.allocate(Purpose::Weights, 4 * tiling.scale_count)?,
                spans,
                spans_per_block: tiling.spans_per_block() as u32,
                blocks: tiling.shares.len() as u32,
            };
            self.stored_types.extend(matrix.parts.iter().map(|part| stored_type(part.kind)));
            self.matrices.push(PlacedMatrix { tiling, weights, bands, strips });
        }
        for types in [&mut self.stored_types, &mut self.interleaved_types] {
            types.sort_unstable();
            types.dedup();
        }
        self.place_records(blueprint, allocator)
    }

    /// Gives each matrix's records a place of their own, or else one in the ring.
    fn place_records(&mut self, blueprint: &Blueprint, allocator: &mut dyn Allocator) -> Result<()> {
        let (streamable, room) = (blueprint.streaming.matrices, blueprint.streaming.resident_bytes);
        let sizes = Vec::from_iter(self.matrices.iter().map(|matrix| aligned(matrix.tiling.record_bytes)));
        let landing = aligned(blueprint.matrices[..streamable].iter().map(largest_batch).max().unwrap_or(0));
        self.ring = Ring::new(&sizes[..streamable], usize::try_from(room).unwrap_or(usize::MAX), landing);
        let mut ring = 0;
        if !self.ring.turns.is_empty() {
            ring = allocator.allocate(Purpose::Weights, self.ring.bytes)?;
            self.ring_landing = allocator.allocate(Purpose::Work, landing)?;
        }
        for (index, (matrix, bytes)) in self.matrices.iter_mut().zip(sizes).enumerate() {
            matrix.weights.records = match self.ring.turn_of(MatrixId(index)) {
                Some(turn) => ring + self.ring.turns[turn].bytes.start as u64,
                None => allocator.allocate(Purpose::Weights, bytes)?,
            };
        }
        Ok(())
    }

    fn place_caches(&mut self, blueprint: &Blueprint, allocator: &mut dyn Allocator) -> Result<()> {
        for alike in blueprint.caches.chunk_by(|a, b| a == b) {
            let (cache, sequence) = (alike[0], blueprint[alike[0].sequence]);
            let head = HeadLayout::new(cache.head_size, sequence.kv_type);
            // All texts share a cache of pages, and each slot has rings of its own.
            let (ring, slots) = (cache.ring(&sequence), blueprint.capacity.slots);
            let cells = PAGE_TOKENS * ring.unwrap_or(blueprint.pages(cache.sequence));
            let bytes = cache.kv_heads * cells * head.cell_bytes();
            let data = allocator.allocate(Purpose::Caches, ring.map_or(1, |_| slots) * alike.len() * bytes)?;
            let slot_stride = ring.map_or(0, |_| (alike.len() * bytes) as u64);
            let first = Cache { data, slot_stride, kv_heads: cache.kv_heads as u32, cells: cells as u32 };
            self.caches.extend((0..alike.len()).map(|layer| Cache { data: data + (layer * bytes) as u64, ..first }));
            self.cache_groups.push(CacheGroup { sequence: cache.sequence, head, first, layers: alike.len() });
        }
        Ok(())
    }

    fn place_states(&mut self, blueprint: &Blueprint, allocator: &mut dyn Allocator) -> Result<()> {
        for alike in blueprint.states.chunk_by(|a, b| a == b) {
            let (state, layers) = (alike[0], alike.len());
            let log_nodes = blueprint[state.sequence].forest_nodes;
            let state_bytes = 4 * (state.value_heads * DELTA_HEAD * DELTA_HEAD + (CONV_TAPS - 1) * state.channels());
            let log_bytes = 4 * log_nodes * log_pitch(state);
            let first = DeltaLayer {
                state: allocator.allocate(Purpose::State, blueprint.capacity.slots * layers * state_bytes)?,
                slot_stride: (layers * state_bytes / 4) as u64,
                log: allocator.allocate(Purpose::State, layers * log_bytes)?,
                key_heads: state.key_heads as u32,
                value_heads: state.value_heads as u32,
                log_nodes: log_nodes as u32,
                log_pitch: log_pitch(state) as u32,
            };
            self.states.extend((0..layers).map(|layer| DeltaLayer {
                state: first.state + (layer * state_bytes) as u64,
                log: first.log + (layer * log_bytes) as u64,
                ..first
            }));
            self.state_groups.push(StateGroup {
                sequence: state.sequence,
                first,
                layers,
                state_bytes: layers * state_bytes,
            });
        }
        Ok(())
    }
}

/// Floats in one node's entry of the log, as `kernels/common/delta.cuh` lays it out.
fn log_pitch(state: DeltaState) -> usize {
    (state.channels() + (state.key_heads + state.value_heads) * DELTA_HEAD + 2 * state.value_heads).next_multiple_of(32)
}

/// Memory that all programs share, since they run one at a time. Programs are first translated to learn the sizes,
/// and again once those have been allocated.
#[derive(Clone, Default, PartialEq)]
pub struct Scratch {
    regions: [(Address, usize); Use::Choices as usize + 1],
}

#[derive(Clone, Copy)]
pub enum Use {
    Operand,
    Squares,
    /// Also holds weights on their way in.
    Product,
    /// Attention's queries, and a matmul's operand as slabs of int8.
    Queries,
    /// A tree's partial attention results, which grow with the context until every segment is in use.
    Segments,
    /// Those of consecutive rows; the delta rule's outputs; and the hidden values of experts and of a SwiGLU.
    Mixed,
    /// What the delta rule prepares for its scan or its walk, and a matrix as slabs of int8.
    Prepared,
    /// The sums that the blocks of a matmul hand on, and their flags, none of which is left at one.
    Relay,
    Flags,
    /// What a router leaves for its experts.
    Routes,
    Stretches,
    /// Penalties and masks, and the logits that the penalties replace.
    Steering,
    Choices,
}

impl Scratch {
    pub fn take(&mut self, used_as: Use, bytes: usize) -> Address {
        let (address, size) = &mut self.regions[used_as as usize];
        *size = bytes.max(*size);
        *address
    }

    pub fn region(&self, used_as: Use) -> (Address, usize) {
        self.regions[used_as as usize]
    }

    pub fn place(&mut self, allocator: &mut dyn Allocator) -> Result<()> {
        for (index, (address, bytes)) in self.regions.iter_mut().enumerate().filter(|(_, region)| region.1 > 0) {
            let purpose = if index == Use::Segments as usize { Purpose::Caches } else { Purpose::Work };
            *address = allocator.allocate(purpose, *bytes)?;
        }
        Ok(())
    }
}
