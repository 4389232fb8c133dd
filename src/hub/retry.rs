//! Which failures of a request are worth another try, and how long to wait before it.

use std::fmt;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::support::Monitor;
use crate::support::waiting::POLL;

/// The pauses after a broken connection, in seconds. A try that gains bytes starts the list again.
const AFTER_FAILURE: &[f64] = &[0.5, 1.0];
/// A busy server gets half a minute in all.
const WHILE_BUSY: &[f64] = &[0.5, 1.0, 2.0, 4.0, 8.0, 15.0];
/// The hub counts requests in windows of five minutes, so it never asks for more than this.
const LONGEST_WAIT: Duration = Duration::from_secs(600);

/// A failure that trying again may get past.
#[derive(Debug)]
pub struct Transient {
    cause: String,
    pauses: &'static [f64],
    retry_after: Option<Duration>,
}

impl Transient {
    pub fn new(cause: String) -> Self {
        Self { cause, pauses: AFTER_FAILURE, retry_after: None }
    }

    /// The server is overloaded or limits our rate, and may have said when to come back.
    pub fn busy(cause: String, retry_after: Option<Duration>) -> Self {
        Self { cause, pauses: WHILE_BUSY, retry_after }
    }

    /// The wait after `failures` tries in a row have gained nothing, or `None` if it is time to give up.
    fn pause(&self, failures: usize) -> Option<Duration> {
        let own = failures.checked_sub(1).map_or(Some(0.0), |earlier| self.pauses.get(earlier).copied())?;
        Some(Duration::from_secs_f64(own).max(self.retry_after.unwrap_or_default()))
            .filter(|&wait| wait <= LONGEST_WAIT)
    }
}

impl fmt::Display for Transient {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.cause)?;
        self.retry_after.map_or(Ok(()), |wait| write!(formatter, " and asks for a wait of {} s", wait.as_secs()))
    }
}

impl std::error::Error for Transient {}

/// Repeats `attempt` while it fails with a [`Transient`] error. It sets its argument if it got any further.
pub fn retry<T>(monitor: &dyn Monitor, mut attempt: impl FnMut(&mut bool) -> Result<T>) -> Result<T> {
    let mut failures = 0;
    loop {
        let mut advanced = false;
        let error = match attempt(&mut advanced) {
            Ok(value) => return Ok(value),
            Err(error) => error,
        };
        failures = if advanced { 0 } else { failures + 1 };
        let Some(pause) = error.downcast_ref::<Transient>().and_then(|transient| transient.pause(failures)) else {
            return Err(error);
        };
        // The first failure is announced, and so is any wait that could be taken for a hang.
        if failures <= 1 || pause >= Duration::from_secs(4) {
            monitor.notice(&format!("{error}; trying again"));
        }
        let end = Instant::now() + pause;
        while Instant::now() < end {
            monitor.check()?;
            thread::sleep(POLL);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_busy_server_gets_half_a_minute_and_a_broken_one_less() {
        let total = |failure: Transient| (1..).map_while(|failures| failure.pause(failures)).sum::<Duration>();
        assert_eq!(total(Transient::busy(String::new(), None)).as_secs(), 30);
        assert_eq!(total(Transient::new(String::new())).as_millis(), 1500);
    }
}
