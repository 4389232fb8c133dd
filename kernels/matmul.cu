// product = weights · operand, for quantised weights and ROWS rows at a time. Limited by memory bandwidth up to about
// 32 rows, and by the tensor cores beyond. The host defines ROWS, and EACH_TYPE(X) for the types in use, as
// X(code, type, first word of its codebook, end of its codebook).
//
// It is split-K, in the form called stream-K, with one block per multiprocessor. The matrix is cut into tiles of up to
// 8 strips, and the list of all (tile, chunk) pairs into one even share per block. A share is a few spans. Each span
// gives one slice of partial sums for one tile, and the kernel that reads the product adds the slices in order:
//
//                 chunks ->
//     tile 0    [ block 0            | block 1   ]       slices 0 and 1
//     tile 1    [ block 1 | block 2         | 3  ]       slices 0, 1 and 2
//
// The cuts depend only on the matrix and the card, so a row's sums never depend on how many rows there are.
// Producer threads stream weights and operand through a ring; each of 8 consumer warps expands one strip to f16 in
// registers and multiplies it, with the weights as the tensor cores' `a` and the operand's rows as the columns of `b`.
// With HALF_SUMS each chunk is summed in f16 and then folded into f32, for one row just as for many.
#include "matmul/expand.cuh"
#include "matmul/producer.cuh"
#include "matmul/store.cuh"

// One warp's way through a span.
struct Progress {
  int type;
  ParkedIf<IS_CROWDED, 3> record_at;
  int chunks_left;
  u32 live_bytes, exponents;

  INLINE u32 exponents_in(const u8* slot) const { return ((const u32*)slot)[lane_index()] & live_bytes; }
};

#if HALF_SUMS
// Multiplies a span's chunks. Whether the next has arrived is read in the middle of a chunk, because a warp that waited
// for that answer between chunks would leave its scheduler idle. With many rows the tensor cores hide that wait.
template <class Type>
INLINE void multiply_run(Sums& sums, Stream& stream, Progress& progress) {
  bool has_arrived = true;
  do {
    if (!__all_sync(ALL_LANES, has_arrived)) stream.ring.acquire(stream.place);
    RingPlace place = stream.place;
    stream.place.advance(stream.slots);
    const u8* slot = stream.slot_at(place.slot);
    Matrices matrices = matrices_at(slot + EXPONENT_BYTES);
    ChunkSums chunk_sums = {};
    expand<Type>(slot + progress.record_at, stream.codebook(), [&](int quarter, const Quarter& weights) {
      multiply(chunk_sums, weights, advanced(matrices, quarter * 512));
      if (quarter == 1) has_arrived = ROWS <= 32 && stream.ring.is_filled(stream.place);
    });
    fold(sums, chunk_sums, slot);
    stream.ring.release(place);
  } while (--progress.chunks_left > 0);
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
      if (quarter != 1 || ROWS > 32) return;
      goes_on = stream.ring.is_filled(stream.place);
      u32 next_exponents = goes_on ? progress.exponents_in(stream.slot_at(stream.place.slot)) : 0;
      goes_on &= next_exponents == progress.exponents & progress.chunks_left > 0;
    });
    finish_multiplying(sums);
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
    stream.ring.acquire(stream.place);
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

INLINE void consume(Frame pass, const Operand& operand, Stream stream, const Weights& weights, const u32* codebooks, const Product& product, int rows) {
  ParkedIf<IS_CROWDED, 0> all_rows = rows;
  load_codebook(stream.codebook(), codebooks, stream.share[0].kind);
  pass.wait_for_inputs();
  if (EARLY_LAUNCH && threadIdx.x == CONSUMER_THREADS - 32) ask_for_first_operands(stream, operand, rows);
  __syncwarp();
  for (ParkedIf<IS_CROWDED, 1> first_row = 0; first_row < all_rows; first_row = first_row + ROWS) {
    for (ParkedIf<IS_CROWDED, 2> index = 0; stream.share[index].chunks > 0; index = index + 1) {
      Span span = stream.share[index];
      auto own_scale = [&] {
        const Span& own = stream.share[index];
        return weights.row_scales + own.first_scale + min((int)opaque(threadIdx.x) / 32, own.strips - 1) * STRIP_ROWS + lane_index();
      };
      float scale = IS_CROWDED ? (prefetch_line(own_scale()), 0) : *own_scale();
      if (index > 0 ? span.kind != stream.share[index - 1].kind : first_row > 0) load_codebook(stream.codebook(), codebooks, span.kind);
      Sums sums = {};
      multiply_span(sums, stream, span, min(all_rows - first_row, ROWS));
      if (IS_CROWDED) scale = *own_scale();
      store_span(sums, scale, stream.inverse_norms.wait(), stream.share[index], product, first_row, min(all_rows - first_row, ROWS));
    }
  }
}

KERNEL(CONSUMER_THREADS + PRODUCER_THREADS, 1)
matmul(Frame pass, Weights weights, Operand operand, Product product, int slots, int slot_bytes, Weights next_weights,
       int prefetch_bytes, const u32* codebooks) {
  DYNAMIC_SHARED(memory);
  __shared__ Ring<CONSUMER_WARPS> ring;
  __shared__ Share share;
  __shared__ InverseNorms inverse_norms;
  __shared__ Barrier<1> started;
  let_next_kernel_start();
  int rows = pass->rows;
  share.load(weights);
  if (threadIdx.x == 0) inverse_norms.ready.init(), started.init();
  ring.init();
  Stream stream{ring, share, inverse_norms, started, memory, slots, slot_bytes};
  // The shuffle tells the compiler that a warp takes one branch.
  int warp = __shfl_sync(ALL_LANES, warp_index(), 0);
  if (warp < CONSUMER_WARPS) {
    if constexpr (TRADES_REGISTERS) take_registers<224>();
    consume(pass, operand, stream, weights, codebooks, product, rows);
  } else {
    if constexpr (TRADES_REGISTERS) give_up_registers<56>();
    bool copies = threadIdx.x < CONSUMER_THREADS + COPYING_THREADS;
    produce(stream, weights, operand, rows, copies);
    if (copies) prefetch_share(next_weights, prefetch_bytes);
#if COPY_KIND == COPY_ASYNC
    cp_async_wait_all();
#endif
  }
}
