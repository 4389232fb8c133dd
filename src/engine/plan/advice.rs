//! What would make a placement fit.

use anyhow::Result;
use indicatif::DecimalBytes;

use super::division::{sums, weight_bytes};
use super::{Demand, Plan, Planner};
use crate::backend::{CacheType, ExpertCache};
use crate::engine::DeviceName;
use crate::engine::placement::Shortage;
use crate::support::setting::{BUDGET, CTX, DEVICE, DRAFT, EXPERT_CACHE, KV_TYPE, PARALLEL};

impl Planner<'_> {
    /// The single changes that would make a plan fit. Each setting that it names has been priced.
    pub(super) fn advice(&self, plan: &Plan) -> Result<String> {
        let demand = plan.demand;
        let fits = |demand| self.fits(demand, &plan.split);
        let mut ways = Vec::new();
        if let Some(context) = largest(2..demand.context, |context| fits(Demand { context, ..demand }))? {
            ways.push(format!("{CTX} {context}"));
        }
        if let Some(slots) = largest(1..demand.slots, |slots| fits(Demand { slots, ..demand }))? {
            ways.push(format!("{PARALLEL} {slots}"));
        }
        for kv_type in self.smaller_cache_types(demand) {
            if fits(Demand { kv_type, ..demand })? {
                ways.push(format!("{KV_TYPE} {kv_type}"));
                break;
            }
        }
        match largest(0..demand.budget, |budget| fits(Demand { budget, ..demand }))? {
            Some(0) => ways.push(format!("{DRAFT} none")),
            Some(budget) => ways.push(format!("{BUDGET} {budget}")),
            None => {}
        }
        if self.setup.expert_cache.is_some() && fits(Demand { expert_cache: ExpertCache::OneLayer, ..demand })? {
            ways.push(format!("a smaller {EXPERT_CACHE}, or none given"));
        }
        if let Some(bytes) = self.largest_file(plan).filter(|_| !plan.has_expert_cache() && plan.streamed_bytes() == 0)
        {
            ways.push(format!("a smaller file of this model, of about {} or less", DecimalBytes(bytes)));
        }
        let mut advice = if ways.is_empty() {
            "No one change of context, budget or cache type would fit, nor a smaller file of this model".to_owned()
        } else {
            format!("It would fit with {}", ways.join(", or with "))
        };
        let on_gpu = |shortage: &Shortage| self.placement.entries[shortage.sites[0].0].name.is_gpu();
        if self.setup.devices != [DeviceName::Auto] && self.placement.shortages(&plan.footprints).iter().all(on_gpu) {
            advice += &format!(". {DEVICE} auto puts what a GPU cannot hold on other GPUs or the CPU");
        }
        Ok(advice)
    }

    /// The cache types that are worth offering in place of a demand's, the best first. The mixed type takes a quarter less
    /// than `q8_0`, and errs far less than `q4_0`.
    pub(super) fn smaller_cache_types(&self, demand: Demand) -> impl Iterator<Item = CacheType> {
        let can_narrow = self.models.head_unfit_for_blocks().is_none();
        let is_smaller = move |kind: &CacheType| can_narrow && kind.pair_bits() < demand.kv_type.pair_bits();
        [CacheType::Q8_0_Q4_0, CacheType::Q4_0].into_iter().filter(is_smaller)
    }

    /// The size of the target's file, were all its tensors to shrink alike until every site fits.
    pub(super) fn largest_file(&self, plan: &Plan) -> Option<u64> {
        let model = &self.models.target;
        let mut weights = sums(&Vec::from_iter(model.layers.iter().map(weight_bytes)), &plan.split);
        *weights.last_mut()? += model.output.bytes() as u64;
        let shares = self.placement.shortages(&plan.footprints).into_iter().map(|shortage| {
            let held: u64 = shortage.sites.iter().filter_map(|site| weights.get(site.0)).sum();
            1.0 - shortage.bytes() as f64 / held as f64
        });
        let tied = std::ptr::eq(model.embedding.bytes(), model.output.parts[0].bytes());
        let whole = model.weight_bytes() + if tied { 0 } else { model.embedding.byte_count() };
        let bytes = shares.fold(1.0, f64::min) * whole as f64;
        // No type has much under two bits a weight.
        let tensors = model.layers.iter().flat_map(|layer| layer.tensors());
        let least = tensors.map(|tensor| tensor.rows * tensor.columns).sum::<usize>() / 4;
        (bytes >= least as f64).then_some(bytes as u64)
    }
}

/// The largest value that passes, given that all below one that passes do too.
pub fn largest(mut range: std::ops::Range<usize>, passes: impl Fn(usize) -> Result<bool>) -> Result<Option<usize>> {
    let mut best = None;
    while !range.is_empty() {
        let middle = range.start.midpoint(range.end);
        if passes(middle)? {
            (best, range.start) = (Some(middle), middle + 1);
        } else {
            range.end = middle;
        }
    }
    Ok(best)
}
