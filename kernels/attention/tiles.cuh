// The tiles that all of a block's queries share, on their way from the cache through a ring in shared memory. Producer
// warps fill its stages with the keys and the values of each tile in turn, as f16 whatever the cache's type.
#include "attention/softmax.cuh"
#include "common/ring.cuh"

constexpr int CONSUMER_THREADS = 32 * QUERY_WARPS, PRODUCER_THREADS = 128;
constexpr int STAGE_BYTES = PANELS * TILE_PANEL_BYTES, MAX_STAGES = 12;
// With warpgroups, what the producers keep of their 168 registers. Quants pass through them.
constexpr int PRODUCER_REGISTERS = KV_BITS == 16 ? 40 : 72;
constexpr int TILES_AHEAD = 2;
// Where there is room, quants wait in shared memory to be expanded. Mirrors `STAGING_BYTES` in src/backend/cuda/attention.rs.
#define STAGES_QUANTS (KV_BITS < 16 && MMA_KIND == MMA_WARPGROUP)
constexpr int STAGING_BYTES = STAGES_QUANTS ? 30 << 10 : 0;
// Positions are dealt to the segments in stretches of so many, in turn.
constexpr int STRETCH = 128;

// The starts of one segment's tiles, from `start` up to `end`.
struct Tiles {
  int start, end, segments;

  static INLINE Tiles of_segment(int segment, int segments, int from, int end) {
    int stretch = from / STRETCH, skipped = (segment - stretch % segments + segments) % segments;
    return {skipped ? (stretch + skipped) * STRETCH : from / TILE * TILE, end, segments};
  }
  INLINE bool any() const { return start < end; }
  INLINE Tiles rest() const { return {start + TILE + ((start + TILE) % STRETCH ? 0 : (segments - 1) * STRETCH), end, segments}; }
};

struct TileBarriers {
  Barrier<PRODUCER_THREADS> filled[MAX_STAGES];
  Barrier<QUERY_WARPS * RELEASING_LANES> drained[MAX_STAGES];
  Barrier<128> turns[2];

  // By the whole block.
  INLINE void init() {
    init_barriers(filled, MAX_STAGES), init_barriers(drained, MAX_STAGES);
    if (threadIdx.x == 0) turns[0].init(), turns[1].init();
    __syncthreads();
  }
};

// A producer thread's share of some keys or values, between its loads and its stores: 16 bytes of each panel's row.
struct Batch {
  static constexpr int ROW_LANES = KV_BITS / 2, SLOTS = PRODUCER_THREADS / ROW_LANES, PIECES = 16 / KV_BITS;
  // So many batches make a stage.
  static constexpr int COUNT = (TILE + SLOTS - 1) / SLOTS;
  uint4 quants[PANELS], scales;

  static INLINE int own_slot(int index) { return index * SLOTS + threadIdx.x % PRODUCER_THREADS / ROW_LANES; }
  static INLINE int own_part() { return threadIdx.x % ROW_LANES; }

  // Slots beyond the valid ones hold stale bytes, so the last valid one stands in for them.
  static INLINE const u8* own_vector(const u8* first, int index, int valid) { return first + min(own_slot(index), valid - 1) * 2 * VECTOR_BYTES; }

  INLINE void load(const u8* vector) {
#pragma unroll
    for (int panel = 0; panel < PANELS; panel++) quants[panel] = ((const uint4*)vector)[panel * ROW_LANES + own_part()];
    if (KV_BITS < 16) scales = *(const uint4*)(vector + QUANT_BYTES);
  }

  // The same in two steps, through the thread's `own` column of shared memory.
  static constexpr int STAGED_PIECES = (PANELS + 1) * PRODUCER_THREADS;
  static INLINE void fetch(uint4* own, const u8* vector) {
#pragma unroll
    for (int panel = 0; panel < PANELS; panel++) cp_async_16(own + panel * PRODUCER_THREADS, (const uint4*)vector + panel * ROW_LANES + own_part());
    cp_async_16(own + PANELS * PRODUCER_THREADS, vector + QUANT_BYTES);
  }
  INLINE void take(const uint4* own) {
#pragma unroll
    for (int panel = 0; panel < PANELS; panel++) quants[panel] = own[panel * PRODUCER_THREADS];
    scales = own[PANELS * PRODUCER_THREADS];
  }

  INLINE void store(u8* stage, int index) const {
    if (SLOTS > TILE && own_slot(index) >= TILE) return;
    int first = row_offset(own_slot(index)) ^ own_part() * PIECES * 16;
#pragma unroll
    for (int panel = 0; panel < PANELS; panel++) {
      u32 scale = KV_BITS < 16 ? __byte_perm(one_of(scales, panel), 0, own_part() < ROW_LANES / 2 ? 0x1010 : 0x3232) : 0;
#pragma unroll
      for (int i = 0; i < PIECES; i++) {
        const uint4& words = quants[panel];
        *(uint4*)(stage + panel * TILE_PANEL_BYTES + (first ^ 16 * i)) =
            KV_BITS == 16 ? words : expand_eight(one_of(words, 4 / PIECES * i), one_of(words, 2 * i + 1), scale);
      }
    }
  }
};

struct TileRing {
  TileBarriers& barriers;
  u8* memory;
  int stages;
  RingPlace place;

  INLINE u8* open() {
    barriers.drained[place.slot].wait(place.lap - 1);
    return memory + place.slot * STAGE_BYTES;
  }

#if KV_BITS == 16 && COPY_KIND != COPY_PLAIN
  INLINE void produce(const Cache& cache, int kv_head, Tiles tiles) {
    for (; tiles.any(); tiles = tiles.rest()) {
      const u8* keys = cache.key_at(kv_head, tiles.start);
#pragma unroll 1
      for (int side = 0; side < 2; side++, place.advance(stages)) {
        u8* stage = open();
#pragma unroll
        for (int index = 0; index < Batch::COUNT; index++) {
          const u8* from = Batch::own_vector(keys + side * VECTOR_BYTES, index, tiles.end - tiles.start) + 16 * Batch::own_part();
          u8* to = stage + (row_offset(Batch::own_slot(index)) ^ Batch::own_part() * 16);
#pragma unroll
          for (int panel = 0; panel < PANELS; panel++) cp_async_16(to + panel * TILE_PANEL_BYTES, from + panel * PANEL_ROW_BYTES);
        }
        cp_async_arrive(&barriers.filled[place.slot].state);
      }
    }
    cp_async_wait_all();
  }
#elif STAGES_QUANTS
  // A warp cannot wait for some of its loads into registers and not for the rest, but it can for its asynchronous copies.
  INLINE void produce(const Cache& cache, int kv_head, Tiles tiles) {
    constexpr int BATCHES = 2 * Batch::COUNT, DEPTH = STAGING_BYTES / 16 / Batch::STAGED_PIECES;
    uint4* staging = (uint4*)(memory + stages * STAGE_BYTES) + threadIdx.x % PRODUCER_THREADS;
    Tiles ahead = tiles;
    const u8* keys;
    int turn = 0;
    auto fetch = [&](int index) {
      if (index == 0) keys = cache.key_at(kv_head, ahead.start);
      const u8* vector = Batch::own_vector(keys + index / Batch::COUNT * VECTOR_BYTES, index % Batch::COUNT, ahead.end - ahead.start);
      if (ahead.any()) Batch::fetch(staging + turn * Batch::STAGED_PIECES, vector);
      cp_async_commit();
      if (index == BATCHES - 1) ahead = ahead.rest();
      if (++turn == DEPTH) turn = 0;
    };
#pragma unroll
    for (int index = 0; index < DEPTH; index++) fetch(index % BATCHES);
    for (; tiles.any(); tiles = tiles.rest()) {
      u8* stage;
#pragma unroll
      for (int index = 0; index < BATCHES; index++) {
        Batch batch;
        cp_async_wait<DEPTH - 1>();
        batch.take(staging + turn * Batch::STAGED_PIECES);
        if (index % Batch::COUNT == 0) stage = open();
        batch.store(stage, index % Batch::COUNT);
        if ((index + 1) % Batch::COUNT == 0) barriers.filled[place.slot].arrive(), place.advance(stages);
        fetch((index + DEPTH) % BATCHES);
      }
    }
  }
#else
  // The bytes pass through registers, two batches ahead of their stores. That covers L2's latency but not the memory's,
  // so a tile is asked into L2 earlier still.
  INLINE void produce(const Cache& cache, int kv_head, Tiles tiles) {
    constexpr int BATCHES = 2 * Batch::COUNT;
    auto ask_for = [&](Tiles ahead) {
      if (!ahead.any()) return;
      const u8* from = cache.key_at(kv_head, ahead.start);
      int bytes = min(ahead.end - ahead.start, TILE) * 2 * VECTOR_BYTES;
      if (COPYING_THREADS > 1 || threadIdx.x == CONSUMER_THREADS) prefetch(from, bytes);
    };
    Batch held[2];
    auto load = [&](Tiles from, const u8* keys, int index) {
      held[index % 2].load(Batch::own_vector(keys + index / Batch::COUNT * VECTOR_BYTES, index % Batch::COUNT, min(from.end - from.start, TILE)));
    };
    if (!tiles.any()) return;
    const u8* keys = cache.key_at(kv_head, tiles.start);
    load(tiles, keys, 0), load(tiles, keys, 1);
    Tiles ahead = tiles.rest();
#pragma unroll 1
    for (int i = 1; i < TILES_AHEAD; i++, ahead = ahead.rest()) ask_for(ahead);
    for (; tiles.any(); tiles = tiles.rest(), ahead = ahead.rest()) {
      ask_for(ahead);
      Tiles next = tiles.rest().any() ? tiles.rest() : tiles;
      const u8* next_keys = cache.key_at(kv_head, next.start);
      u8* stage;
#pragma unroll
      for (int index = 0; index < BATCHES; index++) {
        if (index % Batch::COUNT == 0) stage = open();
        held[index % 2].store(stage, index % Batch::COUNT);
        if ((index + 1) % Batch::COUNT == 0) barriers.filled[place.slot].arrive(), place.advance(stages);
        if (index + 2 < BATCHES) load(tiles, keys, index + 2);
        else load(next, next_keys, index + 2 - BATCHES);
      }
      keys = next_keys;
    }
  }
#endif

  // Every consumer warp acquires and releases every stage in turn.
  INLINE int acquire() {
    int stage = place.slot;
    barriers.filled[stage].wait(place.lap);
    place.advance(stages);
    return stage;
  }
  INLINE void release(int stage) {
    __syncwarp();
    if (lane_index() < RELEASING_LANES) barriers.drained[stage].arrive();
  }
  INLINE const u8* stage_at(int stage) const { return memory + stage * STAGE_BYTES; }
};
