// c[16 × 8] += a[16 × 16] · b[16 × 8] by one warp, with the card's best instruction.
//
// With g = lane / 4 and t = lane % 4, a lane holds
//     a[0], a[1]   rows g and g + 8, slots 2t and 2t + 1        b0   column g, slots 2t and 2t + 1
//     a[2], a[3]   the same rows, slots 2t + 8 and 2t + 9       b1   column g, slots 2t + 8 and 2t + 9
//     c[0], c[1]   row g, columns 2t and 2t + 1                 c[2], c[3]   row g + 8
// Each sum depends only on its own row and column, which is what makes a tree's rows independent.
#include "common/base.cuh"

// Out of line, or the kernels would take minutes to compile.
OUT_OF_LINE float4 mma_by_shuffles(float4 sums, u32 upper, u32 lower, u32 b) {
  int g = lane_index() / 4, t = lane_index() % 4;
  float c[4] = {sums.x, sums.y, sums.z, sums.w};
#pragma unroll
  for (int slot = 0; slot < 4; slot++) {
    float2 rows[2] = {unpack_halves(__shfl_sync(ALL_LANES, upper, g * 4 + slot)),
                      unpack_halves(__shfl_sync(ALL_LANES, lower, g * 4 + slot))};
#pragma unroll
    for (int i = 0; i < 2; i++) {
      float2 column = unpack_halves(__shfl_sync(ALL_LANES, b, (2 * t + i) * 4 + slot));
#pragma unroll
      for (int r = 0; r < 2; r++) c[2 * r + i] = fmaf(rows[r].y, column.y, fmaf(rows[r].x, column.x, c[2 * r + i]));
    }
  }
  return make_float4(c[0], c[1], c[2], c[3]);
}

INLINE void mma(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#if MMA_KIND >= MMA_K16
  mma_m16n8k16(c, a, b0, b1);
#elif MMA_KIND == MMA_K8
  mma_m16n8k8(c, a[0], a[1], b0);
  mma_m16n8k8(c, a[2], a[3], b1);
#else
  float4 sums = mma_by_shuffles(mma_by_shuffles(make_float4(c[0], c[1], c[2], c[3]), a[0], a[1], b0), a[2], a[3], b1);
  c[0] = sums.x, c[1] = sums.y, c[2] = sums.z, c[3] = sums.w;
#endif
}

// Four consecutive 8 × 8 matrices from shared memory, each as a b operand.
INLINE uint4 load_matrices(const u8* matrices) {
#if MMA_KIND >= MMA_K8
  return ldmatrix_x4(matrices + lane_index() * 16);
#else
  const u32* words = (const u32*)matrices + lane_index();
  return make_uint4(words[0], words[32], words[64], words[96]);
#endif
}
