// What the consumer warps bring into shared memory themselves: their queries, and the keys and values of a tree.
#include "attention/tiles.cuh"
#include "common/pass.cuh"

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

// The committed part of the last tile and the tree's nodes lie side by side in the cache. Shared memory takes as many of
// their panels at a time as it has room for, which is all of them unless the tree is large. The keys' panels come first.
struct Tail {
  u8* memory;
  const Cache& cache;
  const Pass* pass;
  Parked<0> count;
  int room;
  bool is_whole = false;  // whether all panels are there

  INLINE void fetch(int first_panel, int panels) const {
    constexpr int BATCH = KV_BITS < 16 || QUADPAIRS ? 2 : 4;
    u32 thread = opaque(threadIdx.x), piece = thread % 8;
    int count = this->count, panel_bytes = count * PANEL_ROW_BYTES, first_slot = opaque(blockIdx.y) % cache.kv_heads * cache.slots + pass->start / TILE * TILE;
#pragma unroll 1
    for (int slot = thread / 8; slot < count; slot += CONSUMER_THREADS / 8) {
      const u8* vectors = cache.data + (u64)(first_slot + slot) * 2 * VECTOR_BYTES;
      u8* own = memory + (row_offset(slot) ^ piece * 16);
#pragma unroll 1
      for (int first = 0; first < panels; first += BATCH) {
#if COPY_KIND == COPY_PLAIN || KV_BITS < 16
        uint4 held[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
          int panel = first_panel + min(first + i, panels - 1);
          held[i] = load_eight(vectors + panel / PANELS * VECTOR_BYTES, panel % PANELS * PANEL_WIDTH + 8 * piece);
        }
#pragma unroll
        for (int i = 0; i < BATCH; i++)
          if (first + i < panels) *(uint4*)(own + (first + i) * panel_bytes) = held[i];
#else
#pragma unroll
        for (int i = first; i < first + BATCH; i++)
          if (i < panels) cp_async_16(own + i * panel_bytes, vectors + (first_panel + i) * PANEL_ROW_BYTES + 16 * piece);
#endif
      }
    }
  }

  // By the consumer threads.
  INLINE const u8* panel_at(int panel) {
    u32 panel_bytes = count * PANEL_ROW_BYTES, at_once = room / panel_bytes, place = panel % at_once;
    if (place == 0 && !is_whole) {
      sync_first_threads(CONSUMER_THREADS);
      fetch(panel, min((int)at_once, 2 * PANELS - panel));
      finish_fetching();
      is_whole = at_once >= 2 * PANELS;
    }
    return memory + place * panel_bytes;
  }
};
