// Multiplication by one warp, with the card's best instruction. In each, a sum depends only on its own row and column,
// which is what makes a tree's rows independent.
//
// With g = lane / 4 and t = lane % 4, the *fragments* of c[16 × 8] += a[16 × 16] · b[16 × 8] that a lane holds are
//     a[0], a[1]   rows g and g + 8, slots 2t and 2t + 1        b0   column g, slots 2t and 2t + 1
//     a[2], a[3]   the same rows, slots 2t + 8 and 2t + 9       b1   column g, slots 2t + 8 and 2t + 9
//     c[0], c[1]   row g, columns 2t and 2t + 1                 c[2], c[3]   row g + 8
#include "common/base.cuh"

#if !QUADPAIRS
INLINE void mma(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#if MMA_KIND == MMA_K8
  mma_m16n8k8(c, a[0], a[1], b0);
  mma_m16n8k8(c, a[2], a[3], b1);
#else
  mma_m16n8k16(c, a, b0, b1);
#endif
}

// With f16 sums, which a GeForce makes twice as fast. c[0] holds the pair of row g, and c[1] that of row g + 8.
INLINE void mma(u32 (&c)[2], const u32 (&a)[4], u32 b0, u32 b1) {
#if MMA_KIND == MMA_K8
  mma_m16n8k8_f16(c, a[0], a[1], b0);
  mma_m16n8k8_f16(c, a[2], a[3], b1);
#else
  mma_m16n8k16_f16(c, a, b0, b1);
#endif
}

// In int8, where each word has four slots in place of two.
INLINE void mma_int8(int (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#if MMA_KIND == MMA_K8
#pragma unroll
  for (int i = 0; i < 4; i++) mma_m8n8k16_int8(c[i % 2 * 2], c[i % 2 * 2 + 1], a[i], i < 2 ? b0 : b1);
#else
  mma_m16n8k32_int8(c, a, b0, b1);
#endif
}
#else
// Volta has another shape, which the portable kernels imitate. Each *quadpair* (lanes 4q to 4q + 3, and those 16 on) does
// its own c[8 × 8] += a[8 × 4] · b[4 × 8]. A lane brings a row of `a`, and the column of `b` that `quadpair_column`
// names; or, BY_ROWS, slot t of columns {0, 1, 4, 5} + 2 × (lane / 16). Its sum 4p + 2m + i is for the row that lane
// 4g + 2m + t % 2 brought, and for column 4 × (t / 2) + 2p + i.
struct QuadSums {
  float of[8];
};

INLINE int quadpair_column() { return lane_index() % 4 / 2 * 4 + lane_index() / 16 * 2 + lane_index() % 2; }

// Out of line, or the kernels would take minutes to compile.
template <bool BY_ROWS>
OUT_OF_LINE QuadSums quadpairs_by_shuffles(QuadSums c, uint2 a, uint2 b) {
  int lane = lane_index();
#pragma unroll
  for (int k = 0; k < 4; k += 2)
#pragma unroll
    for (int p = 0; p < 2; p++) {
      int quad = (lane & 12) + 16 * p;
      float2 theirs[2];
#pragma unroll
      for (int i = 0; i < 2; i++) {
        if (!BY_ROWS) theirs[i] = unpack_halves(__shfl_sync(ALL_LANES, k ? b.y : b.x, quad + (lane & 2) + i));
        else {
          u32 low = __shfl_sync(ALL_LANES, b.x, quad + k + i), high = __shfl_sync(ALL_LANES, b.y, quad + k + i);
          theirs[i] = unpack_halves(lane & 2 ? high : low);
        }
      }
      float2 columns[2] = {theirs[0], theirs[1]};
      if (BY_ROWS) columns[0].y = theirs[1].x, columns[1].x = theirs[0].y;
      u32 own = k ? a.y : a.x, other = __shfl_xor_sync(ALL_LANES, own, 2);
#pragma unroll
      for (int m = 0; m < 2; m++) {
        float2 row = unpack_halves(lane % 4 / 2 == m ? own : other);
#pragma unroll
        for (int i = 0; i < 2; i++) {
          float& sum = c.of[4 * p + 2 * m + i];
          sum = fmaf(row.y, columns[i].y, fmaf(row.x, columns[i].x, sum));
        }
      }
    }
  return c;
}

template <bool BY_ROWS = false>
INLINE void mma(QuadSums& c, uint2 a, uint2 b) {
#if MMA_KIND == MMA_K4
  mma_m8n8k4<BY_ROWS>(c.of, a, b);
#else
  c = quadpairs_by_shuffles<BY_ROWS>(c, a, b);
#endif
}

// Transposes the 2 × 2 matrix whose rows are the values of two lanes, `distance` apart.
template <class T>
INLINE void transpose_with_neighbour(T& first, T& second, int distance) {
  bool later = lane_index() & distance;
  T received = __shfl_xor_sync(ALL_LANES, later ? first : second, distance);
  first = later ? received : first, second = later ? second : received;
}
#endif

#if MMA_KIND == MMA_WARPGROUP
// How a warpgroup finds an operand in shared memory: its 8 × 8 matrices lie so many bytes apart along the inner and the
// outer dimension. `swizzled` is the form of common/panel.cuh.
INLINE u64 matrix_descriptor(const u8* first, u64 inner_bytes, u64 outer_bytes, bool swizzled) {
  return shared_address(first) >> 4 | inner_bytes >> 4 << 16 | outer_bytes >> 4 << 32 | (u64)swizzled << 62;
}
INLINE u64 advanced(u64 descriptor, int bytes) { return descriptor >> 32 << 32 | (u32)descriptor + (bytes >> 4); }
#endif
