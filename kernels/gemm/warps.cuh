// The main loop with mma.sync. A warp expands its whole record into registers, and multiplies it with 16 rows at a time.
// GeForce cards sum in f16 twice as fast as in f32, so one chunk's products are summed in f16 and then folded into f32.
// That takes all of a thread's registers, which leaves none for producer warps: the same threads copy.
#include "gemm/schedule.cuh"

constexpr int GEMM_THREADS = TILE_THREADS;
// A small tile has only the first rows of one slab.
constexpr int SLABS = (ROWS + SLAB_ROWS - 1) / SLAB_ROWS, SLAB_GROUPS = ROWS / SLABS / 8;
constexpr int SLAB_BYTES = EXPONENT_BYTES + SLAB_GROUPS * GROUP_BYTES, STAGE_BYTES = SLABS * SLAB_BYTES;
constexpr bool COPIES_AHEAD = COPY_KIND != COPY_PLAIN;
// A larger record has no room in shared memory, and is read from where it is.
constexpr int LARGEST_STAGED_RECORD = COPIES_AHEAD ? RECORD_BYTES<Q8_0> : 0;

// Shared memory holds one or two stages of the operand, and then for each band its records and its codebook.
struct Pipeline {
  u8* memory;

  static INLINE void copy_operand(u8* stage, const Operand& operand, int first_row, int rows, int chunk) {
    constexpr int STRIDE = 16 * (COPIES_AHEAD ? TILE_THREADS / 2 : TILE_THREADS), ROUNDS = (SLAB_BYTES + STRIDE - 1) / STRIDE;
    int first = opaque(threadIdx.x) * 16 % STRIDE;
#pragma unroll
    for (int slab = 0; slab < SLABS; slab++) {
      if (slab * SLAB_ROWS >= rows) break;
      const u8* from = operand.chunk_at(first_row + slab * SLAB_ROWS, chunk) + first;
      u8* to = stage + slab * SLAB_BYTES + first;
      uint4 held[ROUNDS];
#pragma unroll
      for (int i = 0, at = 0; i < ROUNDS; i++, at += STRIDE) {
        if (i == ROUNDS - 1 && first + at >= SLAB_BYTES) break;
        if constexpr (COPIES_AHEAD) cp_async_16(to + at, from + at);
        else held[i] = *(const uint4*)(from + at);
      }
#pragma unroll
      for (int i = 0, at = 0; i < ROUNDS && !COPIES_AHEAD; i++, at += STRIDE)
        if (i < ROUNDS - 1 || first + at < SLAB_BYTES) *(uint4*)(to + at) = held[i];
    }
  }

  static INLINE void ask_for_record(u8* to, const u8* from, int bytes) {
    if (bytes > LARGEST_STAGED_RECORD) {
#pragma unroll 1
      for (int at = lane_index() * 128; at < bytes; at += 32 * 128) prefetch_line(from + at);
    } else if constexpr (COPIES_AHEAD) {
      int first = opaque(threadIdx.x) % 32 * 16;
#pragma unroll
      for (int at = 0; at < LARGEST_STAGED_RECORD; at += 512)
        if (first + at < bytes) cp_async_16(to + first + at, from + first + at);
    }
  }

  static INLINE void multiply_chunk(TileSums& tile, const Quarter (&weights)[4], const u8* stage, int rows) {
    int lane = opaque(threadIdx.x) % 32;
#pragma unroll
    for (int slab = 0; slab < SLABS; slab++, stage += SLAB_BYTES) {
      if (slab * SLAB_ROWS >= rows) break;
#pragma unroll
      for (int group = 0; group < SLAB_GROUPS; group += 2) {
        ChunkSums<2> halves = {};
        Matrices matrices = stage + EXPONENT_BYTES + group * GROUP_BYTES + lane * 16;
#pragma unroll
        for (int quarter = 0; quarter < 4; quarter++) ::multiply<2>(halves, weights[quarter], advanced(matrices, quarter * 512));
        fold(tile.sums, slab * SLAB_GROUPS + group, halves, stage + 8 * group + lane % 4 * 2);
      }
    }
  }

  // Returns shared memory for the epilogue to work in.
  INLINE u8* multiply(TileSums& tile, const Gemm& gemm, const Operand& operand, const Piece& piece, bool) {
    const Strip& strip = piece.own_strip(gemm);
    int warp = uniform_warp(), kind = __shfl_sync(ALL_LANES, strip.kind, 0), bytes = strip.record_bytes;
    u8 *band = memory + gemm.stages * STAGE_BYTES + warp / BAND_STRIPS * gemm.band_bytes, *staged = band + warp % BAND_STRIPS * bytes;
    u32* codebook = (u32*)(band + (COPIES_AHEAD ? BAND_STRIPS * bytes : 0));
    Parked<2> first_record = strip.offset / 16;
    Parked<3> stride = strip.stride;
    Parked<4> first_row = piece.first_row;
    Parked<5> end_chunk = piece.end_chunk;
    auto record = [&](int chunk) { return gemm.records + (u64)(u32)first_record * 16 + (u64)chunk * (u32)stride; };
    Parked<6> rows = piece.rows;
    Parked<7> has_work = piece.has_work();
    auto stage = [&](int chunk) { return memory + (COPIES_AHEAD ? chunk % 2 * STAGE_BYTES : 0); };
    // After each chunk's barrier the first band multiplies at once, while the late one copies the operand and expands.
    // Otherwise both would leave the tensor cores idle at the same time.
    auto is_late = [] { return COPIES_AHEAD && opaque(threadIdx.x) >= TILE_THREADS / 2; };
    auto ask_for_operand = [&](int chunk) { copy_operand(stage(chunk), operand, first_row, rows, chunk); };
    __syncthreads();
    load_band_codebook(codebook, gemm, kind);
    if (is_late()) ask_for_operand(piece.first_chunk);
    if (has_work) ask_for_record(staged, record(piece.first_chunk), bytes);
#pragma unroll 1
    for (int chunk = piece.first_chunk; chunk < end_chunk; chunk++) {
      if constexpr (COPIES_AHEAD) {
        cp_async_wait_all();
        __syncwarp();
        if (is_late()) {
          sync_first_threads(TILE_THREADS);
          if (chunk + 1 < end_chunk) ask_for_operand(chunk + 1);
        }
      } else {
        __syncthreads();
        ask_for_operand(chunk);
      }
      Quarter weights[4];
      auto hold = [&](int quarter, const Quarter& expanded) { weights[quarter] = expanded; };
      // A warp without work expands what happens to be there, which keeps its registers defined.
      switch (kind) {
#define EXPAND_RECORD(code, Type, first, end) \
  case code: expand<Type>(RECORD_BYTES<Type> > LARGEST_STAGED_RECORD ? record(chunk) : staged, codebook, hold); break;
        EACH_TYPE(EXPAND_RECORD)
        default: __builtin_unreachable();
      }
      __syncwarp();
      if (chunk + 1 < end_chunk && has_work) ask_for_record(staged, record(chunk + 1), bytes);
      if (!is_late()) sync_first_threads(TILE_THREADS);
      if (has_work) multiply_chunk(tile, weights, stage(chunk), rows);
    }
    return memory;
  }

  INLINE void finish(TileSums&) {}
  INLINE void return_spare() {}
};
