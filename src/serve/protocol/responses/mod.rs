//! OpenAI's Responses API, without stored state: each request brings its whole history.

mod history;
mod read;
mod tools;
mod write;

pub use read::read;
