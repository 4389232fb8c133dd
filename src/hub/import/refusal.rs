//! Says why a checkpoint is not imported, and what its owner can do instead.

use std::fmt;

use crate::hub::conversion::Origin;
use crate::support::Refusal;

/// The checkpoint is sound, but of a kind that we do not import.
#[derive(Debug)]
pub enum Unsupported {
    Model(String),
    Adapter,
    MaskEmbedding,
}

impl Unsupported {
    pub fn model(cause: impl Into<String>) -> Self {
        Self::Model(cause.into())
    }
}

impl fmt::Display for Unsupported {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Model(cause) => cause,
            Self::Adapter => "it is a LoRA adapter",
            Self::MaskEmbedding => "it has a trained mask_embedding.pt, which is not supported",
        })
    }
}

impl std::error::Error for Unsupported {}

pub fn refusal(origin: Origin<'_>, cause: anyhow::Error) -> Refusal {
    let cause = match cause.downcast_ref() {
        Some(Unsupported::Model(_)) => format!("{cause:#}. {}", origin.convert_commands()),
        Some(Unsupported::Adapter) => origin.adapter_advice(),
        Some(Unsupported::MaskEmbedding) | None => format!("{cause:#}"),
    };
    Refusal(match origin {
        Origin::Folder(folder) => format!("cannot import {}: {cause}", folder.display()),
        Origin::Hub(repository) => format!("cannot import {repository}: {cause}"),
    })
}
