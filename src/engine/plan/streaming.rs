//! Cards that cannot hold their layers' dense matrices keep as many as fit, and stream the rest in each pass.
//!
//! Such a placement is chosen with every matrix streamed, which is the least that it needs. Trees, passes and resident
//! matrices then take the room that is left, in that order.

use anyhow::Result;
use indicatif::{DecimalBytes, HumanBytes};

use super::{Allowance, Demand, Plan, Planner};
use crate::budget;
use crate::decode::Budget;
use crate::model::Site;
use crate::support::setting::{BUDGET, CTX, KV_TYPE};

/// The nodes that `auto` gets room for, from each streamed share on. The bus takes as long for one row as for 256, but
/// the room for a 27B's 255 nodes is another GiB to stream, which pays only where much streams already.
const WIDE_BUDGETS: [(f64, usize); 2] = [(0.5, 255), (0.25, 127)];
/// A change is named in the notice only if it saves this share of what streams.
const WORTH_NAMING: f64 = 0.03;
/// A shorter context is offered only down to this.
const USEFUL_CONTEXT: usize = 4096;

impl Plan {
    /// About what share of the layers' dense matrices streams, if any does.
    pub fn streamed_share(&self) -> Option<f64> {
        self.demand.streamed_share
    }

    /// The bytes that all cards upload in each pass.
    pub fn streamed_bytes(&self) -> u64 {
        self.footprints.iter().map(|footprint| footprint.streamed).sum()
    }
}

impl Planner<'_> {
    /// Notes how much of the model a plan will stream, and gives `auto` room for the trees that this makes worth having.
    pub(super) fn widen_trees(&mut self, mut plan: Plan) -> Result<Plan> {
        if plan.streamed_bytes() == 0 {
            return Ok(plan);
        }
        let share = self.fill_cards(&plan)?.streamed_bytes() as f64 / plan.streamed_bytes() as f64;
        plan.demand.streamed_share = Some(share);
        // With experts each node brings uploads of its own, and on the CPU each takes time.
        if self.has_experts() || !self.placement.is_on_gpu() {
            return Ok(plan);
        }
        for (_, nodes) in WIDE_BUDGETS.into_iter().filter(|&(least, _)| share >= least) {
            if self.setup.budget == Budget::Auto && plan.demand.budget > 0 {
                let wider = self.price(Demand { budget: nodes, ..plan.demand }, plan.split.clone())?;
                if !self.placement.shortages(&wider.footprints).is_empty() {
                    continue;
                }
                plan = wider;
            }
            self.placement.wide_budget = Some(nodes);
            break;
        }
        Ok(plan)
    }

    /// Keeps as many matrices on each card as a plan that streams them all has room for.
    pub(super) fn keep_what_fits(&self, plan: Plan) -> Result<Plan> {
        if plan.demand.streamed_share.is_some() { self.fill_cards(&plan) } else { Ok(plan) }
    }

    fn fill_cards(&self, plan: &Plan) -> Result<Plan> {
        let allowances = plan.allowances.iter().enumerate().map(|(site, &allowance)| {
            let spare = self.placement.spare(Site(site), &plan.footprints);
            Allowance { resident_bytes: Some(spare.min(self.setup.resident_weights.unwrap_or(u64::MAX))), ..allowance }
        });
        self.price_with(plan.demand, plan.split.clone(), allowances.collect())
    }

    /// Says how much streams, and what would make it less. Each setting that it names has been priced.
    pub(super) fn streaming_notice(&self, plan: &Plan) -> Result<Option<String>> {
        let (demand, streamed) = (plan.demand, plan.streamed_bytes());
        if streamed == 0 {
            return Ok(None);
        }
        let sites = self.placement.entries.iter().zip(&plan.footprints).filter(|(_, footprint)| footprint.streamed > 0);
        let uploads =
            sites.map(|(entry, footprint)| format!("{} streams {}", entry.name, HumanBytes(footprint.streamed)));
        let uploads = Vec::from_iter(uploads).join(" and ");

        let (context, budget) = (USEFUL_CONTEXT.max(demand.context / 2), budget::most_nodes(Budget::Auto, true));
        let cache = self.smaller_cache_types(demand).next();
        let changes = [
            cache.map(|kv_type| (format!("{KV_TYPE} {kv_type}"), Demand { kv_type, ..demand })),
            (context < demand.context).then(|| (format!("{CTX} {context}"), Demand { context, ..demand })),
            (budget < demand.budget).then(|| (format!("{BUDGET} {budget}"), Demand { budget, ..demand })),
        ];
        let mut ways = Vec::new();
        for (flag, changed) in changes.into_iter().flatten() {
            let less = self.fill_cards(&self.price(changed, plan.split.clone())?)?.streamed_bytes();
            if less == 0 {
                ways.push(format!("nothing with {flag}"));
            } else if (less as f64) < (1.0 - WORTH_NAMING) * streamed as f64 {
                ways.push(format!("about {} less with {flag}", HumanBytes(streamed - less)));
            }
        }
        let whole = self
            .price(Demand { streamed_share: None, budget: budget.min(demand.budget), ..demand }, plan.split.clone())?;
        ways.push(
            match self.largest_file(&whole).filter(|_| !self.has_experts() && self.setup.resident_weights.is_none()) {
                Some(bytes) => format!("nothing with a file of this model of about {} or less", DecimalBytes(bytes)),
                None => "less with a smaller file of this model".to_owned(),
            },
        );
        Ok(Some(format!("{uploads} of weights from host memory in each pass. That would be {}", ways.join(", or "))))
    }
}
