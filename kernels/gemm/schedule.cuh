// Which block multiplies what. There is one block per multiprocessor, and tiles go to the blocks in waves.
//
// A last wave that is partly filled would leave multiprocessors idle. So the chunks of the last two waves are dealt out
// evenly (stream-K), and a tile may be begun by one block and finished by the next:
//
//     tiles      [ 0          ][ 1          ][ 2          ][ 3          ]
//     blocks     [ 0               ][ 1                ][ 2             ]
//
// The second block goes on from the first one's sums, so the order of the additions is that of an uncut tile. Each block
// takes its pieces from right to left, and so has handed on its sums before its neighbour needs them.
#include "common/relay.cuh"
#include "common/strip.cuh"
#include "int8/slab.cuh"
#include "matmul/expand.cuh"

constexpr int BAND_STRIPS = 4, TILE_WARPS = 2 * BAND_STRIPS, TILE_THREADS = 32 * TILE_WARPS;
constexpr int TILE_GROUPS = ROWS / 8;

struct TileSums {
  // [m][n][i] belongs to weight row 4g + 2m + i / 2 of the warp's strip, and to operand row 8n + 2t + i % 2.
  float sums[2][TILE_GROUPS][4];
  // With warpgroups, the operand's exponents that the sums have yet to be scaled by, as in matmul/sums.cuh.
  u32 exponents;
};

// A block's place in the relay also has room for the exponents.
constexpr int RELAYED_FOURS = 2 * TILE_GROUPS + 1;

INLINE void hand_on(const TileSums& tile, const Relay& relay) {
  float4* to = relay.own_sums(blockIdx.x, RELAYED_FOURS);
#pragma unroll
  for (int i = 0; i < 2 * TILE_GROUPS; i++) to[i * TILE_THREADS] = as_float4(tile.sums[i % 2][i / 2]);
  if (MMA_KIND == MMA_WARPGROUP) *(u32*)(to + 2 * TILE_GROUPS * TILE_THREADS) = tile.exponents;
  relay.announce(blockIdx.x);
}

INLINE void take_over(TileSums& tile, const Relay& relay) {
  relay.await(blockIdx.x - 1);
  const float4* from = relay.own_sums(blockIdx.x - 1, RELAYED_FOURS);
#pragma unroll
  for (int i = 0; i < 2 * TILE_GROUPS; i++) {
    float4 four = from[i * TILE_THREADS];
#pragma unroll
    for (int j = 0; j < 4; j++) tile.sums[i % 2][i / 2][j] = one_of(four, j);
  }
  if (MMA_KIND == MMA_WARPGROUP) tile.exponents = *(const u32*)(from + 2 * TILE_GROUPS * TILE_THREADS);
}

struct Gemm {
  const u8* records;
  const float* row_scales;
  const Strip* strips;
  const u32* codebooks;
  Relay relay;
  int bands;
  // How shared memory is divided: the stages, the bytes of one band's records, and those of its codebook.
  int stages, band_bytes, codebook_bytes;
};
MIRRORED(Gemm);

// Some chunks of one tile.
struct Piece {
  int first_band, bands;  // no bands after the block's last piece
  int first_row, rows;
  int first_chunk, end_chunk;

  // Whether the tile has the row `row + near`, where only `near` differs between lanes.
  INLINE bool has(int row, int near) const { return row < rows - near; }
  // In int8, two warpgroups share a lone band, and each takes one half m of its strips.
  INLINE bool shares_band() const { return INT8 && MMA_KIND == MMA_WARPGROUP && bands == 1; }
  INLINE bool has_work() const { return shares_band() || uniform_warp() < bands * BAND_STRIPS; }
  INLINE const Strip& strip(const Gemm& gemm, int index) const {
    return gemm.strips[first_band * BAND_STRIPS + index % (bands * BAND_STRIPS)];
  }
  INLINE const Strip& own_strip(const Gemm& gemm) const { return strip(gemm, opaque(threadIdx.x) / 32); }
};

INLINE Piece piece_of_block(const Gemm& gemm, int chunks, int rows, bool pairs_bands, int index) {
  // A tile is never cut between chunks that share a scale.
  constexpr int TOGETHER = INT8 ? SCALE_CHUNKS : 1;
  chunks /= TOGETHER;
  u32 blocks = gridDim.x, block = blockIdx.x, row_tiles = (opaque(rows) + ROWS - 1) / ROWS;
  // A short pass over a narrow matrix reaches more multiprocessors with one band to a tile.
  u32 tile_bands = !opaque(pairs_bands) && gemm.bands * row_tiles <= blocks ? 1 : 2;
  u32 tiles = (gemm.bands + tile_bands - 1) / tile_bands * row_tiles, waves = max((int)(tiles / blocks) - 1, 0);
  int tile = index * blocks + block, first_chunk = 0, end_chunk = chunks;
  if (tiles <= blocks) {
    if (tile >= tiles) return {};
  } else if (index >= waves) {
    u32 dealt = (tiles - waves * blocks) * chunks;
    int begin = block * dealt / blocks, end = (block + 1) * dealt / blocks;
    tile = (end - 1) / chunks - (index - waves);
    if ((tile + 1) * chunks <= begin) return {};
    first_chunk = max(begin - tile * chunks, 0), end_chunk = min(end - tile * chunks, chunks);
    tile += waves * blocks;
  }
  // Neighbouring blocks take the same weights, which then come from memory once.
  int first_band = tile / row_tiles * tile_bands, first_row = tile % row_tiles * ROWS;
  return {first_band, min((int)tile_bands, gemm.bands - first_band), first_row, min(rows - first_row, ROWS), TOGETHER * first_chunk, TOGETHER * end_chunk};
}

// By the tile's threads: each band brings its type's codebook, if it has one, into shared memory.
INLINE void load_band_codebook(u32* to, const Gemm& gemm, int kind) {
  if (gemm.codebook_bytes == 0) return;
  int first = 0, words = 0;
#define BAND_CODEBOOK(code, Type, from, end) if (end > from && kind == code) first = from, words = end - from;
  EACH_TYPE(BAND_CODEBOOK)
  sync_first_threads(TILE_THREADS);
#pragma unroll 4
  for (int at = opaque(threadIdx.x) % (TILE_THREADS / 2); at < words; at += TILE_THREADS / 2) to[at] = arrange_codebook(gemm.codebooks[first + at]);
  sync_first_threads(TILE_THREADS);
}
