//! A stand-in for a model under a grammar, for the fuzzer. No normal build has it.

use anyhow::Result;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use super::Constraint;
use super::guide::Guide;
use crate::tree::Tree;

const MAX_TOKENS: usize = 120;
/// A walk by chance alone would seldom close anything, so it tries these first.
const WISHES: [&str; 14] = [
    "\n</think>\n\n",
    "<tool_call>\n<function=",
    "<tool_call>\n{",
    "<|tool_call|>[",
    "\n</parameter>\n",
    "</function>",
    "<parameter=",
    "\"",
    "\"}",
    "]",
    "}",
    "null",
    "12",
    "`",
];

impl Constraint {
    /// Some text that the masks allow, and whether it ends with a stop token.
    pub(crate) fn random_answer(&self, prompt: &[u32], seed: u64) -> Result<(String, bool)> {
        let (mut guide, mut random) = (Guide::new(self, prompt), StdRng::seed_from_u64(seed));
        let (mut text, mut wished) = (Vec::new(), Vec::new());
        for _ in 0..MAX_TOKENS {
            let (masks, failures) = guide.masks(&Tree::new(0));
            failures.into_iter().try_for_each(|(_, cause)| Err(cause))?;
            let is_allowed = |token: &u32| masks.words[*token as usize / 32] >> (token % 32) & 1 == 1;
            if self.vocabulary.stops().iter().any(is_allowed) && random.random_bool(0.1) {
                return Ok((String::from_utf8_lossy(&text).into_owned(), true));
            }
            if wished.is_empty() && random.random_bool(0.8) {
                wished = self.vocabulary.spell(WISHES[random.random_range(0..WISHES.len())].as_bytes());
                wished.reverse();
            }
            let token = wished.pop().filter(is_allowed).unwrap_or_else(|| {
                wished.clear();
                let allowed = Vec::from_iter((0..32 * masks.words.len() as u32).filter(is_allowed));
                *allowed.choose(&mut random).expect("a mask allows a token")
            });
            if self.vocabulary.is_stop(token) {
                return Ok((String::from_utf8_lossy(&text).into_owned(), true));
            }
            text.extend(self.vocabulary.text(token));
            guide.push(token)?;
        }
        Ok((String::from_utf8_lossy(&text).into_owned(), false))
    }
}
