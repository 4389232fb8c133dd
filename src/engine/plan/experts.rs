//! Cards that cannot hold all their routed experts keep a cache of them, in the room that is left.

use anyhow::Result;
use indicatif::HumanBytes;

use super::{Allowance, Plan, Planner};
use crate::backend::{ExpertCache, ExpertShare};
use crate::model::Site;
use crate::support::setting::EXPERT_CACHE;

/// The slots are one allocation, whose end is rounded up.
const SLACK_BYTES: u64 = 4096;

impl Plan {
    pub fn has_expert_cache(&self) -> bool {
        self.experts.iter().flatten().any(|share| share.host_bytes > 0)
    }
}

impl Planner<'_> {
    pub(super) fn has_experts(&self) -> bool {
        self.models.target.experts().next().is_some()
    }

    /// Each card's cache then has about the same share of its experts.
    pub(super) fn split_by_room(&self) -> Vec<usize> {
        let rooms = Vec::from_iter((0..self.placement.target_sites).map(|site| self.placement.fair_share(Site(site))));
        let mut split = vec![1; rooms.len()];
        for _ in rooms.len()..self.models.target.layers.len() {
            let roomiest = (0..rooms.len()).rev().max_by_key(|&site| rooms[site] / (split[site] as u64 + 1));
            split[roomiest.expect("there is a site")] += 1;
        }
        split
    }

    pub(super) fn enlarge_expert_caches(&self, plan: Plan) -> Result<Plan> {
        if plan.demand.expert_cache != ExpertCache::OneLayer {
            return Ok(plan);
        }
        let allowances = plan.experts.iter().zip(&plan.allowances).enumerate().map(|(site, (share, &allowance))| {
            let spare = self.placement.spare(Site(site), &plan.footprints).saturating_sub(SLACK_BYTES);
            let expert_cache = share.map_or(ExpertCache::All, |share| ExpertCache::Bytes(share.card_bytes + spare));
            Allowance { expert_cache, ..allowance }
        });
        self.price_with(plan.demand, plan.split.clone(), allowances.collect())
    }

    pub(super) fn expert_notices(&self, plan: &Plan) -> Vec<String> {
        if self.setup.expert_cache.is_some() {
            let is_idle = plan.experts.iter().all(Option::is_none);
            return Vec::from_iter(
                is_idle.then(|| format!("{EXPERT_CACHE} has no effect: no routed experts are on a GPU")),
            );
        }
        let sites = self.placement.entries.iter().zip(&plan.experts);
        let cached = sites.filter_map(|(entry, share)| Some((entry.name, share.filter(|share| share.host_bytes > 0)?)));
        cached.map(|(name, share)| format!("{name} keeps an expert cache: {}", describe_experts(share))).collect()
    }
}

pub fn describe_experts(ExpertShare { experts, on_card, card_bytes, host_bytes }: ExpertShare) -> String {
    let (share, [on_the_card, on_the_host]) = (100 * on_card / experts, [card_bytes, host_bytes].map(HumanBytes));
    match host_bytes {
        0 => format!("all {experts} experts are on the card ({on_the_card})"),
        _ => format!(
            "{share}% of {experts} experts on the card ({on_the_card}), and all in {on_the_host} of host memory"
        ),
    }
}
