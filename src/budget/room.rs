//! The room that an engine must be loaded with for a budget.

use crate::backend::MAX_ROWS;
use crate::decode::Budget;

/// The most nodes that `auto` takes. With more, a GPU reads the weights a second time, and a CPU gains nothing.
const MOST_ON_GPU: usize = 63;
const MOST_ON_CPU: usize = 31;
/// The mean rows that `auto` may take for each of many runs. Larger trees seldom pay then, and each row takes memory.
const ROWS_FOR_EACH_RUN: usize = 16;

/// The largest trees that a budget stands for. `on_gpu` says whether every layer of the target is on one.
pub fn most_nodes(budget: Budget, on_gpu: bool) -> usize {
    match budget {
        Budget::Nodes(nodes) => nodes.into(),
        Budget::Auto if on_gpu => MOST_ON_GPU,
        Budget::Auto => MOST_ON_CPU,
    }
}

/// The budget to load an engine with, so that it has room for so many nodes and for all that `auto` may take.
pub fn room_for(nodes: u8) -> Budget {
    if usize::from(nodes) <= MOST_ON_CPU { Budget::Auto } else { Budget::Nodes(nodes.max(MOST_ON_GPU as u8)) }
}

/// The most rows in a step of so many runs, given the `nodes` that their budget stands for.
pub fn most_rows(budget: Budget, nodes: usize, runs: usize) -> usize {
    let each = if budget == Budget::Auto { ROWS_FOR_EACH_RUN.min(nodes + 1) } else { nodes + 1 };
    (runs * each).clamp(nodes + 1, MAX_ROWS)
}
