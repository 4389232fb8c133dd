//! Penalties and grammars. Each node of a tree gets the token counts and the mask that plain decoding would have after
//! the same text, so its pick is the same.

mod compiler;
mod grammar;
mod guide;
mod history;
mod limits;
mod place;
#[cfg(any(fuzzing, test))]
mod random_answer;
mod rules;
#[cfg(test)]
mod tests;
mod vocabulary;

pub use compiler::{Constraint, GrammarCompiler, check_schema, parse_schema};
pub use grammar::{Calls, MAX_SCHEMA_BYTES, Otherwise};
pub use guide::GrammarState;
pub use history::check_penalties;
pub use limits::Limits;
pub use rules::Rules;

pub use crate::backend::Penalties;
