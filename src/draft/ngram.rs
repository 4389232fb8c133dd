//! N-gram lookup: where the end of the text has occurred before, what followed it then may follow again.

use std::cmp::Reverse;

use anyhow::Result;

use super::{Anchor, Candidate, DraftNode, Frontier, Proposer};
use crate::model::Devices;
use crate::tree::Tree;

/// Matches are told apart up to this length.
const LONGEST: usize = 16;
/// The longest matches are kept, and of equals the latest.
const MOST_MATCHES: usize = 64;

/// An earlier occurrence of the end of the text.
#[derive(Clone, Copy)]
struct Match {
    /// The position that follows it.
    next: usize,
    length: usize,
}

/// The matches that agree with one run of guesses.
struct Spot {
    depth: usize,
    matches: Vec<Match>,
    candidates: Vec<Candidate>,
    children: Vec<Option<DraftNode>>,
}

#[derive(Default)]
pub struct Lookup {
    /// The committed tokens, and during a step the anchor.
    text: Vec<u32>,
    spots: Vec<Spot>,
}

impl Lookup {
    fn search(&mut self) -> DraftNode {
        let text = &self.text;
        let length = |next: usize| {
            text[..next].iter().rev().zip(text.iter().rev()).take(LONGEST).take_while(|(old, new)| old == new).count()
        };
        let ends = (1..text.len()).filter(|&next| text[next - 1] == text[text.len() - 1]);
        let mut matches: Vec<Match> = ends.map(|next| Match { next, length: length(next) }).collect();
        if matches.len() > MOST_MATCHES {
            matches.select_nth_unstable_by_key(MOST_MATCHES, |found| Reverse((found.length, found.next)));
            matches.truncate(MOST_MATCHES);
        }
        matches.sort_unstable_by_key(|found| Reverse((found.length, found.next)));
        self.spots.clear();
        self.add(0, matches)
    }

    /// A match that reaches the end of the text goes on through its own guesses, and so repeats.
    fn guess(&self, found: Match, depth: usize) -> u32 {
        self.text[found.next + depth % (self.text.len() - found.next)]
    }

    /// The longest match, which is the first, sets the odds that any is right. Each token of length doubles a vote.
    fn add(&mut self, depth: usize, matches: Vec<Match>) -> DraftNode {
        let mut candidates: Vec<Candidate> = Vec::new();
        for &found in &matches {
            let (token, vote) = (self.guess(found, depth), (1 << found.length) as f32);
            match candidates.iter_mut().find(|candidate| candidate.0 == token) {
                Some(candidate) => candidate.1 += vote,
                None => candidates.push((token, vote)),
            }
        }
        let odds = matches.first().map_or(0.0, |longest| ((longest.length + depth) as f32).powf(1.5) / 3.0);
        let per_vote = odds / (1.0 + odds) / candidates.iter().map(|candidate| candidate.1).sum::<f32>();
        candidates.iter_mut().for_each(|candidate| candidate.1 = (candidate.1 * per_vote).ln());
        candidates.sort_by(|left, right| right.1.total_cmp(&left.1));
        self.spots.push(Spot { depth, matches, children: vec![None; candidates.len()], candidates });
        DraftNode(self.spots.len() - 1)
    }

    fn open(&mut self, parent: DraftNode, rank: usize) {
        let Spot { depth, matches, candidates, .. } = &self.spots[parent.0];
        let agreeing =
            matches.iter().copied().filter(|&found| self.guess(found, *depth) == candidates[rank].0).collect();
        self.spots[parent.0].children[rank] = Some(self.add(depth + 1, agreeing));
    }
}

impl Proposer for Lookup {
    fn reset(&mut self, _: &mut Devices) -> Result<()> {
        self.text.clear();
        Ok(())
    }

    fn prefill(&mut self, _: &mut Devices, _start: usize, tokens: &[u32]) -> Result<()> {
        self.text.extend(tokens);
        Ok(())
    }

    fn begin(&mut self, _: &mut Devices, anchor: Anchor) -> Result<DraftNode> {
        self.text.truncate(anchor.start);
        self.text.push(anchor.token);
        Ok(self.search())
    }

    fn candidates(&self, draft_node: DraftNode) -> &[Candidate] {
        &self.spots[draft_node.0].candidates
    }

    fn follow(&self, draft_node: DraftNode, rank: usize) -> Option<DraftNode> {
        self.spots[draft_node.0].children[rank]
    }

    fn is_lookup(&self) -> bool {
        true
    }

    fn explore(&mut self, _: &mut Devices, frontier: &Frontier) -> Result<bool> {
        frontier.nodes.iter().for_each(|leaf| self.open(leaf.parent, leaf.rank));
        Ok(!frontier.nodes.is_empty())
    }

    fn commit(&mut self, _: &mut Devices, _start: usize, tree: &Tree, path: &[usize]) -> Result<()> {
        self.text.extend(path[1..].iter().map(|&node| tree.tokens()[node]));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::draft::{Shape, Trusting, grow};

    fn propose(text: &[u32], budget: usize, chain: bool) -> Tree {
        let mut lookup = Lookup { text: text.to_vec(), spots: Vec::new() };
        let (root, shape) = (lookup.search(), Shape { budget, chain });
        loop {
            let growth = grow(&lookup, text[text.len() - 1], root, shape, &Trusting);
            if !lookup.explore(&mut Devices::new(Vec::new(), &[]), &growth.frontier).unwrap() {
                return growth.tree;
            }
        }
    }

    #[test]
    fn the_longest_match_leads_and_others_become_siblings() {
        let text = [1, 2, 3, 4, 5, 6, 9, 3, 7, 8, 1, 2, 3];
        assert_eq!(propose(&text, 3, true).tokens(), [3, 4, 5, 6]);
        let tree = propose(&text, 40, false);
        assert!(tree.child(0, 4).is_some() && tree.child(0, 7).is_some());
    }

    #[test]
    fn a_period_repeats_and_a_new_token_has_no_guess() {
        assert_eq!(propose(&[9, 1, 2, 1, 2], 5, true).tokens(), [2, 1, 2, 1, 2, 1]);
        assert_eq!(propose(&[5; 1000], 255, false).size(), 256);
        assert_eq!(propose(&[1, 2, 1, 3], 5, false).size(), 1);
    }
}
