// The matmul in int8 for a pass of few rows, such as a prompt's tail. It gives the bits of gemm.cu, but rounds the weights
// in registers, and reaches all multiprocessors even with a narrow matrix. Limited by the instructions that round.
//
// A block owns one strip, and its warps take a chunk each. Only the sums' last step has an order, so the warps leave their
// chunks' terms in shared memory, and each thread adds up those of four results.
#include "gemm/schedule.cuh"
#include "int8/rounding.cuh"

// Mirrors `FEW_ROWS` in src/backend/cuda/translate/gemm.rs.
constexpr int FEW_ROWS = 96, TERM_ROWS = TILE_THREADS / 8;

// By warp: the integer sums of each row's fours of columns, and both sides' scales.
struct Terms {
  uint4 sums[TILE_WARPS][TERM_ROWS][8];
  float4 of_weights[TILE_WARPS][8];
  float of_rows[TILE_WARPS][TERM_ROWS];

  // The exclusive-or spreads the four rows that a warp writes at once over the banks.
  INLINE uint4& at(u32 warp, u32 row, u32 four) { return sums[warp][row][four ^ (row & 6)]; }

  // Adds one thread's terms of the chunks that share a scale, from that of `warp` on.
  INLINE float4 add(float4 sum, int warp, u32 row, u32 four) {
    uint4 total = make_uint4(INTEGER_BITS, INTEGER_BITS, INTEGER_BITS, INTEGER_BITS);
#pragma unroll
    for (int i = 0; i < SCALE_CHUNKS; i++) {
      uint4 own = at(warp + i, row, four);
      total = make_uint4(total.x + own.x, total.y + own.y, total.z + own.z, total.w + own.w);
    }
    float4 scales = of_weights[warp][four];
    auto term = [&](int i) { return (__uint_as_float(one_of(total, i)) - INTEGER_BASE) * one_of(scales, i); };
    return fma4(make_float4(term(0), term(1), term(2), term(3)), of_rows[warp][row], sum);
  }
};

// A lane's share of TERM_ROWS rows of one chunk. All their loads share a round trip to L2.
struct FewRows {
  uint4 halves[TERM_ROWS / 8][2];
  float scale;
  int count;

  // Only the first `count` rows matter.
  INLINE FewRows(const Operand& operand, u32 first, int count, int chunk) : count(__shfl_sync(ALL_LANES, count, 0)) {
    u32 lane = opaque(threadIdx.x) % 32, group = first % INT8_ROWS / 8;
    const u8 *slab = operand.data + int8_slab_at(first / INT8_ROWS, operand.chunks, chunk), *own = slab + int8_values_at(group, 0, lane);
#pragma unroll
    for (int i = 0; i < TERM_ROWS / 4; i++) halves[i / 2][i % 2] = i / 2 * 8 < count ? *(const uint4*)(own + 512 * i) : make_uint4(0, 0, 0, 0);
    scale = ((const float*)(slab + operand_scales_at(group + lane / 16 * 2, lane % 8 / 2)))[lane % 16 / 8 * 2 + lane % 2];
  }

  INLINE void leave_terms(Terms& terms, const Rounded (&weights)[2]) const {
    u32 thread = opaque(threadIdx.x), warp = thread / 32, lane = thread % 32;
    uint4* corner = &terms.at(warp, lane % 4 * 2, lane / 4);
#pragma unroll
    for (int n = 0; n < TERM_ROWS / 8; n++) {
      if (n == 2 && count <= 16) break;
      int sums[2][4] = {};
#pragma unroll
      for (int i = 0; i < 8; i++) {
        uint4 a = weights[i % 2].piece<true>(i / 2), b = halves[n][i / 4];
        mma_int8(sums[i % 2], {a.x, a.y, a.z, a.w}, one_of(b, i / 2 % 2 * 2), one_of(b, i / 2 % 2 * 2 + 1));
      }
#pragma unroll
      for (int i = 0; i < 2; i++) corner[8 * (8 * n + i)] = make_uint4(sums[0][i], sums[0][i + 2], sums[1][i], sums[1][i + 2]);
    }
    if (lane % 4 == 0) terms.of_weights[warp][lane / 4] = make_float4(weights[0].scales[0], weights[0].scales[1], weights[1].scales[0], weights[1].scales[1]);
    terms.of_rows[warp][lane] = scale;
  }
};

// The weights have so many `chunks`, and the operand those of its slabs.
KERNEL(TILE_THREADS, 2) multiply_few(Frame pass, Gemm gemm, Operand operand, Product product, int chunks) {
  DYNAMIC_SHARED(codebook);
  __shared__ Terms terms;
  // The sums wait here, as rounding takes every register.
  __shared__ float4 sums[FEW_ROWS / TERM_ROWS][TILE_THREADS];
  let_next_kernel_start();
  __shared__ Strip strip;
  if (gemm.strips[blockIdx.x].columns == 0) return;
  if (threadIdx.x == 0) strip = gemm.strips[blockIdx.x];
  __syncthreads();
  Records records{gemm, strip, chunks};
  records.prefetch(warp_index(), chunks);
  load_codebook((u32*)codebook, gemm.codebooks, strip.kind);
#pragma unroll
  for (int part = 0; part < FEW_ROWS / TERM_ROWS; part++) sums[part][threadIdx.x] = zero4();
  Parked<0> rows = pass->rows;
  pass.wait_for_inputs();

#pragma unroll 1
  for (int first = 0; first < operand.chunks; first += TILE_WARPS) {
    // A warp beyond the last chunk repeats it.
    auto chunk = [&] { return min(first + (int)opaque(threadIdx.x) / 32, operand.chunks - 1); };
    records.prefetch(chunk() + TILE_WARPS, chunks);
    u32 fragments[2][STEPS][4];
    expand_fragments(fragments, strip.kind, records.at(chunk()), (const u32*)codebook);
    Rounded weights[2];
#pragma unroll
    for (int m = 0; m < 2; m++) weights[m] = round_weight_rows(fragments[m], m);
#pragma unroll 1
    for (int done = 0; done < rows; done += TERM_ROWS) {
      FewRows own(operand, done, rows - done, chunk());
      __syncthreads();
      own.leave_terms(terms, weights);
      __syncthreads();
      u32 thread = opaque(threadIdx.x);
      float4 sum = sums[done / TERM_ROWS][thread];
#pragma unroll
      for (int warp = 0; warp < TILE_WARPS; warp += SCALE_CHUNKS)
        if (first + warp < operand.chunks) sum = terms.add(sum, warp, thread / 8, thread % 8);
      sums[done / TERM_ROWS][thread] = sum;
    }
  }

  int column = threadIdx.x % 8 * 4;
  for (int own = threadIdx.x / 8; own < rows; own += TERM_ROWS) {
    float4 four = sums[own / TERM_ROWS][threadIdx.x] * load4(gemm.row_scales + strip.first_scale + column);
#pragma unroll
    for (int i = 0; i < 4; i++)
      if (column + i < strip.columns) product.row_at(own)[strip.column + column + i] = one_of(four, i);
  }
}
