//! A model's tokens, as llguidance needs them.

use std::sync::OnceLock;

use anyhow::Result;
use llguidance::toktrie::{SimpleVob, TokRxInfo, TokTrie, TokenizerEnv};

use super::reasoning::{CLOSING, Phase};
use crate::support::refuse;

/// Cuts a text into the tokens that the model is used to.
pub type Encoder = Box<dyn Fn(&str) -> Vec<u32> + Send + Sync>;

pub struct Vocabulary {
    trie: TokTrie,
    encode: Encoder,
    /// The token that opens reasoning, if there is one.
    pub opening: Option<u32>,
    /// By the number of bytes of the closing tag that the reasoning ends with.
    reasoning_masks: [OnceLock<SimpleVob>; CLOSING.len()],
}

impl Vocabulary {
    /// `texts` has what each row of the logits prints. A grammar never allows a token that prints nothing.
    pub fn new(mut texts: Vec<Vec<u8>>, stops: &[u32], encode: Encoder) -> Result<Self> {
        let Some(&stop) = stops.first() else {
            refuse!("the model names no stop token, so it could not end an answer that follows a grammar");
        };
        for (token, text) in (0..).zip(&mut texts) {
            // llguidance takes this byte, which no UTF-8 holds, for the mark of a special token.
            if stops.contains(&token) || text.contains(&TokTrie::SPECIAL_TOKEN_MARKER) {
                text.clear();
            }
        }
        let opening = texts.iter().position(|text| Phase::opens(text)).map(|token| token as u32);
        let trie = TokTrie::from(&TokRxInfo::new(texts.len() as u32, stop), &texts).with_eos_tokens(stops);
        Ok(Self { trie, encode, opening, reasoning_masks: Default::default() })
    }

    pub fn text(&self, token: u32) -> &[u8] {
        self.trie.token(token)
    }

    pub fn is_stop(&self, token: u32) -> bool {
        self.trie.eos_tokens().contains(&token)
    }

    /// The words of a mask that stand for tokens. llguidance keeps a spare bit after them.
    pub fn words<'a>(&self, mask: &'a SimpleVob) -> &'a [u32] {
        &mask.as_slice()[..self.trie.vocab_size().div_ceil(32)]
    }

    /// Reasoning is free, except that it must be closed before the model may stop.
    pub fn reasoning_mask(&self, matched: usize) -> &SimpleVob {
        self.reasoning_masks[matched].get_or_init(|| {
            let mut mask = self.trie.alloc_token_set();
            for token in 0..self.trie.vocab_size() as u32 {
                mask.set(token as usize, self.allows_in_reasoning(matched, token));
            }
            mask
        })
    }

    pub fn allows_in_reasoning(&self, matched: usize, token: u32) -> bool {
        !self.text(token).is_empty() && Phase::after_reasoning(matched, self.text(token)).is_some()
    }

    pub fn phase_after(&self, prompt: &[u32]) -> Phase {
        // A turn begins with a control token, which prints nothing.
        let turn = prompt.rsplit(|&token| self.text(token).is_empty()).next().unwrap_or_default();
        let text: Vec<u8> = turn.iter().flat_map(|&token| self.text(token)).copied().collect();
        Phase::after_prompt(&text, self.opening.is_some())
    }
}

impl TokenizerEnv for Vocabulary {
    fn tok_trie(&self) -> &TokTrie {
        &self.trie
    }

    /// Text that a grammar forces is cut as the tokenizer would cut it, unless that changes the text, as SentencePiece's
    /// leading space does.
    fn tokenize_bytes(&self, bytes: &[u8]) -> Vec<u32> {
        let prints_it = |tokens: &Vec<u32>| {
            tokens.iter().all(|&token| !self.text(token).is_empty())
                && tokens.iter().flat_map(|&token| self.text(token)).eq(bytes)
        };
        let usual = str::from_utf8(bytes).ok().map(&self.encode).filter(prints_it);
        usual.unwrap_or_else(|| self.trie.greedy_tokenize(bytes))
    }
}
