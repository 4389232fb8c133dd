//! A blueprint on a card.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::commits::Commits;
use super::device::CudaDevice;
use super::driver::{Address, Gpu};
use super::experts::{self, Pager};
use super::extent::Extent;
use super::faults::Faults;
use super::inputs::InputSender;
use super::kernels::Kernels;
use super::launch::Launch;
use super::memory_map::{Hardware, MemoryMap, Use};
use super::pass::encode;
use super::profile::Profile;
use super::requirements::{Heap, Requirements};
use super::routines::Routines;
use super::saving::{Saver, pieces};
use super::selector::Selector;
use super::streaming::Streamer;
use super::translate::Placed;
use super::upload::upload;
use crate::backend::{
    Backend, Blueprint, BufferId, Checks, Choice, Commit, Embedded, ExpertTraffic, Meter, Part, Pass, ProgramId,
    ProgramKind, SequenceId, batch_rows,
};
use crate::support::Monitor;

pub struct Loaded {
    blueprint: Blueprint,
    pub(super) map: MemoryMap,
    hardware: Hardware,
    routines: Routines,
    /// By program.
    selectors: Vec<Option<Selector>>,
    commits: Commits,
    /// Whether the latest forest had more than its roots.
    drafting: bool,
    inputs: InputSender,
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

        let selectors = blueprint.programs.iter().map(|program| placed.selector(program, &mut scratch)).collect();
        let (lone, forests) = (HashMap::new(), HashMap::new());
        let mut routines = Routines {
            scratch,
            faults,
            streamer,
            pager,
            monitor: Arc::clone(&monitor),
            is_capturing: true,
            lone,
            forests,
        };
        for (id, program) in (0..).map(ProgramId).zip(&blueprint.programs) {
            for extent in Extent::all_lone(program, hardware.variant) {
                let mut launches = routines.translate(placed, id, extent)?;
                if let Some(profile) = &mut profile {
                    profile.watch(id, program.kind, extent, &mut launches)?;
                }
                let routine = routines.prepare(launches, program.kind != ProgramKind::Prefill, &kernels);
                routines.lone.insert((id, extent), routine);
            }
        }
        let commits = Commits::new(placed, &gpu)?;
        let inputs = InputSender::new(&blueprint, (landing, landing_bytes), &gpu, &*monitor);
        let mut loaded = Self {
            blueprint,
            map,
            hardware,
            routines,
            selectors,
            commits,
            drafting: false,
            inputs,
            saver: Saver::new(&gpu, &monitor),
            profile,
            kernels,
            heap,
            gpu,
            checks,
            monitor,
        };
        (0..loaded.blueprint.sequences.len()).try_for_each(|sequence| loaded.reset(SequenceId(sequence), 0))?;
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
        self.inputs.send(&self.gpu, self.map.buffers[buffer.0], bytemuck::cast_slice(values))
    }

    fn embed(&mut self, buffer: BufferId, rows: Embedded<'_>) -> Result<()> {
        assert_eq!(rows.table.columns, self.blueprint[buffer].width);
        self.inputs.embed(&self.kernels, self.rows(buffer, rows.tokens.len()).0, rows)
    }

    fn read(&mut self, buffer: BufferId, rows: usize) -> Result<Vec<f32>> {
        let (address, bytes) = self.rows(buffer, rows);
        let mut values = vec![0.0; bytes / 4];
        self.gpu.download(address, bytemuck::cast_slice_mut(&mut values))?;
        Ok(values)
    }

    fn run_batch(&mut self, id: ProgramId, batch: &[Pass<'_>]) -> Result<Vec<Choice>> {
        let (placed, rows) =
            (Placed { blueprint: &self.blueprint, map: &self.map, hardware: self.hardware }, batch_rows(batch));
        let (program, selector) = (&self.blueprint[id], &self.selectors[id.0]);
        self.blueprint.check_room(program, batch)?;
        if program.kind == ProgramKind::Prefill {
            self.monitor.check()?;
        }
        self.commits.settle_for(id, &self.kernels)?;
        if program.kind == ProgramKind::Tree {
            self.drafting = rows > batch.len();
        }
        if let Some(pager) = &self.routines.pager {
            pager.borrow_mut().prompt_rows = if program.kind == ProgramKind::Prefill { rows } else { 0 };
        }
        let extent = Extent::of(&self.blueprint, program, self.hardware.variant, batch);
        let (routine, routing) =
            (self.routines.get(placed, id, extent, &self.kernels)?, placed.routing(program, extent));
        let encoded = match selector {
            Some(selector) => selector.encode(batch, extent.members, routing),
            None => encode(batch, extent.members, 0, routing),
        };
        ensure!(encoded.len() <= self.map.pass_bytes, "a pass takes more room than was planned");
        self.gpu.upload(self.map.pass, &encoded)?;
        routine.start(&self.kernels)?;
        if let Some(profile) = self.profile.as_mut().filter(|_| batch.len() == 1) {
            profile.record(id, extent)?;
        }
        let Some(selector) = selector else { return Ok(Vec::new()) };
        let choices = selector.choices(&self.kernels, batch)?;
        self.commits.settle(&self.kernels)?;
        Ok(choices)
    }

    fn commit_batch(&mut self, sequence: SequenceId, commits: &[Commit<'_>]) -> Result<()> {
        commits.iter().try_for_each(|commit| self.blueprint.check_commit(sequence, commit))?;
        self.commits.add(sequence, commits, self.drafting, &self.kernels)
    }

    fn commit_time(&mut self) -> Duration {
        self.commits.take_time()
    }

    fn take_expert_traffic(&mut self) -> Option<ExpertTraffic> {
        self.routines.pager.as_ref().map(|pager| std::mem::take(&mut pager.borrow_mut().traffic))
    }

    fn reset(&mut self, sequence: SequenceId, slot: usize) -> Result<()> {
        self.commits.settle(&self.kernels)?;
        let mut groups = self.map.state_groups.iter().filter(|group| group.sequence == sequence);
        groups.try_for_each(|group| self.gpu.fill(group.state_of(slot), group.state_bytes, 0))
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
