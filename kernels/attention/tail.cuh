// The tiles that reach into a tree. Each row gathers them from its own ancestors, so that every key meets the same
// instruction in the same lane as in plain decoding, and goes on from its segment's partial result.
//
// A block does this for one row and up to 16 queries of one KV head at a time. All its threads fetch, and a warp for
// each panel sums the values. Limited by latency, and by fetching instructions that run only once, so the code is kept short.
#include "attention/tiles.cuh"
#include "common/pass.cuh"

constexpr int TAIL_THREADS = 256;
// Shared memory holds the queries, and then the keys or the values of a tile. See `tail_bytes` in src/backend/cuda/attention.rs.
constexpr int TAIL_QUERY_BYTES = 2 * OCTET_BYTES;

// A thread's share of a tile's keys or values: 16 bytes of each panel, for some of them.
struct Gathered {
  static constexpr int AT_ONCE = TAIL_THREADS / 8, ROUNDS = (TILE + AT_ONCE - 1) / AT_ONCE;
  uint4 pieces[ROUNDS][PANELS];

  static INLINE int own_key(int round) { return (round * AT_ONCE + opaque(threadIdx.x) / 8) % TILE; }

  template <int SIDE>
  INLINE void load(const CachedHead& head, const int (&cells)[ROUNDS]) {
#pragma unroll
    for (int i = 0; i < ROUNDS * PANELS; i++)
      pieces[i / PANELS][i % PANELS] = load_eight<BITS_OF<SIDE>>(head.vector_at(SIDE, cells[i / PANELS]), i % PANELS * PANEL_WIDTH + threadIdx.x % 8 * 8);
  }

  INLINE void store(u8* tile) const {
    if (TILE < AT_ONCE && threadIdx.x / 8 >= TILE) return;
#pragma unroll
    for (int i = 0; i < ROUNDS * PANELS; i++)
      *(uint4*)(tile + i % PANELS * TILE_PANEL_BYTES + (row_offset(own_key(i / PANELS)) ^ threadIdx.x % 8 * 16)) = pieces[i / PANELS][i % PANELS];
  }
};

struct Tail {
  int row, own_row, position;  // its row in the pass, and in its member

  // Where the thread's keys of a tile are in the cache. Keys beyond the row's own repeat that one, and get no weight.
  INLINE void find_cells(const Member* member, const CachedHead& cached, int tile, int (&cells)[Gathered::ROUNDS]) const {
#pragma unroll
    for (int round = 0; round < Gathered::ROUNDS; round++) {
      int depth = min(tile + Gathered::own_key(round), position) - member->start;
      cells[round] = cached.cell_of(member->start + (depth < 0 ? depth : member->mask_row(own_row)[depth]));
    }
  }

  // For `count` heads from `first_head`, which share the `cached` one.
  INLINE void absorb(int tile, const int (&cells)[Gathered::ROUNDS], const CachedHead& cached, const uint4* queries, int first_head, int count,
                     const Partials& partials, Partition partition, u8* memory) const {
    u8* vectors = memory + TAIL_QUERY_BYTES;
    int panel = uniform_warp(), results[2];
    Gathered own_keys, own_values;
    own_keys.load<KEYS>(cached, cells);
    // Each half of the block brings every other panel of the queries.
    uint4 own_queries[(PANELS + 1) / 2];
    int thread = opaque(threadIdx.x), query = thread / 8 % 16, piece = thread % 8;
    queries += (row * partials.heads + first_head + min(query, count - 1)) * (WIDTH / 8) + piece;
#pragma unroll
    for (int i = 0; i < PANELS; i += 2) own_queries[i / 2] = queries[8 * min(i + thread / 128, PANELS - 1)];
    own_values.load<VALUES>(cached, cells);

    own_keys.store(vectors);
#pragma unroll
    for (int i = 0; i < PANELS; i += 2) {
      int own = i + thread / 128;
      if (own < PANELS) *(uint4*)(memory + query / 8 * OCTET_BYTES + own * QUERY_PANEL_BYTES + (row_offset(query % 8) ^ piece * 16)) = own_queries[i / 2];
    }
    __syncthreads();

    Softmax<1> softmax;
    int segment = partition.segment_of(tile / STRETCH);
#pragma unroll
    for (int half = 0; half < 2; half++) {
      int member = 8 * half + lane_index() / 4;
      softmax.first_seen[half] = 0, softmax.last_seen[half] = position;
      results[half] = member < count && panel < PANELS ? partials.index(segment, row, first_head + member) : -1;
      if (tile > partition.first_stretch(segment) * STRETCH) softmax.load(half, partials, results[half], panel);
    }
    auto in_order = [](int part, int key) { return row_offset(16 * part + key); };
    __shared__ float4 all_scores[TILE / 8][32];
    // The last warps each take 16 keys.
    if (int part = TAIL_THREADS / 32 - 1 - panel; part < TILE_STEPS) {
      float sums[2][4] = {};
      Right<false> right([&](int key) { return in_order(part, key); });
#pragma unroll 1
      for (int i = 0; i < PANELS; i++)
#pragma unroll UNROLLED
        for (int step = 0; step < PANEL_STEPS; step++)
          right.multiply(sums[0], sums[1], Left::load(memory + i * QUERY_PANEL_BYTES, OCTET_BYTES, step), vectors + i * TILE_PANEL_BYTES, step);
#pragma unroll
      for (int n = 0; n < 2; n++) all_scores[2 * part + n][lane_index()] = make_float4(sums[n][0], sums[n][1], sums[n][2], sums[n][3]);
    }
    __syncthreads();
    own_values.store(vectors);
    __syncthreads();
    if (panel < PANELS) {
      Scores scores;
#pragma unroll
      for (int i = 0; i < TILE / 2; i++) scores[i / 4][i % 4] = one_of(all_scores[i / 4][lane_index()], i % 4);
      Weights weights;
      softmax.take_scores(scores, tile, weights);
      add_values(softmax.sums[0], weights, position + 1 - tile, vectors + panel * TILE_PANEL_BYTES, in_order);
      softmax.store(0, partials, results[0], panel), softmax.store(1, partials, results[1], panel);
    }
  }
};
