//! The `draft` layer.
