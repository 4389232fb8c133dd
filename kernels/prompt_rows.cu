// What happens to a prompt's rows between two matmuls. There are rows enough for a block to own a whole one, so an RMS
// norm is finished here, and leaves nothing for the matmul to divide by. Limited by memory bandwidth.
#include "common/registers.cuh"

// Each of these steps is optional, and null or zero when absent:
//     x = buffer (if `keep`) + product;   buffer = x (if there is a product);   copy = x;
//     operand = x, or its RMS norm if there is a `weight`.
// `gather` takes the rows of the buffer that the pass names as sources.
KERNEL(256, 6) update_prompt_rows(Frame pass, float* buffer, int width, int keep, int gather, Product product, float* copy,
                                  int copy_pitch, const float* weight, Operand operand) {
  let_next_kernel_start();
  int row = blockIdx.y, first = threadIdx.x * 4;
  if (row >= pass->rows) return;
  buffer += (u64)(gather ? pass->sources[row] : row) * width;
  pass.wait_for_inputs();

  float squares = 0;
  for (int column = first; column < width && (product.data || copy || weight); column += 1024) {
    float4 x = keep ? load4(buffer + column) : zero4();
    if (product.data) store4(buffer + column, x = x + product.at4<1>(row, column));
    if (copy) store4(copy + (u64)row * copy_pitch + column, x);
    squares = dot4(x, x, squares);
  }
  float scale = weight ? rsqrtf(across_block(squares, Sum()) / width + operand.epsilon) : 1;
  for (int column = first; column / CHUNK < operand.chunks; column += 1024) {
    float4 x = column < width ? load4(buffer + column) : zero4();
    if (weight && column < width) x = x * scale * load4(weight + column);
    operand.store(row, column / CHUNK, x);
  }
}
