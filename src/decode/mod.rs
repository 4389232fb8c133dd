//! The loop: a request's prefill, and then draft, verify, accept and commit until a stop rule ends it.

mod clock;
mod decoder;
mod document;
mod drafter;
mod output;
mod request;
mod run;
mod sizing;
mod stats;
mod transcript;

pub use clock::Clock;
pub use decoder::Decoder;
pub use document::StatsDocument;
pub use drafter::{Drafter, Proposal};
pub use output::{Finish, Generation, StepOutput, Token};
pub use request::{Budget, Request};
pub use run::Run;
pub use sizing::{Effort, Outlook, Sizing};
pub use stats::{AcceptedBy, Phases, Stats};

pub use crate::draft::Source;
