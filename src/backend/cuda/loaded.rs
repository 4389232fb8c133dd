//! A blueprint on a card.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;

use super::commits::Commits;
use super::device::CudaDevice;
use super::driver::{Address, Gpu, Staging};
use super::experts::{self, Pager, paged};
use super::faults::Faults;
use super::kernels::Kernels;
use super::launch::Launch;
use super::memory_map::{MemoryMap, Use};
use super::pass::encode;
use super::profile::Profile;
use super::requirements::{Heap, Requirements};
use super::routes::Routing;
use super::routine::Routine;
use super::saving::{Saver, pieces};
use super::selector::Selector;
use super::streaming::{Streamer, streamed};
use super::translate::{Placed, bucket, buckets};
use super::upload::upload;
use crate::backend::{
    Backend, Blueprint, BufferId, Checks, Choice, ExpertTraffic, Meter, Part, Pass, ProgramId, ProgramKind, SequenceId,
};
use crate::support::Monitor;

/// The writes that go through pinned memory. The driver sends smaller ones with its commands, which is quicker.
const STAGED_BYTES: Range<usize> = 64 << 10..2 << 20;

/// What runs a pass, and how its tree must be cut into routes for that.
type Routed = (Box<dyn Routine>, Option<Routing>);

pub struct Loaded {
    blueprint: Blueprint,
    pub(super) map: MemoryMap,
    /// By program and bucket.
    routines: HashMap<(ProgramId, usize), Routed>,
    /// By program.
    selectors: Vec<Option<Selector>>,
    commits: Commits,
    /// Whether the latest tree had more than its root.
    drafting: bool,
    /// Pinned memory for a step's rows, if any could be had.
    staging: Option<Staging>,
    pager: Option<Rc<RefCell<Pager>>>,
    saver: Saver,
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
        let Requirements { footprint, mut scratch, mut needs, .. } = requirements;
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
        // Every pass uploads all of these and only some experts, so they are the first to be pinned.
        let streamer = Streamer::load(placed, &kernels, &checks, &monitor)?.map(|own| Rc::new(RefCell::new(own)));
        let pinned = experts::load(placed, landing, &kernels, &checks, &*monitor)?;
        let pager = Pager::new(placed, pinned, &gpu, &*monitor)?.map(|pager| Rc::new(RefCell::new(pager)));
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
                let mut prepare = |launches: Vec<Launch>| -> Box<dyn Routine> {
                    if let Some(streamer) = streamer.as_ref().filter(|_| launches.iter().any(|it| it.turn.is_some())) {
                        return streamed(launches, streamer);
                    }
                    let wanted = capturing && program.kind != ProgramKind::Prefill;
                    match wanted.then(|| gpu.capture(|| kernels.launch(&launches))) {
                        Some(Ok(graph)) => return Box::new(graph),
                        Some(Err(error)) => {
                            monitor.notice(&format!("going on without CUDA graphs, which is slower: {error:#}"));
                            capturing = false;
                        }
                        None => {}
                    }
                    Box::new(launches)
                };
                let routine = match &pager {
                    Some(pager) => paged(&launches, pager, prepare),
                    None => prepare(launches),
                };
                routines.insert(
                    (ProgramId(index), bucket),
                    (faults.wrap(routine), Routing::of(&blueprint, program, bucket, hardware)),
                );
            }
        }
        let selectors = blueprint.programs.iter().map(|program| placed.selector(program, &mut scratch)).collect();
        let commits = Commits::new(placed, &gpu)?;
        let is_large = blueprint.buffers.iter().any(|buffer| 4 * buffer.width * 16 > STAGED_BYTES.start);
        let staging = is_large.then(|| gpu.staging(STAGED_BYTES.end)).and_then(|staging| {
            let notice = |error: &_| format!("going on without pinned memory for rows, which is slower: {error:#}");
            staging.inspect_err(|error| monitor.notice(&notice(error))).ok()
        });
        let mut loaded = Self {
            blueprint,
            map,
            routines,
            selectors,
            commits,
            drafting: false,
            staging,
            pager,
            saver: Saver::new(&gpu, &monitor),
            profile,
            kernels,
            heap,
            gpu,
            checks,
            monitor,
        };
        (0..loaded.blueprint.sequences.len()).try_for_each(|sequence| loaded.reset(SequenceId(sequence)))?;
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
        let (address, bytes) = (self.map.buffers[buffer.0], bytemuck::cast_slice(values));
        let Some(staging) = self.staging.as_mut().filter(|_| STAGED_BYTES.contains(&bytes.len())) else {
            return self.gpu.upload(address, bytes);
        };
        staging.bytes_mut()?[..bytes.len()].copy_from_slice(bytes);
        self.gpu.upload_staged(address, staging, bytes.len())
    }

    fn read(&mut self, buffer: BufferId, rows: usize) -> Result<Vec<f32>> {
        let (address, bytes) = self.rows(buffer, rows);
        let mut values = vec![0.0; bytes / 4];
        self.gpu.download(address, bytemuck::cast_slice_mut(&mut values))?;
        Ok(values)
    }

    fn run(&mut self, id: ProgramId, pass: &Pass<'_>) -> Result<Vec<Choice>> {
        let (gpu, program, rows) = (&self.gpu, &self.blueprint[id], pass.row_count());
        self.blueprint.check_room(program, pass)?;
        if program.kind == ProgramKind::Prefill {
            self.monitor.check()?;
        }
        let (selector, (routine, routing)) = (&self.selectors[id.0], &self.routines[&(id, bucket(rows))]);
        self.commits.settle_for(id, &self.kernels)?;
        if program.kind == ProgramKind::Tree {
            self.drafting = rows > 1;
        }
        if let Some(pager) = &self.pager {
            pager.borrow_mut().prompt_rows = if program.kind == ProgramKind::Prefill { rows } else { 0 };
        }
        let encoded = selector.as_ref().map_or_else(|| encode(pass, 0, *routing), |own| own.encode(pass, *routing));
        gpu.upload(self.map.pass, &encoded)?;
        routine.start(&self.kernels)?;
        if let Some(profile) = &mut self.profile {
            profile.record(id, bucket(rows))?;
        }
        let Some(selector) = selector else { return Ok(Vec::new()) };
        let choices = selector.choices(&self.kernels, pass)?;
        self.commits.settle(&self.kernels)?;
        Ok(choices)
    }

    fn commit(&mut self, sequence: SequenceId, start: usize, path: &[usize]) -> Result<()> {
        self.blueprint[sequence].check_path(start, path)?;
        self.commits.add(sequence, start, path, self.drafting, &self.kernels)
    }

    fn commit_time(&mut self) -> Duration {
        self.commits.take_time()
    }

    fn take_expert_traffic(&mut self) -> Option<ExpertTraffic> {
        self.pager.as_ref().map(|pager| std::mem::take(&mut pager.borrow_mut().traffic))
    }

    fn reset(&mut self, sequence: SequenceId) -> Result<()> {
        self.commits.settle(&self.kernels)?;
        let mut groups = self.map.state_groups.iter().filter(|group| group.sequence == sequence);
        groups.try_for_each(|group| self.gpu.fill(group.first.state, group.state_bytes, 0))
    }

    fn part_bytes(&mut self, sequence: SequenceId, part: Part) -> usize {
        pieces(&self.map, sequence, part, 1).iter().map(|rows| rows.bytes()).sum()
    }

    fn save(&mut self, sequence: SequenceId, first: Part, copies: &mut [&mut [u8]]) -> Result<()> {
        self.commits.settle(&self.kernels)?;
        self.saver.save(&pieces(&self.map, sequence, first, copies.len()), copies)
    }

    fn restore(&mut self, sequence: SequenceId, first: Part, copies: &[&[u8]]) -> Result<()> {
        self.commits.settle(&self.kernels)?;
        self.saver.restore(&pieces(&self.map, sequence, first, copies.len()), copies)
    }

    fn synchronize(&mut self) -> Result<()> {
        self.commits.settle(&self.kernels)?;
        self.gpu.synchronize()
    }

    fn meter(&self) -> &Meter {
        &self.gpu.meter
    }
}
