// The main loop with wgmma. One producer warp fills a ring with bulk copies, and each band has a warpgroup.
#include "gemm/schedule.cuh"

constexpr int GEMM_THREADS = TILE_THREADS + 128, CONSUMER_REGISTERS = 224, PRODUCER_REGISTERS = 56;

// A stage holds the operand's chunk and then each band's records. The bands' codebooks follow the last stage.
struct Pipeline {
  Ring<TILE_WARPS>& ring;
  u8* memory;
  RingPlace place, spare;

  INLINE u8* stage_at(const Gemm& gemm, int stage) const { return memory + stage * (OPERAND_BYTES + 2 * gemm.band_bytes); }
  static INLINE int record_at(const Gemm& gemm, int strip) { return OPERAND_BYTES + strip * (gemm.band_bytes / BAND_STRIPS); }

  // One warp runs this. A lane copies the strip with its index, and the lane after those the operand.
  INLINE void produce(const Gemm& gemm, const Operand& operand, int rows, bool pairs_bands) {
    int lane = lane_index();
    for (int index = 0;; index++) {
      Piece piece = piece_of_block(gemm, operand.chunks, rows, pairs_bands, index);
      if (piece.bands == 0) return;
      const Strip& strip = piece.strip(gemm, lane);
      bool is_operand = lane == TILE_WARPS;
      int bytes = is_operand ? EXPONENT_BYTES + (piece.rows + 7) / 8 * GROUP_BYTES : lane < piece.bands * BAND_STRIPS ? strip.record_bytes : 0;
      int all_bytes = across_lanes(bytes, Sum()), to = is_operand ? 0 : record_at(gemm, lane);
      u32 stride = is_operand ? CHUNK_BYTES : strip.stride;
      const u8* from = (is_operand ? operand.chunk_at(piece.first_row, 0) : gemm.records + strip.offset) + (u64)piece.first_chunk * stride;
      for (int chunk = piece.first_chunk; chunk < piece.end_chunk; chunk++, from += stride, place.advance(gemm.stages)) {
        if (lane == 0) ring.open(place, all_bytes);
        __syncwarp();
        if (bytes > 0) ring.copy(place.slot, stage_at(gemm, place.slot) + to, from, bytes, false);
        __syncwarp();
      }
    }
  }

  // With `keeps_spare`, the last stage is not released but returned, for the epilogue to work in.
  INLINE u8* multiply(TileSums& tile, const Gemm& gemm, const Operand&, const Piece& piece, bool keeps_spare) {
    int warp = uniform_warp(), kind = __shfl_sync(ALL_LANES, piece.own_strip(gemm).kind, 0);
    u32* codebook = (u32*)(stage_at(gemm, gemm.stages) + warp / BAND_STRIPS * gemm.codebook_bytes);
    load_band_codebook(codebook, gemm, kind);
    u32 live_bytes = live_exponents(piece.rows);
    bool has_work = piece.has_work();
    for (int left = piece.end_chunk - piece.first_chunk; left > 0; left--, place.advance(gemm.stages)) {
      ring.acquire(place);
      if (has_work) {
        const u8 *stage = stage_at(gemm, place.slot), *record = stage + record_at(gemm, warp);
        u32 exponents = ((const u32*)stage)[lane_index()] & live_bytes;
        rescale(tile.sums, tile.exponents, exponents);
        tile.exponents = exponents;
        switch (kind) {
#define MULTIPLY_CHUNK(code, Type, first, end) case code: multiply_chunk<Type>(tile, stage, record, codebook); break;
          EACH_TYPE(MULTIPLY_CHUNK)
          default: __builtin_unreachable();
        }
      }
      if (left > 1 || !keeps_spare) ring.release(place);
      spare = place;
    }
    return stage_at(gemm, spare.slot);
  }

  template <class Type>
  static INLINE void multiply_chunk(TileSums& tile, const u8* stage, const u8* record, const u32* codebook) {
    Matrices matrices = matrices_at(stage + EXPONENT_BYTES);
    expand<Type>(record, codebook, [&](int quarter, const Quarter& weights) { ::multiply(tile.sums, weights, advanced(matrices, quarter * 512)); });
    finish_multiplying(tile.sums);
  }

  INLINE void finish(TileSums& tile) { rescale(tile.sums, tile.exponents, 0); }

  INLINE void return_spare() {
    fence_async_proxy();
    ring.release(spare);
  }
};
