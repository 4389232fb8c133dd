// Rounds weights and operands to int8, for a prompt's matmul. Limited by memory bandwidth. The host defines ROWS, EACH_TYPE
// and INT8 as for gemm.cu. int8/slab.cuh has the layout.
//
// A warp holds 16 rows of one chunk, as the left fragments of 8 steps of 16 columns. The tensor cores transform each step by
// multiplying it with a Hadamard matrix of 16, and three butterflies across the steps make that one of 128.
#include "gemm/schedule.cuh"
#include "int8/slab.cuh"

constexpr int STEPS = CHUNK / 16;

// Writes the rows as two groups of a slab, and returns the scales of the lane's row in each.
template <bool AS_FRAGMENTS>
INLINE float2 rotate_and_round(const u32 (&fragments)[STEPS][4], u8* slab, int first_group) {
  int lane = lane_index(), g = lane / 4;
  // Entry (k, j) of the matrix is negative if k & j has an odd number of bits.
  u32 signs = half_powers(0) ^ (__popc(lane % 4 * 2 & g) & 1 ? NEGATIVE : 0) ^ (u32)g << 31;
  float values[STEPS][2][4] = {};
#pragma unroll
  for (int i = 0; i < 2 * STEPS; i++) mma(values[i / 2][i % 2], fragments[i / 2], signs, i % 2 ? signs ^ NEGATIVE : signs);
#pragma unroll
  for (int distance = 1; distance < STEPS; distance *= 2)
#pragma unroll
    for (int i = 0; i < 8 * STEPS; i++) {
      if (i / 8 & distance) continue;
      float &low = values[i / 8][i / 4 % 2][i % 4], &high = values[i / 8 | distance][i / 4 % 2][i % 4], sum = low + high;
      high = low - high, low = sum;
    }

  float scales[2];
  u32 words[2][STEPS];
#pragma unroll
  for (int group = 0; group < 2; group++) {
    auto value = [&](int i) { return values[i / 4][i / 2 % 2][2 * group + i % 2]; };
    // The floor keeps the inverse of a row of zeros finite. Halves give no smaller value but zero.
    float peak = 0x1p-24f;
#pragma unroll
    for (int i = 0; i < 4 * STEPS; i++) peak = fmaxf(peak, fabsf(value(i)));
    peak = across_lanes<1, 4>(peak, Highest());
    float inverse = __fdividef(127, peak);
    // The matmul multiplies a scale with INTEGER_BASE, which is exact once the scale has given up two bits.
    scales[group] = __uint_as_float(__float_as_uint(peak * (1.0f / 127)) & ~3u);
    auto rounded = [&](int i) { return __float_as_uint(fmaf(value(i), inverse, INTEGER_BASE)); };
#pragma unroll
    for (int i = 0; i < 4 * STEPS; i += 4)
      words[group][i / 4] = __byte_perm(__byte_perm(rounded(i), rounded(i + 1), 0x40), __byte_perm(rounded(i + 2), rounded(i + 3), 0x40), 0x5410);
  }
#pragma unroll
  for (int piece = 0; piece < 4; piece++) {
    auto word = [&](int i) { return AS_FRAGMENTS ? words[i % 2][2 * piece + i / 2] : words[piece / 2][piece % 2 * 4 + i]; };
    *(uint4*)(slab + int8_values_at(first_group + piece / 2, piece % 2, lane)) = make_uint4(word(0), word(1), word(2), word(3));
  }
  return make_float2(scales[0], scales[1]);
}

// A block takes two bands and so many chunks, and each of its warps one strip.
KERNEL(TILE_THREADS, 2) round_weights(Frame pass, Gemm gemm, int chunks, int block_chunks, u8* slabs) {
  DYNAMIC_SHARED(memory);
  let_next_kernel_start();
  int warp = uniform_warp(), band = 2 * blockIdx.y + warp / BAND_STRIPS, lane = lane_index();
  const Strip& strip = gemm.strips[min(band, gemm.bands - 1) * BAND_STRIPS + warp % BAND_STRIPS];
  int kind = __shfl_sync(ALL_LANES, strip.kind, 0), first = blockIdx.x * block_chunks;
  auto record = [&](int chunk) { return gemm.records + strip.offset + (u64)chunk * strip.stride; };
  auto ask_for = [&](int chunk) {
    if (chunk < min(first + block_chunks, chunks) && lane * 128 < strip.record_bytes) prefetch_line(record(chunk) + lane * 128);
  };
  u32* codebook = (u32*)(memory + warp / BAND_STRIPS * gemm.codebook_bytes);
  load_band_codebook(codebook, gemm, kind);
  ask_for(first), ask_for(first + 1);
  // The matmul before this may still be reading the slabs.
  pass.wait_for_inputs();
  if (band >= gemm.bands) return;
  Parked<0> own_band = band;
  Parked<1> end = min(first + block_chunks, chunks);
  Parked<2> own_kind = kind;
#pragma unroll 1
  for (int chunk = first; chunk < end; chunk++) {
    ask_for(chunk + 2);
    u32 fragments[2][STEPS][4];
    auto hold = [&](int quarter, const Quarter& weights) {
#pragma unroll
      for (int i = 0; i < 16; i++) fragments[i / 4 % 2][2 * quarter + i / 8][i % 4] = weights.pairs[i / 8][i / 4 % 2][i % 4];
    };
    switch (__shfl_sync(ALL_LANES, (int)own_kind, 0)) {
#define EXPAND_RECORD(code, Type, first, end) case code: expand<Type>(record(chunk), codebook, hold); break;
      EACH_TYPE(EXPAND_RECORD)
      default: __builtin_unreachable();
    }
    u8* slab = slabs + int8_slab_at(own_band, chunks, chunk);
#pragma unroll
    for (int m = 0; m < 2; m++) {
      float2 scales = rotate_and_round<MMA_KIND != MMA_WARPGROUP>(fragments[m], slab, weight_group(warp % BAND_STRIPS, m));
      // Neither side's transform is normalised, so together they have multiplied each dot product by CHUNK.
      if (lane % 4 == 0) ((float2*)(slab + weight_scales_at(warp % BAND_STRIPS, lane)))[m] = make_float2(scales.x / CHUNK, scales.y / CHUNK);
      scheduling_fence();
    }
  }
}

// A block takes one slab, and each of its warps 16 rows.
KERNEL(256, 2) round_operand(Frame pass, Operand operand, u8* slabs) {
  let_next_kernel_start();
  int chunk = blockIdx.x, group = 2 * warp_index(), row = blockIdx.y * INT8_ROWS + 8 * group, lane = lane_index(), g = lane / 4;
  bool has_work = row + 16 > pass->first_late_row && row < pass->rows;
  pass.wait_for_inputs();
  if (!has_work) return;
  const u8* from = operand.chunk_at(row, chunk);
  const signed char* exponents = (const signed char*)from + row % SLAB_ROWS + g;
  const u32* words = (const u32*)(from + EXPONENT_BYTES + row % SLAB_ROWS / 8 * GROUP_BYTES) + lane;
  u32 fragments[STEPS][4];
#pragma unroll
  for (int i = 0; i < 4 * STEPS; i++) fragments[i / 4][i % 4] = words[i % 2 * GROUP_BYTES / 4 + i / 2 * 32];
  float first = power_of_two(exponents[0]), second = power_of_two(exponents[8]);
  u8* slab = slabs + int8_slab_at(blockIdx.y, operand.chunks, chunk);
  float2 scales = rotate_and_round<false>(fragments, slab, group);
  float* own = (float*)(slab + operand_scales_at(group, g / 2)) + g % 2;
  if (lane % 4 == 0) own[0] = scales.x * first, own[2] = scales.y * second;
}
