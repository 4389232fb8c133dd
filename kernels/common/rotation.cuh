// The Hadamard transform that a rotated cache applies to each head. It is its own inverse, and changes no dot product.
// src/backend/cpu/attention/rotation.rs is its twin.
#include "common/base.cuh"

// A whole warp rotates neighbouring values of its heads, OWN a lane, in the largest blocks up to 128 that divide a head.
template <int OWN>
INLINE void rotate(float (&values)[OWN], int head_size) {
  int block = min(head_size & -head_size, 128);
#pragma unroll
  for (int distance = 1; distance < OWN; distance *= 2)
#pragma unroll
    for (int i = 0; i < OWN; i++) {
      if (i & distance) continue;
      float low = values[i], high = values[i | distance];
      values[i] = low + high, values[i | distance] = low - high;
    }
#pragma unroll 1
  for (int lanes = 1; lanes * OWN < block; lanes *= 2)
#pragma unroll
    for (int i = 0; i < OWN; i++) values[i] = __shfl_xor_sync(ALL_LANES, values[i], lanes) + (lane_index() & lanes ? -values[i] : values[i]);
#pragma unroll
  for (int i = 0; i < OWN; i++) values[i] *= rsqrtf(block);
}
