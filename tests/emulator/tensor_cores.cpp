// The tensor cores' instructions. They touch no device memory, so they are compiled once, and races.cpp need not see them.
#include "device.h"

struct Fragments { u32 a[4], b[2]; };

// c += a · b, where b(column, i) gives slots 2i and 2i + 1 of a column.
template <class Column>
void multiply_fragments(float (&c)[4], const Fragments* lanes, Column b) {
  int g = machine.thread % 32 / 4, t = machine.thread % 4;
  auto eight = [](auto pair, int first) {
    return _mm256_cvtph_ps(_mm_setr_epi32(pair(first), pair(first + 1), pair(first + 2), pair(first + 3)));
  };
  for (int i = 0; i < 4; i++) {
    auto row = [&](int pair) { return lanes[4 * g + pair % 4].a[i / 2 + pair / 4 * 2]; };
    auto column = [&](int pair) { return b(2 * t + i % 2, pair); };
    __m256 sums = eight(row, 0) * eight(column, 0) + eight(row, 4) * eight(column, 4);
    c[i] += ((sums[0] + sums[1]) + (sums[2] + sums[3])) + ((sums[4] + sums[5]) + (sums[6] + sums[7]));
  }
}
void mma_m16n8k16(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  const Fragments* lanes = from_all_lanes(Fragments{{a[0], a[1], a[2], a[3]}, {b0, b1}});
  multiply_fragments(c, lanes, [&](int column, int pair) { return lanes[4 * column + pair % 4].b[pair / 4]; });
}
void mma_m16n8k16_f16(u32 (&c)[2], const u32 (&a)[4], u32 b0, u32 b1) {
  float wide[4] = {widen(c[0])[0], widen(c[0])[1], widen(c[1])[0], widen(c[1])[1]};
  mma_m16n8k16(wide, a, b0, b1);
  c[0] = pack_halves(wide[0], wide[1]), c[1] = pack_halves(wide[2], wide[3]);
}
// The dot product of so many pairs of signed bytes, eight at a time.
inline int dot_int8(const void* a, const void* b, int count) {
  __m128i sums = {};
  auto eight = [](const void* bytes, int at) { return _mm_cvtepi8_epi16(_mm_loadl_epi64((const __m128i*)((const char*)bytes + at))); };
  for (int at = 0; at < count; at += 8) sums = _mm_add_epi32(sums, _mm_madd_epi16(eight(a, at), eight(b, at)));
  sums = _mm_hadd_epi32(sums, sums);
  return _mm_cvtsi128_si32(_mm_hadd_epi32(sums, sums));
}
void mma_m16n8k32_int8(int (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  const Fragments* lanes = from_all_lanes(Fragments{{a[0], a[2], a[1], a[3]}, {b0, b1}});
  int g = machine.thread % 32 / 4, t = machine.thread % 4;
  for (int i = 0; i < 16; i++) c[i / 4] += dot_int8(lanes[4 * g + i % 4].a + i / 8 * 2, lanes[4 * (2 * t + i / 4 % 2) + i % 4].b, 8);
}
template <bool BY_ROWS>
void mma_m8n8k4(float (&c)[8], uint2 a, uint2 b) {
  const Fragments* lanes = from_all_lanes(Fragments{{a.x, a.y}, {b.x, b.y}});
  int lane = machine.thread % 32;
  auto member = [&](int index) { return lanes[(lane & 12) + index % 4 + index / 4 * 16]; };
  auto half = [](const u32* words, int index) { return widen(words[index / 2])[index % 2]; };
  for (int i = 0; i < 8; i++) {
    int row = (lane & 1) + (i & 2) + lane / 16 * 4, column = (i & 4) + (lane & 2) + (i & 1);
    for (int k = 0; k < 4; k++)
      c[i] += half(member(row).a, k) * (BY_ROWS ? half(member(column / 4 * 4 + k).b, column % 4) : half(member(column).b, k));
  }
}
template void mma_m8n8k4<false>(float (&)[8], uint2, uint2);
template void mma_m8n8k4<true>(float (&)[8], uint2, uint2);

// The half at an index of the outer and the inner dimension, of an operand that a warpgroup reads from shared memory.
template <bool BY_ROWS>
const unsigned short* described_half(u64 descriptor, int outer, int inner) {
  auto field = [&](int shift) { return (descriptor >> shift & 0x3fff) << 4; };
  u32 at = field(0);
  if (descriptor >> 62 == 0) at += inner / 8 * field(16) + outer / 8 * field(32) + outer % 8 * 16 + inner % 8 * 2;
  else {
    int row = BY_ROWS ? inner : outer, column = BY_ROWS ? outer : inner;
    at += row / 8 * field(32) + row % 8 * 128 + column / 64 * field(16) + column % 64 * 2;
    at ^= at >> 3 & 0x70;
  }
  return (const unsigned short*)(machine.shared + at);
}
template <bool BY_ROWS>
u32 described_pair(u64 descriptor, int outer, int pair) {
  const unsigned short* low = described_half<BY_ROWS>(descriptor, outer, 2 * pair);
  return *low | (BY_ROWS ? *described_half<BY_ROWS>(descriptor, outer, 2 * pair + 1) : low[1]) << 16;
}
template <bool BY_ROWS>
void wgmma_groups(float (*c)[4], int groups, const u32 (&a)[4], u64 b) {
  const Fragments* lanes = from_all_lanes(Fragments{{a[0], a[1], a[2], a[3]}});
  for (int n = 0; n < groups; n++)
    multiply_fragments(c[n], lanes, [&](int column, int pair) { return described_pair<BY_ROWS>(b, 8 * n + column, pair); });
}
template void wgmma_groups<false>(float (*)[4], int, const u32 (&)[4], u64);
template void wgmma_groups<true>(float (*)[4], int, const u32 (&)[4], u64);
void wgmma_from_shared(float (&c)[8][4], u64 a, u64 b, bool accumulates) {
  if (!accumulates) memset(c, 0, sizeof c);
  int row = machine.thread % 128 / 32 * 16 + machine.thread % 32 / 4, t = machine.thread % 4;
  auto word = [&](int i) { return described_pair<false>(a, row + i % 2 * 8, t + i / 2 * 4); };
  wgmma(c, {word(0), word(1), word(2), word(3)}, b);
}
void wgmma_int8(int (&c)[16][4], uint2 a, uint2 b, bool accumulates) {
  if (!accumulates) memset(c, 0, sizeof c);
  int row = machine.thread % 128 / 32 * 16 + machine.thread % 32 / 4, t = machine.thread % 4;
  for (int i = 0; i < 128; i++) {
    auto sixteen = [&](uint2 words, int outer) { return described_half<false>((u64)words.y << 32 | words.x, outer, i / 64 * 8); };
    c[i / 4 % 16][i % 4] += dot_int8(sixteen(a, row + i / 2 % 2 * 8), sixteen(b, i / 4 % 16 * 8 + 2 * t + i % 2), 16);
  }
}
