//! Dense matrices that the card cannot hold wait in host memory, and are uploaded in each pass.
//!
//! The same kernels multiply the same records wherever those came from, so streaming changes no bit.

mod ring;
mod streamer;

pub use self::ring::Ring;
pub use self::streamer::{Streamer, streamed};
