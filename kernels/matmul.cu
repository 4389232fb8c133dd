// product = weights · operand, for quantised weights and ROWS rows at a time. Limited by memory bandwidth up to about
// 32 rows, and by the tensor cores beyond. The host defines ROWS, and EACH_TYPE(X) for the types in use, as
// X(code, type, first word of its codebook, end of its codebook).
//
// It is split-K, in the form called stream-K, with one block per multiprocessor. The matrix is cut into tiles of up to
// 8 strips, and the list of all (tile, chunk) pairs into one even share per block. A share is a few spans. Each span
// gives one slice of partial sums for one tile, and the kernel that reads the product adds the slices in order:
//
//                 chunks ->
//     tile 0    [ block 0            | block 1   ]       slices 1 and 0
//     tile 1    [ block 1 | block 2         | 3  ]       slices 2, 1 and 0
//
// Where it costs less, every tile is instead cut into the same number of shares of one span each. If the host defines
// IS_GATED as one, the blocks add the slices themselves, for a SwiGLU. Each takes its spans from right to left, and so has
// handed on its sums before its neighbour needs them.
// The cuts depend only on the matrix and the card, so a row's sums never depend on how many rows there are.
// Producer threads stream weights and operand through a ring; each of 8 consumer warps expands one strip to f16 in
// registers and multiplies it, with the weights as the tensor cores' `a` and the operand's rows as the columns of `b`.
// With HALF_SUMS each chunk is summed in f16 and then folded into f32, for one row just as for many.
#include "matmul/producer.cuh"
#include "matmul/span.cuh"
#if IS_GATED
#include "matmul/gated.cuh"
#else
#include "matmul/store.cuh"
#endif

// The rows of the pass that a launch has room for, at most MAX_ROWS. Its operand and its results begin with the first.
struct RowRange {
  int first, count;
};
MIRRORED(RowRange);

INLINE void consume(Frame pass, const Operand& operand, Stream stream, const Weights& weights, const u32* codebooks, const Results& results, int rows) {
  ParkedIf<IS_CROWDED, 0> all_rows = rows;
  load_codebook(stream.codebook(), codebooks, stream.share[0].kind);
  pass.wait_for_inputs();
  if constexpr (!PRODUCER_FINDS_NORMS) stream.inverse_norms.find(operand, rows);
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
      end_span(sums, scale, stream, stream.share[index], results, first_row, min(all_rows - first_row, ROWS));
    }
  }
}

KERNEL(CONSUMER_THREADS + PRODUCER_THREADS, 1)
matmul(Frame pass, Weights weights, Operand operand, Results results, int slots, int slot_bytes, Pacing pacing,
       const u32* codebooks, RowRange range) {
  DYNAMIC_SHARED(memory);
  __shared__ Ring<CONSUMER_WARPS> ring;
  __shared__ Share share;
  __shared__ InverseNorms inverse_norms;
  __shared__ Barrier<1> operands[MAX_SLOTS];
  let_next_kernel_start();
  // A spare block holds its multiprocessor until the next kernel has been placed, whose blocks would all crowd onto it.
  if (EARLY_LAUNCH && blockIdx.x >= weights.blocks) {
    wait_for_earlier_kernels();
    __nanosleep(1000);
    return;
  }
  int rows = min(pass->rows - range.first, range.count);
  share.load(weights);
  if (threadIdx.x == CONSUMER_THREADS + 32) inverse_norms.ready.init();
  if constexpr (COPY_KIND == COPY_BULK) init_barriers(operands, slots);
  ring.init(slots);
  Stream stream{ring, share, inverse_norms, operands, memory, slots, slot_bytes};
  // The shuffle tells the compiler that a warp takes one branch.
  int warp = __shfl_sync(ALL_LANES, warp_index(), 0);
  if (warp < CONSUMER_WARPS) {
    if constexpr (TRADES_REGISTERS) take_registers<224>();
    consume(pass, operand, stream, weights, codebooks, results, rows);
  } else {
    if constexpr (TRADES_REGISTERS) give_up_registers<56>();
#if COPY_KIND == COPY_BULK
    if (warp == CONSUMER_WARPS + 1) produce_operand(stream, weights, operand, rows);
    else if (threadIdx.x == CONSUMER_THREADS) produce_weights(stream, weights, operand, rows, pacing);
#else
    produce(stream, weights, operand, rows, pacing);
#endif
  }
}
