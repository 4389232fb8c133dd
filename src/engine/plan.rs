//! The memory plan: what each device would hold, known before any weight is read.

use anyhow::Result;
use indicatif::HumanBytes;

use super::Pair;
use super::setup::comma_list;
use crate::backend::{Blueprint, Footprint, KvType, Sequence};
use crate::draft::{Proposer, Room};
use crate::model::{Layout, Site, Staged};
use crate::support::refuse;

/// The settings that decide how much memory is needed.
#[derive(Clone, Copy)]
struct Demand<'a> {
    context: usize,
    /// Zero leaves the draft out.
    budget: usize,
    kv_type: KvType,
    split: &'a [usize],
}

/// Both models, written into one blueprint per site.
pub struct Design {
    pub blueprints: Vec<Blueprint>,
    pub target: Staged,
    pub proposer: Option<Box<dyn Proposer>>,
}

pub struct Plan {
    pub context: usize,
    /// The most nodes in a tree, root excluded.
    pub budget: usize,
    pub split: Vec<usize>,
    /// One per site.
    pub footprints: Vec<Footprint>,
}

impl Pair {
    /// Refuses a placement that cannot fit, with the numbers and with what would.
    pub fn plan(&self, context: usize) -> Result<Plan> {
        let limit = self.models.target.context_limit;
        if !(2..=limit).contains(&context) {
            refuse!("--ctx {context} is out of range: this model takes 2 to {limit}");
        }
        let budget = self.shape(self.setup.budget, false).budget;
        let demand = Demand { context, budget, kv_type: self.setup.kv_type, split: &[] };
        let split = self.split(demand)?;
        let demand = Demand { split: &split, ..demand };
        let footprints = self.price(demand)?;
        if let Some(site) = self.loads(&footprints).position(|load| load > 1.0) {
            let (entry, needed) = (&self.placement.entries[site], footprints[site]);
            let capped = entry.name.is_gpu() && entry.limit == self.setup.max_memory;
            refuse!(
                "{} needs {} at a context of {context}, but {} {}. {}",
                entry.name,
                describe_footprint(needed),
                if capped { "--max-memory allows" } else { "has room for" },
                HumanBytes(entry.limit.unwrap_or_default()),
                self.advice(demand)?
            );
        }
        Ok(Plan { context, budget, split, footprints })
    }

    pub(super) fn design_for(&self, plan: &Plan) -> Design {
        self.design(Demand {
            context: plan.context,
            budget: plan.budget,
            kv_type: self.setup.kv_type,
            split: &plan.split,
        })
    }

    fn design(&self, Demand { context, budget, kv_type, split }: Demand<'_>) -> Design {
        let mut blueprints = vec![Blueprint::default(); self.placement.entries.len()];
        let (model, draft) = (&self.models.target, self.models.draft.as_ref().filter(|_| budget > 0));
        let stages: Vec<(Site, usize)> = (0..).map(Site).zip(split.iter().copied()).collect();
        let layout = Layout {
            stages: &stages,
            sequence: Sequence { context, tree_nodes: budget + 1, kv_type },
            rows: budget + 1,
            taps: draft.map_or(&[], |draft| draft.taps()),
        };
        let target = Staged::install(model, &layout, &mut blueprints);
        let room = Room { site: self.placement.draft_site, context, budget, kv_type };
        let proposer = draft.map(|draft| draft.install((model, &target), room, &mut blueprints));
        Design { blueprints, target, proposer }
    }

    fn price(&self, demand: Demand<'_>) -> Result<Vec<Footprint>> {
        let blueprints = self.design(demand).blueprints;
        self.placement
            .entries
            .iter()
            .zip(&blueprints)
            .map(|(entry, blueprint)| entry.device.footprint(blueprint))
            .collect()
    }

    /// Each site's bytes as a share of its limit.
    fn loads(&self, footprints: &[Footprint]) -> impl Iterator<Item = f64> {
        let limits = self.placement.entries.iter().map(|entry| entry.limit.unwrap_or(u64::MAX).max(1));
        footprints.iter().zip(limits).map(|(footprint, limit)| footprint.total() as f64 / limit as f64)
    }

    fn fits(&self, demand: Demand<'_>) -> Result<bool> {
        Ok(self.loads(&self.price(demand)?).all(|load| load <= 1.0))
    }

    fn split(&self, demand: Demand<'_>) -> Result<Vec<usize>> {
        let (layers, sites, asked) = (self.models.target.layers.len(), self.placement.target_sites, &self.setup.split);
        if sites > layers {
            refuse!("--device lists {sites} devices, but the model has only {layers} layers");
        }
        if asked.is_empty() {
            return if sites == 1 { Ok(vec![layers]) } else { self.balance(demand) };
        }
        let sum = asked.iter().fold(0_usize, |sum, &part| sum.saturating_add(part));
        if sum != layers {
            refuse!("--split {} adds up to {sum} layers, but the model has {layers}", comma_list(asked));
        }
        Ok(asked.clone())
    }

    /// Fills the GPUs to the same share of their room. A CPU listed beside them takes only what they cannot hold.
    fn balance(&self, demand: Demand<'_>) -> Result<Vec<usize>> {
        let entries = self.placement.target_entries();
        let (gpus, cpus): (Vec<usize>, Vec<usize>) = (0..entries.len()).partition(|&site| entries[site].name.is_gpu());
        let mut split = vec![1; entries.len()];
        let takers = if gpus.is_empty() { &cpus } else { &gpus };
        for &site in takers.iter().cycle().take(self.models.target.layers.len() - entries.len()) {
            split[site] += 1;
        }
        let loads = |split: &[usize]| anyhow::Ok(Vec::from_iter(self.loads(&self.price(Demand { split, ..demand })?)));
        loop {
            let now = loads(&split)?;
            let by_load = |left: &&usize, right: &&usize| now[**left].total_cmp(&now[**right]);
            let fullest = gpus.iter().filter(|&&site| split[site] > 1).max_by(by_load);
            let (Some(&from), Some(&emptiest)) = (fullest, gpus.iter().min_by(by_load)) else { break };
            split[from] -= 1;
            split[emptiest] += 1;
            if loads(&split)?[emptiest] < now[from] {
                continue;
            }
            let spill = cpus.first().copied().filter(|_| now[from] > 1.0);
            split[emptiest] -= 1;
            split[spill.unwrap_or(from)] += 1;
            if spill.is_none() {
                break;
            }
        }
        self.monitor.notice(&format!("dividing the layers by free memory: --split {}", comma_list(&split)));
        Ok(split)
    }

    /// The single changes that would make it fit.
    fn advice(&self, demand: Demand<'_>) -> Result<String> {
        let mut ways = Vec::new();
        if let Some(context) = largest(2..demand.context, |context| self.fits(Demand { context, ..demand }))? {
            ways.push(format!("--ctx {context}"));
        }
        if self.models.head_unfit_for_q8_0().is_none() && self.fits(Demand { kv_type: KvType::Q8_0, ..demand })? {
            ways.push("--kv-type q8_0".to_owned());
        }
        match largest(0..demand.budget, |budget| self.fits(Demand { budget, ..demand }))? {
            Some(0) => ways.push("--draft none".to_owned()),
            Some(budget) => ways.push(format!("--budget {budget}")),
            None => {}
        }
        Ok(if ways.is_empty() {
            "No one change of context, budget or cache type would fit: use a smaller file, or list more devices"
                .to_owned()
        } else {
            format!("It would fit with {}", ways.join(", or with "))
        })
    }
}

/// The largest value that passes, given that all below one that passes do too.
fn largest(mut range: std::ops::Range<usize>, passes: impl Fn(usize) -> Result<bool>) -> Result<Option<usize>> {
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

pub fn describe_footprint(footprint: Footprint) -> String {
    let Footprint { weights, caches, state, work } = footprint;
    let [total, weights, caches, state, work] = [footprint.total(), weights, caches, state, work].map(HumanBytes);
    format!("{total} (weights {weights}, caches {caches}, state {state}, work space {work})")
}
