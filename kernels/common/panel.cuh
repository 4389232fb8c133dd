// A *panel* is rows of 64 halves in shared memory, and a *step* 16 of its columns. Each row's eight pieces of 16 bytes
// are permuted, so that one piece of eight neighbouring rows covers all banks.
//
// `Left` and `Right` are the operands of c[16 × 16] += a[16 × 16] · b[16 × 16]. The sums are two fragments of
// common/mma.cuh on every card, and a row of the right operand may lie anywhere in its panel.
#include "common/mma.cuh"

constexpr int PANEL_WIDTH = 64, PANEL_STEPS = 4, PANEL_ROW_BYTES = 128, STEP_BYTES = 32;

// Where a row's first piece is. Piece p is at this, exclusive-or 16p.
INLINE int row_offset(int row) { return row * PANEL_ROW_BYTES + row % 8 * 16; }

#if !QUADPAIRS
struct Left {
  u32 words[4];

  // The upper eight rows are in one panel, and the lower eight in another, `apart` bytes on.
  static INLINE Left load(const u8* upper, int apart, int step) {
    int lane = lane_index();
    uint4 a = ldmatrix_x4(upper + lane / 8 % 2 * apart + (row_offset(lane % 8) ^ lane / 16 * 16 ^ step * STEP_BYTES));
    return {{a.x, a.y, a.z, a.w}};
  }
  static INLINE Left of_fragment(const u32 (&a)[4]) { return {{a[0], a[1], a[2], a[3]}}; }
};

// Sixteen rows of a panel, which are the columns of `b`; or, BY_ROWS, its rows. `offset_of(i)` says where each is.
template <bool BY_ROWS>
struct Right {
  int offset;

  Right() = default;
  template <class OffsetOf>
  INLINE Right(OffsetOf offset_of) {
    int lane = lane_index();
    offset = BY_ROWS ? offset_of(lane % 16) ^ lane / 16 * 16 : offset_of(lane / 16 * 8 + lane % 8) ^ lane / 8 % 2 * 16;
  }

  // The sums are in f32 or in f16.
  template <class Sums>
  INLINE void multiply(Sums& first, Sums& second, const Left& a, const u8* panel, int step) const {
    const u8* at = panel + (offset ^ step * STEP_BYTES);
    uint4 b = BY_ROWS ? ldmatrix_x4_transposed(at) : ldmatrix_x4(at);
    mma(first, a.words, b.x, b.y);
    mma(second, a.words, b.z, b.w);
  }
};
#else
// Two lanes bring the same row, g + 8 × (t / 2), and each keeps the half of its sums that belongs to its fragment.
struct Left {
  uint2 fours[4];

  static INLINE Left load(const u8* upper, int apart, int step) {
    const u8* panel = upper + lane_index() % 4 / 2 * apart;
    int offset = row_offset(lane_index() / 4) ^ step * STEP_BYTES;
    uint4 low = *(const uint4*)(panel + offset), high = *(const uint4*)(panel + (offset ^ 16));
    return {{{low.x, low.y}, {low.z, low.w}, {high.x, high.y}, {high.z, high.w}}};
  }
  static INLINE Left of_fragment(const u32 (&a)[4]) {
    auto pair = [&](int index) {
      int holder = lane_index() / 4 * 4 + index % 4, first = index / 4 * 2;
      u32 upper = __shfl_sync(ALL_LANES, a[first], holder), lower = __shfl_sync(ALL_LANES, a[first + 1], holder);
      return lane_index() & 2 ? lower : upper;
    };
    return {{{pair(0), pair(1)}, {pair(2), pair(3)}, {pair(4), pair(5)}, {pair(6), pair(7)}}};
  }
};

template <bool BY_ROWS>
struct Right {
  int offsets[BY_ROWS ? 4 : 2];

  Right() = default;
  template <class OffsetOf>
  INLINE Right(OffsetOf offset_of) {
    u32 lane = opaque(threadIdx.x) % 32;
#pragma unroll
    for (int i = 0; i < (BY_ROWS ? 4 : 2); i++)
      offsets[i] = BY_ROWS ? offset_of(4 * i + lane % 4) + lane / 16 * 4 : offset_of(8 * i + quadpair_column());
  }

  INLINE void multiply(float (&first)[4], float (&second)[4], const Left& a, const u8* panel, int step) const {
#pragma unroll
    for (int n = 0; n < 2; n++) {
      float(&c)[4] = n ? second : first;
      QuadSums sums = {{c[0], c[1], c[2], c[3], c[0], c[1], c[2], c[3]}};
#pragma unroll
      for (int k = 0; k < 4; k++) {
        const u8* piece = panel + (offsets[BY_ROWS ? k : n] ^ step * STEP_BYTES ^ (BY_ROWS ? n : k / 2) * 16);
        uint2 b = BY_ROWS ? make_uint2(((const u32*)piece)[0], ((const u32*)piece)[2]) : ((const uint2*)piece)[k % 2];
        mma<BY_ROWS>(sums, a.fours[k], b);
      }
#pragma unroll
      for (int i = 0; i < 4; i++) c[i] = lane_index() % 2 ? sums.of[4 + i] : sums.of[i];
    }
  }
};
#endif
