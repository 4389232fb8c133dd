// The logits of the tokens that `choose` has listed, worked out again with another matrix. The host defines TYPE, the one type of
// that matrix, which has no codebook. Limited by latency.
#include "common/choices.cuh"
#include "common/gumbel.cuh"
#include "common/registers.cuh"
#include "common/strip.cuh"
#include "weights/k.cuh"
#include "weights/short.cuh"

// Mirrors `RESCORED` in src/backend/rescoring.rs.
constexpr int RESCORED = 32;

// The dot product of one weight row and one row of the operand, over 32 columns.
INLINE float quarter_product(const u8* record, int weight_row, const u8* chunk, int row, int t) {
  int lane = QUADPAIRS ? weight_row : weight_row / 4 * 4 + t, own = QUADPAIRS ? t : weight_row % 4;
  uint4 planes[TYPE::BITS];
#pragma unroll
  for (int plane = 0; plane < TYPE::BITS; plane++) planes[plane] = ((const uint4*)record)[plane * 32 + lane];
  auto scales = TYPE::scales(record + TYPE::BITS * 512, lane);
  const u32* words = (const u32*)(chunk + EXPONENT_BYTES + row / 8 * GROUP_BYTES + row % 8 * 16) + t;
  float sum = 0;
#pragma unroll
  for (int pair = 0; pair < 16; pair++) {
    auto of_row = [&](int r) { return TYPE::weight_pair(planes, scales, r, pair, nullptr); };
    float2 weights = unpack_halves(one_of(make_uint4(of_row(0), of_row(1), of_row(2), of_row(3)), own)), values = unpack_halves(words[32 * pair]);
    sum = fmaf(weights.y, values.y, fmaf(weights.x, values.x, sum));
  }
  return sum * power_of_two((signed char)chunk[row]);
}

// A block owns one rank (x) of one row (y). The results follow the last row's choices, as [row][RESCORED].
KERNEL(256, 2) rescore(Frame pass, const u8* records, const float* row_scales, const Strip* strips, Operand operand, uint2* choices) {
  let_next_kernel_start();
  int rank = blockIdx.x, row = blockIdx.y, pitch = CHOICE_HEAD + pass->top;
  if (row >= pass->rows || rank >= pass->top) return;
  const Member* member = pass->owner(row);
  pass.wait_for_inputs();
  u32 token = choices[row * pitch + CHOICE_HEAD + rank].x;
  const Strip& strip = strips[token / STRIP_ROWS];
  float sum = 0, squares = 0;
  for (int chunk = threadIdx.x / 4; chunk < operand.chunks; chunk += 64) {
    const u8* record = records + strip.offset + (u64)chunk * strip.stride;
    sum += quarter_product(record, token % STRIP_ROWS, operand.chunk_at(row, chunk), row % SLAB_ROWS, threadIdx.x % 4);
    if (operand.squares && threadIdx.x % 4 == 0) squares += operand.squares[chunk * MAX_ROWS + row];
  }
  float logit = across_block(sum, Sum()) * row_scales[token];
  if (operand.squares) logit *= rsqrtf(across_block(squares, Sum()) / operand.width + operand.epsilon);
  if (member->rule == SHARED_NOISE) logit = logit / member->temperature + gumbel(pass->noise[row], token);
  if (threadIdx.x == 0) ((float*)(choices + pass->rows * pitch))[row * RESCORED + rank] = logit;
}
