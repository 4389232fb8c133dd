//! The loop. Plain decoding is the same loop with a tree that has only its root.
//!
//! ```text
//! anchor ─► propose ─► tree ─► verify all nodes in one pass ─► walk ─► commit the path ─► next anchor
//! ```

pub mod auto;
mod drafter;
mod output;
mod request;
mod stats;
mod stopwatch;
mod sweep;
mod transcript;

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};

pub use drafter::Drafter;
pub use output::{Finish, Generation};
pub use request::{Budget, Request};
pub use stats::{Phases, Stats};
pub use stopwatch::{Samples, ladder_up_to};
pub use sweep::BudgetRun;

use crate::backend::{Choice, Rule, Selection};
use crate::draft::{Anchor, Shape};
use crate::model::{Devices, PREFILL_CHUNK, Staged};
use crate::support::Monitor;
use crate::text::Tokenizer;
use crate::tree::Tree;
use auto::Policy;
use drafter::Proposal;
use output::Output;
use stats::Clock;

/// Hears each piece of text as it becomes final, and may call the run off.
pub type Listener<'a> = dyn FnMut(&str) -> ControlFlow<()> + 'a;

/// Everything that one prompt runs on.
pub struct Decoder<'a> {
    pub devices: &'a mut Devices,
    pub target: &'a mut Staged,
    pub drafter: Option<Drafter<'a>>,
    pub shape: Shape,
    /// Chooses each step's tree within that shape. Without one, the shape is filled.
    pub policy: Option<&'a mut Policy>,
    pub tokenizer: &'a Tokenizer,
    pub monitor: &'a dyn Monitor,
    pub context: usize,
    pub request: &'a Request,
}

impl Decoder<'_> {
    /// The one exit: whatever ends the run, the text so far and true figures come back.
    pub fn generate(mut self, prompt: &[u32], listener: &mut Listener<'_>) -> Generation {
        let mut output = Output::new(self.request, self.tokenizer, self.context - prompt.len(), listener);
        let began = Instant::now();
        let first = self.prefill(prompt);
        output.stats.prefill = began.elapsed();
        let mut clock = Clock::start();
        let outcome = first.and_then(|first| {
            output.first(&first)?;
            self.decode(prompt.len(), first.token, &mut output, &mut clock)
        });
        output.close(outcome, clock)
    }

    fn decode(
        &mut self,
        mut start: usize,
        mut anchor: u32,
        output: &mut Output<'_, '_>,
        clock: &mut Clock,
    ) -> Result<()> {
        while !output.is_finished() {
            self.monitor.check()?;
            clock.charge(|phases| &mut phases.other);

            let proposal = self.propose(start, anchor, clock)?;
            let tree = &proposal.growth.tree;

            let choices = self.verify(start, tree, output.stats.steps() + 1)?;
            let verifying = clock.charge(|phases| &mut phases.verify);

            let path = walk(tree, &choices);
            output.step(tree, &path, &choices)?;
            clock.charge(|phases| &mut phases.accept);

            output.stream();
            clock.charge(|phases| &mut phases.other);

            if !output.is_finished() {
                let [committing, intake] = self.commit(start, &proposal, &path, clock)?;
                self.learn(proposal, &path, &choices, [verifying + committing, intake], clock);
                (start, anchor) = (start + path.len(), choices[path[path.len() - 1]].token);
            }
        }
        Ok(())
    }

    /// Returns the target's choice of the first token.
    fn prefill(&mut self, prompt: &[u32]) -> Result<Choice> {
        self.target.reset(self.devices)?;
        if let Some(drafter) = &mut self.drafter {
            drafter.proposer.reset(self.devices)?;
        }
        let read = self.read_in_chunks(prompt);
        self.monitor.prompt_progress(prompt.len(), prompt.len());
        read?;
        self.target.predict(self.devices, prompt.len(), self.selection())
    }

    fn read_in_chunks(&mut self, prompt: &[u32]) -> Result<()> {
        for (start, chunk) in (0..).step_by(PREFILL_CHUNK).zip(prompt.chunks(PREFILL_CHUNK)) {
            self.monitor.prompt_progress(start, prompt.len());
            self.monitor.check()?;
            self.target.prefill(self.devices, start, chunk)?;
            if let Some(drafter) = &mut self.drafter {
                drafter.proposer.prefill(self.devices, start, chunk)?;
            }
            // Otherwise a long prompt would queue up on a GPU, beyond the reach of an interrupt.
            self.devices.synchronize()?;
        }
        Ok(())
    }

    fn anchor(&self, start: usize, token: u32) -> Anchor {
        Anchor { token, start, rule: self.request.sampling.map_or(Rule::Greedy, Rule::SharedNoise), shape: self.shape }
    }

    fn propose(&mut self, start: usize, token: u32, clock: &mut Clock) -> Result<Proposal> {
        let (anchor, wanted) =
            (self.anchor(start, token), self.policy.as_mut().is_none_or(|own| own.start_step(start)));
        match self.drafter.as_mut().filter(|_| wanted) {
            Some(drafter) => drafter.propose(self.devices, anchor, self.policy.as_deref(), clock),
            None => Ok(Proposal::plain(token)),
        }
    }

    fn verify(&mut self, start: usize, tree: &Tree, step: usize) -> Result<Vec<Choice>> {
        if self.request.fail_at_step == Some(step) {
            bail!("the device failed in step {step}, as asked");
        }
        self.target.evaluate(self.devices, start, tree, 0, self.selection())
    }

    /// Returns the time that the target took, and the draft.
    fn commit(
        &mut self,
        start: usize,
        proposal: &Proposal,
        path: &[usize],
        clock: &mut Clock,
    ) -> Result<[Duration; 2]> {
        self.target.commit(self.devices, start, path)?;
        self.devices.synchronize()?;
        let committing = clock.charge(|phases| &mut phases.commit);
        let Some(drafter) = &mut self.drafter else { return Ok([committing, Duration::ZERO]) };
        // No wait: what the device has yet to do falls into the next proposal, which is the same phase.
        drafter.commit(self.devices, start, proposal, path)?;
        Ok([committing, clock.charge(|phases| &mut phases.draft)])
    }

    fn learn(
        &mut self,
        mut proposal: Proposal,
        path: &[usize],
        choices: &[Choice],
        [target_time, intake]: [Duration; 2],
        clock: &mut Clock,
    ) {
        let (Some(policy), Some(drafter)) = (&mut self.policy, &self.drafter) else { return };
        match proposal.effort.take() {
            Some(mut effort) => {
                effort.first += intake;
                let walk = path.iter().map(|&node| (drafter.candidates(&proposal, node), choices[node].token));
                policy.learn((choices.len(), target_time), &effort, walk);
            }
            None => policy.learn_plain(target_time),
        }
        clock.charge(|phases| &mut phases.tree);
    }

    fn selection(&self) -> Selection {
        Selection {
            rule: self.request.sampling.map_or(Rule::Greedy, Rule::Sample),
            top: self.request.logprobs,
            lead: 1,
        }
    }
}

/// The root, and then each child that holds the token which the target chose at its parent.
fn walk(tree: &Tree, choices: &[Choice]) -> Vec<usize> {
    let next = |&node: &usize| choices[node].range.and_then(|_| tree.child(node, choices[node].token));
    std::iter::successors(Some(0), next).collect()
}
