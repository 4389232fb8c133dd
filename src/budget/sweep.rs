//! The speed of many budgets, from one answer to each prompt.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::Result;

use super::auto::{Costs, Curve, Experience, Policy, Yield, milliseconds};
use super::shadow::{BudgetRun, shadow};
use super::stopwatch::{Samples, ladder_up_to, time_step};
use super::tuning::{Tuned, Tuning, TuningFile};
use crate::decode::{AcceptedBy, Budget, Decoder, Mode, Request, RunState};
use crate::draft::Shape;

/// Each size is timed so often if there is time, however few the prompts.
const LEAST_ROUNDS: usize = 3;

/// What one way to decode would have done.
#[derive(Clone, Copy)]
pub struct Outcome {
    /// Zero nodes is plain decoding.
    pub budget: Budget,
    pub chain: bool,
    pub steps: usize,
    pub drafted: usize,
    pub accepted_by: AcceptedBy,
    pub draft_ms: f64,
    pub target_ms: f64,
}

impl Outcome {
    pub fn total_ms(&self) -> f64 {
        self.draft_ms + self.target_ms
    }
}

/// Starts the answer to a prompt, with room for every shape.
type NewRun<'a> = Box<dyn Fn(&[u32]) -> RunState + 'a>;

pub struct BudgetSweep<'a> {
    decoder: &'a mut Decoder,
    request: &'a Request,
    new_run: NewRun<'a>,
    /// The last run is that of `auto`, which starts from the short measurement as a first run would.
    runs: Vec<BudgetRun>,
    /// For trees and for chains: the sizes to time, and their times.
    timed: [(Vec<usize>, Samples); 2],
    rounds: usize,
    /// How far the caches are filled.
    position: usize,
    /// The tokens after each answer's first.
    pub tokens: usize,
}

impl<'a> BudgetSweep<'a> {
    /// `auto` has that shape and starts from those costs.
    pub fn new(
        decoder: &'a mut Decoder,
        request: &'a Request,
        new_run: NewRun<'a>,
        shapes: &[Shape],
        (auto, costs): (Shape, Costs),
    ) -> Self {
        let policy = (Policy::new(costs.clone(), None), costs.step);
        let runs = shapes
            .iter()
            .map(|&shape| BudgetRun::new(shape, None))
            .chain([BudgetRun::new(auto, Some(policy))])
            .collect();
        let timed = [false, true].map(|chain| {
            let swept = shapes.iter().filter(|shape| shape.chain == chain).map(|shape| shape.budget + 1);
            let mut sizes: Vec<usize> = swept.chain(ladder_up_to(if chain { 0 } else { auto.budget })).collect();
            sizes.sort_unstable();
            sizes.dedup();
            (sizes, Samples::default())
        });
        Self { decoder, request, new_run, runs, timed, rounds: 0, position: 1, tokens: 0 }
    }

    /// The prompt must have been checked. The answer is cut at the deadline. Returns its tokens after the first.
    pub fn answer(&mut self, prompt: &[u32], deadline: Instant) -> Result<usize> {
        let tokens = shadow(self.decoder, (self.new_run)(prompt), &mut self.runs, deadline)?;
        self.tokens += tokens;
        self.position = if tokens > 0 { prompt.len() + tokens } else { 1 };
        if Instant::now() < deadline {
            self.time_sizes()?;
        }
        Ok(tokens)
    }

    /// At the end of an answer, so that the context is the user's own, and drift hits all sizes alike.
    fn time_sizes(&mut self) -> Result<()> {
        for (chain, (sizes, samples)) in [false, true].into_iter().zip(&mut self.timed) {
            for &rows in sizes.iter() {
                samples.add(rows, time_step(self.decoder, self.request, self.position, rows, chain)?);
            }
        }
        self.rounds += 1;
        for (_, curve) in self.runs.iter_mut().filter_map(|run| run.policy.as_mut()) {
            *curve = self.timed[0].1.curve();
        }
        Ok(())
    }

    /// Plain decoding, then the shapes in their order, then `auto`.
    pub fn conclude(&mut self, deadline: Instant) -> Result<Vec<Outcome>> {
        while self.rounds == 0 || self.rounds < LEAST_ROUNDS && Instant::now() < deadline {
            self.time_sizes()?;
        }
        let [trees, mut chains]: [Curve; 2] = self.timed.each_ref().map(|(_, samples)| samples.curve());
        // A lone root is the same pass in both.
        chains.0[0] = trees.0[0];
        let outcome = |run: &BudgetRun| {
            let (Shape { budget, chain }, sizes) = (run.shape, run.steps.iter().enumerate());
            let curve = if chain && run.policy.is_none() { &chains } else { &trees };
            Outcome {
                budget: if run.policy.is_some() { Budget::Auto } else { Budget::Nodes(budget as u8) },
                chain,
                steps: run.steps.iter().sum(),
                drafted: sizes.clone().map(|(nodes, steps)| nodes * steps).sum(),
                accepted_by: run.accepted_by,
                draft_ms: milliseconds(run.draft_time),
                target_ms: sizes.map(|(nodes, &steps)| steps as f64 * curve.at(nodes + 1)).sum(),
            }
        };
        let (steps, target_ms) = (self.tokens, self.tokens as f64 * trees.at(1));
        let plain = Outcome {
            budget: Budget::Nodes(0),
            chain: false,
            steps,
            drafted: 0,
            accepted_by: AcceptedBy::default(),
            draft_ms: 0.0,
            target_ms,
        };
        Ok([plain].into_iter().chain(self.runs.iter().map(outcome)).collect())
    }

    /// Leaves the costs and the calibration for `auto`, which is to expect the steps of the `best` drafted way.
    pub fn store(&self, best: &Outcome, file: TuningFile) -> Result<PathBuf> {
        let (policy, _) = self.runs.iter().find_map(|run| run.policy.as_ref()).expect("one run is auto's");
        let (curve, steps) = (self.timed[0].1.curve(), best.steps as f64);
        let step = Yield { tokens: self.tokens as f64 / steps, plain_steps: best.total_ms() / steps / curve.at(1) };
        let [first_pass, further_pass] = policy.passes().map(|share| share * curve.at(1));
        let experience = Experience { calibration: policy.calibration(), step };
        let tuned = Some(Tuned { mode: Mode::of(self.request), experience });
        file.write(&Tuning { costs: Costs { step: curve, first_pass, further_pass }, tuned })?;
        Ok(file.path)
    }
}
