// Writes a span's sums into its slice of the product.
#include "matmul/sums.cuh"
#include "weights/record.cuh"

constexpr int ALIGNED_FOUR = 0;

INLINE void store_some(float* at, float4 four, int count) {
  if (count == ALIGNED_FOUR) return store4(at, four);
#pragma unroll
  for (int i = 0; i < 4; i++)
    if (i < count) at[i] = one_of(four, i);
}

// Each lane brings the `scale` of the weight row with its index.
INLINE void store_span(const Sums& sums, float scale, const float* inverse_norms, Span span,
                       const Product& product, int first_row, int rows) {
  u32 thread = opaque(threadIdx.x);
  auto scale_of = [&](int row) { return __shfl_sync(ALL_LANES, scale, thread % 32 / 4 * 4 + row); };
  float4 scales = make_float4(scale_of(0), scale_of(1), scale_of(2), scale_of(3));
  int column = thread / 4 * 4, own_columns = span.columns - column;
  if (own_columns <= 0) return;
  // The lane's rows are 8n + i from here.
  first_row += thread % 4 * 2, rows -= thread % 4 * 2;
  float* corner = product.row_at(first_row) + span.column + column + span.slice * product.slice_stride;
  auto each_row = [&](int columns) {
#pragma unroll
    for (int n = 0; n < GROUPS; n++) {
      float2 factors = *(const float2*)(inverse_norms + first_row + 8 * n);
#pragma unroll
      for (int i = 0; i < 2; i++) {
        float4 four = make_float4(sums[0][n][i], sums[0][n][i + 2], sums[1][n][i], sums[1][n][i + 2]) * scales;
        if (8 * n + i < rows) store_some(corner + (8 * n + i) * product.pitch, four * (i ? factors.y : factors.x), columns);
      }
    }
  };
  // The common case has its own copy with no branches. This code runs once, so each instruction is a cache miss.
  int columns = own_columns >= 4 && span.column % 4 == 0 ? ALIGNED_FOUR : own_columns;
  if (columns == ALIGNED_FOUR) each_row(ALIGNED_FOUR);
  else each_row(own_columns);

#pragma unroll 1
  for (int slice = span.slice + 1; slice < span.end_slice; slice++) {
    corner += product.slice_stride;
#pragma unroll 1
    for (int row = 0; row < rows; row += row % 2 ? 7 : 1) store_some(corner + row * product.pitch, zero4(), columns);
  }
}
