//! What every layer needs: kinds of failure, and a way to reach the user.

mod failure;
mod monitor;

pub(crate) use failure::refuse;
pub use failure::{Interrupted, Refusal};
pub use monitor::{Monitor, Silent};
