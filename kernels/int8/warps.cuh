// The main loop in int8 with mma.sync. A warp holds its strip's chunk in registers, and multiplies it with 16 rows at a time.
// Each chunk has scales of its own, so its integer sums are scaled and added to the f32 ones. The same threads copy.
#include "gemm/schedule.cuh"
#include "int8/slab.cuh"

constexpr int GEMM_THREADS = TILE_THREADS;
constexpr bool COPIES_AHEAD = COPY_KIND != COPY_PLAIN;

// A lane's share of a strip's chunk.
struct Int8Weights {
  // The last piece holds the scales. The others are fragments, four for each half of the strip.
  static constexpr int PIECES = 9;
  uint4 pieces[PIECES];

  static INLINE const u8* piece_at(const u8* slab, int piece, u32 thread) {
    u32 strip = thread / 32 % BAND_STRIPS, lane = thread % 32;
    if (piece == PIECES - 1) return slab + weight_scales_at(strip, lane);
    return slab + int8_values_at(weight_group(strip, 0), 0, lane) + weight_group(0, piece / 4) * INT8_GROUP_BYTES + piece % 4 * 512;
  }
  INLINE float scale(int row) const { return __uint_as_float(one_of(pieces[PIECES - 1], row)); }
};

// Shared memory holds one stage of the operand. Where copies run ahead it holds two, and then each thread's next weights.
struct Pipeline {
  u8* memory;

  static INLINE void copy_operand(u8* to, const u8* from) {
    constexpr int STRIDE = 16 * TILE_THREADS, ROUNDS = (INT8_SLAB_BYTES + STRIDE - 1) / STRIDE;
    u32 first = opaque(threadIdx.x) * 16;
    to += first, from += first;
    uint4 held[ROUNDS];
#pragma unroll
    for (int i = 0, at = 0; i < ROUNDS; i++, at += STRIDE) {
      if (i == ROUNDS - 1 && first + at >= INT8_SLAB_BYTES) break;
      if constexpr (COPIES_AHEAD) cp_async_16(to + at, from + at);
      else held[i] = *(const uint4*)(from + at);
    }
#pragma unroll
    for (int i = 0, at = 0; i < ROUNDS && !COPIES_AHEAD; i++, at += STRIDE)
      if (i < ROUNDS - 1 || first + at < INT8_SLAB_BYTES) *(uint4*)(to + at) = held[i];
  }

  static INLINE void multiply_chunk(TileSums& tile, const Int8Weights& weights, const u8* stage, int rows) {
    int lane = opaque(threadIdx.x) % 32;
#pragma unroll
    for (int first = 0; first < TILE_GROUPS; first += 2) {
      if (first % 4 == 0 && 8 * first >= rows) break;
      // Sums that start from these bits need no conversion, which is slow on a GeForce.
      int sums[2][2][4];
#pragma unroll
      for (int i = 0; i < 16; i++) sums[i / 8][i / 4 % 2][i % 4] = INTEGER_BITS;
#pragma unroll
      for (int half = 0; half < 2; half++) {
        uint4 b[2];
#pragma unroll
        for (int n = 0; n < 2; n++) b[n] = *(const uint4*)(stage + int8_values_at(first + n, half, lane));
#pragma unroll
        for (int i = 0; i < 8; i++) {
          int word = i / 4 * 2, m = i / 2 % 2, n = i % 2;
          uint4 a = weights.pieces[4 * m + 2 * half + i / 4];
          mma_int8(sums[m][n], {a.x, a.y, a.z, a.w}, one_of(b[n], word), one_of(b[n], word + 1));
        }
      }
      float4 of_rows = *(const float4*)(stage + operand_scales_at(first, lane % 4));
#pragma unroll
      for (int i = 0; i < 16; i++) {
        int m = i / 8, n = i / 4 % 2;
        float scale = weights.scale(2 * m + i / 2 % 2), &sum = tile.sums[m][first + n][i % 4];
        sum = fmaf(fmaf(__int_as_float(sums[m][n][i % 4]), scale, -INTEGER_BASE * scale), one_of(of_rows, 2 * n + i % 2), sum);
      }
    }
  }

  // Returns shared memory for the epilogue to work in.
  INLINE u8* multiply(TileSums& tile, const Gemm& gemm, const Operand& operand, const Piece& piece, bool) {
    int band = piece.first_band + min(uniform_warp() / BAND_STRIPS, piece.bands - 1);
    const u8* next_weights = gemm.records + int8_slab_at(band, operand.chunks, piece.first_chunk);
    const u8* next_rows = operand.data + int8_slab_at(piece.first_row / ROWS, operand.chunks, piece.first_chunk);
    // A warp without work has no rows.
    Parked<3> rows = piece.has_work() ? piece.rows : 0;
    auto stage = [&](u32 left) { return memory + (COPIES_AHEAD ? left % 2 * INT8_SLAB_BYTES : 0); };
    auto staged = [&](int piece) { return (uint4*)(memory + 2 * INT8_SLAB_BYTES) + piece * TILE_THREADS + opaque(threadIdx.x); };
    auto ask_for_chunk = [&](int left) {
      copy_operand(stage(left), next_rows);
      int thread = opaque(threadIdx.x);
#pragma unroll
      for (int i = 0; i < Int8Weights::PIECES && COPIES_AHEAD; i++) cp_async_16(staged(i), Int8Weights::piece_at(next_weights, i, thread));
      next_rows += INT8_SLAB_BYTES, next_weights += INT8_SLAB_BYTES;
    };
    int left = piece.end_chunk - piece.first_chunk;
    __syncthreads();
    if constexpr (COPIES_AHEAD) ask_for_chunk(left);
#pragma unroll 1
    for (; left > 0; left--) {
      Int8Weights weights;
      if constexpr (COPIES_AHEAD) cp_async_wait_all();
      int thread = opaque(threadIdx.x);
#pragma unroll
      for (int i = 0; i < Int8Weights::PIECES; i++)
        weights.pieces[i] = COPIES_AHEAD ? *staged(i) : *(const uint4*)Int8Weights::piece_at(next_weights, i, thread);
      __syncthreads();
      if constexpr (COPIES_AHEAD) {
        if (left > 1) ask_for_chunk(left - 1);
      } else {
        ask_for_chunk(left);
        if (left > 1) prefetch_line(next_weights + INT8_SCALE_BYTES + thread % 128 * 128);
        __syncthreads();
      }
      multiply_chunk(tile, weights, stage(left), rows);
    }
    return memory;
  }

  INLINE void finish(TileSums&) {}
  INLINE void return_spare() {}
};
