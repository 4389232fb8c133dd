//! Carries out a plan: from blueprints to an engine.

use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;

use super::plan::Design;
use super::{Engine, Pair, Plan, Setup};
use crate::model::{Devices, Site};
use crate::support::Monitor;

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
            auto: Default::default(),
            load_time: pair.open_time + began.elapsed(),
            pair,
            plan,
        })
    }

    /// The most bytes that each site has held.
    pub(crate) fn peak_bytes(&self) -> Vec<u64> {
        self.devices.peak_bytes()
    }

    /// A line for each pair of sites that rows travel between.
    pub(crate) fn describe_links(&self) -> impl Iterator<Item = String> {
        let name = |site: Site| self.pair.placement.entries[site.0].name;
        self.devices.links().map(move |([from, to], way)| format!("{} to {}: {way}", name(from), name(to)))
    }
}
