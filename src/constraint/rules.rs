//! One request's penalties, grammar and limits, as the loop and the tree builder use them.

use std::sync::{Mutex, PoisonError};

use anyhow::Result;

use super::guide::Guide;
use super::history::History;
use super::{Constraint, GrammarState, Limits, Penalties};
use crate::backend::Steering;
use crate::tree::Tree;

/// The default has none of them, and costs nothing.
#[derive(Default)]
pub struct Rules {
    history: Option<History>,
    guide: Option<Guide>,
    pub limits: Option<Limits>,
    /// The nodes of the latest tree that have no mask, because the grammar failed there.
    failed: Vec<usize>,
}

impl Rules {
    pub fn new(penalties: Penalties, constraint: Option<&Constraint>, prompt: &[u32]) -> Self {
        let is_active = penalties.presence != 0.0 || penalties.frequency != 0.0 || penalties.window() > 0;
        Self {
            history: is_active.then(|| History::new(penalties, prompt)),
            guide: constraint.map(|constraint| Guide::new(constraint, prompt)),
            limits: None,
            failed: Vec::new(),
        }
    }

    /// Adds a token to the answer. The latest one is the root of the next tree.
    pub fn push(&mut self, token: u32) -> Result<()> {
        self.history.iter_mut().for_each(|history| history.push(token));
        self.limits.iter_mut().for_each(|limits| limits.push(token));
        self.guide.iter_mut().try_for_each(|guide| guide.push(token))
    }

    /// Runs a pass that selects a token for each node of a tree. For the first token, the tree is a lone root.
    pub fn steer<T>(&mut self, tree: &Tree, pass: impl FnOnce(Option<Steering<'_>>) -> Result<T>) -> Result<T> {
        let limited = self.limits.as_ref().and_then(|limits| Some((limits, limits.demands(tree)?)));
        if self.history.is_none() && self.guide.is_none() && limited.is_none() {
            return pass(None);
        }
        let (penalties, occurrences) = match &mut self.history {
            Some(history) => (history.penalties, history.with_guesses(&tree.tokens()[1..])),
            None => Default::default(),
        };
        let mut failures = Vec::new();
        // A pass is shared among the CPU's threads, so all that it refers to must be.
        let shared = self.guide.as_mut().map(|guide| Mutex::new((guide, &mut failures)));
        let masks = (shared.is_some() || limited.is_some()).then_some(|| {
            let of_grammar = shared.as_ref().map(|shared| {
                let (guide, failures) = &mut *shared.lock().unwrap_or_else(PoisonError::into_inner);
                let masks;
                (masks, **failures) = guide.masks(tree);
                masks
            });
            match &limited {
                Some((limits, demands)) => limits.narrow(demands, of_grammar.as_ref()),
                None => of_grammar.unwrap_or_default(),
            }
        });
        let outcome = pass(Some(Steering { penalties, occurrences, masks: masks.as_ref().map(|masks| masks as _) }))?;
        self.failed = failures.iter().map(|(node, _)| *node).collect();
        failures.into_iter().find(|(node, _)| *node == 0).map_or(Ok(outcome), |(_, cause)| Err(cause))
    }

    /// False for a node of the latest tree whose choice means nothing. A path must end before it. Its token is then the
    /// next root, so the run fails at the same token as plain decoding.
    pub fn has_choice(&self, node: usize) -> bool {
        !self.failed.contains(&node)
    }

    /// Whether a draft's guesses need [`allows`](Self::allows) and [`deduction`](Self::deduction).
    pub fn affects_guesses(&self) -> bool {
        self.guide.is_some() || self.has_deductions()
    }

    pub fn has_deductions(&self) -> bool {
        self.history.as_ref().is_some_and(|own| own.penalties.presence != 0.0 || own.penalties.frequency != 0.0)
    }

    /// What the presence and frequency penalties take off a token's logit after some guesses.
    pub fn deduction(&self, guesses: &[u32], token: u32) -> f32 {
        let guessed = guesses.iter().filter(|&&guess| guess == token).count() as u32;
        self.history.as_ref().map_or(0.0, |history| history.penalties.deduction(history.count(token) + guessed))
    }

    pub fn after(&mut self, state: GrammarState, token: u32) -> GrammarState {
        self.guide.as_mut().map_or(state, |guide| guide.after(state, token))
    }

    pub fn forced(&mut self, state: GrammarState) -> Option<u32> {
        self.guide.as_mut()?.forced(state)
    }

    pub fn allows(&mut self, state: GrammarState, token: u32) -> bool {
        self.guide.as_mut().is_none_or(|guide| guide.allows(state, token))
    }
}
