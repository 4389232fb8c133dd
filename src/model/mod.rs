//! Transformers: their weights as a file gives them, and their forward pass as programs for any back end.

mod architecture;
mod devices;
mod feed_forward;
mod forward;
mod holder;
mod keys;
mod layer;
mod rope;
mod source;
mod staged;
mod target;
mod weights;

pub use architecture::is_target_architecture;
pub use devices::{Devices, Route, Site};
pub use forward::Installed;
pub use holder::{Holder, Holders};
pub use layer::{Layer, Mixer, SelfAttention};
pub use rope::Rotation;
pub use source::{MAX_LAYERS, Source};
pub use staged::{Chunk, StagePlan, Staged, Taps};
pub use target::{Model, is_lone_mtp_head};
pub use weights::{Linear, RmsNorm};
