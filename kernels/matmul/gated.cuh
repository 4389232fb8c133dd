// In place of matmul/store.cuh, for an interleaved matrix: the blocks add up each tile's slices, and store its SwiGLU.
#include "common/relay.cuh"
#include "common/swiglu.cuh"
#include "matmul/sums.cuh"

struct Gated {
  Operand hidden;
  Relay relay;  // with a place for each slab and block
  int blocks;
  int peaks_at;  // in dynamic shared memory
};
MIRRORED(Gated);
typedef Gated Results;

// The spans of a tile belong to neighbouring blocks. The last has the first slice, and adds the others in the order of `Product`.
INLINE void end_span(Sums& sums, float scale, Stream& stream, const Span& span, const Gated& gated, int first_row, int rows) {
  const float* inverse_norms = stream.inverse_norms.wait() + first_row + opaque(threadIdx.x) % 4 * 2;
  float4 scales = own_row_scales(scale);
#pragma unroll
  for (int n = 0; n < GROUPS; n++) {
    float2 factors = *(const float2*)(inverse_norms + 8 * n);
#pragma unroll
    for (int i = 0; i < 8; i++) sums[i / 4][n][i % 4] = sums[i / 4][n][i % 4] * one_of(scales, i / 2) * (i % 2 ? factors.y : factors.x);
  }

  int place = first_row / ROWS * gated.blocks + blockIdx.x;
  // The shuffles tell the compiler that the warp stays together, which keeps the main loop's addresses out of its registers.
  if (__shfl_sync(ALL_LANES, span.slice, 0) > 0) {
    float4* to = gated.relay.own_sums(place, 2 * GROUPS);
#pragma unroll
    for (int i = 0; i < 2 * GROUPS; i++) to[i * Relay::THREADS] = as_float4(sums[i % 2][i / 2]);
    return gated.relay.announce(place);
  }
#pragma unroll 1
  for (int left = __shfl_sync(ALL_LANES, span.slices, 0) - 1; left > 0; left--) {
    gated.relay.await(--place);
    const float4* from = gated.relay.own_sums(place, 2 * GROUPS);
#pragma unroll
    for (int i = 0; i < 2 * GROUPS; i++) {
      float4 four = from[i * Relay::THREADS];
#pragma unroll
      for (int j = 0; j < 4; j++) sums[i % 2][i / 2][j] += one_of(four, j);
    }
  }
  auto has = [&](int row, int near) { return row < rows - near; };
  store_interleaved(sums, *(Peaks<GROUPS>*)(stream.memory + gated.peaks_at), gated.hidden, span.column / INTERLEAVED_ROWS, first_row, has);
}
