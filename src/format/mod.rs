//! Files of weights: GGUF, and its quantised blocks.

mod block;
mod gguf;
mod header;
pub mod in_use;
mod metadata;
mod quants;
mod tensor;
#[cfg(test)]
mod tests;
mod writer;

pub use block::TensorType;
pub use gguf::Gguf;
pub use metadata::{FromMetadata, quoted};
pub use quants::lattice::CODEBOOKS;
pub use quants::{FP4_LEVELS, IQ4_LEVELS};
pub use tensor::Tensor;
pub use writer::{GgufWriter, TensorEntry, Value};
