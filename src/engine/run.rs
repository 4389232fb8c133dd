//! The caller's end of a request in progress.

use std::sync::Arc;

use crate::decode::{Finish, Generation, Stats};

/// A request in progress. [`Engine::start`](crate::Engine::start) makes it, and [`Engine::step`](crate::Engine::step)
/// advances it. To stop it, finish it early or drop it.
///
/// The engine holds the run's state. This handle tells how things stood when it was last stepped or collected.
pub struct Run {
    pub(super) handle: Arc<()>,
    pub(super) stats: Stats,
    pub(super) is_waiting: bool,
    pub(super) is_prefilling: bool,
    pub(super) answer: Option<Generation>,
}

impl Run {
    /// Why the run ended, once it has.
    pub fn finish(&self) -> Option<&Finish> {
        self.answer.as_ref().map(|answer| &answer.finish)
    }

    /// The counts so far. The times are complete only once the run has ended.
    pub fn stats(&self) -> &Stats {
        self.answer.as_ref().map_or(&self.stats, |answer| &answer.stats)
    }

    /// Whether the run has yet to get a slot. Until then it is not known how much of its prompt is cached.
    pub fn is_waiting(&self) -> bool {
        self.answer.is_none() && self.is_waiting
    }

    /// Whether more of the prompt is to be read.
    pub fn is_prefilling(&self) -> bool {
        self.answer.is_none() && self.is_prefilling
    }
}
