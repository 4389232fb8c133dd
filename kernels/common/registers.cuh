// The two registers of a program: the operand that a matmul reads, and the product that it writes.
#include "common/pass.cuh"

// An operand is f16, cut into slabs of SLAB_ROWS rows and chunks of 128 columns. One chunk of one slab holds
//
//     128 bytes            a signed exponent per row: true value = stored value × 2^exponent
//     2048 bytes × groups  for each 8 rows, 16 matrices of 8 rows × 8 halves, as the tensor cores read them
//
// so a pass of few rows reads a prefix of it. Columns are dealt to the matrices so that the lane that holds slots 2t,
// 2t + 1 of each meets columns 32t to 32t + 31: a lane then decodes whole quantisation groups, with one scale each.
constexpr int CHUNK = 128;
constexpr int EXPONENT_BYTES = 128;
constexpr int GROUP_BYTES = 8 * CHUNK * 2;
constexpr int CHUNK_BYTES = EXPONENT_BYTES + SLAB_ROWS / 8 * GROUP_BYTES;

// The exponent of a chunk whose largest magnitude is `peak`.
INLINE int exponent_for(float peak) {
#if HALF_SUMS
  // The peak is stored in [2^9, 2^10). No weight exceeds 1/4 (weights/record.cuh), so the sum of a chunk's 128 products
  // is at most 2^15: it fits f16, and is far above the subnormals.
  return peak > 0 ? max(-60, min((int)(__float_as_uint(peak) >> 23) - 127 - 9, 60)) : 0;
#else
  // Coarse steps make it nearly always zero, so that the matmul seldom has to rescale its sums.
  return peak >= 0x1p15f ? 24 : peak < 0x1p-10f && peak > 0 ? -24 : 0;
#endif
}

// An RMS norm needs the whole row, which no one block sees. So a normed operand is stored before the division, with the
// sum of `squares` of each chunk ([chunk][MAX_ROWS]; otherwise null), and the matmul divides its results instead.
struct Operand {
  u8* data;
  float* squares;
  int chunks, width;
  float epsilon;

  INLINE u8* chunk_at(int row, int chunk) const { return data + (u64)(row / SLAB_ROWS * chunks + chunk) * CHUNK_BYTES; }

  // A whole warp stores one chunk of one row, four columns a lane. Lanes beyond the width bring zeros.
  INLINE void store(int row, int chunk, float4 values) const { store_pairs(row, chunk, values, lane_index() % 8 * 64 + lane_index() / 8, 32); }

  // The same for any two pairs of columns: the first at this word of the row's matrices, and the second so many further.
  INLINE void store_pairs(int row, int chunk, float4 values, int word, int apart) const {
    int exponent = exponent_for(__uint_as_float(warp_max(__float_as_uint(magnitude4(values)))));
    values = values * power_of_two(-exponent);
    u8* at = chunk_at(row, chunk);
    row %= SLAB_ROWS;
    if (lane_index() == 0) at[row] = exponent;
    u32* slots = (u32*)(at + EXPONENT_BYTES + row / 8 * GROUP_BYTES + row % 8 * 16) + word;
    slots[0] = pack_halves(values.x, values.y);
    slots[apart] = pack_halves(values.z, values.w);
  }
};
MIRRORED(Operand);

// A product is f32 [slice][row][pitch]: the partial sums of a split-K matmul, added here in order.
struct Product {
  float* data;
  const float* bias;  // or null; padded to the pitch
  u64 slice_stride;
  int slices, pitch;

  INLINE float* row_at(int row) const { return data + (u64)row * pitch; }

  // Four columns from each of several places. Loads go out in batches, since each costs a round trip to L2.
  template <int BATCH = 3, int PLACES>
  INLINE void at4(const int (&rows)[PLACES], const int (&columns)[PLACES], float4 (&sums)[PLACES]) const {
#pragma unroll
    for (int place = 0; place < PLACES; place++) sums[place] = bias ? load4(bias + columns[place]) : zero4();
#pragma unroll 1
    for (int first = 0; first < slices; first += BATCH) {
      float4 parts[PLACES * BATCH];
#pragma unroll
      for (int i = 0; i < PLACES * BATCH; i++) {
        int slice = first + i / PLACES;
        parts[i] = slice < slices ? load4(row_at(rows[i % PLACES]) + slice * slice_stride + columns[i % PLACES]) : zero4();
      }
#pragma unroll
      for (int i = 0; i < PLACES * BATCH; i++) sums[i % PLACES] = sums[i % PLACES] + parts[i];
    }
  }

  template <int BATCH = 3, int PLACES>
  INLINE void at4(int row, const int (&columns)[PLACES], float4 (&sums)[PLACES]) const {
    int rows[PLACES];
#pragma unroll
    for (int place = 0; place < PLACES; place++) rows[place] = row;
    at4<BATCH>(rows, columns, sums);
  }

  template <int BATCH = 5>
  INLINE float4 at4(int row, int column) const {
    float4 sum[1];
    at4<BATCH>(row, {column}, sum);
    return sum[0];
  }
};
MIRRORED(Product);
