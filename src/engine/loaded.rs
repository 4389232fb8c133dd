//! The engine itself: a plan, carried out.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use indicatif::HumanBytes;

use super::pair::Pair;
use super::plan::{Design, Plan};
use super::setup::Setup;
use crate::budget::Policies;
use crate::decode::{Budget, Decoder};
use crate::draft::{Proposer, Shape};
use crate::model::{Devices, Staged};
use crate::prefix::PrefixCache;
use crate::support::{Monitor, refuse};

/// A target and its draft, loaded on their devices, with all the memory that they will ever need there.
pub struct Engine {
    pub(super) devices: Devices,
    pub(super) target: Staged,
    pub(super) proposer: Option<Box<dyn Proposer>>,
    pub(super) policies: Policies,
    pub(super) cache: Option<PrefixCache>,
    /// When the run began whose text the devices hold.
    pub(super) current: Option<Instant>,
    pub(super) pair: Pair,
    pub(super) plan: Plan,
    pub(super) load_time: Duration,
}

impl Engine {
    /// Downloads the models if need be, and loads them. A prompt and its answer may have `context` tokens together.
    ///
    /// A wrong setting or file, or a placement that cannot fit, is a [`Refusal`](crate::Refusal).
    pub fn load(setup: &Setup, context: usize, monitor: Arc<dyn Monitor>) -> Result<Self> {
        let mut pair = Pair::open(setup, monitor)?;
        let plan = pair.plan(context)?;
        Self::upload(pair, plan)
    }

    pub(crate) fn upload(pair: Pair, mut plan: Plan) -> Result<Self> {
        let began = Instant::now();
        let Design { device_plans, target, proposer } = plan.design.take().expect("a plan is loaded once");
        let backends = device_plans.into_iter().map(|device_plan| device_plan.load());
        let mut devices = Devices::new(backends.collect::<Result<_>>()?, &target.routes(pair.placement.draft_site));
        devices.synchronize()?;
        if let Some(count) = pair.setup.checks.allocation.missed() {
            pair.monitor.notice(&format!("--fail-allocation has no effect: there were {count} allocations"));
        }
        Ok(Self {
            devices,
            target,
            proposer,
            policies: Policies::default(),
            cache: None,
            current: None,
            load_time: pair.open_time + began.elapsed(),
            pair,
            plan,
        })
    }

    /// Turns on the prefix cache, with so many bytes of host memory for conversations; zero turns it off, as it is at
    /// first. A prompt that starts like an earlier one is then read only from where they part, and gets the same answer.
    ///
    /// It forgets all conversations, and any earlier [`Run`](crate::Run) cannot go on.
    pub fn set_cache_memory(&mut self, bytes: u64) {
        self.remove_overrides();
        let of_draft = self.proposer.as_ref().map(|proposer| proposer.holders()).unwrap_or_default();
        let holders = [self.target.holders(), of_draft].concat();
        (self.cache, self.current) = ((bytes > 0).then(|| PrefixCache::new(holders, &mut self.devices, bytes)), None);
        if let Some(needed) = self.cache.as_ref().map(PrefixCache::checkpoint_bytes).filter(|&needed| needed > bytes) {
            let [bytes, needed] = [bytes, needed].map(HumanBytes);
            self.pair
                .monitor
                .notice(&format!("a cache memory of {bytes} has no effect: one checkpoint takes {needed}"));
        }
    }

    /// The host memory that conversations take now.
    pub fn cache_bytes(&self) -> u64 {
        self.cache.as_ref().map_or(0, PrefixCache::held_bytes)
    }

    pub(super) fn decoder(&mut self) -> Decoder<'_> {
        Decoder {
            devices: &mut self.devices,
            target: &mut self.target,
            proposer: self.proposer.as_deref_mut(),
            sizing: self.policies.current().map(|policy| policy as _),
            cache: self.cache.as_mut().filter(|_| self.current.is_some()),
            monitor: &*self.pair.monitor,
        }
    }

    /// The trees of a request. `auto` makes do with the room that there is.
    pub(super) fn shape(&self, budget: Budget, chain: bool) -> Result<Shape> {
        let (wanted, room) = (self.pair.shape(budget, chain).budget, self.plan.budget);
        if budget != Budget::Auto && wanted > room {
            refuse!("a budget of {wanted} is above the {room} that the engine was loaded with");
        }
        Ok(Shape { budget: wanted.min(room), chain })
    }
}
