//! Tells what kind of draft a file holds, and checks that it suits the target.

use anyhow::Result;

use super::Proposer;
use super::dflash::{self, DFlash};
use super::small::SmallModel;
use crate::backend::{Blueprint, KvType};
use crate::format::{Gguf, quoted};
use crate::model::{Model, Site, Source, Staged};
use crate::text::vocabulary_difference;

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
        // A draft need not carry a tokenizer.
        let difference = match &draft {
            _ if source.file.is_array("tokenizer.ggml.tokens") => vocabulary_difference(target_file, source.file)?,
            Self::Model(model) if model.vocabulary() != target.vocabulary() => {
                Some(format!("the target has {} tokens and the draft {}", target.vocabulary(), model.vocabulary()))
            }
            _ => None,
        };
        if let Some(difference) = difference {
            return Err(source.refusal(format_args!("this draft's vocabulary is not the target's: {difference}")));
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
