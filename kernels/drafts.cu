// What only drafts do to rows, from one f32 buffer to another. Both kernels are limited by latency.
#include "common/pass.cuh"

// to = the RMS norm of from. A block owns one row; the rows of `to` are `pitch` apart.
KERNEL(256, 4) normalize_into(Frame pass, const float* from, int width, const float* weight, float epsilon, float* to,
                              int pitch) {
  let_next_kernel_start();
  int row = blockIdx.y;
  if (row >= pass->rows) return;
  from += (u64)row * width;
  to += (u64)row * pitch;
  pass.wait_for_inputs();

  float squares = 0;
  for (int column = threadIdx.x * 4; column < width; column += 1024) {
    float4 x = load4(from + column);
    squares = dot4(x, x, squares);
  }
  float scale = rsqrtf(across_block(squares, Sum()) / width + epsilon);
  for (int column = threadIdx.x * 4; column < width; column += 1024)
    store4(to + column, load4(from + column) * scale * load4(weight + column));
}

// to[r][c] (+)= the sum over the taps t that stay in its own text of (base[t][c] + dynamic[r][t][c / group]) × from[r - t][c].
// A thread owns four columns of one row, which share a group. The rows of `dynamic` are `pitch` apart.
KERNEL(256, 4) convolve_rows(Frame pass, const float* from, int width, const float* base, int taps,
                             const float* dynamic, int pitch, int group, float* to, int add) {
  let_next_kernel_start();
  int row = blockIdx.y, column = (blockIdx.x * 256 + threadIdx.x) * 4;
  if (row >= pass->rows || column >= width) return;
  int own_row = row - pass->owner(row)->first_row;
  dynamic += (u64)row * pitch + column / group;
  to += (u64)row * width + column;
  pass.wait_for_inputs();

  float4 sum = add ? load4(to) : zero4();
  for (int tap = 0; tap < taps && tap <= own_row; tap++) {
    float4 x = load4(from + (u64)(row - tap) * width + column);
    sum = sum + fma4(x, dynamic[tap * (width / group)], x * load4(base + tap * width + column));
  }
  store4(to, sum);
}
