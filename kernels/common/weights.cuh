// How weights are stored on the card: for each GGUF type, how to repack it and how to expand it again.
//
// A *record* holds a strip of 32 weight rows × one chunk of 128 columns, for one warp. Lane 4g + t owns rows 4g to
// 4g + 3 and columns 32t to 32t + 31. The record is BITS planes of one uint4 per lane (a word for each of its rows),
// and then the scales. The low halves of a row's words form a stream of BITS-bit fields for its even columns, and the
// high halves for its odd ones.
//
// A field masked out of its word is already a (subnormal) half, worth field × 2^-24. So one AND and one FMA give two
// weights, if the scale carries the 2^24. To keep that within f16, each row is first multiplied by a power of two that
// puts its largest scale just under 2^15; the matmul takes it out again.
#include "common/base.cuh"

constexpr int STRIP_ROWS = 32;
constexpr float FIELD_UNIT = 0x1p24f;

// weight = field × step + base. Indexed by the half of the lane's columns, then by the pair of its rows.
struct Affine {
  u32 step[2][2], base[2][2];
};

// A lane's four rows in the file's format, from the block that holds the lane's columns.
struct SourceRows {
  const u8* blocks[4];
  float factors[4];
  int group;  // which 32 columns of the block
};

INLINE float half_at(const u8* at) { return unpack_halves(*(const u16*)at).x; }

// The half at `offset` of each row's block, times the row's factor and `unit`.
INLINE uint2 scaled_halves(const SourceRows& rows, int offset, float unit) {
  float scaled[4];
  for (int r = 0; r < 4; r++) scaled[r] = half_at(rows.blocks[r] + offset) * rows.factors[r] * unit;
  return make_uint2(pack_halves(scaled[0], scaled[1]), pack_halves(scaled[2], scaled[3]));
}

// 2^exponent in both halves, for exponents from -24 to 15.
INLINE constexpr u32 half_powers(int exponent) {
  return (exponent >= -14 ? (exponent + 15) << 10 : 1 << (exponent + 24)) * 0x10001u;
}
constexpr u32 NEGATIVE = 0x80008000;

// Bytes 2 × pair and 2 × pair + 1, as the halves 1024 + byte.
INLINE u32 bytes_above_1024(u32 bytes, int pair) { return __byte_perm(bytes, 0x64646464, pair ? 0x4342 : 0x4140); }

// F32, F16 and BF16 all become f16, and need no scales.
template <int BYTES, bool BRAIN>
struct Dense {
  static constexpr int BITS = 16, SCALE_BYTES = 0, BLOCK_VALUES = 1, BLOCK_BYTES = BYTES;

  static INLINE float value(const u8* at) {
    return BYTES == 4 ? *(const float*)at : BRAIN ? __uint_as_float(*(const u16*)at << 16) : half_at(at);
  }
  static INLINE float peak(const u8* block) { return fabsf(value(block)); }
  static INLINE u32 field(const u8* block, int, float factor) { return pack_halves(value(block) * factor, 0); }
  static INLINE void pack_scales(u8*, const SourceRows&) {}
  static INLINE Affine scales(const u8*) { return {}; }
};
typedef Dense<4, false> F32;
typedef Dense<2, false> F16;
typedef Dense<2, true> BF16;

// Scales: a half for each of the lane's rows.
struct Q8_0 {
  static constexpr int BITS = 8, SCALE_BYTES = 256, BLOCK_VALUES = 32, BLOCK_BYTES = 34;

  static INLINE float peak(const u8* block) { return fabsf(half_at(block)) * FIELD_UNIT; }
  static INLINE u32 field(const u8* block, int index, float) { return block[2 + index] ^ 128; }
  static INLINE void pack_scales(u8* scales, const SourceRows& rows) {
    ((uint2*)scales)[lane_index()] = scaled_halves(rows, 0, FIELD_UNIT);
  }
  static INLINE Affine scales(const u8* scales) {
    uint2 step = ((const uint2*)scales)[lane_index()];
    u32 zero_point = half_powers(7 - 24) | NEGATIVE;
    u32 low = halves_mul(step.x, zero_point), high = halves_mul(step.y, zero_point);
    return {{{step.x, step.y}, {step.x, step.y}}, {{low, high}, {low, high}}};
  }
};

// Q4_K and Q5_K. Scales: for each g, the block scales and minimums of its rows (16 bytes); for each lane, a byte per row
// with the 6-bit scale under the top two bits of the minimum (4 bytes); and the minimums' low nibbles (2 bytes).
template <int FIELD_BITS>
struct ScaleAndMinimum {
  static constexpr int BITS = FIELD_BITS, SCALE_BYTES = 320, BLOCK_VALUES = 256, BLOCK_BYTES = 16 + 32 * BITS;
  // Lifts the block minimum clear of the subnormals.
  static constexpr int MINIMUM_SHIFT = 12;

  static INLINE float peak(const u8* block) {
    return fmaxf(fabsf(half_at(block)) * 63 * FIELD_UNIT, fabsf(half_at(block + 2)) * power_of_two(MINIMUM_SHIFT));
  }
  static INLINE u32 field(const u8* block, int index, float) {
    int group = index / 32, at = index % 32;
    u32 low = block[BLOCK_BYTES - 128 + group / 2 * 32 + at] >> group % 2 * 4 & 15;
    return BITS == 4 ? low : low | (block[16 + at] >> group & 1) << 4;
  }
  static INLINE void pack_scales(u8* scales, const SourceRows& rows) {
    int lane = lane_index(), group = rows.group;
    u32 bytes = 0, nibbles = 0;
    for (int r = 0; r < 4; r++) {
      const u8* packed = rows.blocks[r] + 4;
      u32 scale = group < 4 ? packed[group] & 63 : (packed[group + 4] & 15) | packed[group - 4] >> 6 << 4;
      u32 minimum = group < 4 ? packed[group + 4] & 63 : packed[group + 4] >> 4 | packed[group] >> 6 << 4;
      bytes |= (scale | minimum >> 4 << 6) << 8 * r;
      nibbles |= (minimum & 15) << (r % 2 * 8 + r / 2 * 4);
    }
    uint2 scale = scaled_halves(rows, 0, FIELD_UNIT), minimum = scaled_halves(rows, 2, -power_of_two(MINIMUM_SHIFT));
    if (lane % 4 == 0) ((uint4*)scales)[lane / 4] = make_uint4(scale.x, scale.y, minimum.x, minimum.y);
    ((u32*)(scales + 128))[lane] = bytes;
    ((u16*)(scales + 256))[lane] = nibbles;
  }
  static INLINE Affine scales(const u8* scales) {
    int lane = lane_index();
    uint4 block = ((const uint4*)scales)[lane / 4];
    u32 bytes = ((const u32*)(scales + 128))[lane], nibbles = ((const u16*)(scales + 256))[lane];
    u32 minimums = (bytes >> 2 & 0x30303030) | ((nibbles | nibbles << 12) & 0x0f0f0f0f);
    Affine affine;
#pragma unroll
    for (int pair = 0; pair < 2; pair++) {
      u32 scale = halves_fma(bytes_above_1024(bytes & 0x3f3f3f3f, pair), half_powers(0), half_powers(10) | NEGATIVE);
      u32 minimum = halves_fma(bytes_above_1024(minimums, pair), half_powers(-MINIMUM_SHIFT),
                               half_powers(10 - MINIMUM_SHIFT) | NEGATIVE);
      affine.step[0][pair] = affine.step[1][pair] = halves_mul(scale, one_of(block, pair));
      affine.base[0][pair] = affine.base[1][pair] = halves_mul(minimum, one_of(block, 2 + pair));
    }
    return affine;
  }
};
typedef ScaleAndMinimum<4> Q4_K;
typedef ScaleAndMinimum<5> Q5_K;

// Scales: for each lane and each 16 of its columns, a byte per row, offset by 128 (8 bytes); for each g, the block
// scales of its rows (8 bytes).
struct Q6_K {
  static constexpr int BITS = 6, SCALE_BYTES = 320, BLOCK_VALUES = 256, BLOCK_BYTES = 210;

  static INLINE float peak(const u8* block) { return fabsf(half_at(block + 208)) * 128 * FIELD_UNIT; }
  static INLINE u32 field(const u8* block, int index, float) {
    int half = index / 128, quarter = index % 128 / 32, at = index % 32;
    u32 low = block[half * 64 + quarter % 2 * 32 + at] >> quarter / 2 * 4 & 15;
    return low | (block[128 + half * 32 + at] >> quarter * 2 & 3) << 4;
  }
  static INLINE void pack_scales(u8* scales, const SourceRows& rows) {
    int lane = lane_index();
    for (int half = 0; half < 2; half++)
      for (int r = 0; r < 4; r++) scales[lane * 8 + half * 4 + r] = rows.blocks[r][192 + 2 * rows.group + half] ^ 128;
    if (lane % 4 == 0) ((uint2*)(scales + 256))[lane / 4] = scaled_halves(rows, 208, FIELD_UNIT);
  }
  static INLINE Affine scales(const u8* scales) {
    constexpr u32 MINUS_1152 = 0xe480e480;
    uint2 bytes = ((const uint2*)scales)[lane_index()], block = ((const uint2*)(scales + 256))[lane_index() / 4];
    Affine affine;
#pragma unroll
    for (int half = 0; half < 2; half++)
#pragma unroll
      for (int pair = 0; pair < 2; pair++) {
        u32 scale = halves_fma(bytes_above_1024(half ? bytes.y : bytes.x, pair), half_powers(0), MINUS_1152);
        affine.step[half][pair] = halves_mul(scale, pair ? block.y : block.x);
        affine.base[half][pair] = halves_mul(affine.step[half][pair], half_powers(5 - 24) | NEGATIVE);
      }
    return affine;
  }
};

template <class Type>
constexpr int RECORD_BYTES = Type::BITS * 512 + Type::SCALE_BYTES;

// Columns 2 × pair and 2 × pair + 1 of one of the lane's rows, as halves. All indices are constants once unrolled.
template <class Type>
INLINE u32 weight_pair(const uint4 (&planes)[Type::BITS], const Affine& affine, int row, int pair) {
  constexpr int BITS = Type::BITS;
  constexpr u32 FIELD = ((1u << BITS) - 1) * 0x10001u;
  int plane = pair * BITS / 16, offset = pair * BITS % 16;
  u32 word = one_of(planes[plane], row);
  if (BITS == 16) return word;

  // Halves are linear in their low 11 bits, so a field may stay as far up as that, if the step makes up for it.
  u32 fields;
  int shift = 0;
  if (offset + BITS <= 11) {
    shift = offset;
    fields = word & FIELD << shift;
  } else if (offset + BITS <= 16) {
    shift = max(offset - 8, 0);
    fields = BITS == 8 ? __byte_perm(word, 0, 0x4341) : word >> (offset - shift) & FIELD << shift;
  } else {
    u32 low_part = ((1u << (16 - offset)) - 1) * 0x10001u;
    u32 next = one_of(planes[min(plane + 1, BITS - 1)], row);
    fields = (word >> offset & low_part) | (next << (16 - offset) & (FIELD & ~low_part));
  }
  u32 step = affine.step[pair / 8][row / 2];
  if (shift) step = halves_mul(step, half_powers(-shift));
  return halves_fma(fields, both_halves(step, row % 2), both_halves(affine.base[pair / 8][row / 2], row % 2));
}
