//! `--budget auto`: each step takes the tree that should give the most tokens a second, or none. No choice made here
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

use std::time::Duration;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

pub use costs::{Costs, Curve, LADDER};
pub use ledger::Yield;
pub use timing::milliseconds;

use crate::decode::{Effort, Outlook, Sizing};
use crate::draft::{Candidate, Judge, Standing};
use blocks::{BlockStep, Blocks};
use calibration::{Calibration, Coefficients, FACE_VALUE, RANKS_STUDIED};
use ledger::Ledger;
use prices::Prices;
use timing::Timing;

/// The first steps verify a guess whatever its odds, since nothing is known yet of what those mean.
const OPENING_STEPS: usize = 4;
/// The most nodes until one has been accepted, however sure the draft is.
const ON_TRIAL: usize = 7;
/// A first guess that is right against these odds may mean that the draft has found its feet.
const LONG_ODDS: f32 = 0.15;
/// The text is being copied while lookup is this sure of the next token.
const COPYING: f32 = 0.85;
/// What a step is expected to yield at first while the text is being copied.
const COPYING_YIELD: Yield = Yield { tokens: 4.0, plain_steps: 2.0 };

/// What is known of a draft before a run.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Experience {
    pub calibration: Coefficients,
    pub step: Yield,
}

impl Experience {
    pub const NONE: Self = Self { calibration: FACE_VALUE, step: Yield::HOPED_FOR };

    /// One that comes from a file must pass this.
    pub fn check(&self) -> Result<()> {
        ensure!(self.calibration.iter().all(|weight| weight.abs() <= 100.0), "the calibration is out of range");
        let Yield { tokens, plain_steps } = self.step;
        ensure!((1.0..=256.0).contains(&tokens) && (1e-3..=1e6).contains(&plain_steps), "the step is out of range");
        Ok(())
    }
}

/// How often the draft's best guess at the next token was right, verified or not.
#[derive(Clone, Copy, Default)]
pub struct Record {
    pub guesses: usize,
    pub right: usize,
}

/// What has been decided for the step in progress.
#[derive(Clone, Copy, Default)]
struct StepKind {
    is_copying: bool,
    is_drafted: bool,
    is_long: bool,
}

pub struct Policy {
    timing: Timing,
    calibration: Calibration,
    /// Of the drafted steps. Those in which the text is being copied yield far more, and have a ledger of their own.
    ledger: Ledger,
    copying: Ledger,
    /// `None` unless the draft has a longer block.
    blocks: Option<Blocks>,
    step: StepKind,
    drafted_steps: usize,
    /// Whether the target has accepted a node.
    is_proven: bool,
    /// Of the latest drafted steps.
    mean_nodes: f64,
    /// The plain steps to take before the next drafted one, and those taken since the last.
    rest: usize,
    rested: usize,
    /// For the latest prompt.
    pub record: Record,
}

impl Policy {
    pub fn new(costs: &Costs, experience: Experience) -> Self {
        let (calibration, ledger) = (Calibration::new(experience.calibration), Ledger::new(experience.step));
        let (drafted_steps, is_proven, mean_nodes, rest, rested, record) = Default::default();
        Self {
            timing: Timing::new(costs),
            calibration,
            ledger,
            copying: Ledger::new(COPYING_YIELD),
            blocks: None,
            step: StepKind::default(),
            drafted_steps,
            is_proven,
            mean_nodes,
            rest,
            rested,
            record,
        }
    }

    /// A new text may suit the draft better, so it starts with a probe.
    pub fn start_prompt(&mut self) {
        (self.rest, self.record) = (0, Record::default());
    }

    /// The tokens that a plain step's time is worth in this step.
    fn rate(&self) -> f64 {
        match self.step {
            StepKind { is_copying: true, .. } => self.copying.rate(),
            StepKind { is_drafted: true, .. } => self.ledger.rate(),
            _ => 1.0,
        }
    }

    /// Whether the cost of a plain step is so unsure that drafting may only seem to win.
    fn should_time_plain(&self) -> bool {
        let deviation = self.timing.deviation(0);
        self.drafted_steps.is_multiple_of(8) && deviation > 0.07 && self.ledger.rate().ln() < 2.0 * deviation
    }

    /// Returns what such a step costs as a rule, in plain steps. Its own time is too noisy to decide on.
    fn observe_costs(&mut self, rows: usize, time: Duration, effort: &Effort) -> f64 {
        let timing = &mut self.timing;
        timing.observe_step(rows, time);
        timing.observe_first_pass(effort.first);
        let passes: f64 = effort.passes.iter().map(|&rows| timing.expected(rows)).sum();
        if passes > 0.0 {
            timing.observe_further_passes(passes, effort.further);
        }
        let [first_pass, further_pass] = timing.passes();
        timing.expected(rows) + first_pass + passes * further_pass
    }

    pub fn calibration(&self) -> Coefficients {
        self.calibration.weights()
    }

    /// The draft's first pass and a further one, in plain steps.
    pub fn passes(&self) -> [f64; 2] {
        self.timing.passes()
    }
}

impl Sizing for Policy {
    /// While the text is being copied, a draft that is dear or poor has too little to add.
    fn start_step(&mut self, Outlook { position, looked_up, draft }: Outlook) -> bool {
        self.timing.move_to(position);
        let is_copying = looked_up >= COPYING;
        let is_drafted = draft.is_some_and(|draft| match is_copying {
            true => (draft.reads_runs || !draft.pays_to_explore) && self.ledger.rest() == 0,
            false => self.rested >= self.rest,
        });
        if self.blocks.is_none() {
            self.blocks = draft.and_then(|draft| draft.block_depth).map(Blocks::new);
        }
        self.step = StepKind { is_copying, is_drafted, is_long: false };
        self.step.is_long = self.blocks.as_ref().is_some_and(|blocks| blocks.prefers_long(self.rate()));
        is_drafted
    }

    fn wants_long_block(&self) -> bool {
        self.step.is_long
    }

    /// Listing candidates takes time, and few of a tree's nodes are siblings.
    fn breadth(&self) -> usize {
        RANKS_STUDIED.max((0.6 * self.mean_nodes) as usize)
    }

    /// The budget and the root together must not be beyond the ladder.
    fn judge(&self, budget: usize) -> Box<dyn Judge + '_> {
        let (rate, [_, further_pass]) = (self.rate(), self.passes());
        let steps = self.timing.hopeful().map(|cost| rate as f32 * cost);
        Box::new(Prices {
            calibration: &self.calibration,
            steps,
            // Rows are taken to weigh on the draft as they do on the target.
            passes: steps.map(|price| further_pass as f32 * price),
            copied_token_worth: (rate / self.copying.rate()).min(1.0) as f32,
            least: usize::from(self.step.is_drafted && self.drafted_steps < OPENING_STEPS),
            most: if self.is_proven { budget } else { budget.min(ON_TRIAL) },
        })
    }

    fn learn_undrafted(&mut self, (rows, time): (usize, Duration), tokens: usize) {
        self.timing.observe_step(rows, time);
        self.is_proven |= tokens > 1;
        if self.step.is_copying {
            self.copying.record(tokens as f64, self.timing.expected(rows), 0);
        } else {
            self.rested += tokens;
        }
    }

    fn learn(
        &mut self,
        (rows, time): (usize, Duration),
        effort: &Effort,
        walk: &mut dyn Iterator<Item = (&[Candidate], u32)>,
    ) {
        let (mut tokens, mut surprised) = (0, false);
        self.calibration.age();
        for (candidates, token) in walk {
            tokens += 1;
            if let (1, Some(&(guess, score))) = (tokens, candidates.first()) {
                self.record.guesses += 1;
                self.record.right += usize::from(guess == token);
                surprised = guess == token && self.calibration.score(Standing::first(1), score) < LONG_ODDS.ln();
            }
            self.calibration.observe(tokens, candidates, token);
        }
        let cost = self.observe_costs(rows, time, effort);
        if let Some(blocks) = &mut self.blocks {
            let beyond = effort.own_depths.iter().filter(|&&depth| depth > blocks.depth).count();
            let (is_long, cost) = (self.step.is_long, self.timing.in_plain_steps(effort.first));
            blocks.learn(BlockStep { is_long, accepted: tokens - 1, beyond, cost });
        }
        self.drafted_steps += 1;
        self.mean_nodes += ((rows - 1) as f64 - self.mean_nodes) / 8.0;
        self.is_proven |= tokens > 1;
        if self.step.is_copying {
            return self.copying.record(tokens as f64, cost, 0);
        }
        // Lookup would have had its own tokens without the draft, so they are no reason to keep the draft running.
        self.ledger.record((tokens - effort.undrafted) as f64, cost, self.rested);
        let rest = self.ledger.rest().max(self.should_time_plain().into());
        (self.rest, self.rested) = (if surprised { 0 } else { rest }, 0);
    }
}
