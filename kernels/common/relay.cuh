// How the block that has begun a tile hands its sums to the one that finishes it. A block only ever waits for one of a lower
// index, which has started before it.
#include "common/base.cuh"

// Each *place* holds the sums of 8 warps, as their threads have them, and a flag for each warp.
struct Relay {
  static constexpr int WARPS = 8, THREADS = 32 * WARPS;
  float4* sums;  // [place][four][thread]
  u32* flags;    // [place][warp]; one while its sums wait to be taken

  // The thread's next four is THREADS further on.
  INLINE float4* own_sums(int place, int fours) const { return sums + place * fours * THREADS + opaque(threadIdx.x); }
  INLINE volatile u32& flag(int place) const { return flags[place * WARPS + warp_index()]; }

  // By a warp that has written its sums.
  INLINE void announce(int place) const {
    __threadfence();
    __syncwarp();
    if (lane_index() == 0) flag(place) = 1;
  }

  // By a warp that will read them.
  INLINE void await(int place) const {
    // The vote tells the compiler that the warp stays together.
    while (__any_sync(ALL_LANES, flag(place) != 1)) __nanosleep(40);
    __threadfence();
    __syncwarp();
    if (lane_index() == 0) flag(place) = 0;
  }
};
MIRRORED(Relay);
