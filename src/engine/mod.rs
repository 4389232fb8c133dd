//! Placement, the memory plan and loading. One loaded [`Engine`] answers many prompts.

mod costs;
mod facts;
mod identity;
mod loaded;
mod models;
mod pair;
mod placement;
mod plan;
mod prompt;
mod requests;
mod run;
mod setup;

pub use identity::fingerprint;
pub use loaded::Engine;
pub use pair::Pair;
pub use plan::{Plan, describe_experts, describe_footprint};
pub use prompt::Prompt;
pub use run::Run;
pub use setup::{DeviceName, Setup, comma_list};

pub use crate::decode::Overrides;
