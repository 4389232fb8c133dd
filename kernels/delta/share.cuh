// One thread's share of a head's recurrent state, which a block of 256 threads holds in registers.
//
// Lane 4p + l of warp w holds 16 keys (4p to 4p + 3 of each 32) of four value columns (two neighbours, from 8w + 2l, in
// each half of the head). Lanes list those columns in different orders: register r holds the column that is number
// r ^ p % 4. So at each stage of a sum across the eight lanes p, all send the same registers and keep the others.
#include "common/delta.cuh"

constexpr int HEAD_THREADS = 256;

// The thread's 16 values of a key or a query.
struct Sixteen {
  float4 fours[4];

  static INLINE Sixteen of(const float4* vector) {
    int part = lane_index() / 4;
    return {{vector[part], vector[8 + part], vector[16 + part], vector[24 + part]}};
  }
};

struct Share {
  float4 cells[4][4];

  static INLINE int column(int r, u32 thread = threadIdx.x) {
    int number = r ^ thread / 4 % 4;
    return number / 2 * 64 + thread / 32 * 8 + thread % 4 * 2 + number % 2;
  }

  template <class Visit>
  INLINE void each_stored(float* head, Visit visit) {
    u32 thread = opaque(threadIdx.x);
#pragma unroll
    for (int r = 0; r < 4; r++) {
      float* first = head + state_cell(thread % 32 / 4 * 4, column(r, thread));
#pragma unroll
      for (int i = 0; i < 4; i++) visit(cells[r][i], first + state_cell(32 * i, 0));
    }
  }
  INLINE void load(float* head) { each_stored(head, [](float4& cell, float* at) { cell = load4(at); }); }
  INLINE void store(float* head) { each_stored(head, [](float4& cell, float* at) { store4(at, cell); }); }

  // The thread's part of each column's dot product with a vector.
  INLINE float4 partial_dots(const Sixteen& vector) const {
    float sums[4] = {};
#pragma unroll
    for (int i = 0; i < 16; i++) sums[i % 4] = dot4(cells[i % 4][i / 4], vector.fours[i / 4], sums[i % 4]);
    return make_float4(sums[0], sums[1], sums[2], sums[3]);
  }

  // Adds those across the lanes, and gives the dot product of `column(0)`.
  static INLINE float whole_dot(float4 parts) {
    float first = parts.x + __shfl_xor_sync(ALL_LANES, parts.z, 8), second = parts.y + __shfl_xor_sync(ALL_LANES, parts.w, 8);
    return across_lanes<16>(first + __shfl_xor_sync(ALL_LANES, second, 4), Sum());
  }

  // state = decay × state + k δᵀ, where each lane brings the δ of `column(0)`. Verifying and committing both use this,
  // which is why a committed node has the state that it had in the tree.
  INLINE void advance(const Sixteen& key, float own_delta, float decay) {
#pragma unroll
    for (int r = 0; r < 4; r++) {
      float delta = r ? __shfl_xor_sync(ALL_LANES, own_delta, 4 * r) : own_delta;
#pragma unroll
      for (int i = 0; i < 4; i++) cells[r][i] = fma4(key.fours[i], delta, cells[r][i] * decay);
    }
  }
};
