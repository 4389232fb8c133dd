//! Tells what kind of draft a file holds, and checks that it suits the target.

use anyhow::Result;

use super::dflash::{self, DFlash, Dialect};
use super::model::{DraftModel, Room};
use super::mtp::{Head, Mtp};
use super::small::SmallModel;
use crate::backend::Blueprint;
use crate::format::{Gguf, quoted};
use crate::model::{Model, Source, Staged, is_lone_mtp_head};
use crate::support::setting::DRAFT;
use crate::support::{Monitor, refuse};
use crate::text::vocabulary_difference;

/// Keys and values from `--draft-set`.
type Overrides = [(String, String)];

/// A draft's checked weights.
pub enum Draft {
    DFlash(Box<dflash::DflashWeights>),
    Model(Box<Model>),
    Mtp(Box<Head>),
    Ngram,
}

impl Draft {
    /// Whether the file is of a kind that can only be a draft.
    pub fn is_only_a_draft(file: &Gguf) -> bool {
        file.architecture().contains("dflash")
    }

    /// The target's own MTP head.
    pub fn own_head(target: &Model, file: &Gguf, overrides: &Overrides) -> Result<Self> {
        if !Head::is_in(file, target) {
            let path = file.path().display();
            refuse!("{path} has no MTP head: give {DRAFT} the head's side file (mtp-NAME.gguf), or ngram");
        }
        Ok(Self::Mtp(Box::new(Head::read(&Source::new(file, overrides), target)?)))
    }

    /// For a model with no partner: its MTP head if it has one that can be run, and otherwise n-gram lookup.
    pub fn built_in(target: &Model, file: &Gguf, overrides: &Overrides, monitor: &dyn Monitor) -> Result<Self> {
        if !Head::is_in(file, target) {
            return Ok(Self::Ngram);
        }
        Self::own_head(target, file, overrides).or_else(|cause| {
            if !overrides.is_empty() {
                return Err(cause);
            }
            monitor.notice(&format!("using {DRAFT} ngram, since the MTP head cannot be run: {cause:#}"));
            Ok(Self::Ngram)
        })
    }

    pub fn read(
        file: &Gguf,
        overrides: &Overrides,
        (target, target_file): (&Model, &Gguf),
        monitor: &dyn Monitor,
    ) -> Result<Self> {
        let (mut source, architecture) = (Source::new(file, overrides), file.architecture());
        let draft = if let Some(dialect) = Dialect::of(architecture) {
            source = source.with_prefixes(Dialect::key_prefixes(architecture));
            Self::DFlash(Box::new(dflash::DflashWeights::read(&source, dialect, target, monitor)?))
        } else if Self::is_only_a_draft(file) {
            return Err(source.refusal(format_args!("the DFlash dialect {} is not supported", quoted(architecture))));
        } else if is_lone_mtp_head(file) {
            Self::Mtp(Box::new(Head::read(&source, target)?))
        } else {
            Self::Model(Box::new(Model::read(&source)?))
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
            Self::DFlash(weights) => weights.kind(),
            Self::Model(_) => "model",
            Self::Mtp(_) => "mtp",
            Self::Ngram => "ngram",
        }
    }

    pub fn describe(&self) -> String {
        match self {
            Self::DFlash(weights) => weights.describe(),
            Self::Model(model) => model.describe(),
            Self::Mtp(head) => head.describe(),
            Self::Ngram => "n-gram lookup in the prompt and the answer".to_owned(),
        }
    }

    /// Whether it has weights, and so a device.
    pub fn has_weights(&self) -> bool {
        !matches!(self, Self::Ngram)
    }

    pub fn head_size(&self) -> Option<usize> {
        match self {
            Self::DFlash(weights) => Some(weights.rotation.head_size),
            Self::Model(model) => Some(model.rotation.head_size),
            Self::Mtp(head) => Some(head.rotation.head_size),
            Self::Ngram => None,
        }
    }

    /// The target's layers whose outgoing stream this draft needs.
    pub fn taps(&self) -> &[usize] {
        match self {
            Self::DFlash(weights) => &weights.taps,
            Self::Mtp(head) => &head.taps,
            Self::Model(_) | Self::Ngram => &[],
        }
    }

    /// N-gram lookup has nothing to install: each request makes its own index.
    pub fn install(
        &self,
        target: (&Model, &Staged),
        room: Room,
        blueprints: &mut [Blueprint],
    ) -> Option<Box<dyn DraftModel>> {
        Some(match self {
            Self::DFlash(weights) => Box::new(DFlash::install(weights, target, room, blueprints)),
            Self::Model(model) => Box::new(SmallModel::install(model, target.0, room, blueprints)),
            Self::Mtp(head) => Box::new(Mtp::install(head, target, room, blueprints)),
            Self::Ngram => return None,
        })
    }
}
