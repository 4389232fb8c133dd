//! Files of weights: GGUF, and its quantised blocks.

mod block;
mod tensor;

pub use block::TensorType;
pub use tensor::Tensor;
