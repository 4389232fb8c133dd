//! Makes and keeps the routine of each program and extent. Those of a lone text are made at load. A forest's are made when
//! they are first needed, since there are too many.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Result, ensure};

use super::experts::{Pager, paged};
use super::extent::Extent;
use super::faults::Faults;
use super::kernels::Kernels;
use super::launch::Launch;
use super::memory_map::Scratch;
use super::routine::Routine;
use super::streaming::{Streamer, streamed};
use super::translate::Placed;
use crate::backend::{ProgramId, ProgramKind};
use crate::support::Monitor;

/// Capturing a graph takes about as long as a step, so a forest's routine becomes one only at this use.
const USES_BEFORE_CAPTURE: usize = 8;
/// Beyond so many routines for forests, all are made anew, which bounds the memory of their graphs.
const MOST_FORESTS: usize = 96;

pub struct Routines {
    /// The scratch memory, which has been placed and so cannot grow.
    pub scratch: Scratch,
    pub faults: Faults,
    pub streamer: Option<Rc<RefCell<Streamer>>>,
    pub pager: Option<Rc<RefCell<Pager>>>,
    pub monitor: Arc<dyn Monitor>,
    /// False once the driver has refused a graph.
    pub is_capturing: bool,
    pub lone: HashMap<(ProgramId, Extent), Box<dyn Routine>>,
    /// Each routine for forests, and how often it has been used.
    pub forests: HashMap<(ProgramId, Extent), (Box<dyn Routine>, usize)>,
}

impl Routines {
    pub fn translate(&mut self, placed: Placed<'_>, id: ProgramId, extent: Extent) -> Result<Vec<Launch>> {
        let mut scratch = self.scratch.clone();
        let launches = placed.translate(&placed.blueprint[id], extent, &mut scratch);
        ensure!(scratch == self.scratch, "a pass needs more work space than was planned");
        Ok(self.faults.spoil(launches))
    }

    /// Makes a routine of a program's launches.
    pub fn prepare(&mut self, launches: Vec<Launch>, wants_graph: bool, kernels: &Kernels) -> Box<dyn Routine> {
        let mut prepare = |launches: Vec<Launch>| -> Box<dyn Routine> {
            if let Some(streamer) = self.streamer.as_ref().filter(|_| launches.iter().any(|it| it.turn.is_some())) {
                return streamed(launches, streamer);
            }
            match (wants_graph && self.is_capturing).then(|| kernels.gpu.capture(|| kernels.launch(&launches))) {
                Some(Ok(graph)) => return Box::new(graph),
                Some(Err(error)) => {
                    self.monitor.notice(&format!("going on without CUDA graphs, which is slower: {error:#}"));
                    self.is_capturing = false;
                }
                None => {}
            }
            Box::new(launches)
        };
        let routine = match &self.pager {
            Some(pager) => paged(&launches, pager, prepare),
            None => prepare(launches),
        };
        self.faults.wrap(routine)
    }

    pub fn get(
        &mut self,
        placed: Placed<'_>,
        id: ProgramId,
        extent: Extent,
        kernels: &Kernels,
    ) -> Result<&dyn Routine> {
        if extent.members == 1 {
            return Ok(&*self.lone[&(id, extent)]);
        }
        let uses = self.forests.get(&(id, extent)).map_or(0, |(_, uses)| *uses);
        let wants_graph = uses == USES_BEFORE_CAPTURE && placed.blueprint[id].kind != ProgramKind::Prefill;
        if uses == 0 && self.forests.len() == MOST_FORESTS {
            kernels.gpu.synchronize()?;
            self.forests.clear();
        }
        if uses == 0 || wants_graph {
            let launches = self.translate(placed, id, extent)?;
            let routine = self.prepare(launches, wants_graph, kernels);
            self.forests.insert((id, extent), (routine, uses));
        }
        let (routine, uses) = self.forests.get_mut(&(id, extent)).expect("the routine has been made");
        *uses += 1;
        Ok(&**routine)
    }
}
