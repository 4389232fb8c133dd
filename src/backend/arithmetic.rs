//! The arithmetic of a prompt's matmuls.

use std::fmt;

use clap::ValueEnum;
use serde::Serialize;

/// How a GPU multiplies a long prompt's rows with the target's dense matrices. The two ways round differently.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Arithmetic {
    /// Rotated int8, for matrices of six bits or fewer.
    Int8,
    /// Half precision, as in a step.
    F16,
}

impl fmt::Display for Arithmetic {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(if *self == Self::Int8 { "int8" } else { "f16" })
    }
}
