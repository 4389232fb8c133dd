//! HTTP, on a thread of its own. Slow work goes to a small pool, so `/health` always answers.

mod body;
mod connections;
mod guard;
mod reply;
mod routes;

pub use connections::{Socket, serve_connections};
pub use guard::{Access, Guard};
pub use routes::{Shared, router};
