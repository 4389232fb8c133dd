//! The `backend/cpu` layer.
