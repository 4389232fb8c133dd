//! The arithmetic of a prompt's matmuls.

use std::fmt;

use clap::ValueEnum;
use serde::Serialize;

/// The *early* positions of a text, which take the matmul of a step. That is the quickest for a short prompt,
/// and the first tokens, which all later ones attend to, have the largest outliers.
pub const EARLY_TOKENS: usize = 256;

/// How a GPU multiplies a prompt's rows with the target's dense matrices. The two ways round differently.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Arithmetic {
    /// Rotated int8, for matrices of six bits or fewer, after a text's first 256 tokens.
    Int8,
    /// Half precision, as in a step.
    F16,
}

impl fmt::Display for Arithmetic {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(if *self == Self::Int8 { "int8" } else { "f16" })
    }
}
