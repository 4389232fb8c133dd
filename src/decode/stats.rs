//! What a run did, and where its time went.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::backend::ExpertTraffic;
use crate::draft::Source;
use crate::prefix::Miss;

/// Totals that add up to the decoding's wall time. A device's work is charged to the phase that asked for it, and a pass
/// that several runs share counts whole for each.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Phases {
    /// The draft's passes, those that take in accepted tokens included.
    pub draft: Duration,
    /// Choosing the tree's nodes.
    pub tree: Duration,
    /// The target's pass, with the choice of each row's token.
    pub verify: Duration,
    /// The walk and the stop rules.
    pub accept: Duration,
    /// Moving the accepted path into the target's caches and state.
    pub commit: Duration,
    /// The time between the run's steps, as for streaming its text or for other runs, and any step that did not finish.
    pub other: Duration,
}

impl Phases {
    pub(crate) fn add(&mut self, step: &Self) {
        self.draft += step.draft;
        self.tree += step.tree;
        self.verify += step.verify;
        self.accept += step.accept;
        self.commit += step.commit;
    }

    pub(crate) fn named(&self) -> [(&'static str, Duration); 6] {
        let Self { draft, tree, verify, accept, commit, other } = *self;
        [("draft", draft), ("tree", tree), ("verify", verify), ("accept", accept), ("commit", commit), ("other", other)]
    }
}

/// The accepted nodes by who guessed them. One that the draft offered counts for the draft alone, unless
/// lookup led it there.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct AcceptedBy {
    pub draft: usize,
    pub lookup: usize,
    /// Tokens that a constraint forced, and that neither of the others had.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub grammar: usize,
}

fn is_zero(count: &usize) -> bool {
    *count == 0
}

impl AcceptedBy {
    pub(crate) fn plus(self, other: Self) -> Self {
        Self {
            draft: self.draft + other.draft,
            lookup: self.lookup + other.lookup,
            grammar: self.grammar + other.grammar,
        }
    }

    pub(crate) fn count(&mut self, source: Source) {
        match source {
            Source::Draft => self.draft += 1,
            Source::Lookup => self.lookup += 1,
            Source::Grammar => self.grammar += 1,
            Source::Target => {}
        }
    }
}

/// The first token comes from the prefill. A *step* is one later pass of the target.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Stats {
    /// The tokens kept from each step.
    pub step_tokens: Vec<usize>,
    /// The size of each step's tree, root excluded.
    pub step_nodes: Vec<usize>,
    pub accepted_by: AcceptedBy,
    /// The prompt's tokens that came from the prefix cache, and so were not read again.
    pub cached_tokens: usize,
    /// Why there were no more of those, if that needs saying.
    pub cache_miss: Option<Miss>,
    /// How often the run had to give up its pages to an older one for a while.
    pub swaps: usize,
    /// The traffic of the steps. `None` unless a card holds only some of its experts.
    pub experts: Option<ExpertTraffic>,
    /// The time from the start of the request to its first token.
    pub prefill: Duration,
    pub phases: Phases,
}

impl Stats {
    /// Takes on the counts of a later moment of the same run, in time that does not grow with its length.
    pub(crate) fn update(&mut self, later: &Self) {
        let (mut step_tokens, mut step_nodes) =
            (std::mem::take(&mut self.step_tokens), std::mem::take(&mut self.step_nodes));
        step_tokens.extend(&later.step_tokens[step_tokens.len()..]);
        step_nodes.extend(&later.step_nodes[step_nodes.len()..]);
        *self = Self { step_tokens, step_nodes, ..*later };
    }

    pub fn steps(&self) -> usize {
        self.step_tokens.len()
    }

    pub fn drafted(&self) -> usize {
        self.step_nodes.iter().sum()
    }

    /// The nodes that were kept. The target's own token at the end of a step is not one.
    pub fn accepted(&self) -> usize {
        self.accepted_by.draft + self.accepted_by.lookup + self.accepted_by.grammar
    }

    /// Wall time from the first token to the last.
    pub fn decode(&self) -> Duration {
        self.phases.named().iter().map(|(_, time)| time).sum()
    }

    /// `None` if there was no step.
    pub fn tokens_per_step(&self) -> Option<f64> {
        self.tokens_per(self.steps() as f64)
    }

    /// `None` if there was no step.
    pub fn tokens_per_second(&self) -> Option<f64> {
        self.tokens_per(self.decode().as_secs_f64())
    }

    fn tokens_per(&self, unit: f64) -> Option<f64> {
        (self.steps() > 0).then(|| self.step_tokens.iter().sum::<usize>() as f64 / unit)
    }
}
