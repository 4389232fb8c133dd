// Plain floats, and blocks of 32 weights with one scale.
#include "weights/record.cuh"

// F32, F16 and BF16 all become f16, and need no scales.
template <int BYTES, bool BRAIN>
struct Dense : Fields<Dense<BYTES, BRAIN>, 16> {
  static constexpr int SCALE_BYTES = 0, BLOCK_VALUES = 1, BLOCK_BYTES = BYTES;

  static INLINE float value(const u8* at) {
    return BYTES == 4 ? *(const float*)at : BRAIN ? __uint_as_float(*(const u16*)at << 16) : half_at(at);
  }
  static INLINE float peak(const u8* block) { return fabsf(value(block)) * VALUE_UNIT; }
  static INLINE u32 field(const u8* first, int index, float factor) { return pack_halves(value(first + index * BYTES) * factor, 0); }
  static INLINE void pack_scales(u8*, const SourceRows&) {}
  static INLINE Affine scales(const u8*, u32) { return {}; }
};
typedef Dense<4, false> F32;
typedef Dense<2, false> F16;
typedef Dense<2, true> BF16;

// Scales: a half for each of the lane's rows, for fields whose zero is at 2^ZERO_BIT.
template <int BYTES, int ZERO_BIT>
struct OneScale {
  static constexpr int SCALE_BYTES = 256, BLOCK_VALUES = 32, BLOCK_BYTES = BYTES;

  static INLINE float peak(const u8* block) { return fabsf(half_at(block)) * FIELD_UNIT; }
  static INLINE void pack_scales(u8* scales, const SourceRows& rows) {
    ((uint2*)scales)[lane_index()] = scaled_halves(rows, 0, FIELD_UNIT);
  }
  static INLINE Affine scales(const u8* scales, u32 lane) {
    uint2 step = ((const uint2*)scales)[lane];
    return uniform_affine(step, make_uint2(centring(step.x, ZERO_BIT), centring(step.y, ZERO_BIT)));
  }
};

// Scales: the same, and then a minimum for each.
template <int BYTES>
struct OneScaleAndMinimum {
  static constexpr int SCALE_BYTES = 512, BLOCK_VALUES = 32, BLOCK_BYTES = BYTES;

  static INLINE float peak(const u8* block) { return fmaxf(fabsf(half_at(block)) * FIELD_UNIT, fabsf(half_at(block + 2)) * MINIMUM_UNIT); }
  static INLINE void pack_scales(u8* scales, const SourceRows& rows) {
    uint2 step = scaled_halves(rows, 0, FIELD_UNIT), base = scaled_halves(rows, 2, 1);
    ((uint4*)scales)[lane_index()] = make_uint4(step.x, step.y, base.x, base.y);
  }
  static INLINE Affine scales(const u8* scales, u32 lane) {
    uint4 both = ((const uint4*)scales)[lane];
    return uniform_affine(make_uint2(both.x, both.y), make_uint2(both.z, both.w));
  }
};

struct Q8_0 : Fields<Q8_0, 8>, OneScale<34, 7> {
  static INLINE u32 field(const u8* block, int index, float) { return block[2 + index] ^ 128; }
  static INLINE float value(const u8* block, int index) { return half_at(block) * (signed char)block[2 + index]; }
};

// The block ends in 16 bytes of nibbles, after 4 of fifth bits if it has any.
template <int FIELD_BITS, class Scales>
struct Legacy : Fields<Legacy<FIELD_BITS, Scales>, FIELD_BITS>, Scales {
  static INLINE u32 field(const u8* block, int index, float) {
    const u8* nibbles = block + Scales::BLOCK_BYTES - 16;
    return nibble_at(nibbles, index) | (FIELD_BITS == 5 ? (nibbles[index / 8 - 4] >> index % 8 & 1) << 4 : 0);
  }
};
struct Q4_0 : Legacy<4, OneScale<18, 3>> {
  static INLINE float value(const u8* block, int index) { return half_at(block) * ((int)field(block, index, 1) - 8); }
};
typedef Legacy<4, OneScaleAndMinimum<20>> Q4_1;
typedef Legacy<5, OneScale<22, 4>> Q5_0;
typedef Legacy<5, OneScaleAndMinimum<24>> Q5_1;

struct IQ4_NL : Levels<IQ4_NL, true>, OneScale<18, 7> {
  static INLINE uint4 sizes() { return iq4_sizes(); }
  static INLINE u32 field(const u8* block, int index, float) { return nibble_at(block + 2, index); }
};

// The scale is 2^(byte - 128), and the levels are twice the 4-bit floats.
struct MXFP4 : Levels<MXFP4, false>, OneScale<17, 7> {
  static INLINE uint4 sizes() { return make_uint4(0x03020100, 0x0c080604, 0x03020100, 0x0c080604); }
  static INLINE u32 field(const u8* block, int index, float) { return nibble_at(block + 1, index); }
  static INLINE float peak(const u8* block) { return __int_as_float(block[0] << 23) * (FIELD_UNIT / 2); }
  static INLINE void pack_scales(u8* scales, const SourceRows& rows) {
    for (int r = 0; r < 4; r++) ((u16*)scales)[lane_index() * 4 + r] = pack_halves(peak(rows.blocks[r]) * rows.factors[r], 0);
  }
};
