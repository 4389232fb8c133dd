//! The pool of pages and slots that all requests share, and the prefix cache that lives in it: a prompt that starts like an
//! earlier one resumes from a checkpoint, with a cold run's bits.
//!
//! A whole page of a prompt is a *block*, which all prompts with the same start share. Recurrent state cannot be cut, so it
//! is kept only at the end of some blocks, the *checkpoints*. Both hold only what a prefill made, since decoding rounds
//! differently. For the same reason an answer's pages are never shared and never made again: they are swapped as bytes.
//!
//! ```text
//! [ system ][ system ]●[ user ][ user ]●[ answer ][ user ]●          ● a checkpoint
//!                      [ user ][ user ][ user ]●                     another conversation
//! ```
//!
//! A block keeps its page until another text needs one, and only then moves to the host. So a short request in the middle
//! of a long conversation moves a few blocks at most.

mod cache;
mod lease;
mod miss;
mod pool;
mod spares;
mod store;

pub use lease::Lease;
pub use miss::Miss;
pub use pool::{Occupancy, Pool};
