// From f16 to rotated int8, in a warp's registers.
//
// A warp holds 16 rows of one chunk, as the left fragments of 8 steps of 16 columns. The tensor cores transform each step by
// multiplying it with a Hadamard matrix of 16, and three butterflies across the steps make that one of 128.
#include "gemm/schedule.cuh"

constexpr int STEPS = CHUNK / 16;

// A lane's share of two groups of rows: the scale of its row in each, and 32 of that row's values.
struct Rounded {
  float scales[2];
  u32 words[2][STEPS];

  // Piece p is the left fragment of step p, or else half p % 2 of group p / 2.
  template <bool AS_FRAGMENTS>
  INLINE uint4 piece(int p) const {
    auto word = [&](int i) { return AS_FRAGMENTS ? words[i % 2][2 * p + i / 2] : words[p / 2][p % 2 * 4 + i]; };
    return make_uint4(word(0), word(1), word(2), word(3));
  }
  template <bool AS_FRAGMENTS>
  INLINE void store(u8* slab, int first_group) const {
#pragma unroll
    for (int p = 0; p < 4; p++) *(uint4*)(slab + int8_values_at(first_group + p / 2, p % 2, lane_index())) = piece<AS_FRAGMENTS>(p);
  }
};

// The higher of this warp's peaks and its neighbour's, where chunks share a scale. Neighbouring warps have neighbouring
// chunks. The whole block calls this, with a `turn` of zero and of one in turn.
INLINE float2 shared_peaks(float2 own, int turn) {
  if constexpr (SCALE_CHUNKS == 1) return own;
  __shared__ float2 peaks[2][8][8];
  int thread = opaque(threadIdx.x);
  if (thread % 4 == 0) peaks[turn][thread / 32][thread % 32 / 4] = own;
  __syncthreads();
  float2 other = peaks[turn][thread / 32 ^ 1][thread % 32 / 4];
  return make_float2(fmaxf(own.x, other.x), fmaxf(own.y, other.y));
}

// The lane's first word of the Hadamard matrix of 16. Entry (k, j) is negative if k & j has an odd number of bits.
INLINE u32 hadamard_signs() {
  int lane = lane_index(), g = lane / 4;
  return half_powers(0) ^ (__popc(lane % 4 * 2 & g) & 1 ? NEGATIVE : 0) ^ (u32)g << 31;
}

// The matmul multiplies a scale with INTEGER_BASE, which is exact once the scale has given up two bits.
INLINE float shortened(float scale) { return __uint_as_float(__float_as_uint(scale) & ~3u); }

// Weights have a known range, so they can stay in f16 throughout, which takes half the instructions and adds a tenth of int8's error.
INLINE Rounded round_weight_rows(u32 (&fragments)[STEPS][4], int turn) {
#pragma unroll
  for (int distance = 1; distance < STEPS; distance *= 2)
#pragma unroll
    for (int i = 0; i < 4 * STEPS; i++) {
      if (i / 4 & distance) continue;
      u32 &low = fragments[i / 4][i % 4], &high = fragments[i / 4 | distance][i % 4], sum = halves_add(low, high);
      high = halves_subtract(low, high), low = sum;
    }
  u32 signs = hadamard_signs(), values[STEPS][2][2] = {}, both_peaks[2] = {};
#pragma unroll
  for (int i = 0; i < 2 * STEPS; i++) mma(values[i / 2][i % 2], fragments[i / 2], signs, i % 2 ? signs ^ NEGATIVE : signs);
#pragma unroll
  for (int i = 0; i < 4 * STEPS; i++) both_peaks[i % 2] = halves_peak(both_peaks[i % 2], values[i / 4][i / 2 % 2][i % 2]);
  u32 peak_pair = halves_peak(__byte_perm(both_peaks[0], both_peaks[1], 0x5410), __byte_perm(both_peaks[0], both_peaks[1], 0x7632));
  float2 peaks = shared_peaks(unpack_halves(across_lanes<1, 4>(peak_pair, [](u32 a, u32 b) { return halves_peak(a, b); })), turn);

  // The floor keeps the inverses within f16, and is far below the peak of a row's larger chunks.
  auto inverse_of = [](float peak) { return __fdividef(127, fmaxf(peak, 0x1p-9f)); };
  u32 inverses = pack_halves(inverse_of(peaks.x), inverse_of(peaks.y));
  float2 exact = unpack_halves(inverses);
  // Neither side's transform is normalised, so together they multiply each dot product by CHUNK. These scales make up for that.
  Rounded result{{shortened(__fdividef(1.0f / CHUNK, exact.x)), shortened(__fdividef(1.0f / CHUNK, exact.y))}};
#pragma unroll
  for (int i = 0; i < 2 * STEPS; i++) {
    // The last place of 1536 is worth one, and its low byte is zero.
    auto rounded = [&](int side) { return halves_fma(values[i / 2][side][i % 2], both_halves(inverses, i % 2), 0x66006600); };
    result.words[i % 2][i / 2] = __byte_perm(rounded(0), rounded(1), 0x6420);
  }
  return result;
}

// An operand's two groups are in `units`, which are powers of two.
INLINE Rounded round_operand_rows(const u32 (&fragments)[STEPS][4], float2 units) {
  u32 signs = hadamard_signs();
  float values[STEPS][2][4] = {};
#pragma unroll
  for (int i = 0; i < 2 * STEPS; i++) mma(values[i / 2][i % 2], fragments[i / 2], signs, i % 2 ? signs ^ NEGATIVE : signs);
#pragma unroll
  for (int distance = 1; distance < STEPS; distance *= 2)
#pragma unroll
    for (int i = 0; i < 8 * STEPS; i++) {
      if (i / 8 & distance) continue;
      float &low = values[i / 8][i / 4 % 2][i % 4], &high = values[i / 8 | distance][i / 4 % 2][i % 4], sum = low + high;
      high = low - high, low = sum;
    }

  auto peak_of = [&](int group) {
    // The floor keeps the inverse of a row of zeros finite. It is below any other row's peak.
    float peak = 0x1p-56f;
#pragma unroll
    for (int i = 0; i < 4 * STEPS; i++) peak = fmaxf(peak, fabsf(values[i / 4][i / 2 % 2][2 * group + i % 2]));
    return across_lanes<1, 4>(peak, Highest());
  };
  float2 peaks = shared_peaks(make_float2(peak_of(0) * units.x, peak_of(1) * units.y), 0);
  Rounded result;
#pragma unroll
  for (int group = 0; group < 2; group++) {
    auto value = [&](int i) { return values[i / 4][i / 2 % 2][2 * group + i % 2]; };
    float peak = group ? peaks.y : peaks.x, inverse = __fdividef(127 * (group ? units.y : units.x), peak);
    result.scales[group] = peak * (1.0f / 127);
    auto rounded = [&](int i) { return __float_as_uint(fmaf(value(i), inverse, INTEGER_BASE)); };
#pragma unroll
    for (int i = 0; i < 4 * STEPS; i += 4)
      result.words[group][i / 4] = __byte_perm(__byte_perm(rounded(i), rounded(i + 1), 0x40), __byte_perm(rounded(i + 2), rounded(i + 3), 0x40), 0x5410);
  }
  return result;
}

// One strip's records, as a warp goes through its chunks. A chunk beyond the last repeats that one.
struct Records {
  const Gemm& gemm;
  const Strip& strip;
  int chunks;

  INLINE const u8* at(int chunk) const { return gemm.records + strip.offset + (u64)min(chunk, chunks - 1) * strip.stride; }
  INLINE void prefetch(int chunk, int end) const {
    if (chunk < end && lane_index() * 128 < strip.record_bytes) prefetch_line(at(chunk) + lane_index() * 128);
  }
};

// Both halves of a record of any narrow type. The whole warp must bring one `kind`.
INLINE void expand_fragments(u32 (&fragments)[2][STEPS][4], int kind, const u8* record, const u32* codebook) {
  auto hold = [&](int quarter, const Quarter& weights) {
#pragma unroll
    for (int i = 0; i < 16; i++) fragments[i / 4 % 2][2 * quarter + i / 8][i % 4] = weights.pairs[i / 8][i / 4 % 2][i % 4];
  };
  switch (__shfl_sync(ALL_LANES, kind, 0)) {
#define EXPAND_RECORD(code, Type, first, end) case code: expand<Type>(record, codebook, hold); break;
    EACH_TYPE(EXPAND_RECORD)
    default: __builtin_unreachable();
  }
}
