//! The server's standard error. Nobody may be reading it, and that must not hold up the requests.

use std::io::{self, Write};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use crate::cli::terminal::printable;

/// So many lines may wait for a reader. Further ones are dropped.
const MAX_BACKLOG: usize = 256;
/// A line is waited for, so that a client which has its answer also finds it in the log.
const PATIENCE: Duration = Duration::from_millis(500);

pub struct Log {
    /// Each line goes with a sender that is dropped once it has been written.
    lines: Sender<(String, Sender<()>)>,
    backlog: Arc<AtomicUsize>,
    /// The lines that have been dropped since the last one that was not.
    dropped: Mutex<usize>,
}

impl Log {
    pub fn start() -> io::Result<Self> {
        let ((lines, waiting), backlog) = (mpsc::channel::<(String, _)>(), Arc::new(AtomicUsize::new(0)));
        let unwritten = Arc::clone(&backlog);
        thread::Builder::new().name("log".to_owned()).spawn(move || {
            for (line, _receipt) in waiting {
                let _ = io::stderr().write_all(line.as_bytes());
                unwritten.fetch_sub(1, SeqCst);
            }
        })?;
        Ok(Self { lines, backlog, dropped: Mutex::default() })
    }

    pub fn say(&self, message: &str) {
        let mut dropped = self.dropped.lock().unwrap_or_else(PoisonError::into_inner);
        if self.backlog.load(SeqCst) >= MAX_BACKLOG {
            return *dropped += 1;
        }
        let line = match std::mem::take(&mut *dropped) {
            0 => printable(message) + "\n",
            lines => format!("note: {lines} lines were dropped, as nobody read them\n{}\n", printable(message)),
        };
        let (is_stuck, (receipt, written)) = (self.backlog.fetch_add(1, SeqCst) > 0, mpsc::channel());
        if self.lines.send((line, receipt)).is_ok() && !is_stuck {
            let _ = written.recv_timeout(PATIENCE);
        }
    }
}
