//! All that the host knows of one request in progress.

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Error, Result};

use super::clock::Clock;
use super::drafter::{Drafter, Proposal};
use super::output::{Finish, Generation, Output};
use super::request::Request;
use super::stats::Stats;
use crate::backend::Choice;
use crate::constraint::Rules;
use crate::draft::{Anchor, Lookup, Odds, Proposer, Shape};
use crate::support::Monitor;
use crate::text::Tokenizer;
use crate::tree::Tree;

/// A request in progress. [`Engine::start`](crate::Engine::start) makes it, and
/// [`Engine::step`](crate::Engine::step) advances it. To stop it, finish it early or drop it.
pub struct Run {
    pub(crate) prompt: Vec<u32>,
    pub(crate) shape: Shape,
    /// The tokens that the target has committed: first of the prompt, and then of the answer.
    pub(crate) position: usize,
    pub(crate) output: Output,
    pub(crate) rules: Rules,
    /// Made when the prompt has been read, if the run uses it. Its odds are learnt anew for each request.
    pub(crate) lookup: Option<Lookup>,
    pub(super) odds: Odds,
    /// The tokens that the model draft has yet to see, from the steps that it sat out.
    pub(super) backlog: Vec<u32>,
    /// Whether the model draft has had a candidate in any step, verified or not. `None` until it has run.
    pub(crate) has_guessed: Option<bool>,
    pub(crate) clock: Clock,
    /// When the request started. An engine also knows its current run by this.
    pub(crate) began: Instant,
}

impl Run {
    /// The prompt must leave room for a token in `context`.
    pub(crate) fn new(
        prompt: &[u32],
        request: &Request,
        shape: Shape,
        tokenizer: &Arc<Tokenizer>,
        context: usize,
    ) -> Self {
        Self {
            prompt: prompt.to_vec(),
            shape,
            position: 0,
            output: Output::new(request.clone(), Arc::clone(tokenizer), context - prompt.len()),
            rules: Rules::new(request.penalties, request.constraint.as_ref(), prompt),
            lookup: None,
            odds: Odds::default(),
            backlog: Vec::new(),
            has_guessed: None,
            clock: Clock::start(),
            began: Instant::now(),
        }
    }

    /// Why the run ended, once it has.
    pub fn finish(&self) -> Option<&Finish> {
        self.output.finish()
    }

    /// The counts so far. The times are complete only in the [`Generation`].
    pub fn stats(&self) -> &Stats {
        &self.output.stats
    }

    /// Whether the next step reads more of the prompt.
    pub fn is_prefilling(&self) -> bool {
        self.finish().is_none() && self.position < self.prompt.len()
    }

    pub(crate) fn request(&self) -> &Request {
        &self.output.request
    }

    /// The latest token, which the target has chosen but not yet read.
    pub(crate) fn anchor(&self) -> Anchor {
        let token = self.output.last_token().expect("the prefill gives a token");
        Anchor { token, start: self.position, rule: self.request().draft_rule(), shape: self.shape, long_block: false }
    }

    /// The run's own sources of guesses, beside a model draft, and the clock to charge them to.
    pub(super) fn drafter<'a, 'p>(
        &'a mut self,
        proposer: Option<&'a mut (dyn Proposer + 'p)>,
    ) -> (Drafter<'a, 'p>, &'a mut Clock) {
        let lookup = self.lookup.as_ref().map(|lookup| (lookup, &self.odds));
        let ending = self.output.ending();
        (Drafter { proposer, backlog: &mut self.backlog, lookup, rules: &mut self.rules, ending }, &mut self.clock)
    }

    /// Takes the token that the prefill gave, and starts the clock of the steps.
    pub(super) fn accept_first(&mut self, choice: &Choice) -> Result<()> {
        (self.output.stats.prefill, self.clock) = (self.began.elapsed(), Clock::start());
        self.output.first(choice)?;
        self.follow(choice.token)
    }

    /// Takes the target's tokens for as long as the tree holds them, and returns that path.
    pub(crate) fn accept(&mut self, proposal: &Proposal, choices: &[Choice]) -> Result<Vec<usize>> {
        let path = walk(&proposal.growth.tree, choices, &self.rules);
        self.has_guessed = self.has_guessed.max(proposal.effort.as_ref().map(|_| proposal.has_candidates));
        self.output.step(proposal, &path, choices)?;
        path.iter().try_for_each(|&node| self.follow(choices[node].token))?;
        if self.lookup.is_some() {
            proposal.teach(&mut self.odds, path.iter().map(|&node| (node, choices[node].token)));
        }
        self.clock.charge(|phases| &mut phases.accept);
        Ok(path)
    }

    /// Gives a new token to all that follow the text, unless the run has ended.
    fn follow(&mut self, token: u32) -> Result<()> {
        if self.finish().is_some() {
            return Ok(());
        }
        self.lookup.iter_mut().for_each(|lookup| lookup.push(token));
        self.rules.push(token)
    }

    /// Ends the run with an error, or with [`Interrupted`](crate::Interrupted), unless it has ended already.
    pub(crate) fn fail(&mut self, error: Error, monitor: &dyn Monitor) {
        if self.is_prefilling() {
            let uncached = self.prompt.len() - self.stats().cached_tokens;
            monitor.prompt_progress(uncached, uncached);
        }
        self.output.fail(error);
    }

    /// The run must have ended.
    pub(crate) fn into_generation(mut self) -> Generation {
        if self.output.stats.prefill.is_zero() {
            self.output.stats.prefill = self.began.elapsed();
        } else {
            self.clock.charge(|phases| &mut phases.other);
            self.output.stats.phases = self.clock.phases;
        }
        self.output.into_generation()
    }
}

/// The root, and then each child that holds the token which the target chose at its parent.
fn walk(tree: &Tree, choices: &[Choice], rules: &Rules) -> Vec<usize> {
    let next = |&node: &usize| choices[node].range.and_then(|_| tree.child(node, choices[node].token));
    std::iter::successors(Some(0), next).take_while(|&node| rules.has_choice(node)).collect()
}
