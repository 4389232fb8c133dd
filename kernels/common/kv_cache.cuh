// The cache of one attention layer: [kv head][slot][key, value]. The host defines KV_Q8, and WIDTH, which is the head
// size rounded up to 64 and padded with zeros.
#include "common/base.cuh"

// f16, or bytes followed by one half for each 32 of them.
constexpr int VECTOR_BYTES = KV_Q8 ? WIDTH + 16 : WIDTH * 2;

struct Cache {
  u8* data;
  int kv_heads, slots;

  // A cache that keeps only a window is a ring of whole tiles.
  INLINE u8* key_at(int kv_head, u32 slot) const { return data + ((u64)kv_head * slots + slot % slots) * 2 * VECTOR_BYTES; }
};
MIRRORED(Cache);

INLINE uint4 pack_eight(const float (&v)[8]) {
  return make_uint4(pack_halves(v[0], v[1]), pack_halves(v[2], v[3]), pack_halves(v[4], v[5]), pack_halves(v[6], v[7]));
}

// By a whole warp, eight values a lane.
INLINE void store_vector(u8* vector, const float (&values)[8]) {
  int lane = lane_index();
#if KV_Q8
  float peak = 0, unless_finite = 0;
#pragma unroll
  for (int i = 0; i < 8; i++) peak = fmaxf(peak, fabsf(values[i])), unless_finite += values[i] * 0;
  // Rounding to bytes would hide a NaN, so the scale carries it.
  float scale = across_lanes<1, 4>(peak, Highest()) / 127 + across_lanes<1, 4>(unless_finite, Sum());
  float inverse = scale > 0 ? 1 / scale : 0;
  u32 words[2] = {};
#pragma unroll
  for (int i = 0; i < 8; i++) words[i / 4] |= (u32)(u8)(__float2int_rn(values[i] * inverse) + 128) << i % 4 * 8;
  if (lane * 8 < WIDTH) ((uint2*)vector)[lane] = make_uint2(words[0], words[1]);
  if (lane % 4 == 0) ((u16*)(vector + WIDTH))[lane / 4] = pack_halves(scale, 0);
#else
  if (lane * 8 < WIDTH) ((uint4*)vector)[lane] = pack_eight(values);
#endif
}

// Eight values, as halves.
INLINE uint4 load_eight(const u8* vector, int first) {
#if KV_Q8
  constexpr u32 ONE = 0x3c003c00, MINUS_1152 = 0xe480e480;
  uint2 bytes = *(const uint2*)(vector + first);
  u32 scale = both_halves(((const u16*)(vector + WIDTH))[first / 32], 0);
  auto expand = [&](u32 word, u32 selector) {
    return halves_mul(halves_fma(__byte_perm(word, 0x64646464, selector), ONE, MINUS_1152), scale);
  };
  return make_uint4(expand(bytes.x, 0x4140), expand(bytes.x, 0x4342), expand(bytes.y, 0x4140), expand(bytes.y, 0x4342));
#else
  return *(const uint4*)(vector + 2 * first);
#endif
}
