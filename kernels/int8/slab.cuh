// How a prompt's matmul in int8 finds its weights and its operand. Both have one form.
//
// A *slab* is 128 rows × one chunk of 128 columns: a band of weights, or a tile's rows of the operand. It holds
//
//     512 bytes          a scale for each row, in f32
//     1024 bytes × 16    for each *group* of 8 rows, their values
//
// A row's values are its chunk after a Hadamard transform, rounded to int8. The transform keeps dot products, and spreads an
// outlier over the whole chunk, where it would otherwise leave the other columns no precision.
#include "common/mma.cuh"
#include "common/registers.cuh"

constexpr int INT8_ROWS = 128, INT8_SCALE_BYTES = 4 * INT8_ROWS, INT8_GROUP_BYTES = 8 * CHUNK;
constexpr int INT8_SLAB_BYTES = INT8_SCALE_BYTES + INT8_ROWS * CHUNK;

// So many neighbouring chunks of a row share a scale. A warpgroup's tensor cores are so quick that scaling their sums for each
// chunk would take half as long again. A last chunk that is alone gets a neighbour, which is zero in the operand.
// Mirrors `scale_chunks` in src/backend/cuda/translate/int8.rs.
constexpr int SCALE_CHUNKS = MMA_KIND == MMA_WARPGROUP ? 2 : 1;
INLINE int slab_chunks(int chunks) { return (chunks + SCALE_CHUNKS - 1) / SCALE_CHUNKS * SCALE_CHUNKS; }

// The f32 with these bits is 1.5 × 2^23, whose last place is worth one. So adding an integer below 2^22 to either adds it to both.
constexpr u32 INTEGER_BITS = 0x4b400000;
constexpr float INTEGER_BASE = 0x1.8p23f;

// Slabs lie row after row of slabs, and within that chunk after chunk.
INLINE u64 int8_slab_at(int slab, int chunks, int chunk) { return ((u64)slab * chunks + chunk) * INT8_SLAB_BYTES; }

// Lane 4g + t has 16 values of row g in each half of a group. The order of columns is free, as both sides share it, so it is
// the one in which they are quickest to read: as matrices of 8 rows × 16 bytes for a warpgroup, and otherwise lane by lane.
// For a warp, the four halves of two groups of weights are dealt out anew, as the left fragments of four steps.
INLINE u32 int8_values_at(u32 group, u32 half, u32 lane) {
  return INT8_SCALE_BYTES + group * INT8_GROUP_BYTES + half * 512 + (MMA_KIND == MMA_WARPGROUP ? lane % 4 * 8 + lane / 4 : lane) * 16;
}

// Half m of a strip of weights is two groups, as in the sums of gemm/schedule.cuh. One half of a band's four strips lies together.
INLINE u32 weight_group(u32 strip, u32 m) { return 8 * m + 2 * strip; }

// The scales of a lane's four weight rows are one float4 of their slab. So are those of its rows in two groups of the operand.
INLINE u32 weight_scales_at(u32 strip, u32 lane) { return 16 * (8 * strip + lane / 4); }
INLINE u32 operand_scales_at(u32 group, u32 t) { return 32 * group + 16 * t; }
