//! The `decode` layer.
