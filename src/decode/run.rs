//! All that the host knows of one request in progress.

use std::sync::{Arc, Weak};
use std::time::Instant;

use anyhow::{Error, Result};

use super::drafter::Guesser;
use super::output::{Finish, Generation, Output};
use super::overrides::Overrides;
use super::proposal::Proposal;
use super::request::Request;
use super::sizing::Profile;
use super::stats::Stats;
use crate::backend::Choice;
use crate::constraint::Rules;
use crate::draft::{Anchor, DraftModel, DraftState, Lookup, Odds, Shape};
use crate::prefix::Lease;
use crate::support::Monitor;
use crate::text::Tokenizer;
use crate::tree::Tree;

/// How the model draft's best guess at the next token has done, verified or not.
#[derive(Clone, Copy, Default)]
pub struct FirstGuesses {
    /// The steps in which the draft ran, those in which it had a guess, and those in which that was right.
    pub steps: usize,
    pub made: usize,
    pub right: usize,
}

pub struct RunState {
    /// The caller's handle, which names the run. The run is called off when that is dropped.
    pub handle: Weak<()>,
    pub prompt: Vec<u32>,
    pub shape: Shape,
    /// The run's profile, if `auto` sizes its trees within that shape.
    pub profile: Option<Profile>,
    /// The tokens that the target has committed: first of the prompt, and then of the answer.
    pub position: usize,
    pub lease: Lease,
    pub output: Output,
    pub rules: Rules,
    /// Lookup is made when the prompt has been read, if the run uses it. Its odds are learnt anew for each request.
    pub lookup: Option<Lookup>,
    pub odds: Odds,
    pub draft: DraftState,
    pub first_guesses: FirstGuesses,
    pub overrides: Overrides,
    /// How often later runs have gone ahead of this one, since it was last admitted or read.
    pub overtaken: usize,
    began: Instant,
    first_token: Option<Instant>,
    ended: Option<Instant>,
}

impl RunState {
    /// The prompt must leave room for a token in `context`.
    pub fn new(prompt: &[u32], request: &Request, shape: Shape, tokenizer: &Arc<Tokenizer>, context: usize) -> Self {
        Self {
            handle: Weak::new(),
            prompt: prompt.to_vec(),
            shape,
            profile: None,
            position: 0,
            lease: Lease::default(),
            output: Output::new(request.clone(), Arc::clone(tokenizer), context - prompt.len()),
            rules: Rules::new(request.penalties, request.constraint.as_ref(), prompt),
            lookup: None,
            odds: Odds::default(),
            draft: DraftState::default(),
            first_guesses: FirstGuesses::default(),
            overrides: Overrides::default(),
            overtaken: 0,
            began: Instant::now(),
            first_token: None,
            ended: None,
        }
    }

    pub fn finish(&self) -> Option<&Finish> {
        self.output.finish()
    }

    pub fn stats(&self) -> &Stats {
        &self.output.stats
    }

    pub fn is_prefilling(&self) -> bool {
        self.finish().is_none() && self.position < self.prompt.len()
    }

    pub fn request(&self) -> &Request {
        &self.output.request
    }

    /// The run's part in drafting a step. Its anchor is the latest token, which the target has chosen but not yet read.
    pub fn guesser(&mut self) -> Guesser<'_> {
        let (token, rule) = (self.output.last_token().expect("the prefill gives a token"), self.request().draft_rule());
        Guesser {
            anchor: Anchor { place: self.lease.place(), token, start: self.position, rule, shape: self.shape },
            state: &mut self.draft,
            lookup: self.lookup.as_ref().map(|lookup| (lookup, &self.odds)),
            rules: &mut self.rules,
            ending: self.output.ending(),
            profile: self.profile,
            member: None,
        }
    }

    /// Tells the monitor that the prompt has been read up to a position.
    pub(super) fn report_progress(&self, position: usize, monitor: &dyn Monitor) {
        let cached = self.stats().cached_tokens;
        monitor.prompt_progress(position - cached, self.prompt.len() - cached);
    }

    /// Takes the token that the prefill gave.
    pub(super) fn accept_first(&mut self, mut choice: Choice, draft: Option<&dyn DraftModel>) -> Result<()> {
        if self.shape.budget > 0 && self.request().uses_lookup(self.shape.chain, draft.is_some()) {
            (self.lookup, self.odds) = (Some(Lookup::new(&self.prompt)), Odds::beside(draft.map(DraftModel::traits)));
        }
        self.first_token = Some(Instant::now());
        self.overrides.force(&mut choice, 0);
        self.output.first(&choice)?;
        self.follow(choice.token)
    }

    /// Takes the target's tokens for as long as the tree holds them. Returns the nodes of that path, and the token at each.
    pub(super) fn accept(
        &mut self,
        proposal: &Proposal,
        mut choices: Vec<Choice>,
        draft: Option<&dyn DraftModel>,
    ) -> Result<Vec<(usize, u32)>> {
        let (tree, answered) = (&proposal.growth.tree, self.position + 1 - self.prompt.len());
        choices
            .iter_mut()
            .enumerate()
            .for_each(|(node, choice)| self.overrides.force(choice, answered + tree.depth(node)));
        let path = walk(tree, &choices, &self.rules);
        if proposal.member.is_some() {
            let (guess, FirstGuesses { steps, made, right }) =
                (proposal.candidates(draft, 0).first(), &mut self.first_guesses);
            *steps += 1;
            *made += usize::from(guess.is_some());
            *right += usize::from(guess.is_some_and(|guess| guess.0 == choices[0].token));
        }
        self.output.step(proposal, &path, &choices)?;
        let walked = Vec::from_iter(path.into_iter().map(|node| (node, choices[node].token)));
        walked.iter().try_for_each(|&(_, token)| self.follow(token))?;
        if self.lookup.is_some() {
            proposal.teach(&mut self.odds, &walked);
        }
        Ok(walked)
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
    pub fn fail(&mut self, error: Error, monitor: &dyn Monitor) {
        if self.is_prefilling() {
            self.report_progress(self.prompt.len(), monitor);
        }
        self.output.fail(error);
    }

    /// Stops the clock of a run that has ended, if it still runs.
    pub(super) fn stop_clock(&mut self) -> Instant {
        *self.ended.get_or_insert_with(Instant::now)
    }

    /// The run must have ended.
    pub fn into_generation(mut self) -> Generation {
        let ended = self.stop_clock();
        let (first_token, stats) = (self.first_token.unwrap_or(ended), &mut self.output.stats);
        stats.prefill = first_token - self.began;
        stats.phases.other = (ended - first_token).saturating_sub(stats.decode());
        self.output.into_generation()
    }
}

/// The root, and then each child that holds the token which the target chose at its parent.
fn walk(tree: &Tree, choices: &[Choice], rules: &Rules) -> Vec<usize> {
    let next = |&node: &usize| choices[node].range.and_then(|_| tree.child(node, choices[node].token));
    std::iter::successors(Some(0), next).take_while(|&node| rules.has_choice(node)).collect()
}
