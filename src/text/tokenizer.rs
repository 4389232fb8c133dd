//! What the rest of the program sees of a vocabulary.

use std::path::PathBuf;

use anyhow::Result;

use super::bpe::{self, Bpe};
use super::pieces::Family;
use super::sentencepiece::{self, SentencePiece};
use super::specials::{Segment, Specials};
use super::template::Template;
use super::vocabulary::{Kind, Packed, Vocabulary};
use crate::format::{Gguf, quoted};
use crate::support::{Monitor, Refusal, refuse};

/// How the text between special tokens becomes tokens.
enum Merging {
    Bpe(Bpe),
    SentencePiece(Box<SentencePiece>),
}

pub struct Tokenizer {
    path: PathBuf,
    merging: Merging,
    specials: Specials,
    template: Option<Template>,
    printed: Packed<Vec<u8>>,
    stops: Vec<u32>,
    /// BOS and EOS, if the file wants them around a text.
    opening: Option<u32>,
    closing: Option<u32>,
}

pub struct ChatPrompt {
    pub tokens: Vec<u32>,
    /// For the user: that the file has no template, or that the template ignores `think` or the system message.
    pub notices: Vec<String>,
}

impl Tokenizer {
    pub fn from_gguf(gguf: &Gguf, monitor: &dyn Monitor) -> Result<Self> {
        let vocabulary = Vocabulary::read(gguf)?;
        let merging = Merging::new(gguf, &vocabulary, monitor)?;
        let (usual_bos, usual_eos, usually_opens) = match &merging {
            Merging::Bpe(bpe) => (None, None, bpe.family == Family::Llama3),
            Merging::SentencePiece(_) if vocabulary.spellings.len() > 2 => (Some(1), Some(2), true),
            Merging::SentencePiece(_) => (None, None, true),
        };
        let (bos, eos) = (vocabulary.role("bos")?.or(usual_bos), vocabulary.role("eos")?.or(usual_eos));
        let opens = gguf.get("tokenizer.ggml.add_bos_token")?.unwrap_or(usually_opens);
        let closes = gguf.get("tokenizer.ggml.add_eos_token")?.unwrap_or(false);

        let spelling = |id: Option<u32>| id.map_or("", |id| vocabulary.spellings[id as usize]).to_owned();
        let source = gguf.get::<&str>("tokenizer.chat_template")?.filter(|source| !source.trim().is_empty());
        Ok(Self {
            path: gguf.path().to_owned(),
            specials: Specials::new(gguf, &vocabulary)?,
            template: source.map(|source| Template { source: source.into(), bos: spelling(bos), eos: spelling(eos) }),
            printed: merging.print_all(&vocabulary),
            merging,
            stops: vocabulary.other_stops()?.into_iter().chain(eos).collect(),
            opening: bos.filter(|_| opens),
            closing: eos.filter(|_| closes),
        })
    }

    /// What a token prints, which may be part of a character. Nothing for control tokens, padding and unknown ids.
    pub fn token_bytes(&self, id: u32) -> &[u8] {
        self.printed.get(id as usize).unwrap_or_default()
    }

    pub fn is_stop(&self, id: u32) -> bool {
        self.stops.contains(&id)
    }

    /// Spellings of special tokens become those tokens.
    pub fn encode_raw(&self, text: &str) -> Result<Vec<u32>> {
        let mut tokens = self.encode(&self.specials.split_raw(text))?;
        tokens.extend(self.closing);
        Ok(tokens)
    }

    /// One turn in the file's template, or without one the messages as they are.
    /// Spellings of control tokens in the messages stay text.
    pub fn encode_chat(&self, user: &str, system: Option<&str>, think: bool) -> Result<ChatPrompt> {
        let (user, system) = (self.specials.shield(user), system.map(|system| self.specials.shield(system)));
        let (path, mut notices) = (self.path.display(), Vec::new());
        let text = match &self.template {
            Some(template) => {
                let text = template.render(&user, system.as_deref(), think).map_err(|cause| {
                    Refusal(format!("{path}: the chat template failed: {cause}; --raw runs without it"))
                })?;
                let same_with = |system, think| template.render(&user, system, think).is_ok_and(|other| other == text);
                if think && same_with(system.as_deref(), false) {
                    notices.push("--think has no effect: the model's chat template ignores it".to_owned());
                }
                if system.is_some() && same_with(None, think) {
                    notices.push("--system has no effect: the chat template gives the same without it".to_owned());
                }
                text
            }
            None => {
                notices.push(format!("{path} has no chat template, so the model continues the prompt as plain text"));
                notices.extend(think.then(|| "--think has no effect without a chat template".to_owned()));
                system.into_iter().chain([user]).collect::<Vec<_>>().join("\n\n")
            }
        };
        Ok(ChatPrompt { tokens: self.encode(&self.specials.split_shielded(&text))?, notices })
    }

    fn encode(&self, segments: &[Segment<'_>]) -> Result<Vec<u32>> {
        // Some templates print the BOS themselves.
        let spelled_out = |&bos: &u32| matches!(segments.first(), Some(&Segment::Special(id)) if id == bos);
        let opening = self.opening.filter(|bos| !spelled_out(bos));
        Ok(match &self.merging {
            Merging::Bpe(bpe) => {
                let mut encoder = bpe.encoder(segments.iter().filter_map(Segment::text))?;
                join(opening, segments, |text, tokens| encoder.encode(text, tokens))
            }
            Merging::SentencePiece(model) => join(opening, segments, |text, tokens| model.encode(text, tokens)),
        })
    }
}

fn join<'a>(
    first: Option<u32>,
    segments: &'a [Segment<'_>],
    mut encode: impl FnMut(&'a str, &mut Vec<u32>),
) -> Vec<u32> {
    let mut tokens = Vec::from_iter(first);
    for segment in segments {
        match segment {
            Segment::Special(id) => tokens.push(*id),
            Segment::Text(text) => encode(text, &mut tokens),
        }
    }
    tokens
}

impl Merging {
    fn new(gguf: &Gguf, vocabulary: &Vocabulary<'_>, monitor: &dyn Monitor) -> Result<Self> {
        match gguf.require("tokenizer.ggml.model")? {
            "gpt2" => Ok(Self::Bpe(Bpe::new(gguf, vocabulary, monitor)?)),
            "llama" => Ok(Self::SentencePiece(Box::new(SentencePiece::new(gguf, vocabulary)?))),
            other => refuse!(
                "{}: the tokenizer {} is not supported; gpt2 (byte-level BPE) and llama (SentencePiece) are",
                gguf.path().display(),
                quoted(other)
            ),
        }
    }

    fn print_all(&self, vocabulary: &Vocabulary<'_>) -> Packed<Vec<u8>> {
        let mut printed = Packed::default();
        for (_, spelling, kind) in vocabulary.tokens() {
            printed.push_with(|out| match (kind, self) {
                (Kind::Normal, Self::Bpe(_)) => bpe::print(spelling, out),
                (Kind::Normal, Self::SentencePiece(_)) => sentencepiece::print(spelling, out),
                (Kind::UserDefined, _) => out.extend(spelling.bytes()),
                (Kind::Byte, _) => out.extend(sentencepiece::byte_of(spelling)),
                (Kind::Control | Kind::Unused, _) => {}
            });
        }
        printed
    }
}
