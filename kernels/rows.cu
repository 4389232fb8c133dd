// What happens to rows between two matmuls. A warp owns one chunk of one row. Limited by latency, so several
// operations share one launch.
#include "common/swiglu.cuh"

// Chunks are dealt to the blocks in turn, row after row. With a block for each multiprocessor, all then have as much to
// load, however many of its rows a pass has.
INLINE int first_item() { return warp_index() * gridDim.x + blockIdx.x; }
INLINE int item_stride() { return blockDim.x / 32 * gridDim.x; }

// Each of these steps is optional, and null or zero when absent:
//     x = buffer (if `keep`) + product;   buffer = x (if there is a product);   copy = x;
//     operand = x, or its RMS norm if there is a `weight`.
// `gather` takes the rows of the buffer that the pass names as sources.
KERNEL(1024, 1) update_rows(Frame pass, float* buffer, int width, int keep, int gather, Product product, float* copy,
                            int copy_pitch, const float* weight, Operand operand) {
  let_next_kernel_start();
  int chunks = (width + CHUNK - 1) / CHUNK, items = pass->rows * chunks;
#pragma unroll 1
  for (int item = first_item(); item < items; item += item_stride()) {
    int row = item / chunks, chunk = item % chunks, column = chunk * CHUNK + 4 * lane_index();
    float* own = buffer + (u64)(gather ? pass->sources[row] : row) * width + column;
    float4 own_weight = weight && column < width ? load4(weight + column) : make_float4(1, 1, 1, 1), x = zero4();
    pass.wait_for_inputs();

    if (column < width) {
      if (keep) x = load4(own);
      if (product.data) store4(own, x = x + product.at4<8>(row, column));
      if (copy) store4(copy + (u64)row * copy_pitch + column, x);
    }
    if (operand.data) operand.store(row, chunk, x * own_weight);
    if (weight) {
      float squares = across_lanes(dot4(x, x), Sum());
      if (lane_index() == 0) operand.squares[chunk * MAX_ROWS + row] = squares;
    }
  }
}

// operand = silu(gate) ⊙ up, from a product of [gate | up] or of an interleaved matrix. A warp loads two chunks at a time.
template <bool IS_INTERLEAVED>
INLINE void swiglu_of(Frame pass, const Product& product, const Operand& operand) {
  let_next_kernel_start();
  int pairs = (operand.chunks + 1) / 2, items = pass->rows * pairs, width = operand.width;
#pragma unroll 1
  for (int item = first_item(); item < items; item += item_stride()) {
    int row = item / pairs, chunk = item % pairs * 2, lane = lane_index(), column = chunk * CHUNK + 4 * lane, columns[4];
#pragma unroll
    for (int i = 0; i < 4; i++)
      columns[i] = IS_INTERLEAVED ? min(chunk + i / 2, operand.chunks - 1) * INTERLEAVED_ROWS + i % 2 * CHUNK + 4 * lane
                                  : min(column + i / 2 * CHUNK, width - 4) + i % 2 * width;
    pass.wait_for_inputs();
    float4 fours[4];
    product.at4<2>(row, columns, fours);
#pragma unroll
    for (int i = 0; i < 2 && chunk + i < operand.chunks; i++) {
      float4 a = fours[2 * i], b = fours[2 * i + 1];
      if constexpr (IS_INTERLEAVED)
        operand.store_pairs(row, chunk + i, silu4(make_float4(a.x, a.y, b.x, b.y)) * make_float4(a.z, a.w, b.z, b.w), interleaved_word(lane), interleaved_word(32));
      else operand.store(row, chunk + i, column + i * CHUNK < width ? silu4(a) * b : zero4());
    }
  }
}

KERNEL(1024, 1) swiglu(Frame pass, Product product, Operand operand) { swiglu_of<false>(pass, product, operand); }
KERNEL(1024, 1) swiglu_interleaved(Frame pass, Product product, Operand operand) { swiglu_of<true>(pass, product, operand); }

// Gives a profile the end of the last kernel.
KERNEL(32, 1) end_of_pass(Frame pass) { pass.wait_for_inputs(); }
