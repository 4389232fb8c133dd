// The types that index a codebook, which the matmul keeps in shared memory. src/format/quants/lattice.rs has the layouts.
//
// Each row's 32 columns take the bits that the file has for them: WORDS words in the planes, and EXTRA more bytes. The
// low bytes of the entries' numbers come first in the words, and their high bits first in the extra bytes.
// Scales: for each g, the block scales of its rows (8 bytes); then, for each extra byte, a byte per lane and row.
#include "weights/record.cuh"

INLINE u32 word_at(const u8* at) { return *(const u16*)at | *(const u16*)(at + 2) << 16; }

constexpr int LARGEST_CODEBOOK = 2048;  // words

// In shared memory, the even bytes of a codebook's word are its first pair, and the odd bytes its second.
INLINE u32 arrange_codebook(u32 word) { return __byte_perm(word, 0, 0x3120); }

// What one row has for the lane's 32 columns.
struct Group {
  u32 words[3], extra[3];
};

// What the lane's four rows have beside their entries' low bytes.
struct LatticeScales {
  u32 step[2][2], extra[3];
  u32 signs[4];
};

// From a byte for each row, those of one pair of rows as 16 bits each.
INLINE u32 pair_of_bytes(u32 bytes, int pair) { return __byte_perm(bytes, 0, pair ? 0x4342 : 0x4140); }

// Byte `index` of a row's `lows`, under that row's byte of `highs`, which is less than 128.
INLINE u32 entry_number(u32 lows, int index, u32 highs, int row) { return select_bytes(lows, highs, 0xcc40 + 0x1110 * row + index); }

// Type gives read(block, group), and small_scales(scales, pair): for a pair of rows, those of each half, at most 15.
// A weight is its size × block scale × (2 × small scale + 1) / DIVISOR.
template <class Type, int BYTES, int WORDS, int EXTRA, int DIVISOR>
struct Lattice {
  static constexpr int BITS = WORDS, SCALE_BYTES = 64 + 128 * EXTRA, BLOCK_VALUES = 256, BLOCK_BYTES = BYTES;

  static INLINE float block_scale(const u8* block) { return half_at(block); }
  static INLINE float peak(const u8* block) { return fabsf(Type::block_scale(block)) * (31 * FIELD_UNIT / DIVISOR); }

  static INLINE void pack(u8* record, const SourceRows& rows) {
    int lane = lane_index();
    u8* scales = record + WORDS * 512;
    for (int r = 0; r < 4; r++) {
      Group group = Type::read(rows.blocks[r], rows.groups[r]);
      for (int i = 0; i < WORDS; i++) plane_word(record, i, r) = group.words[i];
      for (int i = 0; i < EXTRA; i++) scales[64 + i * 128 + lane * 4 + r] = group.extra[i];
      float scale = Type::block_scale(rows.blocks[r]) * rows.factors[r] * (FIELD_UNIT / DIVISOR);
      if (lane % 4 == r) ((u16*)scales)[lane] = pack_halves(scale, 0);
    }
  }

  static INLINE LatticeScales scales(const u8* scales, u32 lane) {
    LatticeScales own;
    uint2 block = own_block_scales(((const uint2*)scales)[lane / 4], lane);
    uint4 last_plane = ((const uint4*)(scales - 512))[lane];
#pragma unroll
    for (int i = 0; i < EXTRA; i++) own.extra[i] = ((const u32*)(scales + 64))[i * 32 + lane];
#pragma unroll
    for (int pair = 0; pair < 2; pair++) {
      own.signs[2 * pair] = one_of(last_plane, 2 * pair), own.signs[2 * pair + 1] = one_of(last_plane, 2 * pair + 1);
      uint2 smalls = Type::small_scales(own, pair);
#pragma unroll
      for (int half = 0; half < 2; half++) {
        // 2 × (1024 + small) - 2047
        u32 odd = halves_fma((half ? smalls.y : smalls.x) | half_powers(10), half_powers(1), 0xe7ffe7ff);
        own.step[half][pair] = halves_mul(odd, pair ? block.y : block.x);
      }
    }
    return own;
  }
};

// The last word holds the signs of 32 values: those of the first four of each eight in bit j of its bytes, and those of
// the others in bit j + 4. So one shift takes a codebook word's signs to the tops of its bytes.
INLINE u32 arrange_signs(u32 in_order) {
  u32 word = 0;
  for (int value = 0; value < 32; value++) {
    int byte = 0x2031 >> value % 4 * 4 & 3;
    word |= (in_order >> value & 1) << (8 * byte + value / 8 + value / 4 % 2 * 4);
  }
  return word;
}

// Some types store seven signs for each eight values, as their number is even. The spare bits then carry a small scale:
// it is added to four of the signs, and comes out again as their parities.
INLINE u32 signs_with_small_scale(u32 sevens, u32 small) {
  u32 in_order = 0;
  for (int j = 0; j < 4; j++) {
    u32 seven = sevens >> 7 * j & 127;
    in_order |= (seven | (__popc(seven) & 1) << 7) << 8 * j;
  }
  return arrange_signs(in_order) ^ small;
}
INLINE u32 take_small_scales(LatticeScales& own, int pair) {
  u32 &first = own.signs[2 * pair], &second = own.signs[2 * pair + 1];
  u32 folded = __byte_perm(first, second, 0x5410) ^ __byte_perm(first, second, 0x7632);
  folded ^= folded >> 8;
  u32 smalls = (folded ^ folded >> 4) & 0x000f000f;
  first ^= smalls & 15, second ^= smalls >> 16;
  return smalls;
}

// IQ2 has entries of eight sizes, and IQ3, with one more word, of four. Their numbers have HIGH_BITS above the low byte.
template <class Type, int BYTES, int WORDS, int EXTRA, int DIVISOR, int HIGH_BITS>
struct SignedLattice : Lattice<Type, BYTES, WORDS, EXTRA, DIVISOR> {
  static INLINE u32 weight_pair(const uint4 (&planes)[WORDS], const LatticeScales& scales, int row, int pair, const u32* codebook) {
    constexpr int ENTRY_BYTES = WORDS == 2 ? 8 : 4;
    int quad = pair / 2, index = quad * 4 / ENTRY_BYTES;
    u32 lows = one_of(planes[index / 4], row), highs = scales.extra[0] >> HIGH_BITS * index & ((1 << HIGH_BITS) - 1) * 0x01010101;
    u32 offset = HIGH_BITS ? entry_number(lows, index % 4, highs, row) * ENTRY_BYTES : dot_bytes(lows, ENTRY_BYTES << index % 4 * 8);
    const u8* entry = (const u8*)codebook + offset;
    u32 sizes = ENTRY_BYTES == 4 ? *(const u32*)entry : whole(*(const u64*)entry) >> quad % 2 * 32;
    u32 bytes = or_masked(sizes, scales.signs[row] << (7 - quad / 2 - quad % 2 * 4), 0x80808080);
    u32 fields = (pair % 2 ? __byte_perm(bytes, 0, 0x2301) : bytes) & 0x807f807f;
    return halves_mul(fields, both_halves(scales.step[pair / 8][row / 2], row % 2));
  }

  static INLINE uint2 small_scales(LatticeScales& own, int pair) {
    u32 smalls = take_small_scales(own, pair);
    return {smalls, smalls};
  }
};

struct IQ2_XXS : SignedLattice<IQ2_XXS, 66, 2, 0, 8, 0> {
  static INLINE Group read(const u8* block, int g) {
    u32 packed = word_at(block + 6 + 8 * g);
    return {{word_at(block + 2 + 8 * g), signs_with_small_scale(packed, packed >> 28)}};
  }
};

struct IQ3_XXS : SignedLattice<IQ3_XXS, 98, 3, 0, 4, 0> {
  static INLINE Group read(const u8* block, int g) {
    u32 packed = word_at(block + 66 + 4 * g);
    return {{word_at(block + 2 + 8 * g), word_at(block + 6 + 8 * g), signs_with_small_scale(packed, packed >> 28)}};
  }
};

// The second small scale is in the high nibble of the extra byte.
struct IQ2_XS : SignedLattice<IQ2_XS, 74, 2, 1, 8, 1> {
  static INLINE Group read(const u8* block, int g) {
    u32 lows = 0, highs = 0, sevens = 0, smalls = block[66 + g];
    for (int j = 0; j < 4; j++) {
      u32 packed = ((const u16*)block)[1 + 4 * g + j];
      lows |= (packed & 255) << 8 * j, highs |= (packed >> 8 & 1) << j, sevens |= packed >> 9 << 7 * j;
    }
    return {{lows, signs_with_small_scale(sevens, smalls & 15)}, {highs | (smalls & 0xf0)}};
  }
  static INLINE uint2 small_scales(LatticeScales& own, int pair) {
    return {take_small_scales(own, pair), pair_of_bytes(own.extra[0] >> 4 & 0x0f0f0f0f, pair)};
  }
};

struct IQ2_S : SignedLattice<IQ2_S, 82, 2, 2, 8, 2> {
  static INLINE Group read(const u8* block, int g) {
    return {{word_at(block + 2 + 4 * g), arrange_signs(word_at(block + 34 + 4 * g))}, {block[66 + g], block[74 + g]}};
  }
  static INLINE uint2 small_scales(LatticeScales& own, int pair) {
    return {pair_of_bytes(own.extra[1] & 0x0f0f0f0f, pair), pair_of_bytes(own.extra[1] >> 4 & 0x0f0f0f0f, pair)};
  }
};

struct IQ3_S : SignedLattice<IQ3_S, 110, 3, 2, 1, 1> {
  static INLINE Group read(const u8* block, int g) {
    return {{word_at(block + 2 + 8 * g), word_at(block + 6 + 8 * g), arrange_signs(word_at(block + 74 + 4 * g))},
            {block[66 + g], block[106 + g / 2] >> g % 2 * 4 & 15u}};
  }
  static INLINE uint2 small_scales(LatticeScales& own, int pair) {
    return {pair_of_bytes(own.extra[1], pair), pair_of_bytes(own.extra[1], pair)};
  }
};

// An entry is eight values plus one, as nibbles. The first two extra bytes have a nibble for each entry: three high bits,
// and a fourth. Type::shift_bit(j) is the one among those that moves entry j's values an eighth down, and not up.
template <class Type, int BYTES, int EXTRA>
struct TernaryLattice : Lattice<Type, BYTES, 1, EXTRA, 8> {
  static INLINE u32 weight_pair(const uint4 (&planes)[1], const LatticeScales& scales, int row, int pair, const u32* codebook) {
    int j = pair / 4, bit = Type::shift_bit(j), offset = pair % 2 * 8 + pair % 4 / 2 * 4;
    u32 nibbles = codebook[entry_number(one_of(planes[0], row), j, scales.extra[j / 2] >> j % 2 * 4 & 0x07070707, row)];
    u32 eighths = (offset == 0 ? nibbles << 3 : nibbles >> (offset - 3)) & 0x00180018;
    u32 step = both_halves(scales.step[pair / 8][row / 2], row % 2);
    // Minus nine or minus seven, in the fields' unit.
    u32 centre = scales.extra[bit / 8] >> (8 * row + bit % 8) & 1 ? 0x80098009 : 0x80078007;
    return halves_fma(eighths, step, halves_mul(step, centre));
  }
};

// The first three fourth bits are the small scale.
struct IQ1_S : TernaryLattice<IQ1_S, 50, 2> {
  static INLINE int shift_bit(int) { return 15; }
  static INLINE Group read(const u8* block, int g) {
    u32 packed = ((const u16*)block)[17 + g], nibbles = 0;
    for (int j = 0; j < 4; j++) nibbles |= ((packed >> 3 * j & 7) | (packed >> (12 + j) & 1) << 3) << 4 * j;
    return {{word_at(block + 2 + 4 * g)}, {nibbles & 255, nibbles >> 8}};
  }
  static INLINE uint2 small_scales(LatticeScales& own, int pair) {
    u32 bytes = (own.extra[0] >> 3 & 0x01010101) | (own.extra[0] >> 6 & 0x02020202) | (own.extra[1] >> 1 & 0x04040404);
    return {pair_of_bytes(bytes, pair), pair_of_bytes(bytes, pair)};
  }
};

struct IQ1_M : TernaryLattice<IQ1_M, 56, 3> {
  static INLINE int shift_bit(int j) { return 4 * j + 3; }
  static INLINE float block_scale(const u8* block) {
    return unpack_halves(block[49] >> 4 | (block[51] & 0xf0) | block[53] >> 4 << 8 | block[55] >> 4 << 12).x;
  }
  static INLINE Group read(const u8* block, int g) {
    return {{word_at(block + 4 * g)}, {block[32 + 2 * g], block[33 + 2 * g], ((const u16*)block)[24 + g / 2] >> g % 2 * 6 & 63u}};
  }
  static INLINE uint2 small_scales(LatticeScales& own, int pair) {
    return {pair_of_bytes(own.extra[2] & 0x07070707, pair), pair_of_bytes(own.extra[2] >> 3 & 0x07070707, pair)};
  }
};
