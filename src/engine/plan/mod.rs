//! The memory plan: what each device would hold, known before any weight is read.

mod advice;
mod context;
mod division;
mod experts;
mod parallel;
mod passes;
mod streaming;

use std::cmp::Reverse;

use anyhow::Result;
use indicatif::HumanBytes;

pub use self::experts::describe_experts;
use super::models::Models;
use super::placement::{Placement, Shortage};
use super::setup::{DeviceName, Setup, comma_list};
use crate::backend::{
    Arithmetic, Blueprint, CacheType, Capacity, DevicePlan, ExpertCache, ExpertShare, Footprint, Sequence, Streaming,
};
use crate::budget;
use crate::decode::Budget;
use crate::draft::{DraftModel, Room};
use crate::model::{Site, StagePlan, Staged};
use crate::support::setting::{CTX, DEVICE, MAX_MEMORY, SPLIT};
use crate::support::{Monitor, refuse};

/// The settings that decide how much memory is needed.
#[derive(Clone, Copy)]
struct Demand {
    context: usize,
    /// Zero leaves the draft out.
    budget: usize,
    slots: usize,
    kv_type: CacheType,
    prefill_rows: usize,
    expert_cache: ExpertCache,
    /// If set, dense matrices may stream, and about this share of them will.
    streamed_share: Option<f64>,
    /// Whether the draft may take memory that only makes it quicker.
    has_spare_memory: bool,
}

/// How much of its weights one site may keep.
#[derive(Clone, Copy)]
struct Allowance {
    expert_cache: ExpertCache,
    /// The most bytes of the layers' dense matrices. `None` keeps them all.
    resident_bytes: Option<u64>,
}

/// Both models, written into one blueprint per site and priced there.
pub struct Design {
    pub device_plans: Vec<Box<dyn DevicePlan>>,
    pub target: Staged,
    pub draft: Option<Box<dyn DraftModel>>,
    pub capacity: Capacity,
    /// The most cells beyond its committed length that a run writes in a step.
    pub overhang: usize,
}

pub struct Plan {
    pub context: usize,
    /// The most nodes in a tree, root excluded.
    pub budget: usize,
    pub slots: usize,
    pub split: Vec<usize>,
    /// One per site.
    pub footprints: Vec<Footprint>,
    /// One per site.
    pub experts: Vec<Option<ExpertShare>>,
    /// The arithmetic that a prompt will get. It is f16 wherever no matmul runs in int8.
    pub prefill: Arithmetic,
    /// What it was priced for.
    demand: Demand,
    allowances: Vec<Allowance>,
    /// Loading takes it.
    pub(super) design: Option<Design>,
}

/// The largest trees that a budget stands for.
pub fn most_nodes(budget: Budget, setup: &Setup, models: &Models, placement: &Placement) -> usize {
    let wide = placement.wide_budget.filter(|_| budget == Budget::Auto);
    let nodes = wide.unwrap_or_else(|| budget::most_nodes(budget, placement.is_on_gpu()));
    if models.draft.is_some() || setup.scripted { nodes } else { 0 }
}

/// Finds a placement that fits, and leaves it arranged.
pub struct Planner<'a> {
    pub setup: &'a Setup,
    pub models: &'a Models,
    pub placement: &'a mut Placement,
    pub monitor: &'a dyn Monitor,
}

impl Planner<'_> {
    /// Settles the placement and the kernels. What cannot fit is refused, with the numbers and with what would.
    pub fn plan(&mut self, context: usize) -> Result<Plan> {
        self.settle(context, Self::replace_failing_kernels)
    }

    /// The same, taking each card's own kernels on trust, so that nothing is compiled or run.
    pub fn dry_plan(&mut self, context: usize) -> Result<Plan> {
        let plan = self.settle(context, |_, _| Ok(false))?;
        let mut device_plans = plan.design.iter().flat_map(|design| &design.device_plans);
        if self.setup.rehearses {
            device_plans.try_for_each(|device_plan| device_plan.rehearse())?;
        }
        Ok(plan)
    }

    fn settle(&mut self, context: usize, must_replan: fn(&mut Self, &Plan) -> Result<bool>) -> Result<Plan> {
        let limit = self.models.target.context_limit;
        if !(2..=limit).contains(&context) {
            refuse!("{CTX} {context} is out of range: this model takes 2 to {limit}");
        }
        loop {
            let (plan, notice) = self.choose(context)?;
            let (plan, slower) = self.enlarge_passes(plan)?;
            let plan = self.enlarge_expert_caches(self.keep_what_fits(self.offer_spare_memory(plan)?)?)?;
            if !must_replan(self, &plan)? {
                notice
                    .iter()
                    .chain(&slower)
                    .chain(&self.arithmetic_notice(&plan))
                    .chain(&self.streaming_notice(&plan)?)
                    .chain(&self.expert_notices(&plan))
                    .for_each(|notice| self.monitor.notice(notice));
                self.placement.settle(self.setup, self.monitor);
                return Ok(plan);
            }
        }
    }

    /// Lets a draft on a card have what it can use, if that leaves every weight there.
    fn offer_spare_memory(&self, plan: Plan) -> Result<Plan> {
        let is_short = plan.demand.streamed_share.is_some() || plan.has_expert_cache();
        let gains = self.placement.entries[self.placement.draft_site.0].device.gains_from_scanning();
        if is_short || !gains || !self.placement.is_on_gpu() {
            return Ok(plan);
        }
        let larger = self.price(Demand { has_spare_memory: true, ..plan.demand }, plan.split.clone())?;
        Ok(if self.placement.shortages(&larger.footprints).is_empty() { larger } else { plan })
    }

    /// Other kernels lay out their memory differently, so a change calls for a new plan.
    fn replace_failing_kernels(&mut self, plan: &Plan) -> Result<bool> {
        for (site, device_plan) in plan.design.iter().flat_map(|design| &design.device_plans).enumerate() {
            if let Some(device) = device_plan.self_test(&self.setup.self_test_command)? {
                self.placement.replace(self.placement.entries[site].name, &device);
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Arranges the first choice of devices that fits. Returns its plan, and what the user should hear of it.
    fn choose(&mut self, context: usize) -> Result<(Plan, Option<String>)> {
        let (mut choices, layers) = (self.placement.choices(self.setup), self.models.target.layers.len());
        self.check_split(choices[0].len())?;
        choices.retain(|names| names.len() <= layers);
        let (mut first_obstacle, mut misses) = (None, Vec::new());
        for (names, expert_cache, streams) in self.attempts(&choices) {
            self.placement.arrange(names);
            let plan =
                self.divide(Demand { expert_cache, streamed_share: streams.then_some(1.0), ..self.demand(context) })?;
            let shortages = self.placement.shortages(&plan.footprints);
            let Some(shortage) = shortages.first() else {
                let notice = self.describe_choice(names, &plan, first_obstacle);
                return Ok((self.widen_trees(plan)?, notice));
            };
            first_obstacle.get_or_insert_with(|| self.describe_shortage(shortage, context));
            misses.push((shortages.iter().map(Shortage::bytes).sum::<u64>(), names, plan));
        }
        let (_, names, plan) = misses.into_iter().min_by_key(|miss| miss.0).expect("one device can take any model");
        self.placement.arrange(names);
        let obstacle = self.describe_shortage(&self.placement.shortages(&plan.footprints)[0], context);
        let nearest = format!("no placement fits. With {}, which comes nearest, ", flags(names, &plan));
        refuse!("{}{obstacle}. {}", if choices.len() > 1 { &nearest } else { "" }, self.advice(&plan)?)
    }

    /// The ways to hold the model, in the order in which they are tried: the devices, what the cards keep of the experts,
    /// and whether dense matrices stream. An expert cache comes before streaming, since a token needs few of its experts
    /// and most of those are hits. Streaming comes before layers on the CPU, which are slow for trees and prompts.
    fn attempts<'c>(&self, choices: &'c [Vec<DeviceName>]) -> Vec<(&'c [DeviceName], ExpertCache, bool)> {
        let least = if self.has_experts() { ExpertCache::OneLayer } else { ExpertCache::All };
        let [most, least] =
            [ExpertCache::All, least].map(|own| self.setup.expert_cache.map_or(own, ExpertCache::Bytes));
        let (cards, others): (Vec<_>, Vec<_>) =
            choices.iter().map(Vec::as_slice).partition(|names| names.iter().all(|name| name.is_gpu()));
        // The more cards there are, the less is left in host memory.
        let mut most_cards_first = cards.clone();
        most_cards_first.sort_by_key(|names| Reverse(names.len()));
        let with = |lists: &[&'c [DeviceName]], cache, streams| {
            Vec::from_iter(lists.iter().map(|&names| (names, cache, streams)))
        };
        let is_named = self.setup.devices != [DeviceName::Auto];
        let mut attempts = [
            with(&cards, most, false),
            if least == most { Vec::new() } else { with(&most_cards_first, least, false) },
            with(&most_cards_first, least, true),
            with(&others, least, false),
            if is_named { with(&others, least, true) } else { Vec::new() },
        ]
        .concat();
        attempts.retain(|&(names, _, streams)| match names.iter().any(|name| name.is_gpu()) {
            true => streams || self.setup.resident_weights.is_none(),
            false => !streams,
        });
        attempts
    }

    fn check_split(&self, sites: usize) -> Result<()> {
        let (layers, asked) = (self.models.target.layers.len(), &self.setup.split);
        if sites > layers {
            refuse!("{DEVICE} lists {sites} devices, but the model has only {layers} layers");
        }
        let sum = asked.iter().fold(0_usize, |sum, &part| sum.saturating_add(part));
        if !asked.is_empty() && sum != layers {
            refuse!("{SPLIT} {} adds up to {sum} layers, but the model has {layers}", comma_list(asked));
        }
        Ok(())
    }

    /// What a budget of `auto` stands for depends on the devices.
    fn demand(&self, context: usize) -> Demand {
        let budget = most_nodes(self.setup.budget, self.setup, self.models, self.placement);
        let (slots, kv_type, prefill_rows) = (self.setup.parallel, self.setup.cache_type, passes::LEAST_PREFILL_ROWS);
        Demand {
            context,
            budget,
            slots,
            kv_type,
            prefill_rows,
            expert_cache: ExpertCache::All,
            streamed_share: None,
            has_spare_memory: false,
        }
    }

    fn price(&self, demand: Demand, split: Vec<usize>) -> Result<Plan> {
        let allowance =
            Allowance { expert_cache: demand.expert_cache, resident_bytes: demand.streamed_share.map(|_| 0) };
        self.price_with(demand, split, vec![allowance; self.placement.entries.len()])
    }

    /// Prices a demand with an allowance of its own for each site.
    fn price_with(&self, demand: Demand, split: Vec<usize>, allowances: Vec<Allowance>) -> Result<Plan> {
        let Demand { context, budget, slots, kv_type, prefill_rows, has_spare_memory, .. } = demand;
        let rows = budget::most_rows(self.setup.budget, budget, slots);
        let mut blueprints = vec![Blueprint::default(); allowances.len()];
        let (model, draft) = (&self.models.target, self.models.draft.as_ref().filter(|_| budget > 0));
        let stages: Vec<(Site, usize)> = (0..).map(Site).zip(split.iter().copied()).collect();
        let layout = StagePlan {
            stages: &stages,
            sequence: Sequence { context, tree_nodes: budget + 1, forest_nodes: rows, kv_type },
            rows,
            prefill_rows,
            short_prompt_tokens: self.short_prompt_tokens(),
            taps: draft.map_or(&[], |draft| draft.taps()),
        };
        let target = Staged::install(model, &layout, &mut blueprints);
        // So far the blueprints hold the target's layers and then its output matrix, which a draft reads too.
        for (site, (blueprint, allowance)) in blueprints.iter_mut().zip(&allowances).enumerate() {
            let matrices = blueprint.matrices.len() - usize::from(target.output.0 == Site(site));
            let streaming = allowance.resident_bytes.map(|resident_bytes| Streaming { matrices, resident_bytes });
            (blueprint.expert_cache, blueprint.streaming) = (allowance.expert_cache, streaming.unwrap_or_default());
            if self.setup.prefill != Some(Arithmetic::F16) {
                blueprint.int8_matrices = 0..matrices;
            }
        }
        let room = Room {
            site: self.placement.draft_site,
            context,
            budget,
            slots,
            rows,
            kv_type,
            prefill_rows,
            has_spare_memory,
        };
        let draft = draft.and_then(|draft| draft.install((model, &target), room, &mut blueprints));
        let (capacity, overhang) = parallel::share(&mut blueprints, context, slots);

        let device_plans =
            self.placement.entries.iter().zip(blueprints).map(|(entry, blueprint)| entry.device.plan(blueprint));
        let device_plans = device_plans.collect::<Result<Vec<_>>>()?;
        let footprints = device_plans.iter().map(|device_plan| device_plan.footprint()).collect();
        let experts = device_plans.iter().map(|device_plan| device_plan.experts()).collect();
        let uses_int8 = device_plans.iter().any(|device_plan| device_plan.uses_int8());
        Ok(Plan {
            context,
            budget,
            slots,
            split,
            footprints,
            experts,
            prefill: if uses_int8 { Arithmetic::Int8 } else { Arithmetic::F16 },
            demand,
            allowances,
            design: Some(Design { device_plans, target, draft, capacity, overhang }),
        })
    }

    /// Nothing if the user chose everything, or if the machine's only card takes it all.
    fn describe_choice(&self, names: &[DeviceName], plan: &Plan, obstacle: Option<String>) -> Option<String> {
        if self.setup.devices != [DeviceName::Auto] {
            let divided = names.len() > 1 && self.setup.split.is_empty();
            return divided.then(|| format!("dividing the layers by free memory: {SPLIT} {}", comma_list(&plan.split)));
        }
        match obstacle.filter(|_| names.len() > 1 || !plan.has_expert_cache() && plan.streamed_bytes() == 0) {
            Some(obstacle) => Some(format!("using {}: alone, {obstacle}", flags(names, plan))),
            None => (self.placement.card_count() > 1)
                .then(|| format!("using {}, which has the most free memory", flags(names, plan))),
        }
    }

    fn describe_shortage(&self, Shortage { sites, needed, limit, capped }: &Shortage, context: usize) -> String {
        format!(
            "{} needs {} at a context of {context}, but {} {}",
            self.placement.entries[sites[0].0].name,
            describe_footprint(*needed),
            if *capped { format!("{MAX_MEMORY} allows") } else { "has room for".to_owned() },
            HumanBytes(*limit)
        )
    }
}

/// The flags that ask for a placement by name.
fn flags(names: &[DeviceName], plan: &Plan) -> String {
    let split = if names.len() > 1 { format!(" {SPLIT} {}", comma_list(&plan.split)) } else { String::new() };
    format!("{DEVICE} {}{split}", comma_list(names))
}

pub fn describe_footprint(footprint: Footprint) -> String {
    let Footprint { weights, caches, state, work, streamed } = footprint;
    let beside = if streamed > 0 { format!("; {} more are streamed", HumanBytes(streamed)) } else { String::new() };
    let [total, weights, caches, state, work] = [footprint.total(), weights, caches, state, work].map(HumanBytes);
    format!("{total} (weights {weights}, caches {caches}, state {state}, work space {work}{beside})")
}
