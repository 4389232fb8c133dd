// How the producer warps fill the ring from the cache.
#include "attention/tiles.cuh"

// Where there is room, a tile's quants wait after the ring to be expanded. See `AttentionShape` in src/backend/cuda/attention.rs.
#define STAGES_QUANTS (KEY_BITS < 16 && VALUE_BITS < 16 && MMA_KIND == MMA_WARPGROUP)
// With warpgroups, what the producers keep of their 168 registers.
constexpr int PRODUCER_REGISTERS = 72;

// A producer thread's share of some keys or values, between its loads and its stores: LOADS × 16 bytes of each panel's row.
struct Batch { uint4 quants[PANELS][STAGES_QUANTS ? 2 : 1], scales; };

// How the producer threads share out one side of a tile, and move their batches.
template <int SIDE>
struct Batching {
  static constexpr int BITS = BITS_OF<SIDE>, BYTES = VECTOR_BYTES<BITS>;
  static constexpr int ROW_LANES = STAGES_QUANTS ? 2 : BITS / 2, LOADS = BITS / 2 / ROW_LANES, PIECES = 8 / ROW_LANES;
  static constexpr int SLOTS = PRODUCER_THREADS / ROW_LANES, WARP_SLOTS = 32 / ROW_LANES;
  // So many batches make a stage.
  static constexpr int COUNT = (TILE + SLOTS - 1) / SLOTS;

  // In global memory, neighbouring lanes read one vector. In shared memory they read neighbouring vectors, which lie an
  // odd number of pieces apart and so cover all banks.
  static INLINE int slot_in_warp() { return STAGES_QUANTS ? lane_index() % WARP_SLOTS : lane_index() / ROW_LANES; }
  static INLINE int own_part() { return STAGES_QUANTS ? lane_index() / WARP_SLOTS : lane_index() % ROW_LANES; }
  static INLINE int own_slot(int index) { return index * SLOTS + threadIdx.x % PRODUCER_THREADS / 32 * WARP_SLOTS + slot_in_warp(); }

  // Slots beyond the valid ones hold stale bytes, so the last valid one stands in for them.
  static INLINE const u8* own_vector(const u8* first, int index, int valid) { return first + min(own_slot(index), valid - 1) * BYTES; }

  static INLINE void load(Batch& batch, const u8* vector) {
#pragma unroll
    for (int i = 0; i < PANELS * LOADS; i++)
      batch.quants[i / LOADS][i % LOADS] = ((const uint4*)vector)[(i / LOADS * ROW_LANES + own_part()) * LOADS + i % LOADS];
    if (BITS < 16) batch.scales = *(const uint4*)(vector + QUANT_BYTES<BITS>);
  }

  static INLINE void store(const Batch& batch, u8* stage, int index) {
    if (index >= COUNT || SLOTS > TILE && own_slot(index) >= TILE) return;
    int first = row_offset(own_slot(index)) ^ own_part() * PIECES * 16;
#pragma unroll
    for (int panel = 0; panel < PANELS; panel++) {
      u32 scale = BITS < 16 ? __byte_perm(one_of(batch.scales, panel), 0, own_part() < ROW_LANES / 2 ? 0x1010 : 0x3232) : 0;
#pragma unroll
      for (int i = 0; i < PIECES; i++) {
        const uint4& words = batch.quants[panel][i * LOADS / PIECES];
        *(uint4*)(stage + panel * TILE_PANEL_BYTES + (first ^ 16 * i)) =
            BITS == 16 ? words : expand_eight<BITS>(one_of(words, i * BITS / 4 % 4), one_of(words, (2 * i + 1) % 4), scale);
      }
    }
  }
};
typedef Batching<KEYS> OfKeys;
typedef Batching<VALUES> OfValues;

#if KEY_BITS == 16 && VALUE_BITS == 16 && COPY_KIND != COPY_PLAIN
struct Producer {
  INLINE void init() {}

  INLINE void run(TileRing& ring, const CachedHead& head, Tiles tiles) {
    for (; tiles.any(); tiles = tiles.rest()) {
      const u8* first = head.vector_at(KEYS, head.cell_of(tiles.start));
#pragma unroll 1
      for (int side = 0; side < 2; side++, first += (u64)head.cells * KEY_BYTES) {
        u8* stage = ring.open();
#pragma unroll
        for (int index = 0; index < OfKeys::COUNT; index++) {
          const u8* from = OfKeys::own_vector(first, index, tiles.end - tiles.start) + 16 * OfKeys::own_part();
          u8* to = stage + (row_offset(OfKeys::own_slot(index)) ^ OfKeys::own_part() * 16);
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
  static constexpr int WARPS = PRODUCER_THREADS / 32, WARP_SLOTS = OfKeys::WARP_SLOTS;
  static_assert(OfKeys::SLOTS == TILE && OfValues::SLOTS == TILE, "a batch is a stage");
  Barrier<1> staged[WARPS][2];

  // The whole block calls this, and must then synchronise.
  INLINE void init() {
    init_barriers(staged[0], 2 * WARPS);
    fence_async_proxy();
  }

  INLINE void run(TileRing& ring, const CachedHead& head, Tiles tiles) {
    int warp = uniform_warp() % WARPS, own_first = warp * WARP_SLOTS;
    u8* keys = ring.stage_at(ring.stages) + own_first * (KEY_BYTES + VALUE_BYTES);
    auto staging = [&](int side) { return keys + side * WARP_SLOTS * KEY_BYTES; };
    // A warp takes only valid slots, and the last of them if it has none of its own.
    auto first_slot = [&](Tiles of) { return head.cell_of(min(of.start + own_first, of.end - 1)); };
    auto slot_count = [&](Tiles of) { return max(min(of.end - of.start - own_first, WARP_SLOTS), 1); };
    auto fetch = [&](Tiles from, u32 slot, int side) {
      if (!from.any() || lane_index() > 0) return;
      u64* barrier = &staged[warp][side].state;
      int bytes = slot_count(from) * (side == KEYS ? KEY_BYTES : VALUE_BYTES);
      mbarrier_expect_bytes(barrier, bytes);
      bulk_copy(staging(side), head.vector_at(side, slot), bytes, barrier, false);
    };
    fetch(tiles, first_slot(tiles), KEYS), fetch(tiles, first_slot(tiles), VALUES);
    for (int lap = 0; tiles.any(); tiles = tiles.rest(), lap++) {
      u32 next_slot = first_slot(tiles.rest());
      int own = min(OfKeys::slot_in_warp(), slot_count(tiles) - 1);
#pragma unroll
      for (int side = 0; side < 2; side++) {
        Batch batch;
        staged[warp][side].wait(lap);
        if (side == KEYS) OfKeys::load(batch, staging(side) + own * KEY_BYTES), OfKeys::store(batch, ring.open(), 0);
        else OfValues::load(batch, staging(side) + own * VALUE_BYTES), OfValues::store(batch, ring.open(), 0);
        ring.close();
        __syncwarp();
        fetch(tiles.rest(), next_slot, side);
      }
    }
  }
};
#else
// The bytes pass through registers, two batches ahead of their stores. That covers L2's latency but not the memory's,
// so a tile is asked into L2 earlier still.
struct Producer {
  // The side with fewer batches is padded with empty ones, so that each tile begins with the same one of the two held.
  static constexpr int TILES_AHEAD = 2, COUNT = OfKeys::COUNT > OfValues::COUNT ? OfKeys::COUNT : OfValues::COUNT;

  INLINE void init() {}

  INLINE void run(TileRing& ring, const CachedHead& head, Tiles tiles) {
    auto ask_for = [&](Tiles ahead) {
      if (!ahead.any()) return;
      int slot = head.cell_of(ahead.start), count = min(ahead.end - ahead.start, TILE);
      if (COPYING_THREADS > 1 || threadIdx.x == CONSUMER_THREADS)
        prefetch(head.vector_at(KEYS, slot), count * KEY_BYTES), prefetch(head.vector_at(VALUES, slot), count * VALUE_BYTES);
    };
    Batch held[2];
    auto load = [&](Tiles from, u32 slot, int index) {
      int valid = min(from.end - from.start, TILE);
      if (index < OfKeys::COUNT) OfKeys::load(held[index % 2], OfKeys::own_vector(head.vector_at(KEYS, slot), index, valid));
      if (index >= COUNT && index - COUNT < OfValues::COUNT)
        OfValues::load(held[index % 2], OfValues::own_vector(head.vector_at(VALUES, slot), index - COUNT, valid));
    };
    if (!tiles.any()) return;
    u32 slot = head.cell_of(tiles.start);
    load(tiles, slot, 0), load(tiles, slot, 1);
    Tiles ahead = tiles.rest();
#pragma unroll 1
    for (int i = 1; i < TILES_AHEAD; i++, ahead = ahead.rest()) ask_for(ahead);
    for (; tiles.any(); tiles = tiles.rest(), ahead = ahead.rest()) {
      ask_for(ahead);
      Tiles next = tiles.rest().any() ? tiles.rest() : tiles;
      u32 next_slot = head.cell_of(next.start);
      u8* stage;
#pragma unroll
      for (int index = 0; index < 2 * COUNT; index++) {
        if (index % COUNT == 0) stage = ring.open();
        if (index < COUNT) OfKeys::store(held[index % 2], stage, index);
        else OfValues::store(held[index % 2], stage, index - COUNT);
        if ((index + 1) % COUNT == 0) ring.close();
        if (index + 2 < 2 * COUNT) load(tiles, slot, index + 2);
        else load(next, next_slot, index + 2 - 2 * COUNT);
      }
      slot = next_slot;
    }
  }
};
#endif
