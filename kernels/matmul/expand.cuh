// From a record of any type to f16 in registers.
#include "matmul/sums.cuh"
#include "weights/k.cuh"
#include "weights/lattice.cuh"
#include "weights/short.cuh"

// A record that is being expanded, one quarter of its columns after another.
template <class Type>
struct Expansion {
  const uint4* own_planes;
  decltype(Type::scales(nullptr, 0)) scales;
  uint4 planes[Type::BITS];

  INLINE Expansion(const u8* record) {
    u32 lane = opaque(lane_index());
    own_planes = (const uint4*)record + lane, scales = Type::scales(record + Type::BITS * 512, lane);
  }

  // Planes load a quarter ahead of their use; all at once would take too many registers for the wide types.
  // The codebook types, all narrow, need every plane in each quarter.
  static INLINE int planes_loaded_by(int quarter) {
    return quarter < 0 ? 0 : Type::BITS <= 3 ? Type::BITS : min(((quarter + (IS_CROWDED ? 1 : 2)) * Type::BITS + 3) / 4, Type::BITS);
  }

  INLINE Quarter next(int quarter, const u32* codebook) {
#pragma unroll
    for (int plane = 0; plane < Type::BITS; plane++)
      if (plane >= planes_loaded_by(quarter - 1) && plane < planes_loaded_by(quarter)) planes[plane] = own_planes[plane * 32];
    Quarter weights;
#pragma unroll
    for (int i = 0; i < 16; i++) {
      int step = i / 8, m = i / 4 % 2, part = i % 4;
      weights.pairs[step][m][part] = Type::weight_pair(planes, scales, 2 * m + part % 2, 4 * quarter + 2 * step + part / 2, codebook);
    }
    return weights;
  }
};

// Expands a record, and hands each quarter of its columns to `take`.
template <class Type, class Take>
INLINE void expand(const u8* record, const u32* codebook, Take take) {
  Expansion<Type> expansion(record);
#pragma unroll
  for (int quarter = 0; quarter < 4; quarter++) {
    Quarter weights = expansion.next(quarter, codebook);
    // So many sums leave no room for a quarter's expansion beside its loads of the operand.
    if (ROWS == 64 && !BY_WARPGROUPS) scheduling_fence();
    take(quarter, weights);
  }
}

// A span's records, where its type is known only as the kernel runs.
struct AnyType;

template <class Type, class Take>
INLINE void expand_as(int type, const u8* record, const u32* codebook, Take take) {
  if constexpr (QUADPAIRS) {
    Quarter held[4] = {};
    auto hold = [&](int quarter, const Quarter& weights) { held[quarter] = weights; };
    switch (type) {
#define EXPAND(code, Each, first, end) case code: expand<Each>(record, codebook, hold); break;
      EACH_TYPE(EXPAND)
    }
#pragma unroll
    for (int quarter = 0; quarter < 4; quarter++) take(quarter, held[quarter]);
  } else {
    expand<Type>(record, codebook, take);
  }
}

// Brings a type's codebook, if it has one, into shared memory.
INLINE void load_codebook(u32* codebook, const u32* codebooks, int type) {
  int first = 0, words = 0;
#define FIND_CODEBOOK(code, Type, from, to) if (to > from && type == code) first = from, words = to - from;
  EACH_TYPE(FIND_CODEBOOK)
  if (words == 0) return;
  sync_first_threads(CONSUMER_THREADS);
#pragma unroll
  for (int part = 0; part < LARGEST_CODEBOOK; part += CONSUMER_THREADS * 4) {
    int at = part + threadIdx.x * 4;
    uint4 four = *(const uint4*)(codebooks + first + min(at, words - 4));
    four = make_uint4(arrange_codebook(four.x), arrange_codebook(four.y), arrange_codebook(four.z), arrange_codebook(four.w));
    if (at < words) *(uint4*)(codebook + at) = four;
  }
  sync_first_threads(CONSUMER_THREADS);
}
