// A consumer warp's sums, and how each kind of tensor core adds to them.
#include "common/mma.cuh"
#include "matmul/stream.cuh"

// A warpgroup's instructions round as a warp's do. With few rows, they hold up the expanding of weights more than they save.
#define BY_WARPGROUPS (MMA_KIND == MMA_WARPGROUP && ROWS >= 24)

// Two sets of sums leave no registers to load ahead into, or for what is needed only between spans.
constexpr bool IS_CROWDED = HALF_SUMS && ROWS == 64 && !TRADES_REGISTERS;

// sums[m][n][i] belongs to weight row 4g + 2m + i / 2 of the strip, and to operand row 8n + 2t + i % 2.
typedef float Sums[2][GROUPS][4];

// The lane's four columns of the product, in operand row 8n + 2t + i.
INLINE float4 four_columns(const Sums& sums, int n, int i) {
  return make_float4(sums[0][n][i], sums[0][n][i + 2], sums[1][n][i], sums[1][n][i + 2]);
}

// The scales of the lane's four weight rows, when each lane brings that of the row with its index.
INLINE float4 own_row_scales(float scale) {
  auto of = [&](int row) { return __shfl_sync(ALL_LANES, scale, row, 4); };
  return make_float4(of(0), of(1), of(2), of(3));
}

// Quadpairs keep their sums in another order. This changes from either order to the other.
INLINE void reorder(Sums& sums) {
#if QUADPAIRS
#pragma unroll
  for (int i = 0; i < 4 * GROUPS; i++) transpose_with_neighbour(sums[i % 2][i / 4][i / 2 % 2], sums[i % 2][i / 4][2 + i / 2 % 2], 1);
#endif
}

// Where a chunk of the operand is in shared memory, in the form that this thread's instructions take.
#if BY_WARPGROUPS
typedef u64 Matrices;
INLINE Matrices matrices_at(const u8* first) { return matrix_descriptor(first, 128, GROUP_BYTES, false); }
#else
typedef const u8* Matrices;
INLINE Matrices advanced(Matrices matrices, int bytes) { return matrices + bytes; }
#if QUADPAIRS
INLINE Matrices matrices_at(const u8* first) { return first + opaque(quadpair_column() * 16); }
#else
INLINE Matrices matrices_at(const u8* first) { return first + opaque(lane_index() * 16); }
#endif
#endif

// 32 columns of a strip, as fragments: [step][m].
struct Quarter {
  u32 pairs[2][2][4];
};

// Multiplies a quarter with the four matrices of each group that begin at `matrices`.
INLINE void multiply(Sums& sums, const Quarter& quarter, Matrices matrices) {
#if BY_WARPGROUPS
  wgmma_fence();
#pragma unroll
  for (int i = 0; i < 4; i++) wgmma(sums[i % 2], quarter.pairs[i / 2][i % 2], advanced(matrices, i / 2 * 256));
  wgmma_commit();
  wgmma_wait<1>();
#elif !QUADPAIRS
#pragma unroll
  for (int n = 0; n < GROUPS; n++) {
    uint4 b = ldmatrix_x4(matrices + n * GROUP_BYTES);
#pragma unroll
    for (int step = 0; step < 2; step++)
#pragma unroll
      for (int m = 0; m < 2; m++) mma(sums[m][n], quarter.pairs[step][m], one_of(b, 2 * step), one_of(b, 2 * step + 1));
  }
#else
#pragma unroll
  for (int matrix = 0; matrix < 4; matrix++) {
    // All eight slots of the lane's one row: a pair from each of its groups of 32 columns.
    u32 a[4];
#pragma unroll
    for (int r = 0; r < 4; r++) a[r] = quarter.pairs[matrix / 2][r / 2][matrix % 2 * 2 + r % 2];
#pragma unroll
    for (int n = 0; n < GROUPS; n++) {
      uint4 b = *(const uint4*)(matrices + n * GROUP_BYTES + matrix * 128);
      QuadSums c;
#pragma unroll
      for (int i = 0; i < 8; i++) c.of[i] = sums[i / 2 % 2][n][i / 4 * 2 + i % 2];
      mma(c, make_uint2(a[0], a[1]), make_uint2(b.x, b.y));
      mma(c, make_uint2(a[2], a[3]), make_uint2(b.z, b.w));
#pragma unroll
      for (int i = 0; i < 8; i++) sums[i / 2 % 2][n][i / 4 * 2 + i % 2] = c.of[i];
    }
  }
#endif
}

#if HALF_SUMS
// The sums of one chunk in f16, for COUNT groups of rows. pairs[m][n][i] holds sums[m][n][2i] and [2i + 1].
template <int COUNT>
struct ChunkSums {
  u32 pairs[2][COUNT][2];
};

// So many groups are loaded, and then multiplied, AT_ONCE.
template <int AT_ONCE = 1, int COUNT>
INLINE void multiply(ChunkSums<COUNT>& sums, const Quarter& quarter, Matrices matrices) {
#pragma unroll
  for (int first = 0; first < COUNT; first += AT_ONCE) {
    uint4 b[AT_ONCE];
#pragma unroll
    for (int n = 0; n < AT_ONCE; n++) b[n] = ldmatrix_x4(matrices + (first + n) * GROUP_BYTES);
#pragma unroll
    for (int i = 0; i < 4 * AT_ONCE; i++) {
      int step = i / (2 * AT_ONCE), n = i / 2 % AT_ONCE, m = i % 2;
      mma(sums.pairs[m][first + n], quarter.pairs[step][m], one_of(b[n], 2 * step), one_of(b[n], 2 * step + 1));
    }
  }
}

// Adds them to the f32 sums from `first_group` on, each times two to the exponent that its row has in this chunk of the
// operand. `exponents` begins with that of the lane's first row.
template <int COUNT>
INLINE void fold(Sums& sums, int first_group, const ChunkSums<COUNT>& chunk, const u8* exponents) {
  const signed char* own = (const signed char*)exponents;
#pragma unroll
  for (int n = 0; n < COUNT; n++) {
    float first = power_of_two(own[8 * n]), second = power_of_two(own[8 * n + 1]);
#pragma unroll
    for (int i = 0; i < 4; i++) {
      float2 pair = unpack_halves(chunk.pairs[i / 2][n][i % 2]);
      float* sum = sums[i / 2][first_group + n] + i % 2 * 2;
      sum[0] = fmaf(pair.x, first, sum[0]), sum[1] = fmaf(pair.y, second, sum[1]);
    }
  }
}
#endif

INLINE void finish_multiplying(Sums& sums) {
#if BY_WARPGROUPS
  wgmma_wait<0>();
  pin_registers(sums[0]), pin_registers(sums[1]);
#endif
}

// Which bytes of a lane's word of exponents belong to the first so many rows.
INLINE u32 live_exponents(int rows) {
  int own_rows = rows - 4 * lane_index();
  return own_rows >= 4 ? ~0u : own_rows > 0 ? (1u << 8 * own_rows) - 1 : 0;
}

// Brings the sums from one set of operand exponents to another; each lane holds those of four rows. Scaling by a power
// of two is exact, and by one for the rows that did not change.
INLINE void rescale(Sums& sums, u32 from, u32 to) {
  if (!__any_sync(ALL_LANES, from != to)) return;
  int t = opaque(threadIdx.x) % 4;
  reorder(sums);
#pragma unroll
  for (int n = 0; n < GROUPS; n++) {
    u32 old_bytes = __shfl_sync(ALL_LANES, from, 2 * n + t / 2), new_bytes = __shfl_sync(ALL_LANES, to, 2 * n + t / 2);
#pragma unroll
    for (int i = 0; i < 2; i++) {
      int shift = (t % 2 * 2 + i) * 8;
      float ratio = power_of_two((signed char)(old_bytes >> shift) - (signed char)(new_bytes >> shift));
#pragma unroll
      for (int m = 0; m < 2; m++) sums[m][n][i] *= ratio, sums[m][n][i + 2] *= ratio;
    }
  }
  reorder(sums);
}
