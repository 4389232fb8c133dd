//! How many nodes to verify: `auto` chooses in each step, and `tune` compares budgets and stores what it learns.

pub mod auto;
mod policies;
mod shadow;
mod stopwatch;
mod sweep;
mod tuning;

pub use policies::{Policies, most_nodes, room_for};
pub use stopwatch::measure;
pub use sweep::{BudgetSweep, Outcome};
pub use tuning::{Mode, Tuning, TuningFile};
