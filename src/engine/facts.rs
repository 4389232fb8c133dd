//! What a loaded engine tells about itself.

use std::time::Duration;

use super::loaded::Engine;
use super::models::Models;
use super::pair::Pair;
use super::plan::Plan;
use super::setup::{DeviceName, Setup};
use crate::model::Site;
use crate::support::Monitor;
use crate::text::Tokenizer;

impl Engine {
    /// The most tokens that a prompt and its answer may have together.
    pub fn context(&self) -> usize {
        self.plan.context
    }

    /// The most runs that share a pass.
    pub fn parallel(&self) -> usize {
        self.plan.slots
    }

    /// The time that opening, planning, uploading and measuring took, downloads excluded.
    pub(crate) fn load_time(&self) -> Duration {
        self.load_time
    }

    pub(crate) fn setup(&self) -> &Setup {
        &self.pair.setup
    }

    pub(crate) fn models(&self) -> &Models {
        &self.pair.models
    }

    pub(crate) fn tokenizer(&self) -> &Tokenizer {
        &self.pair.models.tokenizer
    }

    pub(crate) fn monitor(&self) -> &dyn Monitor {
        &*self.pair.monitor
    }

    /// The pair that the engine was loaded from, for the reports that a dry run makes too.
    pub(crate) fn pair(&self) -> &Pair {
        &self.pair
    }

    pub(crate) fn plan(&self) -> &Plan {
        &self.plan
    }

    /// The devices that hold the target's layers, in order.
    pub(crate) fn target_devices(&self) -> Vec<DeviceName> {
        self.pair.placement.target_entries().iter().map(|entry| entry.name).collect()
    }

    /// The most bytes that each site has held.
    pub(crate) fn peak_bytes(&self) -> Vec<u64> {
        self.decoder.devices.peak_bytes()
    }

    /// A line for each pair of sites that rows travel between.
    pub(crate) fn describe_links(&self) -> impl Iterator<Item = String> {
        let name = |site: Site| self.pair.placement.entries[site.0].name;
        self.decoder.devices.links().map(move |([from, to], way)| format!("{} to {}: {way}", name(from), name(to)))
    }
}
