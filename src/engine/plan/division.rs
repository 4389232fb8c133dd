//! Divides the target's layers among its devices.
//!
//! Pricing a split means writing out both models, so it is done only a few times. The search runs on an estimate of each
//! layer's bytes, and each price corrects what the estimate leaves out: the draft, the output matrix and the work space.

use std::iter::repeat;

use anyhow::Result;

use super::{Demand, Plan, Planner};
use crate::backend::{DELTA_HEAD, ExpertCache};
use crate::engine::placement::Shortage;
use crate::model::{Layer, Mixer, Site};

/// Two to four are usual.
const MOST_PRICES: usize = 16;
/// More than one layer adds to a site's overhead.
const JUMP: u64 = 64 << 20;

/// One of the target's sites.
#[derive(Clone, Copy)]
struct Bin {
    limit: u64,
    is_cpu: bool,
    /// Its bytes beyond the estimate of its layers.
    overhead: i64,
}

/// What a split is judged by, in order: bytes over the limits, bytes on the CPU, and how unevenly the sites are filled.
/// Each is a sum over the sites.
type Cost = [u128; 3];

impl Bin {
    fn cost(self, layer_bytes: u64) -> Cost {
        let (bytes, limit) = (u128::from(layer_bytes.saturating_add_signed(self.overhead)), u128::from(self.limit));
        // A sum of squares is least when its terms are alike.
        [
            bytes.saturating_sub(limit).pow(2),
            if self.is_cpu { layer_bytes.into() } else { 0 },
            bytes.pow(2) / limit.max(1),
        ]
    }
}

fn add(left: Cost, right: Cost) -> Cost {
    std::array::from_fn(|term| left[term] + right[term])
}

/// The split of least cost that gives each bin a layer or more.
fn cheapest_split(layers: &[u64], bins: &[Bin]) -> Vec<usize> {
    // For each number of layers, the best way to put them into the bins so far.
    let mut best: Vec<Option<(Cost, Vec<usize>)>> = vec![None; layers.len() + 1];
    best[0] = Some(Default::default());
    for bin in bins {
        let with_bin = |end: usize| {
            let mut bytes = 0;
            let ways = (0..end).rev().filter_map(|start| {
                bytes += layers[start];
                best[start].as_ref().map(|(cost, split)| (add(*cost, bin.cost(bytes)), split, end - start))
            });
            ways.min().map(|(cost, split, count)| (cost, [&split[..], &[count]].concat()))
        };
        best = (0..=layers.len()).map(with_bin).collect();
    }
    best.pop().flatten().expect("there are no more bins than layers").1
}

/// The sum of each site's layers.
pub fn sums(mut layers: &[u64], split: &[usize]) -> Vec<u64> {
    split.iter().map(|&count| layers.split_off(..count).expect("a split adds up").iter().sum()).collect()
}

pub fn weight_bytes(layer: &Layer) -> u64 {
    layer.tensors().map(|tensor| tensor.byte_count() as u64).sum()
}

/// It errs on the low side, so that a split which may just fit is priced.
fn estimate(
    layer: &Layer,
    Demand { context, budget, slots, kv_type, expert_cache, streamed_share, .. }: Demand,
) -> u64 {
    let memory = match &layer.mixer {
        Mixer::Attention(attention) => context * attention.kv_heads * attention.head_size * kv_type.pair_bits() / 8,
        Mixer::DeltaNet(delta) => 4 * delta.value_heads * DELTA_HEAD * (slots * DELTA_HEAD + 2 * budget),
    };
    let cached = layer.feed_forward.experts().filter(|_| expert_cache != ExpertCache::All);
    let absent: usize = cached.iter().flat_map(|experts| experts.stacks()).map(|stack| stack.byte_count()).sum();
    memory as u64 + if streamed_share.is_some() { 0 } else { weight_bytes(layer) - absent as u64 }
}

impl Planner<'_> {
    /// Prices the user's split, or else the one that fills the GPUs to the same share of their room. A CPU listed beside
    /// them takes only what they cannot hold.
    pub(super) fn divide(&self, demand: Demand) -> Result<Plan> {
        if !self.setup.split.is_empty() {
            return self.price(demand, self.setup.split.clone());
        }
        if demand.streamed_share.is_some() {
            // The split that comes nearest to holding everything leaves the least to stream.
            let plan = self.price(demand, self.divide(Demand { streamed_share: None, ..demand })?.split)?;
            if self.placement.shortages(&plan.footprints).is_empty() {
                return Ok(plan);
            }
        } else if demand.expert_cache != ExpertCache::All && self.has_experts() && self.placement.is_on_gpu() {
            let plan = self.price(demand, self.split_by_room())?;
            if self.placement.shortages(&plan.footprints).is_empty() {
                return Ok(plan);
            }
        }
        let mut search = Search::new(self, demand);
        search.follow_estimates(cheapest_split(&search.layers, &search.bins))?;
        while search.move_one_layer()? {}
        Ok(search.priced.swap_remove(0).plan)
    }

    /// Whether a split is quickly found that fits, starting from one that is thought to be near.
    pub(super) fn fits(&self, demand: Demand, near: &[usize]) -> Result<bool> {
        let mut search = Search::new(self, demand);
        if self.setup.split.is_empty() {
            search.follow_estimates(near.to_vec())?;
        } else {
            search.price(near.to_vec())?;
        }
        Ok(search.priced[0].lack == 0)
    }
}

struct Priced {
    /// The most bytes by which it is over any limit.
    lack: u64,
    cost: Cost,
    plan: Plan,
}

struct Search<'a> {
    planner: &'a Planner<'a>,
    demand: Demand,
    layers: Vec<u64>,
    bins: Vec<Bin>,
    /// The best comes first.
    priced: Vec<Priced>,
}

impl<'a> Search<'a> {
    fn new(planner: &'a Planner<'a>, demand: Demand) -> Self {
        let layers = planner.models.target.layers.iter().map(|layer| estimate(layer, demand)).collect();
        let bins = planner.placement.target_entries().iter().enumerate().map(|(site, entry)| Bin {
            limit: planner.placement.fair_share(Site(site)),
            is_cpu: !entry.name.is_gpu(),
            overhead: 0,
        });
        Self { planner, demand, layers, bins: bins.collect(), priced: Vec::new() }
    }

    /// False if that split has been priced before, or too many have.
    fn price(&mut self, split: Vec<usize>) -> Result<bool> {
        if self.priced.len() == MOST_PRICES || self.priced.iter().any(|known| known.plan.split == split) {
            return Ok(false);
        }
        let (plan, mut cost) = (self.planner.price(self.demand, split)?, Cost::default());
        for ((bin, estimated), priced) in
            self.bins.iter_mut().zip(sums(&self.layers, &plan.split)).zip(&plan.footprints)
        {
            bin.overhead = priced.total() as i64 - estimated as i64;
            cost = add(cost, bin.cost(estimated));
        }
        let lack = self.planner.placement.shortages(&plan.footprints).iter().map(Shortage::bytes).max().unwrap_or(0);
        self.priced.push(Priced { lack, cost, plan });
        self.priced.sort_by_key(|known| (known.lack, known.cost));
        Ok(true)
    }

    fn follow_estimates(&mut self, mut split: Vec<usize>) -> Result<()> {
        while self.price(split)? {
            split = cheapest_split(&self.layers, &self.bins);
        }
        Ok(())
    }

    /// A site's overhead jumps with its first attention layer or tap, so the estimates can step over the best split.
    /// Tries a layer less on a site that is just too full, or else on the CPU. True if that was better.
    fn move_one_layer(&mut self) -> Result<bool> {
        let Priced { lack, plan, .. } = &self.priced[0];
        if *lack > JUMP + self.layers.iter().max().unwrap_or(&0) {
            return Ok(false);
        }
        let is_burdened = |site: usize| match lack {
            0 => self.bins[site].is_cpu,
            _ => plan.footprints[site].total() > self.bins[site].limit,
        };
        let (givers, takers): (Vec<usize>, Vec<usize>) = (0..self.bins.len()).partition(|&site| is_burdened(site));
        let best = plan.split.clone();
        for (&from, &to) in givers.iter().filter(|&&from| best[from] > 1).flat_map(|from| repeat(from).zip(&takers)) {
            let mut split = best.clone();
            (split[from], split[to]) = (best[from] - 1, best[to] + 1);
            if self.price(split)? && self.priced[0].plan.split != best {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng, rngs::StdRng};

    use super::*;

    #[test]
    fn no_split_is_cheaper_than_the_one_found() {
        let mut rng = StdRng::seed_from_u64(6);
        for _ in 0..300 {
            let layers: Vec<u64> = (0..rng.random_range(3..12)).map(|_| rng.random_range(1..100)).collect();
            let bins = [(); 3].map(|()| Bin {
                limit: rng.random_range(0..400),
                is_cpu: rng.random_bool(0.3),
                overhead: rng.random_range(-10..100),
            });
            let cost =
                |split: &[usize]| bins.iter().zip(sums(&layers, split)).map(|(bin, bytes)| bin.cost(bytes)).reduce(add);
            let count = layers.len();
            let all = (1..count)
                .flat_map(|first| (1..count - first).map(move |second| [first, second, count - first - second]));
            let found = cheapest_split(&layers, &bins);
            assert!(!found.contains(&0) && found.iter().sum::<usize>() == count);
            assert_eq!(cost(&found), all.filter_map(|split| cost(&split)).min());
        }
    }
}
