//! What a budget means for this pair on these devices.

use std::collections::HashMap;
use std::time::Instant;

use anyhow::{Result, ensure};

use super::tuning::{Mode, Tuning, TuningFile};
use super::{Engine, Pair};
use crate::decode::auto::{Costs, Experience, Policy};
use crate::decode::{Budget, Request};
use crate::draft::Shape;
use crate::support::{Interrupted, refuse};

/// The most nodes that `auto` takes. Beyond them a GPU reads the weights again, and a CPU has long been out of breath.
const MOST_ON_GPU: usize = 63;
const MOST_ON_CPU: usize = 31;

/// What `auto` knows. It carries over from one prompt to the next.
#[derive(Default)]
pub struct Auto {
    tuning: Option<Tuning>,
    policies: HashMap<Mode, Policy>,
}

/// The budget to load an engine with, so that it has room for so many nodes and for all that `auto` may take.
pub fn room_for(nodes: u8) -> Budget {
    if usize::from(nodes) <= MOST_ON_CPU { Budget::Auto } else { Budget::Nodes(nodes.max(MOST_ON_GPU as u8)) }
}

impl Pair {
    /// The largest trees that a budget stands for.
    pub fn shape(&self, budget: Budget, chain: bool) -> Shape {
        let budget = match budget {
            _ if self.models.draft.is_none() && !self.setup.scripted => 0,
            Budget::Nodes(nodes) => nodes.into(),
            Budget::Auto if self.is_on_gpu() => MOST_ON_GPU,
            Budget::Auto => MOST_ON_CPU,
        };
        Shape { budget, chain }
    }

    /// Whether every layer of the target is.
    pub fn is_on_gpu(&self) -> bool {
        self.placement.target_entries().iter().all(|entry| entry.name.is_gpu())
    }
}

impl Engine {
    /// `auto` makes do with the room that there is.
    pub(super) fn shape(&self, budget: Budget, chain: bool) -> Result<Shape> {
        let (wanted, room) = (self.pair.shape(budget, chain).budget, self.plan.budget);
        if budget != Budget::Auto && wanted > room {
            refuse!("a budget of {wanted} is above the {room} that the engine was loaded with");
        }
        Ok(Shape { budget: wanted.min(room), chain })
    }

    pub(super) fn take_policy(&mut self, request: &Request) -> Policy {
        let (mode, is_real) = (Mode::of(request), request.script.is_none());
        let known = is_real.then(|| self.auto.policies.remove(&mode)).flatten();
        let mut policy = known.unwrap_or_else(|| {
            let Tuning { costs, tuned } = self.tuning();
            let tuned = tuned.filter(|tuned| is_real && tuned.mode == mode);
            Policy::new(&costs, tuned.map_or(Experience::NONE, |tuned| tuned.experience))
        });
        policy.start_prompt();
        policy
    }

    /// What a script has taught says nothing about the draft.
    pub(super) fn keep_policy(&mut self, request: &Request, policy: Policy) {
        if request.script.is_none() && self.auto.tuning.is_some() {
            self.auto.policies.insert(Mode::of(request), policy);
        }
    }

    /// As stored, or else measured now. That counts as loading, and no failure of it ends the run.
    fn tuning(&mut self) -> Tuning {
        if let Some(tuning) = &self.auto.tuning {
            return tuning.clone();
        }
        let (began, monitor) = (Instant::now(), self.pair.monitor.clone());
        let file = self.tuning_file();
        let tuning = file.as_ref().ok().and_then(|file| file.read(&*monitor)).map(Ok).unwrap_or_else(|| {
            let tuning = Tuning { costs: self.measure(&Request::default())?, tuned: None };
            if let Err(cause) = file.and_then(|file| file.write(&tuning)) {
                monitor.notice(&format!("--budget auto will measure its costs again in the next run: {cause:#}"));
            }
            anyhow::Ok(tuning)
        });
        self.load_time += began.elapsed();
        let assumed = Tuning { costs: Costs::assumed(self.pair.is_on_gpu()), tuned: None };
        match tuning {
            Ok(tuning) => self.auto.tuning.insert(tuning).clone(),
            Err(cause) if cause.is::<Interrupted>() => assumed,
            Err(cause) => {
                monitor.notice(&format!("--budget auto cannot measure its costs, and starts from a guess: {cause:#}"));
                self.auto.tuning.insert(assumed).clone()
            }
        }
    }

    pub(super) fn tuning_file(&self) -> Result<TuningFile> {
        TuningFile::locate(&self.pair, &self.plan, self.shape(Budget::Auto, false)?.budget)
    }

    pub(super) fn measure(&mut self, request: &Request) -> Result<Costs> {
        ensure!(!self.pair.setup.checks.fail_measurement, "out of memory, as asked");
        self.decoder(self.shape(Budget::Auto, false)?, request).measure()
    }
}
