//! Cards that cannot hold all their routed experts keep a cache of them, in the room that is left.

use anyhow::Result;
use indicatif::HumanBytes;

use super::{Plan, Planner};
use crate::backend::{ExpertCache, ExpertShare};
use crate::engine::DeviceName;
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

    /// The choices of devices in the order in which they are tried. A cache on all the cards comes before any layer on
    /// the CPU, since a token needs few of its experts and most of those are hits.
    pub(super) fn with_expert_caches<'c>(
        &self,
        choices: &'c [Vec<DeviceName>],
    ) -> Vec<(&'c [DeviceName], ExpertCache)> {
        let with = |cache| move |names: &'c Vec<DeviceName>| (&names[..], cache);
        if let Some(bytes) = self.setup.expert_cache {
            return choices.iter().map(with(ExpertCache::Bytes(bytes))).collect();
        }
        if !self.has_experts() {
            return choices.iter().map(with(ExpertCache::All)).collect();
        }
        let (cards, others): (Vec<_>, Vec<_>) =
            choices.iter().partition(|names| names.iter().all(|name| name.is_gpu()));
        let cached = cards.iter().rev().chain(&others).copied().map(with(ExpertCache::OneLayer));
        cards.iter().copied().map(with(ExpertCache::All)).chain(cached).collect()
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
        let caches = plan.experts.iter().enumerate().map(|(site, share)| {
            let spare = self.placement.spare(Site(site), &plan.footprints).saturating_sub(SLACK_BYTES);
            share.map_or(ExpertCache::All, |share| ExpertCache::Bytes(share.card_bytes + spare))
        });
        self.price_with(plan.demand, plan.split.clone(), &caches.collect::<Vec<_>>())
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
