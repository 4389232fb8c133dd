//! Turns merged rows into figures, and those into tables and charts.

mod cells;
mod compare;
mod compare_text;
mod figures;
mod headline;
pub mod markdown;
mod summary;
mod svg;
mod text;

pub use cells::{count, one_line, percent_range};
pub use compare::Comparison;
pub use headline::without_folders;
pub use summary::Report;
