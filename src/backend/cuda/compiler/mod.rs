//! NVRTC, and the cache of what it compiled.
