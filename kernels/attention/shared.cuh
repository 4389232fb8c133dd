// How a consumer warp takes in the tiles that come through the ring. `queries` are the block's.
#include "attention/tiles.cuh"

// For a warp without queries.
INLINE void pass_over_tiles(TileRing& ring, Tiles tiles) {
  for (; tiles.any(); tiles = tiles.rest()) ring.release(ring.acquire()), ring.release(ring.acquire());
}

#if MMA_KIND == MMA_WARPGROUP
// These instructions round as `mma` does, which the checks of a tree against plain decoding hold them to.
// As in FlashAttention-3, one tile's softmax runs while the tensor cores add the values of the tile before.
INLINE void absorb_tiles(Softmax<PANELS>& softmax, const u8* queries, TileRing& ring, Tiles tiles) {
  Scores scores;
  Weights weights;
  auto panels_of = [&](int stage) { return matrix_descriptor(ring.stage_at(stage), TILE_PANEL_BYTES, 8 * PANEL_ROW_BYTES, true); };
  u64 own_queries = matrix_descriptor(queries + uniform_warp() / 4 * 8 * OCTET_BYTES, 16, OCTET_BYTES, true);
  auto issue_scores = [&](int stage) {
    u64 keys = panels_of(stage);
#pragma unroll
    for (int i = 0; i < PANELS * PANEL_STEPS; i++) {
      int panel = i / PANEL_STEPS, within = i % PANEL_STEPS * STEP_BYTES;
      wgmma_from_shared(scores, advanced(own_queries, panel * QUERY_PANEL_BYTES + within), advanced(keys, panel * TILE_PANEL_BYTES + within), i > 0);
    }
    wgmma_commit();
  };
  auto issue_values = [&](int stage) {
    u64 values = panels_of(stage);
#pragma unroll
    for (int step = 0; step < TILE_STEPS; step++) wgmma_by_rows(softmax.sums, weights[step], advanced(values, step * 16 * PANEL_ROW_BYTES));
    wgmma_commit();
  };
  auto finish_values = [&] {
    wgmma_wait<0>();
#pragma unroll
    for (int panel = 0; panel < PANELS; panel++) pin_registers(softmax.sums[panel]);
  };

  int keys = ring.acquire();
  fence_async_proxy();
  wgmma_fence();
  issue_scores(keys);
  wgmma_wait<0>();
  pin_registers(scores);
  ring.release(keys);
  softmax.weigh(scores, tiles.start);
  round_weights(scores, weights);
  for (tiles = tiles.rest(); tiles.any(); tiles = tiles.rest()) {
    int values = ring.acquire();
    keys = ring.acquire();
    fence_async_proxy();
    wgmma_fence();
    issue_scores(keys);
    issue_values(values);
    wgmma_wait<1>();
    pin_registers(scores);
    ring.release(keys);
    float2 shrink = softmax.weigh(scores, tiles.start);
    pin_registers(scores);
    // The assembler would move the wait ahead of the softmax. All four warps must make it at one place, so it cannot be
    // in the branch below.
    scheduling_fence();
    finish_values();
    ring.release(values);
    if (softmax.must_rescale(shrink)) softmax.rescale(shrink);
    round_weights(scores, weights);
  }
  int values = ring.acquire();
  fence_async_proxy();
  wgmma_fence();
  issue_values(values);
  finish_values();
}
#else
INLINE void absorb_tiles(Softmax<PANELS>& softmax, const u8* queries, TileRing& ring, Tiles tiles) {
  // With the panel in each offset, the assembler cannot keep one panel's many addresses in registers for the next.
  auto in_panel = [](int panel) { return [=](int part, int key) { return opaque(panel * TILE_PANEL_BYTES + row_offset(16 * part + key)); }; };
  queries += 2 * warp_index() * OCTET_BYTES;
  for (; tiles.any(); tiles = tiles.rest()) {
    Scores scores = {};
    Weights weights;
    int stage = ring.acquire();
#pragma unroll 1
    for (int panel = 0; panel < PANELS; panel++)
      add_scores(scores, queries + panel * QUERY_PANEL_BYTES, ring.stage_at(stage), in_panel(panel));
    ring.release(stage);
    softmax.take_scores(scores, tiles.start, weights);
    stage = ring.acquire();
#pragma unroll
    for (int panel = 0; panel < PANELS; panel++) add_values(softmax.sums[panel], weights, TILE, ring.stage_at(stage), in_panel(panel));
    ring.release(stage);
  }
}
#endif
