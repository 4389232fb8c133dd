//! One run's tree for one step.

use super::sizing::Walk;
use crate::draft::{Candidate, DraftModel, Growth, Odds, Source};

pub struct Proposal {
    pub growth: Growth,
    /// The run's number among the members of the model draft's step. `None` if the draft did not run for it.
    pub member: Option<usize>,
    /// Whether the tree was sized by `auto`.
    pub is_sized: bool,
}

impl Proposal {
    /// What the model draft proposed after a node. This must be of its latest step.
    pub fn candidates<'a>(&'a self, draft: Option<&'a dyn DraftModel>, node: usize) -> &'a [Candidate] {
        self.growth.expansions[node].candidates(draft.zip(self.member).map(|(draft, member)| draft.candidates(member)))
    }

    /// Who guessed a node's token.
    pub fn source(&self, node: usize) -> Source {
        self.growth.sources[node]
    }

    /// Tells lookup's odds what the target chose at each node that it reached.
    pub fn teach(&self, odds: &mut Odds, walked: &[(usize, u32)]) {
        odds.age();
        walked.iter().for_each(|&(node, token)| self.growth.expansions[node].teach(odds, token));
    }

    /// What a sizing learns from the nodes that the target reached, and the tokens that it chose there.
    pub fn walk<'a>(&'a self, draft: Option<&'a dyn DraftModel>, walked: &[(usize, u32)]) -> Walk<'a> {
        let (Growth { tree, expansions, .. }, mut walk) = (&self.growth, Walk::default());
        walk.nodes = tree.size() - 1;
        walk.choices.extend(walked.iter().map(|&(node, token)| (self.candidates(draft, node), token)));
        for (depth, (&(parent, token), &(node, _))) in (1..).zip(walked.iter().zip(&walked[1..])) {
            walk.undrafted += usize::from(!expansions[node].is_drafted);
            walk.own_depths.extend((!expansions[parent].is_offered(token)).then_some(depth));
        }
        walk
    }
}
