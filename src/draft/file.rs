//! Tells what kind of draft a file holds, and checks that it suits the target.

use anyhow::Result;

use super::Proposer;
use super::dflash::{self, DFlash};
use super::small::SmallModel;
use crate::backend::{Blueprint, KvType};
use crate::format::{Gguf, quoted};
use crate::model::{Model, Site, Source, Staged};

const TOKENS: &str = "tokenizer.ggml.tokens";

/// Where a draft goes, and what it must have room for.
#[derive(Clone, Copy)]
pub struct Room {
    pub site: Site,
    pub context: usize,
    pub budget: usize,
    pub kv_type: KvType,
}

/// A draft's checked weights.
pub enum Draft {
    DFlash(dflash::Weights),
    Model(Model),
}

impl Draft {
    /// Whether the file is of a kind that can only be a draft.
    pub fn is_only_a_draft(file: &Gguf) -> bool {
        file.architecture().contains("dflash")
    }

    pub fn read(source: &Source<'_>, target: &Model, target_file: &Gguf) -> Result<Self> {
        let draft = match source.file.architecture() {
            "dflash" => Self::DFlash(dflash::Weights::read(source, target)?),
            dialect if Self::is_only_a_draft(source.file) => {
                return Err(source.refusal(format_args!(
                    "DFlash drafts in the {} dialect are not supported; use one in llama.cpp's, \"dflash\"",
                    quoted(dialect)
                )));
            }
            _ => Self::Model(Model::read(source)?),
        };
        match (source.file.get::<Vec<&str>>(TOKENS)?, &draft) {
            (Some(tokens), _) => compare_vocabularies(source, &tokens, &target_file.require::<Vec<&str>>(TOKENS)?)?,
            (None, Self::Model(model)) if model.vocabulary() != target.vocabulary() => {
                return Err(different_sizes(source, model.vocabulary(), target.vocabulary()));
            }
            (None, _) => {}
        }
        Ok(draft)
    }

    pub fn kind(&self) -> &'static str {
        match self {
            Self::DFlash(_) => "dflash",
            Self::Model(_) => "model",
        }
    }

    pub fn describe(&self) -> String {
        match self {
            Self::DFlash(weights) => weights.describe(),
            Self::Model(model) => model.describe(),
        }
    }

    pub fn head_size(&self) -> usize {
        match self {
            Self::DFlash(weights) => weights.rotation.head_size,
            Self::Model(model) => model.rotation.head_size,
        }
    }

    /// The target's layers whose outgoing stream this draft needs.
    pub fn taps(&self) -> &[usize] {
        match self {
            Self::DFlash(weights) => &weights.taps,
            Self::Model(_) => &[],
        }
    }

    pub fn install(&self, target: (&Model, &Staged), room: Room, blueprints: &mut [Blueprint]) -> Box<dyn Proposer> {
        match self {
            Self::DFlash(weights) => Box::new(DFlash::install(weights, target, room, blueprints)),
            Self::Model(model) => Box::new(SmallModel::install(model, target.0, room, blueprints)),
        }
    }
}

/// Models of one family differ in their padding and in the names of special tokens, and neither harms a draft.
fn compare_vocabularies(source: &Source<'_>, draft: &[&str], target: &[&str]) -> Result<()> {
    let is_spare = |token: &str| token.starts_with("[PAD") || token.starts_with('<') && token.ends_with('>');
    let shared = draft.len().min(target.len());
    if !draft[shared..].iter().chain(&target[shared..]).all(|token| is_spare(token)) {
        return Err(different_sizes(source, draft.len(), target.len()));
    }
    let differs = |&id: &usize| draft[id] != target[id] && !(is_spare(draft[id]) && is_spare(target[id]));
    let Some(id) = (0..shared).find(differs) else { return Ok(()) };
    Err(source.refusal(format_args!(
        "the draft's vocabulary of {} tokens is not the target's, of {}: token {id} is {} here and {} there",
        draft.len(),
        target.len(),
        quoted(draft[id]),
        quoted(target[id])
    )))
}

fn different_sizes(source: &Source<'_>, draft: usize, target: usize) -> anyhow::Error {
    source.refusal(format_args!("the draft's vocabulary has {draft} tokens, but the target's has {target}"))
}
