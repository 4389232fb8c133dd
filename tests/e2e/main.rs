//! The real binary on small models, one module a topic. `harness` says how to run these tests on a GPU.

mod batch;
mod bench;
mod budgets;
mod built_in;
mod catalog;
mod command_line;
mod dialects;
mod downloads;
mod exact;
mod experts;
mod files;
mod harness;
mod hub_server;
mod imports;
mod keys;
mod library;
mod patch;
mod placements;
mod prompts;
mod quantised;
mod reference;
mod released;
mod sampling;
mod settings;
mod stopping;
mod stores;
