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
pub use output::{Finish, Generation, Source, StepOutput, Token};
pub use request::{Budget, Request};
pub use run::Run;
pub use sizing::{Effort, Sizing};
pub use stats::{Phases, Stats};
