//! The engine itself: a plan, carried out.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use indicatif::HumanBytes;

use super::pair::Pair;
use super::plan::{Design, Plan};
use super::setup::Setup;
use crate::budget::auto::{Costs, Policy};
use crate::decode::{Budget, Clock, Decoder, Scheduler};
use crate::draft::Shape;
use crate::model::Devices;
use crate::prefix::{Occupancy, Pool};
use crate::support::{Monitor, refuse};

/// A target and its draft, loaded on their devices, with all the memory that they will ever need there.
pub struct Engine {
    pub(super) decoder: Decoder,
    pub(super) scheduler: Scheduler,
    /// What `auto` knows. It starts from a guess, until the costs have been read or measured.
    pub(super) policy: Policy,
    pub(super) has_costs: bool,
    /// The runs that have been started.
    pub(super) started: u64,
    pub(super) pair: Pair,
    pub(super) plan: Plan,
    pub(super) load_time: Duration,
}

impl Engine {
    /// Downloads the models if need be, and loads them. A prompt and its answer may have `context` tokens together,
    /// which is also what all runs share of the devices' memory.
    ///
    /// A wrong setting or file, or a placement that cannot fit, is a [`Refusal`](crate::Refusal).
    pub fn load(setup: &Setup, context: usize, monitor: Arc<dyn Monitor>) -> Result<Self> {
        let mut pair = Pair::open(setup, monitor)?;
        let plan = pair.plan(context)?;
        Self::upload(pair, plan)
    }

    pub(crate) fn upload(pair: Pair, mut plan: Plan) -> Result<Self> {
        let began = Instant::now();
        let Design { device_plans, target, draft, capacity, overhang } =
            plan.design.take().expect("a plan is loaded once");
        let backends = device_plans.into_iter().map(|device_plan| device_plan.load());
        let mut devices = Devices::new(backends.collect::<Result<_>>()?, &target.routes(pair.placement.draft_site));
        devices.synchronize()?;
        if let Some(count) = pair.setup.checks.allocation.missed() {
            pair.monitor.notice(&format!("--fail-allocation has no effect: there were {count} allocations"));
        }
        let mut decoder = Decoder { devices, target, draft, clock: Clock::start(), monitor: pair.monitor.clone() };
        let pool = Pool::new(decoder.holders(), decoder.draft_traits().state_width, capacity, &mut decoder.devices);
        Ok(Self {
            decoder,
            scheduler: Scheduler::new(pool, overhang),
            policy: Policy::new(Costs::assumed(pair.placement.is_on_gpu()), None),
            has_costs: false,
            started: 0,
            load_time: pair.open_time + began.elapsed(),
            pair,
            plan,
        })
    }

    /// Turns on the prefix cache, with so many bytes of host memory for conversations; zero turns it off, as it is at
    /// first. A prompt that starts like an earlier one is then read only from where they part, and gets the same answer.
    ///
    /// It forgets all conversations.
    pub fn set_cache_memory(&mut self, bytes: u64) {
        self.scheduler.pool.set_limit(bytes);
        let needed = self.scheduler.pool.checkpoint_bytes() as u64;
        if (1..needed).contains(&bytes) {
            let [bytes, needed] = [bytes, needed].map(HumanBytes);
            self.pair
                .monitor
                .notice(&format!("a cache memory of {bytes} has no effect: one checkpoint takes {needed}"));
        }
    }

    /// The host memory that conversations take now.
    pub fn cache_bytes(&self) -> u64 {
        self.scheduler.pool.held_bytes()
    }

    /// How the slots and pages are used now.
    pub fn occupancy(&mut self) -> Occupancy {
        self.scheduler.sweep(&mut self.decoder);
        self.scheduler.occupancy()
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
