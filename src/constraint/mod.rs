//! Penalties and grammars. Each node of a tree gets the token counts and the mask that plain decoding would have after
//! the same text, so its pick is the same.

mod compiler;
mod guide;
mod history;
mod reasoning;
mod rules;
mod schema;
#[cfg(test)]
mod tests;
mod vocabulary;

pub use compiler::{Constraint, GrammarCompiler};
pub use guide::GrammarState;
pub use history::check_penalties;
pub use rules::Rules;
pub use schema::{MAX_SCHEMA_BYTES, json_rule, parse_schema};

pub use crate::backend::Penalties;
