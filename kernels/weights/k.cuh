// Blocks of 256 weights, whose groups have small scales of their own under the block's.
#include "weights/record.cuh"

// Lifts a block's minimum clear of the subnormals.
constexpr int MINIMUM_SHIFT = 12;

// `block` starts with a scale and a minimum, for small scales of up to `most`.
INLINE float peak_with_minimum(const u8* block, int most) {
  return fmaxf(fabsf(half_at(block)) * most * FIELD_UNIT, fabsf(half_at(block + 2)) * most * MINIMUM_UNIT);
}

// Stores the scales and minimums at `offset` of the rows' blocks: 16 bytes for each g.
INLINE void pack_with_minimums(u8* to, const SourceRows& rows, int offset) {
  store_block_scales(to, 16, scaled_halves(rows, offset, FIELD_UNIT));
  store_block_scales(to + 8, 16, scaled_halves(rows, offset + 2, -power_of_two(MINIMUM_SHIFT)));
}

INLINE uint4 load_with_minimums(const u8* from, u32 lane) {
  uint4 both = ((const uint4*)from)[lane / 4];
  uint2 scale = own_block_scales(make_uint2(both.x, both.y), lane), minimum = own_block_scales(make_uint2(both.z, both.w), lane);
  return make_uint4(scale.x, scale.y, minimum.x, minimum.y);
}

// Fills one half of `affine` from those, and a byte of small scale and of small minimum for each row.
INLINE void set_with_minimums(Affine& affine, int half, uint4 block, u32 scales, u32 minimums) {
#pragma unroll
  for (int pair = 0; pair < 2; pair++) {
    u32 minimum = halves_fma(bytes_above_1024(minimums, pair), half_powers(-MINIMUM_SHIFT), half_powers(10 - MINIMUM_SHIFT) | NEGATIVE);
    affine.step[half][pair] = halves_mul(centred_bytes(scales, pair, 0), one_of(block, pair));
    affine.base[half][pair] = halves_mul(minimum, one_of(block, 2 + pair));
  }
}

// The low two bits of a weight of Q2_K or Q3_K.
INLINE u32 crumb_at(const u8* bytes, int index) { return bytes[index / 128 * 32 + index % 32] >> index % 128 / 32 * 2 & 3; }

// Scales: the blocks' (128 bytes); for each lane and each 16 of its columns, a byte per row with both small ones.
struct Q2_K : Fields<Q2_K, 2> {
  static constexpr int SCALE_BYTES = 384, BLOCK_VALUES = 256, BLOCK_BYTES = 84;

  static INLINE float peak(const u8* block) { return peak_with_minimum(block + 80, 15); }
  static INLINE u32 field(const u8* block, int index, float) { return crumb_at(block + 16, index); }
  static INLINE float value(const u8* block, int index) {
    u32 both = block[index / 16];
    return half_at(block + 80) * (both & 15) * field(block, index, 1) - half_at(block + 82) * (both >> 4);
  }
  static INLINE void pack_scales(u8* scales, const SourceRows& rows) {
    pack_with_minimums(scales, rows, 80);
    for (int i = 0; i < 8; i++) scales[128 + lane_index() * 8 + i] = rows.blocks[i % 4][2 * rows.groups[i % 4] + i / 4];
  }
  static INLINE Affine scales(const u8* scales, u32 lane) {
    uint4 block = load_with_minimums(scales, lane);
    uint2 bytes = ((const uint2*)(scales + 128))[lane];
    Affine affine;
    set_with_minimums(affine, 0, block, bytes.x & 0x0f0f0f0f, bytes.x >> 4 & 0x0f0f0f0f);
    set_with_minimums(affine, 1, block, bytes.y & 0x0f0f0f0f, bytes.y >> 4 & 0x0f0f0f0f);
    return affine;
  }
};

// Q4_K and Q5_K. Scales: for each g, the block scales and minimums of its rows (16 bytes); for each lane, a byte per row
// with the 6-bit scale under the top two bits of the minimum (4 bytes); and the minimums' low nibbles (2 bytes).
template <int FIELD_BITS>
struct ScaleAndMinimum : Fields<ScaleAndMinimum<FIELD_BITS>, FIELD_BITS> {
  static constexpr int BITS = FIELD_BITS, SCALE_BYTES = 320, BLOCK_VALUES = 256, BLOCK_BYTES = 16 + 32 * BITS;

  static INLINE float peak(const u8* block) { return peak_with_minimum(block, 63); }
  static INLINE u32 field(const u8* block, int index, float) {
    int group = index / 32, at = index % 32;
    u32 low = block[BLOCK_BYTES - 128 + group / 2 * 32 + at] >> group % 2 * 4 & 15;
    return BITS == 4 ? low : low | (block[16 + at] >> group & 1) << 4;
  }
  static INLINE uint2 scale_and_minimum(const u8* block, int group) {
    const u8* packed = block + 4;
    if (group < 4) return make_uint2(packed[group] & 63, packed[group + 4] & 63);
    return make_uint2((packed[group + 4] & 15) | packed[group - 4] >> 6 << 4, packed[group + 4] >> 4 | packed[group] >> 6 << 4);
  }
  static INLINE float value(const u8* block, int index) {
    uint2 small = scale_and_minimum(block, index / 32);
    return half_at(block) * small.x * field(block, index, 1) - half_at(block + 2) * small.y;
  }
  static INLINE void pack_scales(u8* scales, const SourceRows& rows) {
    int lane = lane_index();
    u32 bytes = 0, nibbles = 0;
    for (int r = 0; r < 4; r++) {
      auto [scale, minimum] = scale_and_minimum(rows.blocks[r], rows.groups[r]);
      bytes |= (scale | minimum >> 4 << 6) << 8 * r;
      nibbles |= (minimum & 15) << (r % 2 * 8 + r / 2 * 4);
    }
    pack_with_minimums(scales, rows, 0);
    ((u32*)(scales + 128))[lane] = bytes;
    ((u16*)(scales + 256))[lane] = nibbles;
  }
  static INLINE Affine scales(const u8* scales, u32 lane) {
    uint4 block = load_with_minimums(scales, lane);
    u32 bytes = ((const u32*)(scales + 128))[lane], nibbles = ((const u16*)(scales + 256))[lane];
    u32 minimums = (bytes >> 2 & 0x30303030) | ((nibbles | nibbles << 12) & 0x0f0f0f0f);
    Affine affine;
#pragma unroll
    for (int half = 0; half < 2; half++) set_with_minimums(affine, half, block, bytes & 0x3f3f3f3f, minimums);
    return affine;
  }
};
typedef ScaleAndMinimum<4> Q4_K;
typedef ScaleAndMinimum<5> Q5_K;

// Scales: for each g, the block scales of its rows (8 bytes); for each lane and each of its PARTS, a byte per row, offset
// by 128. Type::small_scale(block, index) gives those, of at most MOST in size. A field's zero is at 2^ZERO_BIT.
template <class Type, int BYTES, int SCALE_AT, int PARTS, int MOST, int ZERO_BIT>
struct SignedScales {
  static constexpr int SCALE_BYTES = 64 + 128 * PARTS, BLOCK_VALUES = 256, BLOCK_BYTES = BYTES;

  static INLINE float peak(const u8* block) { return fabsf(half_at(block + SCALE_AT)) * MOST * FIELD_UNIT; }
  static INLINE float value(const u8* block, int index) {
    return half_at(block + SCALE_AT) * Type::small_scale(block, index * PARTS / 32) * ((int)Type::field(block, index, 1) - (1 << ZERO_BIT));
  }
  static INLINE void pack_scales(u8* scales, const SourceRows& rows) {
    int lane = lane_index();
    store_block_scales(scales, 8, scaled_halves(rows, SCALE_AT, FIELD_UNIT));
    for (int i = 0; i < 4 * PARTS; i++)
      scales[64 + i / 4 * 128 + lane * 4 + i % 4] = 128 + Type::small_scale(rows.blocks[i % 4], PARTS * rows.groups[i % 4] + i / 4);
  }
  static INLINE Affine scales(const u8* scales, u32 lane) {
    uint2 block = own_block_scales(((const uint2*)scales)[lane / 4], lane);
    Affine affine;
#pragma unroll
    for (int i = 0; i < 4; i++) {
      int half = i / 2, pair = i % 2;
      u32 bytes = ((const u32*)(scales + 64))[half % PARTS * 32 + lane];
      affine.step[half][pair] = halves_mul(centred_bytes(bytes, pair, 128), pair ? block.y : block.x);
      affine.base[half][pair] = centring(affine.step[half][pair], ZERO_BIT);
    }
    return affine;
  }
};

struct Q3_K : Fields<Q3_K, 3>, SignedScales<Q3_K, 110, 108, 2, 32, 2> {
  static INLINE u32 field(const u8* block, int index, float) {
    return crumb_at(block + 32, index) | (block[index % 32] >> index / 32 & 1) << 2;
  }
  static INLINE int small_scale(const u8* block, int index) {
    return ((block[96 + index % 8] >> index / 8 * 4 & 15) | (block[104 + index % 4] >> index / 4 * 2 & 3) << 4) - 32;
  }
};

struct Q6_K : Fields<Q6_K, 6>, SignedScales<Q6_K, 210, 208, 2, 128, 5> {
  static INLINE u32 field(const u8* block, int index, float) {
    int half = index / 128, quarter = index % 128 / 32, at = index % 32;
    u32 low = block[half * 64 + quarter % 2 * 32 + at] >> quarter / 2 * 4 & 15;
    return low | (block[128 + half * 32 + at] >> quarter * 2 & 3) << 4;
  }
  static INLINE int small_scale(const u8* block, int index) { return (signed char)block[192 + index]; }
};

struct IQ4_XS : Levels<IQ4_XS, true>, SignedScales<IQ4_XS, 136, 0, 1, 32, 7> {
  static INLINE uint4 sizes() { return iq4_sizes(); }
  static INLINE u32 field(const u8* block, int index, float) { return nibble_at(block + 8 + index / 32 * 16, index % 32); }
  static INLINE int small_scale(const u8* block, int index) {
    return ((block[4 + index / 2] >> index % 2 * 4 & 15) | (*(const u16*)(block + 2) >> 2 * index & 3) << 4) - 32;
  }
};
