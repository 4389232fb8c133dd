// One warp's online softmax, for 16 *queries*: each is one head of one row. Lane 4g + t serves queries g and g + 8, which
// are its upper and its lower one.
//
// Queries lie in shared memory as [eight queries][panel][query], and the keys or the values of a tile as [panel][key].
#include "common/kv_cache.cuh"
#include "common/panel.cuh"

constexpr int PANELS = WIDTH / PANEL_WIDTH, TILE_STEPS = TILE / 16;
constexpr int QUERY_PANEL_BYTES = 8 * PANEL_ROW_BYTES, OCTET_BYTES = PANELS * QUERY_PANEL_BYTES;
constexpr int TILE_PANEL_BYTES = TILE * PANEL_ROW_BYTES;
// Quadpairs take so many registers that unrolled loops would spill.
constexpr int UNROLLED = QUADPAIRS ? 1 : PANEL_STEPS;
constexpr float NO_SCORE = -1e30f;
constexpr int BOTH_HALVES = 3;

// Fragments: [n] is for keys or dimensions 8n to 8n + 7, and [step] for keys 16 × step on.
typedef float Scores[TILE / 8][4];
typedef float PanelSums[PANEL_WIDTH / 8][4];
typedef u32 Weights[TILE_STEPS][4];

// Adds a product to two fragments. Only the queries of the halves named by the bits of `kept` take their results.
template <bool BY_ROWS>
INLINE void multiply_kept(float (&first)[4], float (&second)[4], int kept, const Left& left, const Right<BY_ROWS>& right,
                          const u8* panel, int step) {
  float next[2][4];
#pragma unroll
  for (int i = 0; i < 4; i++) next[0][i] = first[i], next[1][i] = second[i];
  right.multiply(next[0], next[1], left, panel, step);
#pragma unroll
  for (int i = 0; i < 4; i++)
    if (kept >> i / 2 & 1) first[i] = next[0][i], second[i] = next[1][i];
}

// `offset_of(part, key)` says where key 16 × part + key of the tile is in the panel.
template <class OffsetOf>
INLINE void add_scores(Scores& scores, const u8* queries, const u8* keys, OffsetOf offset_of) {
  Right<false> rights[TILE_STEPS];
#pragma unroll
  for (int part = 0; part < TILE_STEPS; part++) rights[part] = Right<false>([&](int key) { return offset_of(part, key); });
#pragma unroll(TILE > 32 ? 1 : UNROLLED)
  for (int step = 0; step < PANEL_STEPS; step++) {
    Left left = Left::load(queries, OCTET_BYTES, step);
#pragma unroll
    for (int part = 0; part < TILE_STEPS; part++) rights[part].multiply(scores[2 * part], scores[2 * part + 1], left, keys, step);
  }
}

// The same for one half's queries and its first `count` keys. It takes a part at a time, which needs few registers.
template <class OffsetOf>
INLINE void add_scores_of_half(Scores& scores, int half, int count, const u8* queries, const u8* keys, OffsetOf offset_of) {
#pragma unroll
  for (int part = 0; part < TILE_STEPS; part++) {
    if (16 * part >= count) break;
    Right<false> right([&](int key) { return offset_of(part, key); });
#pragma unroll UNROLLED
    for (int step = 0; step < PANEL_STEPS; step++)
      multiply_kept(scores[2 * part], scores[2 * part + 1], 1 << half, Left::load(queries, OCTET_BYTES, opaque(step)), right, keys, step);
  }
}

// Only the first `keys` of the tile have any weight.
template <class OffsetOf>
INLINE void add_values(PanelSums& sums, int kept, const Weights& weights, int keys, const u8* values, OffsetOf offset_of) {
#pragma unroll UNROLLED
  for (int part = 0; part < TILE_STEPS; part++) {
    if (16 * part >= keys) break;
    Right<true> right([&](int key) { return offset_of(part, key); });
    u32 fragment[4];
#pragma unroll
    for (int i = 0; i < 4 * TILE_STEPS; i++)
      if (i < 4 || i / 4 == part) fragment[i % 4] = weights[i / 4][i % 4];
    Left left = Left::of_fragment(fragment);
#pragma unroll
    for (int step = 0; step < PANEL_STEPS; step++) {
      // The producers of quants leave too few registers for all four steps' copies of their sums.
      if (step == 2 && MMA_KIND == MMA_WARPGROUP && KV_BITS < 16) scheduling_fence();
      multiply_kept(sums[2 * step], sums[2 * step + 1], kept, left, right, values, step);
    }
  }
}

INLINE void round_weights(const Scores& weighed, Weights& weights) {
#pragma unroll
  for (int i = 0; i < TILE / 4; i++) weights[i / 4][i % 4] = pack_halves(weighed[i / 2][i % 2 * 2], weighed[i / 2][i % 2 * 2 + 1]);
}

struct Softmax {
  PanelSums sums[PANELS] = {};
  float highest[2] = {NO_SCORE, NO_SCORE}, weight[2] = {};
  int first_seen[2], last_seen[2];

  // Turns a tile's scores into weights, and returns the factors that bring the sums so far to the same scale.
  INLINE float2 weigh(Scores& scores, int tile_start) {
    if (tile_start < max(first_seen[0], first_seen[1]) || tile_start + TILE > min(last_seen[0], last_seen[1]) + 1) {
#pragma unroll
      for (int i = 0; i < TILE / 2; i++) {
        int position = tile_start + lane_index() % 4 * 2 + i / 4 * 8 + i % 2, half = i / 2 % 2;
        if (position < first_seen[half] || position > last_seen[half]) scores[i / 4][i % 4] = 2 * NO_SCORE;
      }
    }
    float shrink[2];
#pragma unroll
    for (int half = 0; half < 2; half++) {
      float peak = highest[half];
#pragma unroll
      for (int n = 0; n < TILE / 8; n++) peak = fmaxf(peak, fmaxf(scores[n][2 * half], scores[n][2 * half + 1]));
      peak = across_lanes<1, 4>(peak, Highest());
      shrink[half] = quick_exp2(highest[half] - peak);
      highest[half] = peak, weight[half] *= shrink[half];
#pragma unroll
      for (int n = 0; n < TILE / 8; n++) {
        float* pair = scores[n] + 2 * half;
        pair[0] = quick_exp2(pair[0] - peak), pair[1] = quick_exp2(pair[1] - peak);
        weight[half] += pair[0] + pair[1];
      }
    }
    return make_float2(shrink[0], shrink[1]);
  }

  // In a long context the highest score seldom changes.
  static INLINE bool must_rescale(float2 shrink) { return __any_sync(ALL_LANES, shrink.x != 1 || shrink.y != 1); }
  INLINE void rescale(float2 shrink) {
#pragma unroll
    for (int i = 0; i < WIDTH / 2; i++) sums[i / 32][i / 4 % 8][i % 4] *= i % 4 < 2 ? shrink.x : shrink.y;
  }

  INLINE void take_scores(Scores& scores, int tile_start, Weights& weights) {
    float2 shrink = weigh(scores, tile_start);
    round_weights(scores, weights);
    if (must_rescale(shrink)) rescale(shrink);
  }

  // Takes in a tile of a tree, where each half is a row with keys of its own. `slots[i]` has, in 16 bits for each
  // half, where key 32 × i + lane is in a panel. Each row's tile meets both rows' queries, and the other row's results
  // are dropped, not multiplied by zero. Every consumer thread calls `panel_at`. `queries` are the block's.
  template <class PanelAt>
  INLINE void absorb_gathered(const u8* queries, PanelAt panel_at, const u32 (&slots)[(TILE + 31) / 32], int tile_start) {
    auto offsets_of = [&](int half) {
      return [&, half](int part, int key) {
        return __shfl_sync(ALL_LANES, slots[TILE > 32 ? part / 2 : 0], opaque(part % 2 * 16 + key)) >> 16 * half & 0xffff;
      };
    };
    auto keys_of = [&](int half) { return (half ? last_seen[1] : last_seen[0]) + 1 - tile_start; };
    Scores scores = {};
#pragma unroll 1
    for (int panel = 0; panel < PANELS; panel++) {
      const u8* keys = panel_at(panel);
#pragma unroll 1
      for (int half = 0; half < 2; half++)
        add_scores_of_half(scores, half, keys_of(half), queries + opaque(threadIdx.x) / 32 * 2 * OCTET_BYTES + panel * QUERY_PANEL_BYTES, keys, offsets_of(half));
    }
    Weights weights;
    take_scores(scores, tile_start, weights);
#pragma unroll
    for (int panel = 0; panel < PANELS; panel++) {
      const u8* values = panel_at(PANELS + panel);
#pragma unroll 1
      for (int half = 0; half < 2; half++) add_values(sums[panel], 1 << half, weights, keys_of(half), values, offsets_of(half));
    }
  }

  INLINE void store_sums(int half, float* result) const {
#pragma unroll
    for (int n = 0; n < WIDTH / 8; n++)
      ((float2*)result)[4 * n + lane_index() % 4] = make_float2(sums[n / 8][n % 8][2 * half], sums[n / 8][n % 8][2 * half + 1]);
  }
};
