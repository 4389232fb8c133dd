//! What the rest of the program sees of a vocabulary.

use std::collections::HashMap;

use anyhow::Result;

use super::bpe::{self, Bpe};
use super::sentencepiece::{self, SentencePiece};
use super::specials::{Segment, Specials};
use super::vocabulary::{ANSWER_MARKERS, Kind, Packed, Vocabulary};
use crate::format::{Gguf, quoted};
use crate::support::{Monitor, refuse};

/// How the text between special tokens becomes tokens.
enum Merging {
    Bpe(Box<Bpe>),
    SentencePiece(Box<SentencePiece>),
}

pub struct Tokenizer {
    merging: Merging,
    specials: Specials,
    spellings: Packed,
    kinds: Vec<Kind>,
    stops: Vec<u32>,
    bos: Option<u32>,
    eos: Option<u32>,
    /// Whether a prompt begins with the BOS. None ends with the EOS, whatever the file says: that would end the text.
    adds_bos: bool,
}

impl Tokenizer {
    pub fn from_gguf(gguf: &Gguf, monitor: &dyn Monitor) -> Result<Self> {
        let vocabulary = Vocabulary::read(gguf)?;
        let merging = Merging::new(gguf, &vocabulary, monitor)?;
        let (usual_bos, usual_eos, usually_adds_bos) = match &merging {
            Merging::Bpe(bpe) => (None, None, bpe.adds_bos),
            Merging::SentencePiece(_) if vocabulary.spellings.len() > 2 => (Some(1), Some(2), true),
            Merging::SentencePiece(_) => (None, None, true),
        };
        let (bos, eos) = (vocabulary.role("bos")?.or(usual_bos), vocabulary.role("eos")?.or(usual_eos));
        Ok(Self {
            specials: Specials::new(gguf, &vocabulary)?,
            spellings: merging.spell_all(&vocabulary),
            merging,
            stops: vocabulary.other_stops()?.into_iter().chain(eos).collect(),
            kinds: vocabulary.kinds,
            bos,
            eos,
            adds_bos: gguf.get("tokenizer.ggml.add_bos_token")?.unwrap_or(usually_adds_bos),
        })
    }

    /// What a token prints, which may be part of a character. Nothing for padding, unknown ids, and control tokens
    /// other than the markers of reasoning and tool calls.
    pub fn token_bytes(&self, id: u32) -> &[u8] {
        let spelling = self.spelling(id);
        let is_marker = || ANSWER_MARKERS.iter().any(|marker| marker.as_bytes() == spelling);
        if self.kinds.get(id as usize) == Some(&Kind::Control) && !is_marker() { &[] } else { spelling }
    }

    /// As [`token_bytes`](Self::token_bytes), but every control token gives its spelling.
    pub fn spelling(&self, id: u32) -> &[u8] {
        self.spellings.get(id as usize).unwrap_or_default()
    }

    /// The spellings of the BOS and the EOS, each empty if there is none.
    pub fn bos_and_eos(&self) -> [String; 2] {
        [self.bos, self.eos].map(|id| String::from_utf8_lossy(id.map_or(&[], |id| self.spelling(id))).into_owned())
    }

    pub fn is_stop(&self, id: u32) -> bool {
        self.stops.contains(&id)
    }

    pub(crate) fn stop_tokens(&self) -> &[u32] {
        &self.stops
    }

    pub fn special_id(&self, spelling: &str) -> Option<u32> {
        self.specials.id(spelling)
    }

    /// Whether a text begins with a space that is no part of it, as SentencePiece's do.
    pub fn has_space_prefix(&self) -> bool {
        matches!(&self.merging, Merging::SentencePiece(model) if model.space_prefix)
    }

    /// A prompt in which spellings of special tokens become those tokens.
    pub fn encode_raw(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.encode_prompt(&self.specials.split_raw(text)))
    }

    /// Tokens that print as `text`, with no BOS. Spellings of control tokens stay text.
    pub fn encode_text(&self, text: &str) -> Vec<u32> {
        self.encode(Vec::new(), &self.specials.split_shielded(&self.shield(text)), true)
    }

    /// The tokens of an answer, with no BOS. Spellings of special tokens become those tokens.
    pub fn encode_reply(&self, text: &str) -> Vec<u32> {
        self.encode(Vec::new(), &self.specials.split_raw(text), true)
    }

    /// Marks the spellings of control tokens in a user's text, so that they stay text in
    /// [`encode_shielded`](Self::encode_shielded).
    pub fn shield(&self, text: &str) -> String {
        self.specials.shield(text)
    }

    /// The same for the name of a tool or a key, which a template may put between angle brackets.
    pub fn shield_name(&self, name: &str) -> String {
        self.specials.shield_name(name)
    }

    /// A prompt that a template has made from shielded texts.
    pub fn encode_shielded(&self, text: &str) -> Vec<u32> {
        self.encode_prompt(&self.specials.split_shielded(text))
    }

    fn encode_prompt(&self, segments: &[Segment<'_>]) -> Vec<u32> {
        // Some templates print the BOS themselves.
        let spelled_out = |bos: u32| matches!(segments.first(), Some(&Segment::Special(id)) if id == bos);
        self.encode(Vec::from_iter(self.bos.filter(|&bos| self.adds_bos && !spelled_out(bos))), segments, false)
    }

    fn encode(&self, mut tokens: Vec<u32>, segments: &[Segment<'_>], continues: bool) -> Vec<u32> {
        let mut known = HashMap::new();
        for segment in segments {
            match (segment, &self.merging) {
                (Segment::Special(id), _) => tokens.push(*id),
                (Segment::Text(text), Merging::Bpe(bpe)) => bpe.encode(text, &mut known, &mut tokens),
                (Segment::Text(text), Merging::SentencePiece(model)) => model.encode(text, continues, &mut tokens),
            }
        }
        tokens
    }
}

impl Merging {
    fn new(gguf: &Gguf, vocabulary: &Vocabulary<'_>, monitor: &dyn Monitor) -> Result<Self> {
        match gguf.require("tokenizer.ggml.model")? {
            "gpt2" => Ok(Self::Bpe(Box::new(Bpe::new(gguf, vocabulary, monitor)?))),
            "llama" => Ok(Self::SentencePiece(Box::new(SentencePiece::new(gguf, vocabulary)?))),
            other => refuse!(
                "{}: the tokenizer {} is not supported; gpt2 (byte-level BPE) and llama (SentencePiece) are",
                gguf.path().display(),
                quoted(other)
            ),
        }
    }

    fn spell_all(&self, vocabulary: &Vocabulary<'_>) -> Packed {
        let mut printed = Packed::default();
        for (_, spelling, kind) in vocabulary.tokens() {
            printed.push_with(|out| match (kind, self) {
                (Kind::Normal, Self::Bpe(_)) => bpe::print(spelling, out),
                (Kind::Normal, Self::SentencePiece(_)) => sentencepiece::print(spelling, out),
                (Kind::UserDefined | Kind::Control, _) => out.extend(spelling.bytes()),
                (Kind::Byte, _) => out.extend(sentencepiece::byte_of(spelling)),
                (Kind::Unused, _) => {}
            });
        }
        printed
    }
}
