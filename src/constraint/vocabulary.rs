//! A model's tokens, as llguidance needs them.

use anyhow::Result;
use llguidance::toktrie::{SimpleVob, TokRxInfo, TokTrie, TokenizerEnv};

use crate::chat::Prose;
use crate::support::refuse;

/// Cuts a text into the tokens that the model is used to.
pub type Encoder = Box<dyn Fn(&str) -> Vec<u32> + Send + Sync>;

pub struct Vocabulary {
    trie: TokTrie,
    encode: Encoder,
    /// The token that opens reasoning, if there is one.
    pub opening: Option<u32>,
    /// The tokens that print something.
    pub printing: SimpleVob,
    /// The tokens that could complete a marker which has begun, and those of them that could hold a whole one.
    ending_markers: Vec<u32>,
    holding_markers: Vec<u32>,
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
        let opening = texts.iter().position(|text| text == b"<think>").map(|token| token as u32);
        let trie = TokTrie::from(&TokRxInfo::new(texts.len() as u32, stop), &texts).with_eos_tokens(stops);
        let mut printing = trie.alloc_token_set();
        texts.iter().enumerate().for_each(|(token, text)| printing.set(token, !text.is_empty()));
        let holds = |token: &u32, bytes: &[u8]| texts[*token as usize].iter().any(|byte| bytes.contains(byte));
        let ending_markers = Vec::from_iter((0..texts.len() as u32).filter(|token| holds(token, b">={[")));
        let is_long = |token: &u32| texts[*token as usize].len() >= "<think>".len() && holds(token, b"<");
        let holding_markers = ending_markers.iter().copied().filter(is_long).collect();
        Ok(Self { trie, encode, opening, printing, ending_markers, holding_markers })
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

    pub fn stops(&self) -> &[u32] {
        self.trie.eos_tokens()
    }

    /// The tokens that could complete a marker after some text.
    pub fn completing_markers(&self, prose: &Prose) -> &[u32] {
        if prose.is_near_marker() { &self.ending_markers } else { &self.holding_markers }
    }

    /// Some tokens that print these bytes.
    pub fn spell(&self, bytes: &[u8]) -> Vec<u32> {
        if bytes.is_empty() { Vec::new() } else { self.trie.greedy_tokenize(bytes) }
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
