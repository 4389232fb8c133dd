//! The prefix cache: a prompt that starts like an earlier one resumes from a checkpoint, with a cold run's bits.
//!
//! Keys and values are kept in *blocks* of [`PREFILL_GRID`] tokens, which all prompts with the same start share.
//! Recurrent state cannot be cut, so it is kept only at the end of some blocks, the *checkpoints*. Both hold only what a
//! prefill made, since decoding rounds differently.
//!
//! ```text
//! [ system ][ system ]●[ user ][ user ]●[ answer ][ user ]●          ● a checkpoint
//!                      [ user ][ user ][ user ]●                     another conversation
//! ```
//!
//! A block stays on the devices until another text is about to overwrite it, and only then moves to the host. So a short
//! request in the middle of a long conversation moves only a few blocks.

mod cache;
mod miss;
mod spares;
mod store;

pub use cache::PrefixCache;
pub use miss::Miss;

#[cfg(doc)]
use crate::backend::PREFILL_GRID;
