//! What may follow one node of a tree: the model draft's candidates, lookup's guesses and a grammar's forced token, as
//! one distribution over the next token.

use super::candidates::{Candidate, Candidates, DraftNode};
use super::ending::Ending;
use super::lookup::{Features, Lookup, Match, Odds, features};
use super::sibling_rank::SiblingRank;
use crate::constraint::{GrammarState, Rules};

/// Lookup searches anew only below nodes that are at least this likely.
const WORTH_A_SEARCH: f32 = 0.05;
/// A grammar is asked about a draft's candidates until it has allowed this many, or they are this far behind the best
/// allowed one in log-probability.
const MOST_CHECKED: usize = 12;
const HOPELESS: f32 = 7.0;

/// Turns a draft's score into the log-probability that the target takes the candidate.
type Scorer<'a> = &'a dyn Fn(SiblingRank, f32) -> f32;

/// Who guessed a token before the target chose it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Source {
    /// Nobody: it is the first token, or the last of its step.
    Target,
    /// The model draft, whoever else guessed it too, unless it only confirmed a run of lookup's.
    Draft,
    /// N-gram lookup.
    Lookup,
    /// Neither, but the request's constraint allowed no other token.
    Grammar,
}

/// Where a tree's guesses come from, and the rules that they must obey.
pub struct Sources<'a> {
    /// The model draft's guesses, if it has run in this step.
    pub draft: Option<&'a dyn Candidates>,
    pub lookup: Option<(&'a Lookup, &'a Odds)>,
    pub rules: &'a mut Rules,
    pub ending: Ending<'a>,
    /// What the draft has divided its logits by.
    pub temperature: f32,
}

/// A token whose probability is not the model draft's alone.
pub struct Offer {
    pub token: u32,
    /// The probability that the target takes it, once it has reached the node.
    pub probability: f32,
    /// What lookup judged it by. A forced token has none.
    features: Option<Features>,
}

/// All that the sources say at one node.
#[derive(Default)]
pub struct Expansion {
    /// Where the node leads, if the model draft has looked there.
    pub draft_node: Option<DraftNode>,
    /// Whether the model draft had the node's own token.
    pub is_drafted: bool,
    /// The draft's candidates, if penalties or a grammar have changed them.
    adjusted: Option<Vec<Candidate>>,
    pub offers: Vec<Offer>,
    /// Added to the log-probabilities of the draft's other candidates, which share what the offers leave.
    pub rescale: f32,
    pub(super) matches: Vec<Match>,
    state: GrammarState,
}

impl Expansion {
    pub fn candidates<'a>(&'a self, draft: Option<&'a dyn Candidates>) -> &'a [Candidate] {
        let own = || draft.zip(self.draft_node).map_or(&[][..], |(draft, node)| draft.after(node));
        self.adjusted.as_deref().unwrap_or_else(own)
    }

    pub(super) fn keep_candidates(&mut self, draft: Option<&dyn Candidates>) {
        self.adjusted = Some(self.candidates(draft).to_vec());
    }

    /// Whether lookup or the grammar has this token here.
    pub fn is_offered(&self, token: u32) -> bool {
        self.offers.iter().any(|offer| offer.token == token)
    }

    /// The probability that lookup has the next token, which a pass of the draft then cannot improve on.
    pub fn looked_up(&self) -> f32 {
        self.offers.iter().filter(|offer| offer.features.is_some()).map(|offer| offer.probability).sum()
    }

    /// How many tokens up to this node repeat an earlier stretch of the text.
    pub fn match_length(&self) -> usize {
        self.matches.first().map_or(0, |longest| longest.length)
    }

    /// The target has reached this node, and chosen `token`. Every guess here teaches, in the tree or not.
    pub fn teach(&self, odds: &mut Odds, token: u32) {
        for offer in &self.offers {
            offer.features.iter().for_each(|features| odds.observe(features, offer.token == token));
            if offer.token == token {
                break;
            }
        }
    }
}

impl<'a> Sources<'a> {
    /// Whether [`complete`](Self::complete) has anything to add to the draft's own candidates.
    pub fn are_mixed(&self) -> bool {
        self.lookup.is_some() || self.rules.affects_guesses()
    }

    pub fn root(&self) -> Expansion {
        Expansion { draft_node: self.draft.map(Candidates::root), ..Expansion::default() }
    }

    /// Follows a token in each source, and says which of them it counts for. Only the draft's first `listed`
    /// candidates count, so that a tree does not depend on how many more were asked for.
    pub fn child(&mut self, parent: &Expansion, token: u32, listed: usize) -> (Expansion, Source) {
        let draft = self.draft.zip(parent.draft_node);
        let rank = draft.and_then(|(draft, node)| draft.after(node).iter().position(|own| own.0 == token));
        let draft_node = draft.and_then(|(draft, node)| draft.follow(node, token, rank));
        let matches = self.lookup.map_or(Vec::new(), |(lookup, _)| lookup.follow(&parent.matches, token));
        let source = match parent.offers.iter().find(|offer| offer.token == token) {
            Some(offer) if rank.is_none_or(|rank| rank >= listed) => {
                if offer.features.is_some() || !matches.is_empty() { Source::Lookup } else { Source::Grammar }
            }
            _ => Source::Draft,
        };
        let is_drafted = source == Source::Draft;
        let was_led = self.draft.zip(draft_node).is_some_and(|(draft, node)| draft.was_led_to(node));
        (
            Expansion {
                draft_node,
                is_drafted,
                matches,
                state: self.rules.after(parent.state, token),
                ..Expansion::default()
            },
            if was_led { Source::Lookup } else { source },
        )
    }

    /// Works out the offers at the node that `guesses` lead to, which is reached with this probability.
    pub fn complete(&mut self, node: &mut Expansion, guesses: &[u32], reach: f32, listed: usize, scorer: Scorer<'_>) {
        if let Some((lookup, _)) = self.lookup.filter(|_| node.matches.is_empty() && reach >= WORTH_A_SEARCH) {
            node.matches = lookup.search(guesses);
        }
        if let Some(token) = self.rules.forced(node.state) {
            (node.adjusted, node.offers) = (Some(Vec::new()), vec![Offer { token, probability: 1.0, features: None }]);
            return;
        }
        let draft = self.draft;
        if self.rules.affects_guesses() {
            let candidates = node.candidates(draft);
            node.adjusted = Some(self.adjust(&candidates[..candidates.len().min(listed)], node.state, guesses));
        }
        let Some((lookup, odds)) = self.lookup else { return };
        // What is left of each side's probability, after the guesses so far.
        let (mut left, mut left_to_draft) = (1.0, 1.0f32);
        let found = lookup.guesses(&node.matches, |token| self.rules.allows(node.state, token));
        for (rank, guess) in found.iter().enumerate() {
            let candidates = node.candidates(draft);
            let drafted = judged(&candidates[..candidates.len().min(listed)], guess.token, guesses.len() + 1, scorer);
            let features = features(guess, rank, (!candidates.is_empty()).then_some(drafted / left_to_draft));
            let probability = left * odds.chance(&features);
            node.offers.push(Offer { token: guess.token, probability, features: Some(features) });
            (left, left_to_draft) = (left - probability, (left_to_draft - drafted).max(1e-6));
        }
        node.rescale = (left / left_to_draft).ln();
    }

    /// The draft's candidates as the target will see them: without those that the grammar forbids, less the penalties
    /// that do not depend on the logit itself, and with the probability that this frees shared out.
    fn adjust(&mut self, candidates: &[Candidate], state: GrammarState, guesses: &[u32]) -> Vec<Candidate> {
        let (mut kept, mut examined, mut allowed) = (Vec::<Candidate>::new(), 0.0, 0.0);
        let mut best = f32::MIN;
        for &(token, score) in candidates {
            if kept.len() == MOST_CHECKED || score < best - HOPELESS {
                break;
            }
            examined += score.exp();
            if self.rules.allows(state, token) {
                kept.push((token, score - self.rules.deduction(guesses, token) / self.temperature));
                (allowed, best) = (allowed + score.exp(), best.max(kept[kept.len() - 1].1));
            }
        }
        // The tokens that were not examined are taken to be allowed about as often as those that were.
        let rest = (1.0f32 - examined).max(0.0) * (allowed / examined.max(f32::MIN_POSITIVE)).max(0.1);
        let top = best.max(rest.ln());
        let total = kept.iter().map(|own| (own.1 - top).exp()).sum::<f32>() + (rest.ln() - top).exp();
        kept.iter_mut().for_each(|own| own.1 = own.1 - top - total.ln());
        kept.retain(|own| own.1.is_finite());
        kept.sort_by(|left, right| right.1.total_cmp(&left.1));
        kept
    }
}

/// The probability that the policy gives a token by the draft's word alone. It is zero if the draft does not list it.
fn judged(candidates: &[Candidate], token: u32, depth: usize, scorer: Scorer<'_>) -> f32 {
    let Some(rank) = candidates.iter().position(|candidate| candidate.0 == token) else { return 0.0 };
    let before = candidates[..rank].iter();
    let sibling = before.fold(SiblingRank::first(depth), |own, &(_, score)| own.next(score, scorer(own, score)));
    scorer(sibling, candidates[rank].1).exp()
}
