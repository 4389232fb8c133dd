// SwiGLU in a matmul's registers, for a matrix whose gates and ups are *interleaved*.
//
// Such a matrix is stored in tiles of 8 strips, each with the gates and the ups of one chunk of the hidden operand. Of a lane's
// four weight rows, the first two are the gates of neighbouring columns and the others their ups. Those columns are chosen so
// that a warp writes two whole matrices of the operand (common/registers.cuh).
#include "common/registers.cuh"

constexpr int INTERLEAVED_ROWS = 2 * CHUNK;

// The column of its chunk that a row of a tile belongs to.
INLINE int interleaved_column(int row) { return row / 4 % 4 * 32 + row / 32 * 4 + row / 16 % 2 * 2 + row % 2; }
INLINE bool is_interleaved_up(int row) { return row & 2; }
// The word of the operand's matrices that four rows of a tile give.
INLINE int interleaved_word(int four) { return four / 4 * 32 + four % 4; }

// The shared memory in which the warps agree on each row's exponent. Mirrors `peak_bytes` in src/backend/cuda/translate/matmul.rs.
template <int GROUPS>
struct Peaks {
  float of_warp[8 * GROUPS][8];
  float factors[8 * GROUPS];
};

// hidden = silu(gate) ⊙ up, by a tile's 8 warps, with the bits that `Operand::store` would give. The sums are laid out as in
// matmul/sums.cuh, for rows of one slab or of two. `has(row, near)` says whether the row `row + near` is to be stored.
template <int GROUPS, class Has>
INLINE void store_interleaved(float (&sums)[2][GROUPS][4], Peaks<GROUPS>& peaks, const Operand& hidden, int chunk, int first_row, Has has) {
  int thread = opaque(threadIdx.x), warp = thread / 32, g = thread % 32 / 4, near = thread % 4 * 2;
#pragma unroll
  for (int n = 0; n < GROUPS; n++) {
    float(&own)[4] = sums[0][n];
#pragma unroll
    for (int i = 0; i < 4; i++) own[i] = own[i] * sigmoid(own[i]) * sums[1][n][i];
    // A lane's first shuffle brings one of its two rows, and leaves the other to its neighbour.
    float first = fmaxf(fabsf(own[0]), fabsf(own[2])), second = fmaxf(fabsf(own[1]), fabsf(own[3]));
    float peak = fmaxf(g % 2 ? second : first, __shfl_xor_sync(ALL_LANES, g % 2 ? first : second, 4));
    peak = across_lanes<8, 32>(peak, Highest());
    if (g < 2) peaks.of_warp[8 * n + near + g][warp] = peak;
  }
  sync_first_threads(256);
  if (thread < 8 * GROUPS) {
    int exponent = exponent_for(fmaxf(magnitude4(load4(peaks.of_warp[thread])), magnitude4(load4(peaks.of_warp[thread] + 4))));
    peaks.factors[thread] = power_of_two(-exponent);
    if (has(thread / 32 * 32, thread % 32)) hidden.chunk_at(first_row + thread, chunk)[thread % SLAB_ROWS] = exponent;
  }
  sync_first_threads(256);
  u8* corner = hidden.chunk_at(first_row, chunk) + EXPONENT_BYTES + 4 * interleaved_word(thread / 4) + near * 16;
#pragma unroll
  for (int n = 0; n < GROUPS; n++) {
    float2 factors = *(const float2*)(peaks.factors + 8 * n + near);
    u8* group = corner + 8 * n / SLAB_ROWS * hidden.chunks * CHUNK_BYTES + n % (SLAB_ROWS / 8) * GROUP_BYTES;
#pragma unroll
    for (int i = 0; i < 2; i++) {
      float factor = i ? factors.y : factors.x;
      if (has(8 * n + i, near)) *(u32*)(group + 16 * i) = pack_halves(sums[0][n][i] * factor, sums[0][n][i + 2] * factor);
    }
  }
}
