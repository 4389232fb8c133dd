//! The failures that callers tell apart. Both travel inside `anyhow::Error` and survive added context.

use std::fmt;

/// The request was wrong: a flag, a file, or a placement that cannot fit. Trying again will not help.
#[derive(Debug)]
pub struct Refusal(pub(crate) String);

impl fmt::Display for Refusal {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl std::error::Error for Refusal {}

/// Returns early with a [`Refusal`], formatted like `format!`.
macro_rules! refuse {
    ($($message:tt)*) => {
        return Err($crate::support::Refusal(format!($($message)*)).into())
    };
}
pub(crate) use refuse;

/// The work was abandoned because [`Monitor::interrupted`](super::Monitor::interrupted) said so.
#[derive(Debug)]
pub struct Interrupted;

impl fmt::Display for Interrupted {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("interrupted")
    }
}

impl std::error::Error for Interrupted {}
