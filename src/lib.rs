//! Exact tree speculative decoding for GGUF models.
//!
//! ```no_run
//! use std::ops::ControlFlow;
//! use std::sync::Arc;
//!
//! use draftree::{Engine, Prompt, Request, Setup, Silent};
//!
//! let mut engine = Engine::load(&Setup::default(), 4096, Arc::new(Silent))?;
//! for text in ["def fibonacci(n):", "def factorial(n):"] {
//!     let prompt = engine.encode(Prompt::Raw(text))?;
//!     let answer = engine.generate(&prompt, &Request::default(), |_piece| ControlFlow::Continue(()))?;
//!     println!("{text}{}", answer.text);
//! }
//! # anyhow::Ok(())
//! ```
//!
//! With the prefix cache on, each turn of a conversation reads only what is new:
//!
//! ```no_run
//! # use std::sync::Arc;
//! use draftree::{Conversation, Engine, Message, Request, Role, Setup, Silent};
//!
//! let mut engine = Engine::load(&Setup::default(), 4096, Arc::new(Silent))?;
//! engine.set_cache_memory(1 << 30);
//! let mut conversation = Conversation::default();
//! for question in ["Name a prime.", "And the next one?"] {
//!     conversation.messages.push(Message::new(Role::User, question));
//!     let prompt = engine.encode_chat(&conversation)?;
//!     let mut run = engine.start(&prompt.tokens, &prompt.request(&Request::default()))?;
//!     while run.finish().is_none() {
//!         print!("{}", engine.step(&mut run).text);
//!     }
//!     conversation.messages.push(prompt.reply(&engine.finish(run)).into_message());
//! }
//! # anyhow::Ok(())
//! ```
//!
//! Several runs share each pass over the weights, and each still gets the answer that it would get alone:
//!
//! ```no_run
//! # use std::sync::Arc;
//! use draftree::{Engine, Prompt, Request, Setup, Silent};
//!
//! let mut setup = Setup::default();
//! setup.parallel = 4;
//! let (mut engine, mut runs) = (Engine::load(&setup, 8192, Arc::new(Silent))?, Vec::new());
//! for text in ["def fibonacci(n):", "def factorial(n):", "def is_prime(n):"] {
//!     runs.push(engine.start(&engine.encode(Prompt::Raw(text))?, &Request::default())?);
//! }
//! while runs.iter().any(|run| run.finish().is_none()) {
//!     engine.advance();
//!     for (index, run) in runs.iter_mut().enumerate() {
//!         println!("{index}: {:?}", engine.collect(run).text);
//!     }
//! }
//! # anyhow::Ok(())
//! ```

mod backend;
mod bench;
mod budget;
mod chat;
mod checkup;
mod cli;
mod constraint;
mod decode;
mod draft;
mod engine;
mod format;
#[cfg(any(fuzzing, test))]
#[doc(hidden)]
pub mod fuzzing;
mod hub;
mod model;
mod prefix;
mod serve;
mod support;
mod text;
mod tree;

pub use backend::{Arithmetic, CacheType, ExpertTraffic};
pub use chat::{ChatPrompt, Conversation, Event, Message, Parser, Reply, Role, Tool, ToolCall};
#[doc(hidden)]
pub use cli::main as command_line;
pub use constraint::{Constraint, Penalties};
pub use decode::{AcceptedBy, Budget, Finish, Generation, Phases, Request, Source, Stats, StepOutput, Token};
pub use engine::{DeviceName, Engine, Prompt, Run, Setup};
pub use prefix::{Miss, Occupancy};
pub use support::{Interrupted, Monitor, Refusal, Silent};
pub use tree::Sampling;
