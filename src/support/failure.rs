//! The failures that callers tell apart. They travel inside `anyhow::Error` and survive added context.

use std::fmt;

/// The request was wrong: a setting, a file, or a placement that cannot fit. Trying again will not help.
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

/// One request could not go on, as when its logits are not finite. The devices are sound, and can take the next.
#[derive(Debug)]
pub struct RequestFailure(pub String);

impl fmt::Display for RequestFailure {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl std::error::Error for RequestFailure {}

/// The work was abandoned because [`Monitor::interrupted`](super::Monitor::interrupted) said so.
#[derive(Debug)]
pub struct Interrupted;

impl fmt::Display for Interrupted {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("interrupted")
    }
}

impl std::error::Error for Interrupted {}
