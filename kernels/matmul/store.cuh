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

typedef Product Results;

INLINE void end_span(const Sums& sums, float scale, Stream& stream, Span span, const Product& product, int first_row, int rows) {
  const float* inverse_norms = stream.inverse_norms.wait();
  u32 thread = opaque(threadIdx.x);
  float4 scales = own_row_scales(scale);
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
        float4 four = four_columns(sums, n, i) * scales;
        if (8 * n + i < rows) store_some(corner + (8 * n + i) * product.pitch, four * (i ? factors.y : factors.x), columns);
      }
    }
  };
  // The common case has its own copy with no branches. This code runs once, so each instruction is a cache miss.
  int columns = own_columns >= 4 && span.column % 4 == 0 ? ALIGNED_FOUR : own_columns;
  if (columns == ALIGNED_FOUR) each_row(ALIGNED_FOUR);
  else each_row(own_columns);

  // The span with a tile's last slice also zeroes those that the tile does not use.
#pragma unroll 1
  for (int slice = span.slice + 1; slice >= span.slices && slice < product.slices; slice++) {
    corner += product.slice_stride;
#pragma unroll 1
    for (int row = 0; row < rows; row += row % 2 ? 7 : 1) store_some(corner + row * product.pitch, zero4(), columns);
  }
}
