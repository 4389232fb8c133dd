//! N-gram lookup: where the end of the text has occurred before, what followed it then may follow again.
//!
//! It is made from a request's whole prompt, and keeps nothing for the next request.

mod index;
mod odds;

pub use odds::{Features, Odds, features};

use index::{Index, LONGEST};
use odds::Guess;

/// How many matches are kept at the root, and after a guess that no match of its parent foresaw. The second kind of
/// search happens at many nodes of each tree, and a match of one token is not worth it there.
const MATCHES_AT_ROOT: usize = 16;
const MATCHES_BELOW: usize = 3;
const SHORTEST_BELOW: usize = 2;
/// The most tokens that lookup offers at one node.
const MOST_GUESSES: usize = 4;

/// An earlier occurrence of the text and of the guesses that lead to a node.
#[derive(Clone, Copy)]
pub struct Match {
    next: usize,
    pub length: usize,
    /// A match of the text alone that runs into the text's end has found a period, and goes on from here again.
    restart: Option<usize>,
}

pub struct Lookup {
    index: Index,
}

impl Lookup {
    pub fn new(prompt: &[u32]) -> Self {
        Self { index: Index::new(prompt) }
    }

    /// Adds a token of the answer. The latest one is the root of the next tree.
    pub fn push(&mut self, token: u32) {
        self.index.push(token);
    }

    /// The matches at the node that these guesses lead to, the longest first.
    pub fn search(&self, guesses: &[u32]) -> Vec<Match> {
        let (shortest, most) = if guesses.is_empty() { (1, MATCHES_AT_ROOT) } else { (SHORTEST_BELOW, MATCHES_BELOW) };
        let found = self.index.search(guesses, shortest, most).into_iter();
        found
            .map(|one| Match { next: one.next, length: one.length, restart: guesses.is_empty().then_some(one.next) })
            .collect()
    }

    /// The probability that the best guess at the next token is right, before any draft has been asked.
    pub fn best_chance(&self, odds: &Odds) -> f32 {
        self.guesses(&self.search(&[]), |_| true).first().map_or(0.0, |best| odds.chance(&features(best, 0, None)))
    }

    /// The best guess after a node, the best after that, and so on. Each comes with the probability of getting that far,
    /// which is `reach` for the node itself.
    pub fn run(&self, matches: &[Match], odds: &Odds, mut reach: f32) -> impl Iterator<Item = (u32, f32)> {
        let mut matches = matches.to_vec();
        std::iter::from_fn(move || {
            let best = *self.guesses(&matches, |_| true).first()?;
            (matches, reach) = (self.follow(&matches, best.token), reach * odds.chance(&features(&best, 0, None)));
            Some((best.token, reach))
        })
    }

    /// Those of a node's matches that go on with this token, as its child has them.
    pub fn follow(&self, matches: &[Match], token: u32) -> Vec<Match> {
        let text = self.index.text();
        let advance = |found: &Match| {
            let next = if found.next + 1 < text.len() { found.next + 1 } else { found.restart? };
            Some(Match { next, length: (found.length + 1).min(LONGEST), ..*found })
        };
        let mut followed = Vec::with_capacity(matches.len());
        followed.extend(matches.iter().filter(|found| text[found.next] == token).filter_map(advance));
        // In a loop every match is as long as can be, and a few of those say as much as all.
        if followed.get(MATCHES_BELOW).is_some_and(|found| found.length == LONGEST) {
            followed.truncate(MATCHES_BELOW + 1);
        }
        followed
    }

    /// The tokens that the matches vote for, best first. Each token of length doubles a match's vote, up to a limit.
    pub fn guesses(&self, matches: &[Match], mut allows: impl FnMut(u32) -> bool) -> Vec<Guess> {
        let mut guesses: Vec<Guess> = Vec::new();
        for found in matches {
            let (token, vote) =
                (self.index.text()[found.next], (1u32 << found.length.min(16)) as f32 * found.length as f32);
            match guesses.iter_mut().find(|guess| guess.token == token) {
                Some(guess) => guess.share += vote,
                None => guesses.push(Guess { token, length: found.length, share: vote }),
            }
        }
        guesses.retain(|guess| allows(guess.token));
        guesses.sort_by(|left, right| right.share.total_cmp(&left.share));
        let mut votes = 0.0;
        for guess in guesses.iter_mut().rev() {
            votes += guess.share;
            guess.share /= votes;
        }
        guesses.truncate(MOST_GUESSES);
        guesses
    }
}
