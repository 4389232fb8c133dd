// Rounds weights and operands to int8, for a prompt's matmul. Limited by memory bandwidth. The host defines ROWS, EACH_TYPE
// and INT8 as for gemm.cu. int8/slab.cuh has the layout.
#include "gemm/schedule.cuh"
#include "int8/few.cuh"
#include "int8/rounding.cuh"

// A block takes one band (y) and so many chunks (x). Two neighbouring warps take a strip, and its chunks in turn.
// If it `follows_gemm`, that of the matrix's wider types, it runs beside that kernel, which leaves most multiprocessors idle.
KERNEL(TILE_THREADS, 2) round_weights(Frame pass, Gemm gemm, int chunks, int block_chunks, int follows_gemm, u8* slabs) {
  DYNAMIC_SHARED(codebook);
  let_next_kernel_start();
  auto own_strip = [] { return opaque(threadIdx.x) / 64; };
  const Strip& strip = gemm.strips[blockIdx.y * BAND_STRIPS + own_strip()];
  int first = blockIdx.x * block_chunks + uniform_warp() % 2, end = min((int)(blockIdx.x + 1) * block_chunks, slab_chunks(chunks)), lane = lane_index();
  Records records{gemm, strip, chunks};
  load_codebook((u32*)codebook, gemm.codebooks, strip.kind);
  records.prefetch(first, end), records.prefetch(first + 2, end);
  // Other kernels before this may still be reading the slabs' memory. One block always waits, as the next kernel waits only for this one.
  if (!follows_gemm || blockIdx.x + blockIdx.y == 0) pass.wait_for_inputs();
  Parked<0> kind = strip.kind;
#pragma unroll 1
  for (int chunk = first; chunk < end; chunk += 2) {
    records.prefetch(chunk + 4, end);
    u32 fragments[2][STEPS][4];
    expand_fragments(fragments, kind, records.at(chunk), (const u32*)codebook);
    u8* slab = slabs + int8_slab_at(blockIdx.y, slab_chunks(chunks), chunk);
#pragma unroll
    for (int m = 0; m < 2; m++) {
      Rounded rounded = round_weight_rows(fragments[m], m);
      rounded.store<MMA_KIND != MMA_WARPGROUP>(slab, weight_group(own_strip(), m));
      if (lane % 4 == 0) ((float2*)(slab + weight_scales_at(own_strip(), lane)))[m] = make_float2(rounded.scales[0], rounded.scales[1]);
    }
  }
}

// A block takes 64 rows (y) of two chunks (x), and each of its warps 16 rows of one.
KERNEL(256, 2) round_operand(Frame pass, Operand operand, u8* slabs) {
  let_next_kernel_start();
  int chunk = 2 * blockIdx.x + uniform_warp() % 2, row = 64 * blockIdx.y + warp_index() / 2 * 16, lane = lane_index(), g = lane / 4;
  bool has_work = 64 * blockIdx.y < pass->rows && chunk < slab_chunks(operand.chunks);
  pass.wait_for_inputs();
  if (!has_work) return;
  bool is_inside = chunk < operand.chunks;
  const u8* from = operand.chunk_at(row, min(chunk, operand.chunks - 1));
  const signed char* exponents = (const signed char*)from + row % SLAB_ROWS + g;
  const u32* words = (const u32*)(from + EXPONENT_BYTES + row % SLAB_ROWS / 8 * GROUP_BYTES) + lane;
  u32 fragments[STEPS][4];
#pragma unroll
  for (int i = 0; i < 4 * STEPS; i++) fragments[i / 4][i % 4] = is_inside ? words[i % 2 * GROUP_BYTES / 4 + i / 2 * 32] : 0;
  Rounded rounded = round_operand_rows(fragments, make_float2(power_of_two(exponents[0]), power_of_two(exponents[8])));
  u8* slab = slabs + int8_slab_at(row / INT8_ROWS, slab_chunks(operand.chunks), chunk);
  int group = row % INT8_ROWS / 8;
  rounded.store<false>(slab, group);
  float* own = (float*)(slab + operand_scales_at(group, g / 2)) + g % 2;
  if (lane % 4 == 0) own[0] = rounded.scales[0], own[2] = rounded.scales[1];
}
