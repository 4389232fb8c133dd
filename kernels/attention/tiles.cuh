// The tiles that all of a block's queries share, and the ring in shared memory that they come through. Its stages hold
// the keys and the values of each tile in turn, as f16 whatever the cache's type.
#include "attention/softmax.cuh"
#include "common/ring.cuh"

constexpr int CONSUMER_THREADS = 32 * QUERY_WARPS, PRODUCER_THREADS = 128;
constexpr int STAGE_BYTES = PANELS * TILE_PANEL_BYTES, MAX_STAGES = 12;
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

  // By the whole block, which must then synchronise.
  INLINE void init() { init_barriers(filled, MAX_STAGES), init_barriers(drained, MAX_STAGES); }
};

struct TileRing {
  TileBarriers& barriers;
  u8* memory;
  int stages;
  RingPlace place;

  // Every producer thread opens and closes every stage in turn.
  INLINE u8* open() {
    barriers.drained[place.slot].wait(place.lap - 1);
    return stage_at(place.slot);
  }
  INLINE void close() { barriers.filled[place.slot].arrive(), place.advance(stages); }
  INLINE void close_after_copies() { cp_async_arrive(&barriers.filled[place.slot].state), place.advance(stages); }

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
  INLINE u8* stage_at(int stage) const { return memory + stage * STAGE_BYTES; }
};
