// How the producer warps fill the ring from the cache.
#include "attention/tiles.cuh"

// Where there is room, a tile's quants wait after the ring to be expanded. See `AttentionShape` in src/backend/cuda/attention.rs.
#define STAGES_QUANTS (KV_BITS < 16 && MMA_KIND == MMA_WARPGROUP)
// With warpgroups, what the producers keep of their 168 registers.
constexpr int PRODUCER_REGISTERS = 72;

// A producer thread's share of some keys or values, between its loads and its stores: LOADS × 16 bytes of each panel's row.
struct Batch {
  static constexpr int ROW_LANES = STAGES_QUANTS ? 2 : KV_BITS / 2, LOADS = KV_BITS / 2 / ROW_LANES, PIECES = 8 / ROW_LANES;
  static constexpr int SLOTS = PRODUCER_THREADS / ROW_LANES, WARP_SLOTS = 32 / ROW_LANES;
  // So many batches make a stage.
  static constexpr int COUNT = (TILE + SLOTS - 1) / SLOTS;
  uint4 quants[PANELS][LOADS], scales;

  // In global memory, neighbouring lanes read one vector. In shared memory they read neighbouring vectors, which lie an
  // odd number of pieces apart and so cover all banks.
  static INLINE int slot_in_warp() { return STAGES_QUANTS ? lane_index() % WARP_SLOTS : lane_index() / ROW_LANES; }
  static INLINE int own_part() { return STAGES_QUANTS ? lane_index() / WARP_SLOTS : lane_index() % ROW_LANES; }
  static INLINE int own_slot(int index) { return index * SLOTS + threadIdx.x % PRODUCER_THREADS / 32 * WARP_SLOTS + slot_in_warp(); }

  // Slots beyond the valid ones hold stale bytes, so the last valid one stands in for them.
  static INLINE const u8* own_vector(const u8* first, int index, int valid) { return first + min(own_slot(index), valid - 1) * VECTOR_BYTES; }

  INLINE void load(const u8* vector) {
#pragma unroll
    for (int i = 0; i < PANELS * LOADS; i++) quants[i / LOADS][i % LOADS] = ((const uint4*)vector)[(i / LOADS * ROW_LANES + own_part()) * LOADS + i % LOADS];
    if (KV_BITS < 16) scales = *(const uint4*)(vector + QUANT_BYTES);
  }

  INLINE void store(u8* stage, int index) const {
    if (SLOTS > TILE && own_slot(index) >= TILE) return;
    int first = row_offset(own_slot(index)) ^ own_part() * PIECES * 16;
#pragma unroll
    for (int panel = 0; panel < PANELS; panel++) {
      u32 scale = KV_BITS < 16 ? __byte_perm(one_of(scales, panel), 0, own_part() < ROW_LANES / 2 ? 0x1010 : 0x3232) : 0;
#pragma unroll
      for (int i = 0; i < PIECES; i++) {
        const uint4& words = quants[panel][i * LOADS / PIECES];
        *(uint4*)(stage + panel * TILE_PANEL_BYTES + (first ^ 16 * i)) =
            KV_BITS == 16 ? words : expand_eight(one_of(words, i * KV_BITS / 4 % 4), one_of(words, (2 * i + 1) % 4), scale);
      }
    }
  }
};

#if KV_BITS == 16 && COPY_KIND != COPY_PLAIN
struct Producer {
  INLINE void init() {}

  INLINE void run(TileRing& ring, const CachedHead& head, Tiles tiles) {
    for (; tiles.any(); tiles = tiles.rest()) {
      const u8* first = head.key_at(tiles.start);
#pragma unroll 1
      for (int side = 0; side < 2; side++, first += head.to_values()) {
        u8* stage = ring.open();
#pragma unroll
        for (int index = 0; index < Batch::COUNT; index++) {
          const u8* from = Batch::own_vector(first, index, tiles.end - tiles.start) + 16 * Batch::own_part();
          u8* to = stage + (row_offset(Batch::own_slot(index)) ^ Batch::own_part() * 16);
#pragma unroll
          for (int panel = 0; panel < PANELS; panel++) cp_async_16(to + panel * TILE_PANEL_BYTES, from + panel * PANEL_ROW_BYTES);
        }
        ring.close_after_copies();
      }
    }
    cp_async_wait_all();
  }
};
#elif STAGES_QUANTS
// Limited by the bandwidth of shared memory. Vectors of quants straddle lines, so `cp.async` would spend four times as
// much of that on them as a bulk copy does. Each warp copies its own vectors, one tile ahead.
struct Producer {
  static constexpr int WARPS = PRODUCER_THREADS / 32, WARP_BYTES = Batch::WARP_SLOTS * VECTOR_BYTES;
  static_assert(Batch::SLOTS == TILE, "a batch is a stage");
  Barrier<1> staged[WARPS][2];

  // By the whole block, which must then synchronise.
  INLINE void init() {
    init_barriers(staged[0], 2 * WARPS);
    fence_async_proxy();
  }

  INLINE void run(TileRing& ring, const CachedHead& head, Tiles tiles) {
    int warp = uniform_warp() % WARPS, first_slot = warp * Batch::WARP_SLOTS;
    u8* staging = ring.stage_at(ring.stages) + 2 * warp * WARP_BYTES;
    // A warp takes only valid slots, and the last of them if it has none of its own.
    auto first_key = [&](Tiles of) { return head.key_at(min(of.start + first_slot, of.end - 1)); };
    auto slot_count = [&](Tiles of) { return max(min(of.end - of.start - first_slot, Batch::WARP_SLOTS), 1); };
    auto fetch = [&](Tiles from, const u8* keys, int side) {
      if (!from.any() || lane_index() > 0) return;
      u64* barrier = &staged[warp][side].state;
      mbarrier_expect_bytes(barrier, slot_count(from) * VECTOR_BYTES);
      bulk_copy(staging + side * WARP_BYTES, keys + side * head.to_values(), slot_count(from) * VECTOR_BYTES, barrier, false);
    };
    fetch(tiles, first_key(tiles), 0), fetch(tiles, first_key(tiles), 1);
    for (int lap = 0; tiles.any(); tiles = tiles.rest(), lap++) {
      const u8 *next_keys = first_key(tiles.rest()), *own = staging + min(Batch::slot_in_warp(), slot_count(tiles) - 1) * VECTOR_BYTES;
#pragma unroll
      for (int side = 0; side < 2; side++) {
        Batch batch;
        staged[warp][side].wait(lap);
        batch.load(own + side * WARP_BYTES);
        batch.store(ring.open(), 0);
        ring.close();
        __syncwarp();
        fetch(tiles.rest(), next_keys, side);
      }
    }
  }
};
#else
// The bytes pass through registers, two batches ahead of their stores. That covers L2's latency but not the memory's,
// so a tile is asked into L2 earlier still.
struct Producer {
  static constexpr int TILES_AHEAD = 2, BATCHES = 2 * Batch::COUNT;

  INLINE void init() {}

  INLINE void run(TileRing& ring, const CachedHead& head, Tiles tiles) {
    auto ask_for = [&](Tiles ahead) {
      if (!ahead.any()) return;
      const u8* from = head.key_at(ahead.start);
      int bytes = min(ahead.end - ahead.start, TILE) * VECTOR_BYTES;
      if (COPYING_THREADS > 1 || threadIdx.x == CONSUMER_THREADS) prefetch(from, bytes), prefetch(from + head.to_values(), bytes);
    };
    Batch held[2];
    auto load = [&](Tiles from, const u8* keys, int index) {
      held[index % 2].load(Batch::own_vector(keys + index / Batch::COUNT * head.to_values(), index % Batch::COUNT, min(from.end - from.start, TILE)));
    };
    if (!tiles.any()) return;
    const u8* keys = head.key_at(tiles.start);
    load(tiles, keys, 0), load(tiles, keys, 1);
    Tiles ahead = tiles.rest();
#pragma unroll 1
    for (int i = 1; i < TILES_AHEAD; i++, ahead = ahead.rest()) ask_for(ahead);
    for (; tiles.any(); tiles = tiles.rest(), ahead = ahead.rest()) {
      ask_for(ahead);
      Tiles next = tiles.rest().any() ? tiles.rest() : tiles;
      const u8* next_keys = head.key_at(next.start);
      u8* stage;
#pragma unroll
      for (int index = 0; index < BATCHES; index++) {
        if (index % Batch::COUNT == 0) stage = ring.open();
        held[index % 2].store(stage, index % Batch::COUNT);
        if ((index + 1) % Batch::COUNT == 0) ring.close();
        if (index + 2 < BATCHES) load(tiles, keys, index + 2);
        else load(next, next_keys, index + 2 - BATCHES);
      }
      keys = next_keys;
    }
  }
};
#endif
