//! Drafts guess what the target will say. A wrong guess costs time, and never changes the output.
//!
//! A [`DraftModel`] runs passes for all requests at once, a [`DraftState`] is what one request keeps for it between
//! steps, and [`Candidates`] is the view of a step's guesses from which the builder grows the trees.

mod builder;
mod candidates;
mod dflash;
mod ending;
mod expansion;
mod exploration;
mod file;
mod forest;
mod lookup;
mod model;
mod mtp;
mod output;
mod script;
mod sibling_rank;
mod small;
mod taps;

pub use builder::{FixedBudget, Seed, TreePolicy, grow};
pub use candidates::{Candidate, Candidates, DraftNode};
pub use ending::Ending;
pub use expansion::{Source, Sources};
pub use file::Draft;
pub use forest::{Forest, Frontier, FrontierNode, Growth, Shape};
pub use lookup::{Lookup, Odds};
pub use model::{Anchor, DraftModel, DraftState, DraftTraits, Kept, Room};
pub use script::{Cue, Script};
pub use sibling_rank::SiblingRank;
#[cfg(test)]
pub use taps::TapFeed;
