//! The surroundings of one pass.

use super::pool::Pool;
use super::simd::Variant;
use crate::backend::{Blueprint, Pass};

/// What every operation of one pass works with.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub blueprint: &'a Blueprint,
    pub pass: &'a Pass<'a>,
    pub pool: &'a Pool,
    pub variant: Variant,
}
