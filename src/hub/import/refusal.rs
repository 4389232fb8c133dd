//! Says why a checkpoint is not imported, and what its owner can do instead.

use std::fmt;

use crate::hub::conversion::Origin;
use crate::support::Refusal;

/// The checkpoint is sound, but of a kind that only llama.cpp can turn into a GGUF file.
#[derive(Debug)]
pub enum Unsupported {
    Model(String),
    Adapter,
}

impl Unsupported {
    pub fn model(cause: impl Into<String>) -> Self {
        Self::Model(cause.into())
    }
}

impl fmt::Display for Unsupported {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(if let Self::Model(cause) = self { cause } else { "it is a LoRA adapter" })
    }
}

impl std::error::Error for Unsupported {}

pub fn refusal(origin: Origin<'_>, cause: anyhow::Error) -> Refusal {
    let cause = match cause.downcast_ref() {
        Some(Unsupported::Model(_)) => format!("{cause:#}. {}", origin.convert_commands()),
        Some(Unsupported::Adapter) => origin.adapter_advice(),
        None => format!("{cause:#}"),
    };
    Refusal(match origin {
        Origin::Folder(folder) => format!("cannot import {}: {cause}", folder.display()),
        Origin::Hub(repository) => format!("cannot import {repository}: {cause}"),
    })
}
