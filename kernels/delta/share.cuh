// One thread's share of a head's recurrent state, which a block of 256 threads holds in registers.
//
// A warp has 16 value columns, as the rows of fragments of sums (common/mma.cuh) whose columns are the keys. So the state
// is a left operand as it lies, and one product answers the keys and queries of four nodes that have the same parent.
#include "common/delta.cuh"
#include "common/mma.cuh"

constexpr int HEAD_THREADS = 256, SIBLINGS = 4;

// A node's key and query in f16. The gap between them spreads the rows of a product over the banks.
struct KeyAndQuery {
  uint2 key[32];
  uint4 gap;
  uint2 query[32];
};

// A key in f32, in the order that `Share::advance` reads it.
struct SpreadKey {
  float4 fours[HEAD / 4];

  // By a warp, whose lanes bring four values each.
  INLINE void set(float4 own) {
    int lane = lane_index();
    float2* first = (float2*)&fours[lane / 4 * 4 + lane % 2 * 2] + lane / 2 % 2;
    first[0] = make_float2(own.x, own.y), first[2] = make_float2(own.z, own.w);
  }
};

struct Share {
  float4 cells[HEAD / 8];

  // The first of the thread's two columns. The other is 8 on.
  static INLINE int column() { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4; }

  INLINE void load(const float* head) {
    const float4* own = (const float4*)head + first_fragment(opaque(threadIdx.x));
#pragma unroll
    for (int n = 0; n < HEAD / 8; n++) cells[n] = own[32 * n];
  }
  INLINE void store(float* head) const {
    float4* own = (float4*)head + first_fragment(opaque(threadIdx.x));
#pragma unroll
    for (int n = 0; n < HEAD / 8; n++) own[32 * n] = cells[n];
  }

  // Gives lane 4g + t the products with node t's key (x, z) and query (y, w), for its two columns. A node's result does
  // not depend on the others, nor on its place among them.
  template <class PairOf>
  INLINE float4 answers(PairOf pair_of) const {
    int lane = lane_index();
#if QUADPAIRS
    float4 own;
#pragma unroll 1
    for (int node = 0; node < SIBLINGS; node++) {
      const KeyAndQuery& pair = pair_of(node);
      float4 sums = zero4();
#pragma unroll
      for (int n = 0; n < HEAD / 8; n++) {
        float2 key = unpack_halves(((const u32*)pair.key)[4 * n + lane % 4]), query = unpack_halves(((const u32*)pair.query)[4 * n + lane % 4]);
        float4 cell = cells[n];
        sums = fma4(make_float4(cell.x, cell.x, cell.z, cell.z), make_float4(key.x, query.x, key.x, query.x), sums);
        sums = fma4(make_float4(cell.y, cell.y, cell.w, cell.w), make_float4(key.y, query.y, key.y, query.y), sums);
      }
      sums = sum_across_lanes<1, 4>(sums);
      if (node == lane % 4) own = sums;
    }
    return own;
#else
    const KeyAndQuery& pair = pair_of(lane % 8 / 2);
    const uint4* row = (const uint4*)(lane % 2 ? pair.query : pair.key) + lane / 8;
    float sums[2][4] = {};
#pragma unroll
    for (int n = 0; n < HEAD / 8; n += 4) {
      uint4 b = ldmatrix_x4(row + n);
#pragma unroll
      for (int step = 0; step < 2; step++) {
        float4 first = cells[n + 2 * step], second = cells[n + 2 * step + 1];
        u32 a[4] = {pack_halves(first.x, first.y), pack_halves(first.z, first.w), pack_halves(second.x, second.y), pack_halves(second.z, second.w)};
        mma(sums[step], a, one_of(b, 2 * step), one_of(b, 2 * step + 1));
      }
    }
    return make_float4(sums[0][0] + sums[1][0], sums[0][1] + sums[1][1], sums[0][2] + sums[1][2], sums[0][3] + sums[1][3]);
#endif
  }

  // state = decay × state + k δᵀ, with the δ of the thread's two columns. Verifying and committing both use this, which is
  // why a committed node has the state that it had in the tree.
  INLINE void advance(const SpreadKey& key, float upper, float lower, float decay) {
    float4 deltas = make_float4(upper, upper, lower, lower);
#pragma unroll
    for (int n = 0; n < HEAD / 8; n += 2) {
      float4 four = key.fours[2 * n + lane_index() % 4];
      cells[n] = fma4(cells[n], decay, make_float4(four.x, four.y, four.x, four.y) * deltas);
      cells[n + 1] = fma4(cells[n + 1], decay, make_float4(four.z, four.w, four.z, four.w) * deltas);
    }
  }
};
