// Makes the two consumer warpgroups take turns at the tensor cores, so that one multiplies while the other scales.
// FlashAttention-3 calls this ping-pong. Left alone, they would share the tensor cores evenly, end together, and then
// both leave them idle.
#include "common/base.cuh"

struct Turns {
  static INLINE void take() { sync_two_groups(2 + threadIdx.x / 128); }
  static INLINE void hand_over() { arrive_two_groups(3 - threadIdx.x / 128); }
  // The first group has the first turn, and collects the last one.
  static INLINE void begin() {
    if (uniform_warp() >= 4) hand_over();
  }
  static INLINE void end() {
    if (uniform_warp() < 4) take();
  }
};
