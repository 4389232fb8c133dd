//! Waiting for slow things without going deaf to an interruption.

use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

use super::{Interrupted, Monitor};

/// How often a wait asks whether to go on.
pub const POLL: Duration = Duration::from_millis(50);

/// The next message from work on another thread, or `None` once there will be no more.
pub fn receive<T>(messages: &Receiver<T>, monitor: &dyn Monitor) -> Result<Option<T>, Interrupted> {
    loop {
        monitor.check()?;
        match messages.recv_timeout(POLL) {
            Ok(message) => return Ok(Some(message)),
            Err(RecvTimeoutError::Disconnected) => return Ok(None),
            Err(RecvTimeoutError::Timeout) => {}
        }
    }
}
