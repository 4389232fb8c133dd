//! What every layer needs: kinds of failure, and a way to reach the user.

pub mod dirs;
pub mod disk;
mod failure;
mod kalman;
pub mod layout;
mod monitor;
pub mod plain_text;
pub mod setting;
pub mod system;
pub mod waiting;
pub mod workers;

pub(crate) use failure::refuse;
pub use failure::{Interrupted, Refusal, RequestFailure};
pub use kalman::KalmanFilter;
pub use monitor::{Monitor, Silent};
