// How a warp takes its 16 columns of a head's state along a route.
#include "delta/share.cuh"

// src/backend/cuda/routes.rs writes these. One with no flags is there only because a later one convolves over its node.
struct Visit {
  enum Flag { RESTORE = 1 << 8, OUTPUT = 1 << 9, ADVANCE = 1 << 10, SAVE = 1 << 11 };
  u32 bits;

  INLINE int node() const { return bits & 255; }
  INLINE bool has(int flags) const { return bits & flags; }
  // The place of the input that a tap of the convolution takes. The committed history has the first places.
  INLINE int place_of_tap(int tap) const { return bits >> (12 + 6 * tap) & 63; }
};

// What a walk needs for one visit, in shared memory, for a block with so many of the head's value columns.
template <int COLUMNS>
struct Inputs {
  KeyAndQuery halves;
  SpreadKey key;
  float4 value[COLUMNS / 4];
  float beta, decay, key_dot_query;
  Visit visit;

  INLINE float4 output(float4 delta, float4 answer) const { return fma4(delta, key_dot_query, answer * decay); }
};

// Takes together the neighbouring visits that start from the same state, of which only the last can advance it. Without a
// spare state, a route goes back to the committed one. There are at most 32 visits.
// `leave(place, column, δ, answer)` is given the results of each.
template <bool HAS_SPARE, class Place, class Leave>
INLINE void walk(Place* places, int count, Share& state, Share& spare, const float* committed, Leave leave) {
  Visit own_visit{lane_index() < count ? places[lane_index()].visit.bits : 0};
  auto visits_with = [&](Visit::Flag flag) { return __ballot_sync(ALL_LANES, own_visit.has(flag)); };
  u32 restores = visits_with(Visit::RESTORE), advances = visits_with(Visit::ADVANCE), saves = HAS_SPARE ? visits_with(Visit::SAVE) : 0;
  u32 ends = advances | restores >> 1 | 1u << (count - 1);
#pragma unroll 1
  for (int first = 0, last; first < count; first = last + 1) {
    int column = Share::column(), sibling = lane_index() % SIBLINGS;
    last = first + __ffs(ends >> first | 1 << (SIBLINGS - 1)) - 1;
    // Synchronising keeps this branch and the last from becoming 64 selections in every turn.
    if (restores >> first & 1) {
      __syncwarp();
      if constexpr (HAS_SPARE) state = spare;
      else state.load(committed);
    }
    Place& own = places[min(first + sibling, last)];
    const float* values = (const float*)own.value + column;
    float upper = values[0], lower = values[8], beta = own.beta, decay = own.decay;
    float4 answers = state.answers([&](int node) -> const KeyAndQuery& { return places[min(first + node, last)].halves; });
    upper = beta * fmaf(-decay, answers.x, upper), lower = beta * fmaf(-decay, answers.z, lower);
    if (first + sibling <= last) leave(own, column, upper, answers.y), leave(own, column + 8, lower, answers.w);
    if (advances >> last & 1) {
      auto of_last = [](float value) { return __shfl_sync(ALL_LANES, value, SIBLINGS - 1, SIBLINGS); };
      state.advance(places[last].key, of_last(upper), of_last(lower), of_last(decay));
    }
    if (saves >> last & 1) {
      __syncwarp();
      spare = state;
    }
  }
}

// A route's batches, one after another. A batch in the pass is a word with its count and the index of its route's next batch
// (or zero), and then its visits. Each thread holds the visit with its index.
struct Batches {
  u32 heading, visit;

  INLINE void read(const Member* member, int index, int batch_visits) {
    const u32* listed = member->routes() + index * (1 + batch_visits);
    heading = listed[0], visit = listed[1 + min(threadIdx.x, batch_visits - 1)];
  }
  INLINE int count() const { return heading & 255; }
  INLINE int next() const { return heading >> 8; }
};
