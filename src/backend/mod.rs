//! What a device must do, and the two devices that do it.
//!
//! A model describes itself once, as a [`Blueprint`]: its weights, its caches, and programs of coarse [`Op`]s.
//! A back end can price a blueprint before it allocates anything, then loads it and runs its programs.

mod arithmetic;
mod blueprint;
mod cache_type;
pub mod check;
mod checks;
pub mod cpu;
pub mod cuda;
mod device;
mod embedded;
mod experts;
mod ids;
mod meter;
mod op;
mod pass;
mod place;
mod rescoring;
mod steering;

pub use arithmetic::Arithmetic;
pub use blueprint::*;
pub use cache_type::CacheType;
pub(crate) use cache_type::Precision;
pub use checks::{Checks, Defect, FaultInjector};
pub use device::*;
pub use embedded::Embedded;
pub use experts::*;
pub use ids::*;
pub use meter::{Charge, Meter};
pub use op::*;
pub use pass::*;
pub use place::*;
pub use rescoring::RESCORED;
pub use steering::*;
