//! Exact tree speculative decoding for GGUF models.
#![allow(dead_code, unused_imports)]

mod backend;
mod cli;
mod decode;
mod draft;
mod engine;
mod format;
mod hub;
mod model;
mod support;
mod text;
mod tree;

#[doc(hidden)]
pub use cli::main as command_line;
