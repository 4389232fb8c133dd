//! The CUDA back end: our own kernels (`kernels/`), compiled for the card at run time and replayed as graphs.

mod arguments;
mod attention;
mod bands;
mod card_model;
mod commits;
mod compile_all;
mod compiler;
mod device;
mod driver;
mod experts;
mod faults;
mod kernels;
mod launch;
mod link;
mod loaded;
mod memory_map;
mod pass;
mod plan;
mod profile;
mod requirements;
mod routes;
mod routine;
mod saving;
mod selector;
mod self_test;
mod sources;
mod streaming;
mod tiling;
mod translate;
mod upload;
mod variant;

pub use self::compile_all::compile_everything;
pub use self::device::{CudaDevice, ROUNDING};
pub use self::driver::{Card, cards, driver_path, remedy};
pub use self::link::Link;
pub use self::self_test::answer as answer_self_test;
