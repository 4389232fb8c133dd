//! The loop: each request's prefill, and then draft, verify, accept and commit until a stop rule ends it. The scheduler
//! chooses which requests share each pass.

mod chat;
mod clock;
mod decoder;
mod document;
mod drafter;
mod output;
mod overrides;
mod prefill;
mod proposal;
mod request;
mod run;
mod scheduler;
mod sizing;
mod stats;
mod steering;
mod trace;
mod transcript;

pub use clock::Clock;
pub use decoder::Decoder;
pub use document::StatsDocument;
pub use drafter::{Drafter, Guesser};
pub use output::{Finish, Generation, StepOutput, Token};
pub use overrides::Overrides;
pub use proposal::Proposal;
pub use request::{Budget, Request};
pub use run::{FirstGuesses, RunState};
pub use scheduler::Scheduler;
pub use sizing::{DraftCost, Mode, Profile, Sizing, StepContext, Walk};
pub use stats::{AcceptedBy, Phases, Stats};

pub use crate::draft::Source;
pub use trace::StepTrace;
