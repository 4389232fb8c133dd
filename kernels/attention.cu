// Flash attention over the cache, with grouped queries (GQA), for a tree or for consecutive rows. Limited by latency in
// short contexts, and by memory or, for many rows, the tensor cores in long ones. The host defines TILE, the keys that
// the online softmax takes at a time, and QUERY_WARPS, the consumer warps.
//
// Positions are cut into tiles, and dealt to a fixed number of *segments* in stretches of 128. A block owns one segment of
// one KV head, and 16 queries for each of its consumer warps. `merge_segments` then joins the segments in order. All of
// that follows from the position alone, so a row's bits depend neither on the other rows nor on where a pass begins.
//
//     positions   0 ............................ start ... start + depth
//     tiles       [ shared ][ shared ][ shared ][ gathered ][ gathered ]
//
// Tiles that lie wholly in the committed text serve all rows at once. A tile that reaches into the tree is gathered for
// each row from that row's ancestors, so that every key meets the same instruction in the same lane as in plain decoding.
#include "attention/fetch.cuh"
#include "attention/shared.cuh"
#include "common/registers.cuh"

// Which keys a row sees, and how they are shared out.
struct Reach {
  int window, causal, segments;

  INLINE int first_seen(const Pass* pass, int row) const { return pass->position(row) + 1 - window; }
  INLINE int last_seen(const Pass* pass, int row) const { return causal ? pass->position(row) : pass->start + pass->rows - 1; }
};
MIRRORED(Reach);

// For each [segment][row][head]: the weighted sum of values, its highest score and its total weight.
struct Partials {
  float* sums;
  float2* scores;
  int rows, heads;

  INLINE int index(int segment, int row, int head) const { return (segment * rows + row) * heads + head; }
};
MIRRORED(Partials);

// How the queries of one KV head are dealt to blocks, and how a block divides its shared memory.
struct AttentionBlock {
  // The places for each row. A tree's rows take eight, since the halves of a warp gather different keys; if the group is
  // larger, further blocks take the rest of it.
  int row_places;
  int places;
  int room;  // the bytes for keys and values, which follow the queries
};
MIRRORED(AttentionBlock);

// A block's queries and positions. It is worked out anew for each stage, since the sums leave no registers to keep it in.
struct Scope {
  int row_places, first_place, places, first_row, last_row;
  int kv_head, group, first_member;
  int shared_end, horizon;

  INLINE Scope(const Pass* pass, const Cache& cache, const Reach& reach, int heads, const AttentionBlock& block) {
    row_places = opaque(block.row_places), first_place = (gridDim.x - 1 - opaque(blockIdx.x)) * block.places;
    places = min(pass->rows * row_places - first_place, block.places);
    first_row = first_place / row_places, last_row = (first_place + places - 1) / row_places;
    int kv_heads = opaque(cache.kv_heads);
    kv_head = blockIdx.y % kv_heads, group = heads / kv_heads, first_member = blockIdx.y / kv_heads * row_places;
    horizon = pass->start + (pass->is_tree ? pass->mask_stride : reach.causal ? last_row + 1 : pass->rows);
    shared_end = pass->is_tree ? pass->start / TILE * TILE : horizon;
  }

  // These take the index of a query in its warp. Places beyond the last repeat it, and have no result.
  INLINE int place(int index) const { return opaque(threadIdx.x) / 32 * 16 + index; }
  INLINE int row(int index) const { return (first_place + min(place(index), places - 1)) / row_places; }
  INLINE int member(int index) const { return first_member + (first_place + place(index)) % row_places; }
  INLINE int head(int index) const { return kv_head * group + min(member(index), group - 1); }
  INLINE bool has_result(int index) const { return place(index) < places && member(index) < group; }
};

// Takes in the segment's tiles that reach into the tree.
INLINE void absorb_tree(Softmax& softmax, const Pass* pass, const Scope& scope, const Cache& cache, int segments, u8* memory,
                        const AttentionBlock& block) {
  // No row sees a node after its own.
  Tail tail{memory + block.places / 8 * OCTET_BYTES, cache, pass,
            pass->start - scope.shared_end + pass->first_node + scope.last_row + 1, block.room};
#pragma unroll
  for (int half = 0; half < 2; half++) {
    softmax.first_seen[half] = 0;
    if (scope.place(8 * half) >= scope.places) softmax.last_seen[half] = -1;
  }
  Parked<1> first_row = scope.first_row + warp_index() * 2;
  for (Tiles tiles = Tiles::of_segment(blockIdx.z, segments, scope.shared_end, scope.horizon); tiles.any(); tiles = tiles.rest()) {
    u32 slots[(TILE + 31) / 32] = {};
#pragma unroll
    for (int i = 0; i < (TILE + 31) / 32 * 2; i++) {
      // Keys beyond the row's own position repeat that one, and get no weight.
      int half = i % 2, row = first_row + half, lane = opaque(threadIdx.x) % 32;
      int position = min(tiles.start + i / 2 * 32 + lane, softmax.last_seen[half]), depth = position - pass->start;
      slots[i / 2] |= row_offset((depth < 0 ? position : pass->start + pass->mask_row(row)[depth]) - pass->start / TILE * TILE) << 16 * half;
    }
    softmax.absorb_gathered(memory, [&](int panel) { return tail.panel_at(panel); }, slots, tiles.start);
  }
}

// Grid: blocks of places from the last and longest to the first (x), KV heads × parts of their group (y), segments (z).
KERNEL(CONSUMER_THREADS + PRODUCER_THREADS, 1)
attend(Frame pass, const uint4* queries, Cache cache, Reach reach, Partials partials, AttentionBlock block) {
  DYNAMIC_SHARED(memory);
  __shared__ TileBarriers barriers;
  let_next_kernel_start();
  int segment = blockIdx.z;
  auto find_scope = [&] { return Scope(pass, cache, reach, partials.heads, block); };
  Scope scope = find_scope();
  bool is_tree = pass->is_tree;
  if (scope.places <= 0 || segment * STRETCH >= scope.horizon) return;
  Tiles tiles = Tiles::of_segment(segment, reach.segments, max(reach.first_seen(pass, scope.first_row), 0), scope.shared_end);
  barriers.init();
  TileRing ring{barriers, memory + block.places / 8 * OCTET_BYTES, min(block.room / STAGE_BYTES, MAX_STAGES)};

  int warp = uniform_warp();
  if (warp >= QUERY_WARPS) {
    if constexpr (MMA_KIND == MMA_WARPGROUP) give_up_registers<PRODUCER_REGISTERS>();
    // A tree's shared tiles were committed before the pass began.
    if (!is_tree) wait_for_earlier_kernels();
    ring.produce(cache, scope.kv_head, tiles);
    return;
  }
  if constexpr (MMA_KIND == MMA_WARPGROUP) take_registers<(504 - PRODUCER_REGISTERS) / 2>();

  Softmax softmax;
#pragma unroll
  for (int half = 0; half < 2; half++) {
    int row = scope.row(8 * half + lane_index() / 4);
    softmax.first_seen[half] = reach.first_seen(pass, row), softmax.last_seen[half] = reach.last_seen(pass, row);
  }
  // A warpgroup multiplies as one.
  bool has_queries = 16 * (MMA_KIND == MMA_WARPGROUP ? warp & ~3 : warp) < scope.places;
  const uint4* own_queries[4];
#pragma unroll
  for (int i = 0, index = lane_index() / 8; i < 4; i++, index += 4) own_queries[i] = queries + (scope.row(index) * partials.heads + scope.head(index)) * (WIDTH / 8);
  pass.wait_for_inputs();
  if (has_queries) fetch_queries(memory + 2 * warp * OCTET_BYTES, own_queries);
  if (tiles.any() || !pass->is_tree) finish_fetching();
  if (tiles.any() && has_queries) absorb_tiles(softmax, memory, ring, tiles, scope.places > 64);
  else pass_over_tiles(ring, tiles);
  if (pass->is_tree) absorb_tree(softmax, pass, find_scope(), cache, reach.segments, memory, block);

  scope = find_scope();
#pragma unroll
  for (int half = 0; half < 2; half++) {
    float weight = across_lanes<1, 4>(softmax.weight[half], Sum());
    int index = 8 * half + lane_index() / 4, result = partials.index(segment, scope.row(index), scope.head(index));
    if (!scope.has_result(index) || softmax.last_seen[half] < segment * STRETCH) continue;
    if (lane_index() % 4 == 0) partials.scores[result] = make_float2(softmax.highest[half], weight);
    softmax.store_sums(half, partials.sums + (u64)result * WIDTH);
  }
}

// operand = each head's result, times the sigmoid of its gate if the product is `gated`. A warp owns a chunk of a row.
template <int BATCH>
INLINE void merge(Frame pass, Reach reach, Partials partials, int head_size, Product product, int gated, Operand operand) {
  let_next_kernel_start();
  int row = blockIdx.y, column = (blockIdx.x * 256 + threadIdx.x) * 4, head = column / head_size, at = column % head_size;
  if (row >= pass->rows || column / CHUNK >= operand.chunks) return;
  int segments = min(reach.last_seen(pass, row) / STRETCH + 1, reach.segments);
  pass.wait_for_inputs();

  float4 result = zero4();
  if (column < operand.width) {
    float4 gate = gated ? sigmoid4(product.at4<BATCH>(row, (2 * head + 1) * head_size + at)) : make_float4(1, 1, 1, 1);
    float highest = NO_SCORE, weight = 0;
    for (int first = 0; first < segments; first += BATCH) {
      float2 scores[BATCH];
      float4 sums[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; i++) {
        u64 index = partials.index(min(first + i, segments - 1), row, head);
        scores[i] = partials.scores[index], sums[i] = load4(partials.sums + index * WIDTH + at);
      }
#pragma unroll
      for (int i = 0; i < BATCH; i++) {
        if (first + i >= segments) break;
        float peak = fmaxf(highest, scores[i].x), shrink = quick_exp2(highest - peak), share = quick_exp2(scores[i].x - peak);
        highest = peak, weight = fmaf(scores[i].y, share, weight * shrink), result = fma4(sums[i], share, result * shrink);
      }
    }
    result = result * (1 / weight) * gate;
  }
  operand.store(row, column / CHUNK, result);
}

// Limited by latency, so it loads many segments at once.
KERNEL(256, 3) merge_segments(Frame pass, Reach reach, Partials partials, int head_size, Product product, int gated, Operand operand) {
  merge<8>(pass, reach, partials, head_size, product, gated, operand);
}

// A prompt has two segments and many rows. Limited by memory bandwidth, so it keeps to few registers.
KERNEL(256, 5) merge_prompt(Frame pass, Reach reach, Partials partials, int head_size, Product product, int gated, Operand operand) {
  merge<2>(pass, reach, partials, head_size, product, gated, operand);
}
