// The tiles that all of a block's queries share, and the ring in shared memory that they come through. Its stages hold
// the keys and the values of each tile in turn, as f16 whatever the cache's type.
#include "attention/softmax.cuh"
#include "common/ring.cuh"

constexpr int CONSUMER_THREADS = 32 * QUERY_WARPS, PRODUCER_THREADS = 128;
constexpr int STAGE_BYTES = PANELS * TILE_PANEL_BYTES, MAX_STAGES = 12;
// Positions are dealt to the segments in stretches of so many. These mirror src/backend/cuda/attention.rs.
constexpr int STRETCH = 128, RAMP_ROUNDS = 6;

// Which segment has which stretch. They take turns, but with a *ramp* only the `first` do for RAMP_ROUNDS rounds, and then
// only the others for as many. A context of middling length then has half as many partial results to write and to merge.
struct Partition {
  int segments, first;

  INLINE bool has_ramp() const { return MMA_KIND == MMA_WARPGROUP && first < segments; }
  INLINE int first_stretch(int segment) const { return has_ramp() && segment >= first ? segment + (RAMP_ROUNDS - 1) * first : segment; }
  // How many segments have any stretch up to this one.
  INLINE int reached(int stretch) const {
    if (!has_ramp()) return min(stretch + 1, segments);
    return stretch < RAMP_ROUNDS * first ? min(stretch + 1, first) : min(stretch + 1 - (RAMP_ROUNDS - 1) * first, segments);
  }
  INLINE int segment_of(int stretch) const {
    if (!has_ramp() || stretch >= RAMP_ROUNDS * segments) return stretch % segments;
    return stretch < RAMP_ROUNDS * first ? stretch % first : first + (stretch - RAMP_ROUNDS * first) % (segments - first);
  }
  // From a stretch to the next of its segment.
  INLINE int step(int stretch) const {
    int others = segments - first;
    if (!has_ramp() || stretch >= RAMP_ROUNDS * segments - others) return segments;
    return stretch >= RAMP_ROUNDS * first ? others : first + (stretch >= (RAMP_ROUNDS - 1) * first ? RAMP_ROUNDS * others : 0);
  }
};
MIRRORED(Partition);

// The starts of one segment's tiles, from `start` up to `end`.
struct Tiles {
  int start, end;
  Partition partition;

  // A partition has a ramp only if `from` is zero.
  static INLINE Tiles of_segment(int segment, Partition partition, int from, int end) {
    int stretch = from / STRETCH, skipped = (segment - stretch % partition.segments + partition.segments) % partition.segments;
    return {skipped ? partition.first_stretch(stretch + skipped) * STRETCH : from / TILE * TILE, end, partition};
  }
  INLINE bool any() const { return start < end; }
  INLINE Tiles rest() const { return {start + TILE + ((start + TILE) % STRETCH ? 0 : (partition.step(start / STRETCH) - 1) * STRETCH), end, partition}; }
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
  INLINE void close() {
    // A warpgroup's instructions read the stage through another proxy than the one that wrote it.
    if constexpr (MMA_KIND == MMA_WARPGROUP) fence_async_proxy();
    barriers.filled[place.slot].arrive(), place.advance(stages);
  }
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
