//! A blueprint on a card.

use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::Result;

use super::device::CudaDevice;
use super::driver::{Address, Gpu};
use super::faults::Faults;
use super::kernels::Kernels;
use super::launch::Launch;
use super::memory_map::{MemoryMap, Use};
use super::pass::{encode, encode_commit};
use super::profile::Profile;
use super::requirements::{Heap, Requirements};
use super::routine::Routine;
use super::selector::Selector;
use super::translate::{Placed, bucket, buckets};
use super::upload::upload;
use crate::backend::{Backend, Blueprint, BufferId, Checks, Choice, Meter, Pass, ProgramId, ProgramKind, SequenceId};
use crate::support::Monitor;

pub struct Loaded {
    blueprint: Blueprint,
    pub(super) map: MemoryMap,
    /// By program and bucket.
    routines: HashMap<(ProgramId, usize), Box<dyn Routine>>,
    /// By program.
    selectors: Vec<Option<Selector>>,
    /// By sequence: the launches that commit its caches, and its states.
    commits: Vec<(Vec<Launch>, Vec<Launch>)>,
    profile: Option<Profile>,
    kernels: Kernels,
    pub(super) heap: Heap,
    pub(super) gpu: Rc<Gpu>,
    pub(super) checks: Checks,
    pub(super) monitor: Arc<dyn Monitor>,
}

impl Loaded {
    pub fn new(device: &CudaDevice, blueprint: Blueprint, requirements: Requirements) -> Result<Self> {
        let (hardware, checks, monitor) = (device.hardware(), device.checks.clone(), Arc::clone(&device.monitor));
        let Requirements { footprint, mut scratch, mut needs } = requirements;
        let gpu = Gpu::new(&device.connection, checks.allocation.clone())?;
        let mut profile = checks.profile.then(|| Profile::new(&gpu)).transpose()?;
        if profile.is_some() {
            needs.add(Launch::end_of_pass(0));
        }
        let faults = Faults::new(device, &mut needs);
        let kernels = Kernels::load(&needs, device, &gpu)?;
        let mut heap = Heap::new(&gpu, footprint, &checks)?;
        let map = MemoryMap::new(&blueprint, hardware, &mut heap)?;
        scratch.place(&mut heap)?;

        let placed = Placed { blueprint: &blueprint, map: &map, hardware };
        let (landing, landing_bytes) = scratch.region(Use::Product);
        upload(placed, landing, &gpu, &kernels, &*monitor)?;
        if landing_bytes > 0 {
            gpu.fill(landing, landing_bytes, heap.filler)?;
        }

        let (mut routines, mut capturing) = (HashMap::new(), true);
        for (index, program) in blueprint.programs.iter().enumerate() {
            for bucket in buckets(program) {
                let mut launches = faults.spoil(placed.translate(program, bucket, &mut scratch));
                if let Some(profile) = &mut profile {
                    profile.watch(ProgramId(index), program.kind, bucket, &mut launches)?;
                }
                let wanted = capturing && program.kind != ProgramKind::Prefill;
                let routine: Box<dyn Routine> = match wanted.then(|| gpu.capture(|| kernels.launch(&launches))) {
                    Some(Ok(graph)) => Box::new(graph),
                    Some(Err(error)) => {
                        monitor.notice(&format!("going on without CUDA graphs, which is slower: {error:#}"));
                        capturing = false;
                        Box::new(launches)
                    }
                    None => Box::new(launches),
                };
                routines.insert((ProgramId(index), bucket), faults.wrap(routine));
            }
        }
        let selectors = blueprint.programs.iter().map(|program| placed.selector(program, &mut scratch)).collect();
        let commits = (0..blueprint.sequences.len()).map(|sequence| placed.commit(SequenceId(sequence))).collect();
        let mut loaded =
            Self { blueprint, map, routines, selectors, commits, profile, kernels, heap, gpu, checks, monitor };
        (0..loaded.commits.len()).try_for_each(|sequence| loaded.reset(SequenceId(sequence)))?;
        loaded.synchronize()?;
        Ok(loaded)
    }

    /// Where the first rows of a buffer are, and their bytes.
    pub(super) fn rows(&self, buffer: BufferId, rows: usize) -> (Address, usize) {
        assert!(rows <= self.blueprint[buffer].rows);
        (self.map.buffers[buffer.0], 4 * rows * self.blueprint[buffer].width)
    }
}

impl Drop for Loaded {
    fn drop(&mut self) {
        if let Some(profile) = &self.profile {
            self.monitor.notice(&profile.report());
        }
    }
}

impl Backend for Loaded {
    fn write(&mut self, buffer: BufferId, values: &[f32]) -> Result<()> {
        assert!(values.len() <= self.blueprint[buffer].rows * self.blueprint[buffer].width);
        self.gpu.upload(self.map.buffers[buffer.0], bytemuck::cast_slice(values))
    }

    fn read(&mut self, buffer: BufferId, rows: usize) -> Result<Vec<f32>> {
        let (address, bytes) = self.rows(buffer, rows);
        let mut values = vec![0.0; bytes / 4];
        self.gpu.download(address, bytemuck::cast_slice_mut(&mut values))?;
        Ok(values)
    }

    fn run(&mut self, id: ProgramId, pass: &Pass<'_>) -> Result<Vec<Choice>> {
        let (gpu, program, rows) = (&self.gpu, &self.blueprint[id], pass.row_count());
        assert!(rows <= program.rows);
        if program.kind == ProgramKind::Prefill {
            self.monitor.check()?;
        }
        let selector = &self.selectors[id.0];
        gpu.upload(self.map.pass, &selector.as_ref().map_or_else(|| encode(pass, 0), |own| own.encode(pass)))?;
        self.routines[&(id, bucket(rows))].start(&self.kernels)?;
        if let Some(profile) = &mut self.profile {
            profile.record(id, bucket(rows))?;
        }
        selector.as_ref().map_or(Ok(Vec::new()), |selector| selector.choices(&self.kernels, pass))
    }

    fn commit(&mut self, sequence: SequenceId, start: usize, path: &[usize]) -> Result<()> {
        let (caches, states) = &self.commits[sequence.0];
        // Along a chain, the keys and values are already in their slots.
        let moves = path.iter().enumerate().any(|(depth, &node)| node != depth);
        if path.is_empty() || (!moves && states.is_empty()) {
            return Ok(());
        }
        self.gpu.upload(self.map.pass, &encode_commit(start, path))?;
        if moves {
            self.kernels.launch(caches)?;
        }
        self.kernels.launch(states)
    }

    fn reset(&mut self, sequence: SequenceId) -> Result<()> {
        let mut groups = self.map.state_groups.iter().filter(|group| group.sequence == sequence);
        groups.try_for_each(|group| self.gpu.fill(group.first.state, group.state_bytes, 0))
    }

    fn synchronize(&mut self) -> Result<()> {
        self.gpu.synchronize()
    }

    fn meter(&self) -> &Meter {
        &self.gpu.meter
    }
}
