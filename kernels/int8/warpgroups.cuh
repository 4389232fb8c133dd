// The main loop in int8 with wgmma. One producer thread fills a ring with bulk copies, and each band has a warpgroup.
//
// Each pair of chunks has scales of its own, so its integer sums are scaled and added to the f32 ones. The two warpgroups
// take turns: one scales while the other has the tensor cores.
#include "gemm/schedule.cuh"
#include "int8/slab.cuh"
#include "int8/turns.cuh"

constexpr int GEMM_THREADS = TILE_THREADS + 128, CONSUMER_REGISTERS = 232, PRODUCER_REGISTERS = 40;

// A stage holds the operand's slab and then each band's.
struct Pipeline {
  Ring<TILE_WARPS>& ring;
  u8* memory;
  RingPlace place, spare;

  INLINE u8* stage_at(int stage) const { return memory + stage * 3 * INT8_SLAB_BYTES; }

  // The two words of `matrix_descriptor`, for 32 columns of a slab whose address is given in units of 16 bytes.
  static INLINE uint2 matrices(u32 slab, int group, int step) {
    return make_uint2(slab + ((int8_values_at(group, 0, 0) + step * 256) >> 4 | 128 >> 4 << 16), INT8_GROUP_BYTES >> 4);
  }

  // One warp runs this. Its first lane copies the operand, and the next two a band each.
  INLINE void produce(const Gemm& gemm, const Operand& operand, int rows, bool pairs_bands) {
    int lane = lane_index();
    for (int index = 0;; index++) {
      Piece piece = piece_of_block(gemm, operand.chunks, rows, pairs_bands, index);
      if (piece.bands == 0) return;
      const u8* from = lane == 0 ? operand.data : gemm.records;
      from += int8_slab_at(lane == 0 ? piece.first_row / ROWS : piece.first_band + lane - 1, operand.chunks, piece.first_chunk);
      for (int chunk = piece.first_chunk; chunk < piece.end_chunk; chunk++, from += INT8_SLAB_BYTES, place.advance(gemm.stages)) {
        if (lane == 0) ring.open(place, (1 + piece.bands) * INT8_SLAB_BYTES);
        __syncwarp();
        if (lane <= piece.bands) ring.copy(place.slot, stage_at(place.slot) + lane * INT8_SLAB_BYTES, from, INT8_SLAB_BYTES, false);
        __syncwarp();
      }
    }
  }

  // With `keeps_spare`, the last stage is not released but returned, for the epilogue to work in.
  INLINE u8* multiply(TileSums& tile, const Gemm& gemm, const Operand&, const Piece& piece, bool keeps_spare) {
    if (__shfl_sync(ALL_LANES, piece.shares_band(), 0)) {
      multiply_chunks<true>(tile, gemm, piece, keeps_spare);
      // The epilogue takes whichever half is the warpgroup's own.
#pragma unroll
      for (int i = 0; i < 4 * TILE_GROUPS; i++) tile.sums[1][i / 4][i % 4] = tile.sums[0][i / 4][i % 4];
    } else {
      multiply_chunks<false>(tile, gemm, piece, keeps_spare);
    }
    return stage_at(spare.slot);
  }

  // With a shared band, a warpgroup adds up its own half in the first half of its sums.
  template <bool SHARES_BAND>
  INLINE void multiply_chunks(TileSums& tile, const Gemm& gemm, const Piece& piece, bool keeps_spare) {
    int warp = uniform_warp(), sums[TILE_GROUPS][4] = {};
    int own_band = SHARES_BAND ? 0 : warp / BAND_STRIPS;
    for (int left = piece.end_chunk - piece.first_chunk; left > 0; left -= SCALE_CHUNKS, place.advance(gemm.stages)) {
      RingPlace before = place;
      place.advance(gemm.stages);
      ring.acquire(before), ring.acquire(place);
      const u8 *rows = stage_at(place.slot), *band = rows + (1 + own_band) * INT8_SLAB_BYTES;
      // The shuffles let the descriptors be worked out in the registers that a warp shares.
      auto shared_by_warp = [&](int slot) { return __shfl_sync(ALL_LANES, shared_address(stage_at(slot)) >> 4, 0); };
      u32 stages[SCALE_CHUNKS] = {shared_by_warp(before.slot), shared_by_warp(place.slot)}, to_band = (1 + own_band) * INT8_SLAB_BYTES / 16;
#pragma unroll
      for (int m = 0; m < (SHARES_BAND ? 1 : 2); m++) {
        int half = SHARES_BAND ? warp / BAND_STRIPS : m;
        Turns::take();
        wgmma_fence();
#pragma unroll
        for (int step = 0; step < 4 * SCALE_CHUNKS; step++)
          wgmma_int8(sums, matrices(stages[step / 4] + to_band, weight_group(0, half), step % 4), matrices(stages[step / 4], 0, step % 4), step > 0);
        wgmma_commit();
        Turns::hand_over();
        int lane = lane_index();
        float2 of_weights = ((const float2*)(band + weight_scales_at(warp % BAND_STRIPS, lane)))[half];
        auto row_scales = [&](int n) { return *(const float4*)(rows + operand_scales_at(n, lane % 4)); };
        // Loads run two ahead of their use, and the first are made while the tensor cores work.
        float4 of_rows[TILE_GROUPS / 2] = {row_scales(0), row_scales(2)};
        wgmma_wait<0>();
        pin_registers(sums);
        if (m == 1 || SHARES_BAND) ring.release(before);
#pragma unroll
        for (int n = 0; n < TILE_GROUPS; n += 2) {
          if (n + 4 < TILE_GROUPS) of_rows[n / 2 + 2] = row_scales(n + 4);
#pragma unroll
          for (int i = 0; i < 8; i++) {
            float& sum = tile.sums[m][n + i / 4][i % 4];
            sum = fmaf((float)sums[n + i / 4][i % 4] * (i & 2 ? of_weights.y : of_weights.x), one_of(of_rows[n / 2], i / 4 * 2 + i % 2), sum);
          }
        }
        pin_registers(tile.sums[m]);
      }
      if (left > SCALE_CHUNKS || !keeps_spare) ring.release(place);
      spare = place;
    }
  }

  INLINE void finish(TileSums&) {}

  INLINE void return_spare() {
    fence_async_proxy();
    ring.release(spare);
  }
};
