//! What the engine tells and asks. Once the server is up, the log takes the place of progress bars.

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use super::log::Log;
use crate::cli::terminal::Terminal;
use crate::support::Monitor;

/// How long the running request may go on after a signal. The signal's watcher ends the process after five seconds.
const GRACE: Duration = Duration::from_secs(3);

pub struct EngineMonitor {
    terminal: Arc<Terminal>,
    log: Arc<Log>,
    is_serving: AtomicBool,
    signalled: OnceLock<Instant>,
    /// The notices given while serving, without their figures.
    noticed: Mutex<HashSet<String>>,
}

impl EngineMonitor {
    pub fn new(terminal: &Arc<Terminal>, log: &Arc<Log>) -> Self {
        let (is_serving, signalled, noticed) = Default::default();
        Self { terminal: Arc::clone(terminal), log: Arc::clone(log), is_serving, signalled, noticed }
    }

    pub fn begin_serving(&self) {
        self.is_serving.store(true, Relaxed);
    }
}

impl Monitor for EngineMonitor {
    /// A notice about a poor draft, say, would otherwise follow every request.
    fn notice(&self, message: &str) {
        let mut noticed = self.noticed.lock().unwrap_or_else(PoisonError::into_inner);
        if !self.is_serving.load(Relaxed) {
            self.terminal.notice(message);
        } else if noticed.insert(message.replace(char::is_numeric, "")) {
            self.log.say(&format!("note: {message}"));
        }
    }

    fn progress(&self, task: &str, done: u64, total: u64) {
        self.terminal.progress(task, done, total);
    }

    fn interrupted(&self) -> bool {
        let is_spared = || self.is_serving.load(Relaxed) && self.signalled.get_or_init(Instant::now).elapsed() < GRACE;
        self.terminal.interrupted() && !is_spared()
    }
}
