// Repacks rows of one GGUF type (TYPE, defined by the host) into the records of weights/record.cuh. Runs once, at load.
//
// A block owns one strip. Records are ordered [tile][chunk][strip of the tile], so that what a matmul block needs for
// one chunk is contiguous. Padding repeats the last row and columns: such rows are never stored, and such columns
// meet zeros in the operand.
#include "common/swiglu.cuh"
#include "weights/k.cuh"
#include "weights/lattice.cuh"
#include "weights/short.cuh"

// The power of two that brings a row's peak into [2^14, 2^15).
INLINE float row_factor(const u8* row, int blocks) {
  float peak = 0;
  for (int block = lane_index(); block < blocks; block += 32) peak = fmaxf(peak, TYPE::peak(row + block * TYPE::BLOCK_BYTES));
  int exponent = (__float_as_uint(across_lanes(peak, Highest())) >> 23) - 127;
  return power_of_two(max(-100, min(14 - exponent, 100)));
}

// `source` holds `rows` rows, starting with strip `first_strip` of a run of `strips`. Further matrices of that shape (y),
// as of several experts, follow at the two strides. To be interleaved, the rows are whole tiles' gates and then their ups.
KERNEL(256, 1) repack(const u8* source, u8* records, float* row_scales, int rows, int columns, int first_strip,
                      int strips, int tile_strips, u32 source_stride, u32 stride, int interleaves) {
  __shared__ float factors[STRIP_ROWS];
  source += (u64)blockIdx.y * source_stride, records += (u64)blockIdx.y * stride, row_scales += (u64)blockIdx.y * stride / 4;
  int lane = lane_index(), blocks = columns / TYPE::BLOCK_VALUES, chunks = (columns + CHUNK - 1) / CHUNK;
  int strip = first_strip + blockIdx.x, tile_start = strip - strip % tile_strips;
  auto source_row = [&](int row) {
    row = min((int)blockIdx.x * STRIP_ROWS + row, rows - 1);
    if (interleaves) row = is_interleaved_up(row) * (rows / 2) + row / INTERLEAVED_ROWS * CHUNK + interleaved_column(row % INTERLEAVED_ROWS);
    return source + (u64)row * blocks * TYPE::BLOCK_BYTES;
  };

  for (int row = warp_index(); row < STRIP_ROWS; row += 8) {
    float factor = row_factor(source_row(row), blocks);
    if (lane == 0) factors[row] = factor, row_scales[strip * STRIP_ROWS + row] = 1 / factor;
  }
  __syncthreads();

  for (int chunk = warp_index(); chunk < chunks; chunk += 8) {
    u64 index = (u64)tile_start * chunks + chunk * min(tile_strips, strips - tile_start) + strip - tile_start;
    u8* record = records + index * RECORD_BYTES<TYPE>;
    SourceRows own;
#pragma unroll
    for (int r = 0; r < 4; r++) {
      int row = QUADPAIRS ? lane : lane / 4 * 4 + r;
      int first = min(chunk * CHUNK + (QUADPAIRS ? r : lane % 4) * 32, (columns - 1) / 32 * 32);
      own.blocks[r] = source_row(row) + first / TYPE::BLOCK_VALUES * TYPE::BLOCK_BYTES;
      own.factors[r] = factors[row], own.groups[r] = first % TYPE::BLOCK_VALUES / 32, own.columns[r] = columns - first;
    }
    TYPE::pack(record, own);
  }
}
