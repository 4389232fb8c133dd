// What happens to a prompt's rows between two matmuls. There are rows enough for a block to own a whole one, so an RMS
// norm is finished here, and leaves nothing for the matmul to divide by. Limited by memory bandwidth.
#include "common/registers.cuh"

// A thread loads from so many places before it stores, since each load is a round trip.
constexpr int AT_ONCE = 3, STRIDE = 1024;

// Each of these steps is optional, and null or zero when absent:
//     x = buffer (if `keep`) + product;   buffer = x (if there is a product);   copy = x;
//     operand = x, or its RMS norm if there is a `weight`.
// `gather` takes the rows of the buffer that the pass names as sources.
KERNEL(256, 4) update_prompt_rows(Frame pass, float* buffer, int width, int keep, int gather, Product product, float* copy,
                                  int copy_pitch, const float* weight, Operand operand) {
  let_next_kernel_start();
  int row = blockIdx.y, first = threadIdx.x * 4;
  if (row >= pass->rows) return;
  buffer += (u64)(gather ? pass->sources[row] : row) * width;
  pass.wait_for_inputs();

  float squares = 0;
  for (int from = first; from < width && (product.data || copy || weight); from += AT_ONCE * STRIDE) {
    int columns[AT_ONCE];
    float4 kept[AT_ONCE], sums[AT_ONCE];
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++) columns[i] = min(from + i * STRIDE, width - 4), kept[i] = keep ? load4(buffer + columns[i]) : zero4();
    if (product.data) product.at4<2>(row, columns, sums);
#pragma unroll
    for (int i = 0, column = from; i < AT_ONCE && column < width; i++, column += STRIDE) {
      float4 x = kept[i];
      if (product.data) store4(buffer + column, x = x + sums[i]);
      if (copy) store4(copy + (u64)row * copy_pitch + column, x);
      squares = dot4(x, x, squares);
    }
  }
  float scale = weight ? rsqrtf(across_block(squares, Sum()) / width + operand.epsilon) : 1;
  for (int from = first; from / CHUNK < operand.chunks; from += AT_ONCE * STRIDE) {
    float4 normed[AT_ONCE];
#pragma unroll
    for (int i = 0, column = from; i < AT_ONCE; i++, column += STRIDE) {
      normed[i] = column < width ? load4(buffer + column) : zero4();
      if (weight && column < width) normed[i] = normed[i] * scale * load4(weight + column);
    }
#pragma unroll
    for (int i = 0, column = from; i < AT_ONCE && column / CHUNK < operand.chunks; i++, column += STRIDE) operand.store(row, column / CHUNK, normed[i]);
  }
}
