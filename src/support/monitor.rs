//! The library never prints. It tells a monitor, and asks it whether to go on.

use super::Interrupted;

/// Hears about fallbacks and slow work, and can call the work off.
pub trait Monitor: Send + Sync {
    /// Something the user should know: a fallback, or a setting without effect.
    fn notice(&self, _message: &str) {}

    /// `done` of the `total` bytes of `task` are through. The task is over when they are equal.
    fn progress(&self, _task: &str, _done: u64, _total: u64) {}

    /// `done` of a prompt's `total` tokens have been read. They are equal when that ends, for whatever reason.
    fn prompt_progress(&self, _done: usize, _total: usize) {}

    /// Polled many times a second.
    fn interrupted(&self) -> bool {
        false
    }
}

impl dyn Monitor + '_ {
    /// Fails with [`Interrupted`] once the work has been called off.
    pub(crate) fn check(&self) -> Result<(), Interrupted> {
        if self.interrupted() { Err(Interrupted) } else { Ok(()) }
    }
}

/// A monitor that ignores everything and never interrupts.
pub struct Silent;

impl Monitor for Silent {}
