//! The server. The engine keeps the calling thread, and HTTP has another.
//!
//! ```text
//! http ─► protocol reads a Query ─► prepare makes Work ─► queue ─► worker steps the engine
//! http ◄─ protocol writes ◄─ Answer ◄─────────── Updates ◄─────────── narration
//! ```

mod answer;
mod call_grammar;
mod choices;
mod error;
#[cfg(any(fuzzing, test))]
pub mod fuzzing;
mod http;
mod journal;
mod narration;
mod page;
mod prepare;
mod protocol;
mod query;
mod queue;
mod worker;

use std::net::SocketAddr;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::sync::watch;

use self::error::ApiError;
pub use self::http::{Access, Socket};
use self::http::{Guard, Shared};
use self::journal::{Journal, Log};
pub use self::prepare::Defaults;
use self::prepare::Preparer;
use self::queue::Queue;
use self::worker::Worker;
use crate::engine::Engine;
use crate::support::Monitor;

/// For reading requests and writing large answers.
const POOL_THREADS: usize = 4;
const FOR_GOOD: Duration = Duration::from_secs(u32::MAX as u64);
const INTERRUPTION_POLL: Duration = Duration::from_millis(50);

pub struct Settings {
    /// The name that answers give.
    pub model: String,
    pub access: Access,
    pub defaults: Defaults,
    pub queue_limit: usize,
    pub heartbeat: Duration,
    /// For checks: what the requests are made to say, in turn.
    pub replies: Vec<String>,
    pub fail_at_step: Option<usize>,
    pub log: Log,
}

/// Serves until `monitor` is interrupted or the engine fails. The engine's own monitor decides how long the running
/// requests may then go on.
pub fn serve(
    engine: Engine,
    socket: Socket,
    settings: Settings,
    monitor: &dyn Monitor,
    on_ready: impl FnOnce(SocketAddr) -> Result<()>,
) -> Result<()> {
    let Settings { model, access, defaults, queue_limit, heartbeat, replies, fail_at_step, log } = settings;
    let mut builder = tokio::runtime::Builder::new_current_thread();
    // The pool gets a thread now and keeps it, so that a request that comes while memory is short still has one.
    let runtime = builder.enable_all().max_blocking_threads(POOL_THREADS).thread_keep_alive(FOR_GOOD).build()?;
    runtime.spawn_blocking(|| ());
    let address = socket.address()?;
    let listener =
        runtime.block_on(async { socket.listen() }).with_context(|| format!("cannot listen on {address}"))?;

    let journal = Arc::new(Journal::new(log));
    let queue = Arc::new(Queue::new(queue_limit, engine.parallel(), Arc::clone(&journal)));
    let preparer = Preparer::new(&engine, defaults);
    let replies = replies.iter().map(|reply| preparer.tokenizer().encode_reply(reply)).collect();
    let guard = Guard::new(access, address.ip());
    let router = http::router(Shared {
        model,
        guard,
        preparer,
        queue: Arc::clone(&queue),
        journal: Arc::clone(&journal),
        heartbeat,
    });
    on_ready(address)?;

    let close_when_interrupted = async {
        while !monitor.interrupted() {
            tokio::time::sleep(INTERRUPTION_POLL).await;
        }
        queue.close(&ApiError::shutting_down());
        std::future::pending().await
    };
    thread::scope(|scope| {
        // HTTP ends when this is dropped, after the engine has.
        let (_is_serving, ending) = watch::channel(());
        thread::Builder::new().name("http".to_owned()).spawn_scoped(scope, move || {
            runtime.block_on(async {
                tokio::select! {
                    () = http::serve_connections(listener, router, ending) => {}
                    () = close_when_interrupted => {}
                }
            });
            // A request that is still being read is of no use now.
            runtime.shutdown_background();
        })?;
        Worker { engine, queue: &queue, journal: &journal, replies, fail_at_step }.run()
    })
}
