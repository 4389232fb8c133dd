//! Benchmarks: sets of prompts, the runs, their result files, graders and reports.

pub mod grade;
pub mod jsonl;
pub mod local;
pub mod merge;
mod migration;
mod published;
pub mod remote;
pub mod report;
pub mod results;
pub mod resume;
pub mod row;
pub mod runner;
pub mod score;
pub mod sets;
pub mod settings;
pub mod tuning;

pub use published::{Published, Style};
