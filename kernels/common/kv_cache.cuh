// The cache of one attention layer: [kv head][keys, values][cell], in pages of 64 cells. The host defines KEY_BITS and VALUE_BITS (16, 8 or 4),
// IS_ROTATED, and WIDTH, which is the head size rounded up to 64 and padded with zeros.
#include "common/pass.cuh"
#include "common/rotation.cuh"

// A vector is f16, or unsigned quants followed by one f16 scale for each 32 of them. Eight q4_0 quants share a word, with
// the even ones in its low half, so that one mask brings out a pair.
template <int BITS> constexpr int QUANT_BYTES = WIDTH * BITS / 8;
template <int BITS> constexpr int VECTOR_BYTES = QUANT_BYTES<BITS> + (BITS < 16 ? 16 : 0);
constexpr int KEY_BYTES = VECTOR_BYTES<KEY_BITS>, VALUE_BYTES = VECTOR_BYTES<VALUE_BITS>;

// A head's two *sides*, for code that is written once for both.
constexpr int KEYS = 0, VALUES = 1;
template <int SIDE> constexpr int BITS_OF = SIDE == KEYS ? KEY_BITS : VALUE_BITS;

// A tile never crosses a page. Mirrors `PAGE_TOKENS` in src/backend/place.rs.
constexpr int PAGE = 64;

// One head, as one text sees it.
struct CachedHead {
  u8* keys;
  const u32* pages;
  int cells;

  // A cache that keeps only a window is a ring of whole pages, which positions wrap around.
  INLINE u32 cell_of(u32 position) const { return pages ? pages[position / PAGE] * PAGE + position % PAGE : position % cells; }
  INLINE u8* vector_at(int side, u32 cell) const {
    return side == KEYS ? keys + (u64)cell * KEY_BYTES : keys + (u64)cells * KEY_BYTES + (u64)cell * VALUE_BYTES;
  }
};

struct Cache {
  u8* data;
  u64 slot_stride;  // in bytes, between the rings of two slots; zero for a cache of pages
  int kv_heads, cells;

  INLINE CachedHead head(const Member* member, int kv_head) const {
    u8* own = data + member->slot * slot_stride + (u64)kv_head * cells * (KEY_BYTES + VALUE_BYTES);
    return {own, slot_stride ? nullptr : member->pages(), cells};
  }
};
MIRRORED(Cache);

INLINE uint4 pack_eight(const float (&v)[8]) {
  return make_uint4(pack_halves(v[0], v[1]), pack_halves(v[2], v[3]), pack_halves(v[4], v[5]), pack_halves(v[6], v[7]));
}

INLINE int nibble_of(float value, float inverse) { return max(-8, min(__float2int_rn(value * inverse), 7)); }

// Four lanes fit sixteen levels to their block. They try its `extreme` value at -7 to -9, which leaves no level unused, and
// keep the `inverse` that rounds best, with the least-squares `scale` of its quants. `quantize_to_nibbles` does the same on a CPU.
INLINE void fit_nibbles(const float (&values)[8], float extreme, float& scale, float& inverse) {
  float best = scale = inverse = 0;
#pragma unroll 1
  for (int halves = 14; halves <= 18; halves++) {
    float tried = fabsf(extreme) > 1e-18f ? -0.5f * halves / extreme : 0, products = 0, squares = 0;
#pragma unroll
    for (int i = 0; i < 8; i++) {
      float quant = nibble_of(values[i], tried);
      products = fmaf(values[i], quant, products), squares = fmaf(quant, quant, squares);
    }
    products = across_lanes<1, 4>(products, Sum());
    float fitted = products / fmaxf(across_lanes<1, 4>(squares, Sum()), 1);
    if (fitted * products > best) best = fitted * products, scale = fitted, inverse = tried;
  }
}

// A whole warp stores one vector, eight values a lane.
template <int BITS>
INLINE void store_vector(u8* vector, const float (&values)[8]) {
  int lane = lane_index();
  if constexpr (BITS == 16) {
    if (lane * 8 < WIDTH) ((uint4*)vector)[lane] = pack_eight(values);
    return;
  }
  float above = 0, below = 0, unless_finite = 0;
#pragma unroll
  for (int i = 0; i < 8; i++) above = fmaxf(above, values[i]), below = fmaxf(below, -values[i]), unless_finite += values[i] * 0;
  above = across_lanes<1, 4>(above, Highest()), below = across_lanes<1, 4>(below, Highest());
  float scale = fmaxf(above, below) / 127, inverse = scale > 0 ? 1 / scale : 0;
  if constexpr (BITS == 4) fit_nibbles(values, above > below ? above : -below, scale, inverse);
  // Rounding to quants would hide a NaN, so the scale carries it.
  scale += across_lanes<1, 4>(unless_finite, Sum());
  u32 words[2] = {};
#pragma unroll
  for (int i = 0; i < 8; i++) {
    if (BITS == 8) words[i / 4] |= (u32)(u8)(__float2int_rn(values[i] * inverse) + 128) << i % 4 * 8;
    else words[0] |= (nibble_of(values[i], inverse) + 8u) << (i / 2 * 4 + i % 2 * 16);
  }
  if (lane * 8 < WIDTH && BITS == 8) ((uint2*)vector)[lane] = make_uint2(words[0], words[1]);
  if (lane * 8 < WIDTH && BITS == 4) ((u32*)vector)[lane] = words[0];
  if (lane % 4 == 0) ((u16*)(vector + QUANT_BYTES<BITS>))[lane / 4] = pack_halves(scale, 0);
}

// Eight quants as halves. Setting the exponent of 1024 above a quant makes it a half, from which the rest is subtracted
// exactly. `scale` is in both halves of its word, and q4_0 has no `second` word.
template <int BITS>
INLINE uint4 expand_eight(u32 first, u32 second, u32 scale) {
  constexpr u32 ONE = 0x3c003c00, SIXTEENTH = 0x2c002c00, MINUS_1152 = 0xe480e480, MINUS_1032 = 0xe408e408, MINUS_72 = 0xd480d480;
  auto scaled = [&](u32 pair, u32 factor, u32 offset) { return halves_mul(halves_fma(pair, factor, offset), scale); };
  if constexpr (BITS == 8) {
    auto pair = [&](u32 word, u32 selector) { return scaled(__byte_perm(word, 0x64646464, selector), ONE, MINUS_1152); };
    return make_uint4(pair(first, 0x4140), pair(first, 0x4342), pair(second, 0x4140), pair(second, 0x4342));
  } else {
    auto low = [&](u32 word) { return scaled(or_masked(in_register(0x64006400), word, 0x000f000f), ONE, MINUS_1032); };
    auto high = [&](u32 word) { return scaled(or_masked(in_register(0x64006400), word, 0x00f000f0), SIXTEENTH, MINUS_72); };
    return make_uint4(low(first), high(first), low(first >> 8), high(first >> 8));
  }
}

// Eight values, as halves.
template <int BITS>
INLINE uint4 load_eight(const u8* vector, int first) {
  if constexpr (BITS == 16) return *(const uint4*)(vector + 2 * first);
  uint2 quants = BITS == 8 ? *(const uint2*)(vector + first) : make_uint2(*(const u32*)(vector + first / 2), 0);
  return expand_eight<BITS>(quants.x, quants.y, both_halves(((const u16*)(vector + QUANT_BYTES<BITS>))[first / 32], 0));
}
