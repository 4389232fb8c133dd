//! Gives `auto` and `tune` the costs of this pair on these devices.

use std::time::Instant;

use anyhow::{Result, ensure};
use serde_json::json;

use super::identity::fingerprint;
use super::loaded::Engine;
use crate::budget::auto::Costs;
use crate::budget::{BudgetSweep, Tuning, TuningFile, measure};
use crate::decode::{Budget, Request, RunState};
use crate::draft::{Draft, Shape};
use crate::support::Interrupted;
use crate::support::setting::BUDGET;

impl Engine {
    /// Starts a comparison of these shapes and `auto`. No shape may be empty, or larger than the engine was loaded for,
    /// and no run may be in progress.
    pub(crate) fn sweep<'a>(&'a mut self, request: &'a Request, shapes: &[Shape]) -> Result<BudgetSweep<'a>> {
        let (costs, auto) = (self.measure(request)?, self.shape(Budget::Auto, request.chain)?);
        let (widest, context) = (Shape { budget: self.plan.budget, chain: false }, self.plan.context);
        let tokenizer = self.pair.models.tokenizer.clone();
        let new_run = Box::new(move |prompt: &[u32]| RunState::new(prompt, request, widest, &tokenizer, context));
        Ok(BudgetSweep::new(&mut self.decoder, request, new_run, shapes, (auto, costs)))
    }

    /// Gives `auto` its costs, as stored or else measured now. That counts as loading, and no failure of it ends a run.
    /// A measurement needs the devices to itself, so it is left to a later request if runs are in progress.
    pub(super) fn find_costs(&mut self) {
        if self.has_costs {
            return;
        }
        let (began, monitor) = (Instant::now(), self.pair.monitor.clone());
        let file = self.tuning_file();
        let stored = file.as_ref().ok().and_then(|file| file.read(&*monitor));
        if stored.is_none() && !self.scheduler.is_idle() {
            return;
        }
        let tuning = stored.map(Ok).unwrap_or_else(|| {
            let tuning = Tuning { costs: self.measure(&Request::default())?, tuned: None };
            if let Err(cause) = file.and_then(|file| file.write(&tuning)) {
                monitor.notice(&format!("{BUDGET} auto will measure its costs again in the next run: {cause:#}"));
            }
            anyhow::Ok(tuning)
        });
        self.load_time += began.elapsed();
        self.has_costs = !tuning.as_ref().is_err_and(|cause| cause.is::<Interrupted>());
        match tuning {
            Ok(tuning) => self.policy = tuning.into_policy(),
            Err(cause) if cause.is::<Interrupted>() => {}
            Err(cause) => {
                monitor.notice(&format!("{BUDGET} auto cannot measure its costs, and starts from a guess: {cause:#}"))
            }
        }
    }

    pub(crate) fn tuning_file(&self) -> Result<TuningFile> {
        let pair = &self.pair;
        let mut identity = json!({
            "version": env!("CARGO_PKG_VERSION"),
            "model_id": fingerprint(&pair.files.model)?,
            "draft_id": pair.files.draft.as_deref().map(fingerprint).transpose()?,
            "draft_kind": pair.models.draft.as_ref().map_or("none", Draft::kind),
            "draft_set": pair.setup.draft_set,
            // A CPU's entry holds its threads, and every entry its kernels.
            "hardware": pair.hardware(),
            "split": self.plan.split,
            "draft_site": pair.placement.draft_site.0,
            "kv_type": pair.setup.cache_type.to_string(),
            "max_nodes": self.shape(Budget::Auto, false)?.budget,
            "profile": pair.setup.checks.profile,
        });
        // Uploads are part of a node's cost. Free memory varies a little, so the share is taken in sixteenths.
        let caches = self.plan.experts.iter().flatten().filter(|share| share.host_bytes > 0);
        let shares = Vec::from_iter(caches.map(|share| 16 * share.on_card / share.experts));
        if !shares.is_empty() {
            identity["expert_shares"] = shares.into();
        }
        if let Some(share) = self.plan.streamed_share() {
            identity["streamed_share"] = ((16.0 * share).round() as u64).into();
        }
        TuningFile::locate(identity)
    }

    fn measure(&mut self, request: &Request) -> Result<Costs> {
        ensure!(!self.pair.setup.checks.fail_measurement, "out of memory, as asked");
        let shape = self.shape(Budget::Auto, false)?;
        self.scheduler.pool.evict_all(&mut self.decoder.devices)?;
        measure(&mut self.decoder, shape, request)
    }
}
