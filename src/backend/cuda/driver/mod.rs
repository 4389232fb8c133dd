//! Owned handles of the CUDA driver. Nothing else calls it.
//!
//! The calls are sound once [`cards`] has found the driver, which is the only way to a [`Card`] and so to a [`Gpu`].
//! Device addresses are plain numbers: a wrong one spoils a result or fails on the card, but cannot touch host memory.

mod absence;
mod bandwidth;
mod card;
mod code;
mod connection;
mod gpu;
mod library;
mod pinned;
mod rows;
mod status;
mod timer;

pub use self::absence::remedy;
pub use self::card::{Card, cards};
pub use self::code::{Function, Geometry, Graph};
pub use self::connection::Connection;
pub use self::gpu::{Address, Event, Gpu, Memory, Staging};
pub use self::library::path as driver_path;
pub use self::pinned::Pinned;
pub use self::rows::PitchedRows;
pub use self::status::is_out_of_memory;
pub use self::timer::Timer;
