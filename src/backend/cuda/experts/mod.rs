//! Routed experts on a card: where they lie, how they get there, and the cache for when not all of them fit.
//!
//! Every expert is computed on the card, with the same instructions, so the cache decides only where its bytes are.

mod layout;
mod loading;
mod pager;
mod slots;

pub use self::layout::{ExpertLayout, PlacedExperts};
pub use self::loading::{landing_bytes, load, repacks};
pub use self::pager::{Pager, paged};

/// The terms in one group of `kernels/experts.cu`. In a step few rows share an expert.
pub const STEP_GROUP_ROWS: usize = 8;
pub const PROMPT_GROUP_ROWS: usize = 32;
