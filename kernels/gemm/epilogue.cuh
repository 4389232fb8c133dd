// What becomes of a finished tile's sums.
#include "common/swiglu.cuh"
#include "gemm/schedule.cuh"

INLINE void apply_row_scales(Sums& sums, float scale) {
  float4 scales = own_row_scales(scale);
#pragma unroll
  for (int i = 0; i < 8 * TILE_GROUPS; i++) sums[i / 4 % 2][i / 8][i % 4] *= one_of(scales, i % 8 / 2);
}

INLINE void store_product(const Sums& sums, const Product& product, const Strip& strip, const Piece& piece) {
  int lane = opaque(threadIdx.x) % 32, first = 0, columns = strip.columns - lane / 4 * 4;
  if (piece.shares_band()) first = opaque(threadIdx.x) / 128 * 2, columns = min(columns, first + 2);
  float* corner = product.row_at(piece.first_row + lane % 4 * 2) + strip.column + lane / 4 * 4;
  auto each_row = [&](bool is_whole) {
    u32 pitch = opaque(product.pitch);
#pragma unroll
    for (int i = 0; i < 2 * TILE_GROUPS; i++) {
      int row = i / 2 * 8 + i % 2;
      float4 four = four_columns(sums, i / 2, i % 2);
      if (piece.has(row, lane % 4 * 2) && is_whole) store4(corner + row * pitch, four);
#pragma unroll
      for (int j = 0; j < 4; j++)
        if (piece.has(row, lane % 4 * 2) && !is_whole && j >= first && j < columns) (corner + row * pitch)[j] = one_of(four, j);
    }
  };
  // The common case has its own copy, with fewer instructions to fetch.
  if (first == 0 && columns >= 4 && strip.column % 4 == 0) each_row(true);
  else if (columns > 0) each_row(false);
}

// The first band's sums are gates and the second's ups. They meet in `exchange`, 32 rows at a time, and there a warp
// gets the whole chunk of a row that the operand's exponent is chosen from.
INLINE void store_swiglu(const Sums& sums, float4* exchange, const float* bias, const Operand& hidden, const Piece& piece) {
  constexpr int ROUND = 32, ROW_FOURS = 2 * CHUNK / 4, OWN_ROWS = ROUND / TILE_WARPS;
  int thread = opaque(threadIdx.x), lane = thread % 32, chunk = piece.first_band / 2, column = chunk * CHUNK + 4 * lane;
  // A warp skips rows, and must be known to do so as one.
  int warp = uniform_warp();
  // The exclusive-or spreads the four rows that a warp writes at once over the banks.
  auto place = [&](int row, int four) -> float4& { return exchange[row * ROW_FOURS + (four ^ (row & 6))]; };
  bool is_inside = column < hidden.width;
#pragma unroll
  for (int first = 0; first < ROWS; first += ROUND) {
    if (first >= piece.rows) break;
    sync_first_threads(TILE_THREADS);
#pragma unroll
    for (int i = 0; i < ROUND / 4; i++) place(i / 2 * 8 + lane % 4 * 2 + i % 2, thread / 4) = four_columns(sums, first / 8 + i / 2, i % 2);
    sync_first_threads(TILE_THREADS);
#pragma unroll
    for (int i = 0; i < OWN_ROWS; i++) {
      int row = warp * OWN_ROWS + i;
      float4 gate = place(row, lane), up = place(row, 32 + lane);
      if (bias && is_inside) gate = gate + load4(bias + column), up = up + load4(bias + hidden.width + column);
      if (piece.has(first, row)) hidden.store(piece.first_row + first + row, chunk, is_inside ? silu4(gate) * up : zero4());
    }
  }
}
