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

// A GeForce sums in f16 twice as fast, so it does that for the values of one tile. Scores stay in f32, since their errors
// become factors of the weights. The data-centre cards among these variants' have nothing to gain.
#if __CUDA_ARCH__ == 800 || __CUDA_ARCH__ / 100 == 10
#define HALF_VALUE_SUMS 0
#else
#define HALF_VALUE_SUMS HALF_SUMS
#endif
// Every weight is then two to so many less, which keeps a tile's sum below the largest of its values, and so within f16.
constexpr float HEADROOM = HALF_VALUE_SUMS ? 5 : 0;
static_assert(!HALF_VALUE_SUMS || TILE <= 32);

// Fragments: [n] is for keys or dimensions 8n to 8n + 7, and [step] for keys 16 × step on.
typedef float Scores[TILE / 8][4];
typedef float PanelSums[PANEL_WIDTH / 8][4];
typedef u32 Weights[TILE_STEPS][4];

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

// Only the first `keys` of the tile have any weight.
template <class OffsetOf>
INLINE void add_values(PanelSums& sums, const Weights& weights, int keys, const u8* values, OffsetOf offset_of) {
#if HALF_VALUE_SUMS
#pragma unroll
  for (int step = 0; step < PANEL_STEPS; step++) {
    // The assembler would otherwise put off the additions, and run out of registers for their terms.
    if (step % 2 == 0) scheduling_fence();
    u32 own[2][2] = {};
#pragma unroll
    for (int part = 0; part < TILE_STEPS && 16 * part < keys; part++)
      Right<true>([&](int key) { return offset_of(part, key); }).multiply(own[0], own[1], Left::of_fragment(weights[part]), values, step);
#pragma unroll
    for (int i = 0; i < 4; i++) {
      float2 pair = unpack_halves(own[i / 2][i % 2]);
      float* sum = sums[2 * step + i / 2] + i % 2 * 2;
      sum[0] += pair.x, sum[1] += pair.y;
    }
  }
#else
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
    for (int step = 0; step < PANEL_STEPS; step++) right.multiply(sums[2 * step], sums[2 * step + 1], left, values, step);
  }
#endif
}

INLINE void round_weights(const Scores& weighed, Weights& weights) {
#pragma unroll
  for (int i = 0; i < TILE / 4; i++) weights[i / 4][i % 4] = pack_halves(weighed[i / 2][i % 2 * 2], weighed[i / 2][i % 2 * 2 + 1]);
}

// For each [segment][row][head]: the weighted sum of values, its highest score and its total weight. The four lanes that
// serve a query each keep a part of that weight, and a softmax can be taken up again from those `parts`.
struct Partials {
  float* sums;
  float2* scores;
  float* parts;
  int rows, heads;

  INLINE int index(int segment, int row, int head) const { return (segment * rows + row) * heads + head; }
};
MIRRORED(Partials);

// It sums the values of OWN_PANELS of a head's panels.
template <int OWN_PANELS>
struct Softmax {
  PanelSums sums[OWN_PANELS] = {};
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
      if (HALF_VALUE_SUMS) peak += HEADROOM;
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
    for (int i = 0; i < 32 * OWN_PANELS; i++) sums[i / 32][i / 4 % 8][i % 4] *= i % 4 < 2 ? shrink.x : shrink.y;
  }

  INLINE void take_scores(Scores& scores, int tile_start, Weights& weights) {
    float2 shrink = weigh(scores, tile_start);
    round_weights(scores, weights);
    if (must_rescale(shrink)) rescale(shrink);
  }

  // By the whole warp. A lane's query in this half has a result at `index`, unless that is negative.
  INLINE void store(int half, const Partials& partials, int index, int first_panel) const {
    float whole_weight = across_lanes<1, 4>(weight[half], Sum());
    int part = lane_index() % 4;
    if (index < 0) return;
    if (first_panel == 0) partials.parts[4 * index + part] = weight[half];
    if (first_panel == 0 && part == 0) partials.scores[index] = make_float2(highest[half], whole_weight);
    float2* result = (float2*)(partials.sums + (u64)index * WIDTH + first_panel * PANEL_WIDTH) + part;
#pragma unroll
    for (int n = 0; n < 8 * OWN_PANELS; n++) result[4 * n] = make_float2(sums[n / 8][n % 8][2 * half], sums[n / 8][n % 8][2 * half + 1]);
  }

  INLINE void load(int half, const Partials& partials, int index, int first_panel) {
    int part = lane_index() % 4;
    if (index < 0) return;
    weight[half] = partials.parts[4 * index + part], highest[half] = partials.scores[index].x;
    const float2* result = (const float2*)(partials.sums + (u64)index * WIDTH + first_panel * PANEL_WIDTH) + part;
#pragma unroll
    for (int n = 0; n < 8 * OWN_PANELS; n++) {
      float2 pair = result[4 * n];
      sums[n / 8][n % 8][2 * half] = pair.x, sums[n / 8][n % 8][2 * half + 1] = pair.y;
    }
  }
};
