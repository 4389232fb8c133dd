//! Turns merged rows into figures, and those into tables and charts.

mod cells;
mod compare;
mod compare_text;
mod figures;
mod markdown;
mod summary;
mod svg;
mod text;

pub use cells::{count, one_line};
pub use compare::Comparison;
pub use summary::Report;
