// How weights are stored on the card: the files beside this say, for each GGUF type, how to repack and expand it.
//
// A *record* holds a strip of 32 weight rows × one chunk of 128 columns, for one warp. Lane 4g + t owns rows 4g to
// 4g + 3 and columns 32t to 32t + 31. The record is BITS planes of one uint4 per lane (a word for each of its rows),
// and then the scales. The low halves of a row's words form a stream of BITS-bit fields for its even columns, and the
// high halves for its odd ones.
//
// A field masked out of its word is already a (subnormal) half, worth field × 2^-24. So one AND and one FMA give two
// weights, if the scale carries the 2^24. To keep that within f16, each row is first multiplied by a power of two that
// puts its largest scale just under 2^15; the matmul takes it out again. No weight is then above 1/4 in size, which the
// kernels with f16 sums rely on.
//
// Volta's instruction takes a whole row from each lane. So with QUADPAIRS, lane l owns row l, and what is called its
// row r here is columns 32r to 32r + 31 of that row. Nothing else differs.
#include "common/base.cuh"

constexpr int STRIP_ROWS = 32;
constexpr float FIELD_UNIT = 0x1p24f;
// The peak that keeps a plain value below 1/4, and the one that keeps a minimum below 1/8, for each unit of its size.
constexpr float VALUE_UNIT = 0x1p17f, MINIMUM_UNIT = 0x1p18f;

// Each type has BITS, SCALE_BYTES, BLOCK_VALUES and BLOCK_BYTES, and these functions:
//     peak(block)                       the largest scale that the block would store
//     pack(record, rows)                writes the lane's share of a record
//     scales(scales, lane)              what the lane needs for a whole record
//     weight_pair(planes, scales, row, pair, codebook)       columns 2 × pair and 2 × pair + 1 of one of its rows
// The types that embed.cu decodes also have value(block, index).
// All indices are constants once the matmul's loops are unrolled.

// weight = field × step + base. Indexed by the half of the lane's columns, then by the pair of its rows.
struct Affine {
  u32 step[2][2], base[2][2];
};

// A lane's four rows in the file's format, from the block that holds the lane's columns.
struct SourceRows {
  const u8* blocks[4];
  float factors[4];
  int groups[4];   // which 32 columns of the block
  int columns[4];  // how many of them the row has, at least one
};

INLINE float half_at(const u8* at) { return unpack_halves(*(const u16*)at).x; }

// The half at `offset` of each row's block, times the row's factor and `unit`.
INLINE uint2 scaled_halves(const SourceRows& rows, int offset, float unit) {
  float scaled[4];
  for (int r = 0; r < 4; r++) scaled[r] = half_at(rows.blocks[r] + offset) * rows.factors[r] * unit;
  return make_uint2(pack_halves(scaled[0], scaled[1]), pack_halves(scaled[2], scaled[3]));
}

// A block of 256 has one scale for all of a row's chunk. Those of rows 4g to 4g + 3 lie together, `stride` bytes from
// the next four. Each lane brings the halves of its own rows, and stores that of the strip's row with its index.
INLINE void store_block_scales(u8* to, int stride, uint2 halves) {
  int lane = lane_index();
  ((u16*)(to + lane / 4 * stride))[lane % 4] = (lane & 2 ? halves.y : halves.x) >> lane % 2 * 16;
}

// From those of rows 4g to 4g + 3, the halves of the lane's own rows.
INLINE uint2 own_block_scales(uint2 four, u32 lane) {
  u32 twice = __byte_perm(four.x, four.y, 0x1010 + lane % 4 * 0x2222);
  return QUADPAIRS ? make_uint2(twice, twice) : four;
}

// 2^exponent in both halves, for exponents from -24 to 15.
INLINE constexpr u32 half_powers(int exponent) {
  return (exponent >= -14 ? (exponent + 15) << 10 : 1 << (exponent + 24)) * 0x10001u;
}
constexpr u32 NEGATIVE = 0x80008000;

// Bytes 2 × pair and 2 × pair + 1, as the halves 1024 + byte.
INLINE u32 bytes_above_1024(u32 bytes, int pair) { return __byte_perm(bytes, 0x64646464, pair ? 0x4342 : 0x4140); }

template <class Type>
constexpr int RECORD_BYTES = Type::BITS * 512 + Type::SCALE_BYTES;

INLINE u32& plane_word(u8* record, int plane, int row) { return ((u32*)record)[(plane * 32 + lane_index()) * 4 + row]; }

// Byte minus `middle` as halves, for a pair of rows.
INLINE u32 centred_bytes(u32 bytes, int pair, int middle) {
  return halves_fma(bytes_above_1024(bytes, pair), half_powers(0), (0xe400 + middle) * 0x10001u);
}

// The base that puts the zero of a field at 2^`bit`.
INLINE u32 centring(u32 step, int bit) { return halves_mul(step, half_powers(bit - 24) | NEGATIVE); }

INLINE Affine uniform_affine(uint2 step, uint2 base) {
  return {{{step.x, step.y}, {step.x, step.y}}, {{base.x, base.y}, {base.x, base.y}}};
}

// `fields` hold field × 2^shift.
INLINE u32 apply(const Affine& affine, u32 fields, int row, int pair, int shift = 0) {
  u32 step = affine.step[pair / 8][row / 2];
  if (shift) step = halves_mul(step, half_powers(-shift));
  return halves_fma(fields, both_halves(step, row % 2), both_halves(affine.base[pair / 8][row / 2], row % 2));
}

// The types whose planes are streams of fields. Type gives field(block, index, factor) and pack_scales(scales, rows).
template <class Type, int FIELD_BITS>
struct Fields {
  static constexpr int BITS = FIELD_BITS;

  static INLINE void pack(u8* record, const SourceRows& rows) {
#pragma unroll
    for (int r = 0; r < 4; r++) {
      auto field = [&](int column) { return Type::field(rows.blocks[r], rows.groups[r] * 32 + min(column, rows.columns[r] - 1), rows.factors[r]); };
      u32 even = 0, odd = 0;
      int held = 0, plane = 0;
      for (int column = 0; column < 32; column += 2) {
        even |= field(column) << held, odd |= field(column + 1) << held;
        held += BITS;
        if (held >= 16) {
          plane_word(record, plane++, r) = Type::arrange((even & 0xffff) | odd << 16);
          even >>= 16, odd >>= 16, held -= 16;
        }
      }
    }
    Type::pack_scales(record + BITS * 512, rows);
  }

  static INLINE u32 arrange(u32 word) { return word; }

  static INLINE u32 weight_pair(const uint4 (&planes)[BITS], const Affine& affine, int row, int pair, const u32*) {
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
    return apply(affine, fields, row, pair, shift);
  }
};

// The types whose nibbles name one of 16 levels: eight of one sign, and eight of the other. Type::sizes() gives their
// sizes as bytes, all below 128.
template <class Type, bool NEGATIVES_FIRST>
struct Levels : Fields<Type, 4> {
  // Each half of a word then holds two whole pairs, and selects their four bytes at once.
  static INLINE u32 arrange(u32 word) { return __byte_perm(word, 0, 0x3120); }

  static INLINE u32 weight_pair(const uint4 (&planes)[4], const Affine& affine, int row, int pair, const u32*) {
    u32 nibbles = one_of(planes[pair / 4], row) >> pair % 4 / 2 * 16;
    uint4 sizes = Type::sizes();
    // Each nibble selects a zero from the eight that it does not name.
    u32 first = select_bytes(in_register(sizes.x), sizes.y, nibbles), last = select_bytes(in_register(sizes.z), sizes.w, nibbles ^ 0x8888);
    u32 bytes = whole(0x80808080 + (NEGATIVES_FIRST ? last - first : first - last));
    return apply(affine, pair % 2 ? __byte_perm(bytes, 0, 0x4341) : bytes & 0x00ff00ff, row, pair);
  }
};

INLINE uint4 iq4_sizes() { return make_uint4(0x4153687f, 0x0a162331, 0x26190d01, 0x71594535); }

// Value `index` of 32, from 16 bytes whose low nibbles come first.
INLINE u32 nibble_at(const u8* bytes, int index) { return bytes[index % 16] >> index / 16 * 4 & 15; }
