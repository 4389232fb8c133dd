//! The prefix cache: a prompt that starts like an earlier one resumes from a checkpoint, with a cold run's bits.

mod miss;

pub use miss::Miss;
