// What the consumer warps bring into shared memory themselves: their queries.
#include "attention/tiles.cuh"

// By the consumer threads: waits for all that they have fetched.
INLINE void finish_fetching() {
#if COPY_KIND != COPY_PLAIN
  cp_async_wait_all();
#endif
#if MMA_KIND == MMA_WARPGROUP
  fence_async_proxy();
#endif
  sync_first_threads(CONSUMER_THREADS);
}

// A warp fetches its own 16 queries. Each lane brings the addresses of queries 4i + lane / 8.
INLINE void fetch_queries(u8* to, const uint4* const (&queries)[4]) {
  int piece = threadIdx.x % 8;
#pragma unroll
  for (int i = 0; i < 4; i++) {
    int index = 4 * i + lane_index() / 8;
    const uint4* from = queries[i] + piece;
#pragma unroll
    for (int panel = 0; panel < PANELS; panel++) {
      u8* own = to + index / 8 * OCTET_BYTES + panel * QUERY_PANEL_BYTES + (row_offset(index % 8) ^ piece * 16);
#if COPY_KIND == COPY_PLAIN
      *(uint4*)own = from[8 * panel];
#else
      cp_async_16(own, from + 8 * panel);
#endif
    }
  }
}
