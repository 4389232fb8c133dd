//! A monitor for commands that answer many prompts.

use std::collections::HashSet;
use std::sync::{Arc, Mutex, PoisonError};

use super::Terminal;
use crate::support::Monitor;

/// The engine speaks of each prompt. Over a thousand prompts, one notice of each kind is enough.
pub struct EachNoticeOnce {
    terminal: Arc<Terminal>,
    said: Mutex<HashSet<String>>,
    shows_prompts: bool,
}

impl EachNoticeOnce {
    pub fn new(terminal: &Arc<Terminal>) -> Self {
        Self { terminal: Arc::clone(terminal), said: Mutex::default(), shows_prompts: false }
    }

    /// For a command that has no progress bar of its own.
    pub fn showing_prompts(self) -> Self {
        Self { shows_prompts: true, ..self }
    }
}

impl Monitor for EachNoticeOnce {
    fn notice(&self, message: &str) {
        let kind = message.replace(|character: char| character.is_ascii_digit(), "");
        if self.said.lock().unwrap_or_else(PoisonError::into_inner).insert(kind) {
            self.terminal.notice(message);
        }
    }

    fn progress(&self, task: &str, done: u64, total: u64) {
        self.terminal.progress(task, done, total);
    }

    fn prompt_progress(&self, done: usize, total: usize) {
        if self.shows_prompts {
            self.terminal.prompt_progress(done, total);
        }
    }

    fn interrupted(&self) -> bool {
        self.terminal.interrupted()
    }
}
