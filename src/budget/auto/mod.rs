//! `--budget auto`: each step takes the forest that should give the most tokens a second, or none. No choice made here
//! can change the output.

mod blocks;
mod calibration;
mod costs;
mod ledger;
mod prices;
#[cfg(test)]
mod simulation;
#[cfg(test)]
mod tests;
mod timing;

use std::collections::HashMap;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

pub use costs::{Costs, Curve, LADDER};
pub use ledger::Yield;
pub use timing::milliseconds;

use crate::decode::{DraftCost, Mode, Profile, Sizing, StepContext, Walk};
use crate::draft::{SiblingRank, TreePolicy};
use blocks::{BlockStep, Blocks};
use calibration::{Calibration, Coefficients, FACE_VALUE, RANKS_STUDIED};
use ledger::Ledger;
use prices::Prices;
use timing::{Timing, rung};

/// The first steps verify a guess whatever its odds, since nothing is known yet of what those mean.
const OPENING_STEPS: usize = 4;
/// The most nodes for each tree until one has been accepted, however sure the draft is.
const WARM_UP_NODES: usize = 7;
/// A first guess that is right against these odds may mean that the draft has found its feet.
const LONG_ODDS: f32 = 0.15;
/// The text is being copied while lookup is this sure of the next token.
const COPYING: f32 = 0.85;
/// What a step is expected to yield at first while the text is being copied.
const COPYING_YIELD: Yield = Yield { tokens: 4.0, plain_steps: 2.0 };

/// The rows for each run of a step that yields [`Yield::HOPED_FOR`].
const HOPED_FOR_ROWS: usize = 3;

/// What is known of a draft before a run.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Experience {
    pub calibration: Coefficients,
    pub step: Yield,
}

impl Experience {
    pub const NONE: Self = Self { calibration: FACE_VALUE, step: Yield::HOPED_FOR };

    /// An experience that comes from a file must pass this.
    pub fn check(&self) -> Result<()> {
        ensure!(self.calibration.iter().all(|weight| weight.abs() <= 100.0), "the calibration is out of range");
        let Yield { tokens, plain_steps } = self.step;
        ensure!((1.0..=256.0).contains(&tokens) && (1e-3..=1e6).contains(&plain_steps), "the step is out of range");
        Ok(())
    }
}

/// What has been learnt about the draft's guesses for the runs of one profile.
struct Trust {
    calibration: Calibration,
    drafted_steps: usize,
    /// Whether the target has accepted a node.
    is_proven: bool,
}

/// What drafting has brought in steps of about one number of runs, and so whether to go on with it.
struct Pace {
    /// The ledger of the drafted steps. Those in which the text is being copied yield far more, and have their own.
    ledger: Ledger,
    copying: Ledger,
    /// `None` unless the draft has a longer block.
    blocks: Option<Blocks>,
    /// The mean size of the latest drafted trees.
    mean_nodes: f64,
    /// The plain steps to take before the next drafted one, and those taken since the last.
    back_off: usize,
    rested: usize,
}

/// What has been decided for the step in progress.
#[derive(Default)]
struct Step {
    runs: usize,
    profiles: Vec<Profile>,
    is_copying: bool,
    is_drafted: bool,
    is_long: bool,
}

impl Step {
    /// A step of mixed profiles goes by that of its oldest run.
    fn key(&self) -> (Profile, usize) {
        (self.profiles[0], rung(self.runs))
    }
}

/// All that `auto` knows, which carries over from one request to the next.
pub struct Policy {
    costs: Costs,
    /// What `tune` has learnt for one mode.
    tuned: Option<(Mode, Experience)>,
    /// By the rung of the number of runs.
    timings: HashMap<usize, Timing>,
    trusts: HashMap<Profile, Trust>,
    paces: HashMap<(Profile, usize), Pace>,
    step: Step,
}

impl Policy {
    pub fn new(costs: Costs, tuned: Option<(Mode, Experience)>) -> Self {
        let (timings, trusts, paces, step) = Default::default();
        Self { costs, tuned, timings, trusts, paces, step }
    }

    /// A new text may suit the draft better, so a lone run starts with a probe.
    pub fn start_prompt(&mut self, profile: Profile) {
        self.paces.entry((profile, 0)).and_modify(|pace| pace.back_off = 0);
    }

    fn experience(&self, profile: Profile) -> Experience {
        self.tuned.filter(|&(mode, _)| mode == profile.mode && profile.apart == 0).map_or(Experience::NONE, |own| own.1)
    }

    /// The pace of steps that have not been seen yet. Where the costs say that rows are too dear for so many runs, the draft
    /// starts at rest.
    fn new_pace(&self, context: &StepContext) -> Pace {
        let timing = self.timing();
        let hoped_for = timing.passes()[0] + timing.expected(HOPED_FOR_ROWS * context.runs);
        let ledger = Ledger::new(match context.runs {
            1 => self.experience(context.profiles[0]).step,
            _ => Yield { plain_steps: hoped_for.max(Yield::HOPED_FOR.plain_steps), ..Yield::HOPED_FOR },
        });
        let back_off = if context.runs > 1 { ledger.back_off(0.0) } else { 0 };
        let blocks = context.draft.and_then(|draft| draft.block_depth).map(Blocks::new);
        Pace { ledger, copying: Ledger::new(COPYING_YIELD), blocks, mean_nodes: 0.0, back_off, rested: 0 }
    }

    fn timing(&self) -> &Timing {
        &self.timings[&self.step.key().1]
    }

    fn pace(&self) -> &Pace {
        &self.paces[&self.step.key()]
    }

    /// The tokens for each run that a plain step's time is worth in this step.
    fn rate(&self) -> f64 {
        match self.step {
            Step { is_copying: true, .. } => self.pace().copying.rate(),
            Step { is_drafted: true, .. } => self.pace().ledger.rate(),
            _ => 1.0,
        }
    }

    /// Teaches each run's calibration. Returns whether every first guess was right against long odds.
    fn observe_guesses(&mut self, walks: &[Walk<'_>]) -> bool {
        let mut are_surprises = true;
        for (profile, walk) in self.step.profiles.iter().zip(walks) {
            let Trust { calibration, drafted_steps, .. } = self.trusts.get_mut(profile).expect("the step has begun");
            calibration.age();
            let (candidates, token) = walk.choices[0];
            are_surprises &= candidates.first().is_some_and(|&(guess, score)| {
                guess == token && calibration.score(SiblingRank::first(1), score) < LONG_ODDS.ln()
            });
            (1..)
                .zip(&walk.choices)
                .for_each(|(depth, &(candidates, token))| calibration.observe(depth, candidates, token));
            *drafted_steps += 1;
        }
        are_surprises
    }

    /// The calibration of the latest step, which must have been a lone run's.
    pub fn calibration(&self) -> Coefficients {
        self.trusts[&self.step.key().0].calibration.weights()
    }

    /// The draft's first pass and a further one in steps like the latest, in plain steps.
    pub fn passes(&self) -> [f64; 2] {
        self.timing().passes()
    }
}

impl Sizing for Policy {
    /// A lone run starts with a probe, whatever is known.
    fn is_draft_losing(&self, profile: Profile, runs: usize) -> bool {
        runs > 1 && self.paces.get(&(profile, rung(runs))).is_some_and(|pace| pace.ledger.back_off(0.0) > 0)
    }

    /// While the text is being copied, a draft that is dear or poor has too little to add.
    fn start_step(&mut self, context: StepContext) -> bool {
        let is_copying = context.looked_up >= COPYING;
        self.step = Step { runs: context.runs, profiles: context.profiles.clone(), is_copying, ..Step::default() };
        let key = self.step.key();
        self.timings.entry(key.1).or_insert_with(|| Timing::new(&self.costs, context.runs)).move_to(context.position);
        for &profile in &context.profiles {
            let calibration = self.experience(profile).calibration;
            let new = || Trust { calibration: Calibration::new(calibration), drafted_steps: 0, is_proven: false };
            self.trusts.entry(profile).or_insert_with(new);
        }
        if !self.paces.contains_key(&key) {
            self.paces.insert(key, self.new_pace(&context));
        }
        let Pace { ledger, back_off, rested, .. } = self.pace();
        let can_catch_up = context.runs == 1 || self.timing().catching_up(context.backlog) <= ledger.credit(*rested);
        self.step.is_drafted = context.draft.is_some_and(|draft| match is_copying {
            true => (draft.reads_runs || !draft.pays_to_explore) && ledger.back_off(0.0) == 0,
            false => rested >= back_off && can_catch_up,
        });
        self.step.is_long = self.pace().blocks.as_ref().is_some_and(|blocks| blocks.prefers_long(self.rate()));
        self.step.is_drafted
    }

    fn wants_long_block(&self) -> bool {
        self.step.is_long
    }

    /// Listing candidates takes time, and few of a tree's nodes are siblings.
    fn breadth(&self) -> usize {
        RANKS_STUDIED.max((0.6 * self.pace().mean_nodes) as usize)
    }

    fn tree_policy(&self, other_rows: usize, nodes: usize) -> Box<dyn TreePolicy + '_> {
        let (rate, [_, further_pass]) = (self.rate(), self.passes());
        let trusts = Vec::from_iter(self.step.profiles.iter().map(|profile| &self.trusts[profile]));
        let steps = self.timing().optimistic_costs().map(|cost| (rate * self.step.runs as f64) as f32 * cost);
        Box::new(Prices {
            calibrations: trusts.iter().map(|trust| &trust.calibration).collect(),
            steps,
            // Rows are taken to weigh on the draft as they do on the target.
            passes: steps.map(|price| further_pass as f32 * price),
            copied_token_worth: (rate / self.pace().copying.rate()).min(1.0) as f32,
            other_rows,
            least: usize::from(self.step.is_drafted && trusts[0].drafted_steps < OPENING_STEPS),
            most: if trusts.iter().any(|trust| trust.is_proven) {
                nodes
            } else {
                nodes.min(trusts.len() * WARM_UP_NODES)
            },
        })
    }

    fn learn(&mut self, (rows, time): (usize, Duration), cost: Option<&DraftCost>, walks: &[Walk<'_>]) {
        let mean = |count: fn(&Walk<'_>) -> usize| walks.iter().map(count).sum::<usize>() as f64 / walks.len() as f64;
        let (tokens, cost) = (mean(|walk| walk.choices.len()), cost.filter(|_| self.step.is_drafted));
        let is_surprise = cost.is_some() && self.observe_guesses(walks);
        for (profile, walk) in self.step.profiles.iter().zip(walks) {
            self.trusts.entry(*profile).and_modify(|trust| trust.is_proven |= walk.choices.len() > 1);
        }
        let (Step { runs, is_copying, is_long, .. }, key) = (&self.step, self.step.key());
        let (timing, pace) = self.timings.get_mut(&key.1).zip(self.paces.get_mut(&key)).expect("the step has begun");
        // A step's own time is too noisy to decide on, so the ledgers get what such a step costs as a rule.
        let plain_steps = timing.observe(rows, time, cost);
        if let Some(cost) = cost {
            pace.mean_nodes += (mean(|walk| walk.nodes) - pace.mean_nodes) / 8.0;
            for (blocks, walk) in pace.blocks.iter_mut().zip(walks) {
                let beyond = walk.own_depths.iter().filter(|&&depth| depth > blocks.depth).count();
                let (accepted, cost) = (walk.choices.len() - 1, timing.in_plain_steps(cost.first));
                blocks.learn(BlockStep { is_long: *is_long, accepted, beyond, cost });
            }
        }
        match cost {
            _ if *is_copying => pace.copying.record(tokens, plain_steps, 0),
            None => pace.rested += tokens.round() as usize,
            Some(cost) => {
                // Lookup would have had its own tokens without the draft, so they are no reason to keep the draft running.
                pace.ledger.record(tokens - mean(|walk| walk.undrafted), plain_steps, pace.rested);
                // With many runs, most of a probe's price is that of taking in all their plain steps.
                let overhead = if *runs > 1 { timing.in_plain_steps(cost.catching_up) } else { 0.0 };
                // If the cost of a plain step is unsure, drafting may only seem to win.
                let (deviation, drafted_steps) = (timing.plain_deviation(), self.trusts[&key.0].drafted_steps);
                let is_in_doubt = deviation > 0.07 && pace.ledger.rate().ln() < 2.0 * deviation;
                let back_off =
                    pace.ledger.back_off(overhead).max((is_in_doubt && drafted_steps % (8 * runs) < *runs).into());
                (pace.back_off, pace.rested) = (if is_surprise { 0 } else { back_off }, 0);
            }
        }
    }
}
