//! How many nodes to verify: `auto` chooses in each step, and `tune` compares budgets and stores what it learns.

pub mod auto;
mod room;
mod shadow;
mod stopwatch;
mod sweep;
mod tuning;

pub use room::{most_nodes, most_rows, room_for};
pub use stopwatch::measure;
pub use sweep::{BudgetSweep, Outcome};
pub use tuning::{Tuning, TuningFile};
