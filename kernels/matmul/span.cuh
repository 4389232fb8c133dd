// How a consumer warp multiplies the chunks of a span.
#include "matmul/expand.cuh"

// One warp's way through a span.
struct Progress {
  int type;
  ParkedIf<IS_CROWDED, 3> record_at;
  int chunks_left;
  u32 live_bytes, exponents;

  INLINE u32 exponents_in(const u8* slot) const { return ((const u32*)slot)[lane_index()] & live_bytes; }

  // Whether the chunk after the one in `slot` has arrived, and has the same exponents. If it has not arrived, this reads the
  // old ones again, since a branch would stall the warp.
  INLINE bool may_go_on(Stream& stream, int slot) const {
    bool has_arrived = stream.is_filled();
    return has_arrived & exponents_in(stream.slot_at(whole((u32)(has_arrived ? stream.place.slot : slot)))) == exponents & chunks_left > 0;
  }
};

#if HALF_SUMS
// Multiplies a span's chunks. Whether the next has arrived is read in the middle of a chunk, because a warp that waited
// for that answer between chunks would leave its scheduler idle. With many rows the tensor cores hide that wait.
template <class Type>
INLINE void multiply_run(Sums& sums, Stream& stream, Progress& progress) {
  bool has_arrived = true;
  do {
    if (!__all_sync(ALL_LANES, has_arrived)) stream.acquire();
    RingPlace place = stream.place;
    stream.place.advance(stream.slots);
    const u8* slot = stream.slot_at(place.slot);
    Matrices matrices = matrices_at(slot + EXPONENT_BYTES);
    ChunkSums<GROUPS> chunk_sums = {};
    expand<Type>(slot + progress.record_at, stream.codebook(), [&](int quarter, const Quarter& weights) {
      multiply(chunk_sums, weights, advanced(matrices, quarter * 512));
      if (quarter == 1) has_arrived = ROWS <= 32 && stream.is_filled();
    });
    fold(sums, 0, chunk_sums, slot + opaque(threadIdx.x) % 4 * 2);
    stream.ring.release(place);
  } while (--progress.chunks_left > 0);
}
#elif BY_WARPGROUPS
// The same as below, but the next chunk's scales are worked out while the tensor cores finish this one.
template <class Type>
INLINE void multiply_run(Sums& sums, Stream& stream, Progress& progress) {
  const u8* slot = stream.slot_at(stream.place.slot);
  Expansion<Type> expansion(slot + progress.record_at);
  bool goes_on;
  do {
    RingPlace place = stream.place;
    stream.place.advance(stream.slots), progress.chunks_left--;
    Matrices matrices = matrices_at(slot + EXPONENT_BYTES);
#pragma unroll
    for (int quarter = 0; quarter < 4; quarter++) {
      Quarter weights = expansion.next(quarter, stream.codebook());
      if (quarter == 2) goes_on = progress.may_go_on(stream, place.slot);
      if (quarter == 3) {
        goes_on = __all_sync(ALL_LANES, goes_on);
        // A run that ends starts on its last record again, which is cheaper than a branch.
        if (goes_on) slot = stream.slot_at(stream.place.slot);
        expansion = Expansion<Type>(slot + progress.record_at);
      }
      multiply(sums, weights, advanced(matrices, quarter * 512));
    }
    finish_multiplying(sums);
    stream.ring.release(place);
  } while (goes_on);
}
#else
// Multiplies one chunk after another, for as long as the next has already arrived and has the same exponents. Those two
// facts are read in the middle of a chunk, because a warp that waited for them between chunks would leave its
// scheduler idle. With many rows the tensor cores hide that wait, so it does one chunk at a time.
template <class Type>
INLINE void multiply_run(Sums& sums, Stream& stream, Progress& progress) {
  bool goes_on = false;
  do {
    RingPlace place = stream.place;
    stream.place.advance(stream.slots), progress.chunks_left--;
    const u8* slot = stream.slot_at(place.slot);
    Matrices matrices = matrices_at(slot + EXPONENT_BYTES);
    expand_as<Type>(progress.type, slot + progress.record_at, stream.codebook(), [&](int quarter, const Quarter& weights) {
      multiply(sums, weights, advanced(matrices, quarter * 512));
      if (quarter == 1 && ROWS <= 32) goes_on = progress.may_go_on(stream, place.slot);
    });
    stream.ring.release(place);
  } while (ROWS <= 32 && __all_sync(ALL_LANES, goes_on));
}
#endif

INLINE void multiply_span(Sums& sums, Stream& stream, const Span& span, int rows) {
  // A warpgroup multiplies as one, so its spare warps repeat the last strip.
  int warp = __shfl_sync(ALL_LANES, warp_index(), 0);
  bool has_work = (BY_WARPGROUPS ? warp & ~3 : warp) < span.strips;
  Progress progress{span.kind, OPERAND_BYTES + min(warp, span.strips - 1) * span.record_bytes, span.chunks, live_exponents(rows), 0};
  while (progress.chunks_left > 0) {
    stream.acquire();
    if (!has_work) {
      stream.ring.release(stream.place);
      stream.place.advance(stream.slots), progress.chunks_left--;
      continue;
    }
    if constexpr (!HALF_SUMS) {
      u32 exponents = progress.exponents_in(stream.slot_at(stream.place.slot));
      rescale(sums, progress.exponents, exponents);
      progress.exponents = exponents;
    }
#if QUADPAIRS
    // Their code is long, so all types share one copy of it.
    multiply_run<AnyType>(sums, stream, progress);
#else
    switch (progress.type) {
#define MULTIPLY(code, Type, first, end) case code: multiply_run<Type>(sums, stream, progress); break;
      EACH_TYPE(MULTIPLY)
      default: __builtin_unreachable();
    }
#endif
    if constexpr (HALF_SUMS) break;
  }
  if constexpr (!HALF_SUMS) rescale(sums, progress.exponents, 0);
  reorder(sums);
}
