// Flash attention over the cache, with grouped queries (GQA), for a tree or for consecutive rows. Limited by latency in
// short contexts, and by memory or, for many rows, the tensor cores in long ones. The host defines TILE, the keys that
// the online softmax takes at a time, and QUERY_WARPS, the consumer warps.
//
// Positions are cut into tiles, and dealt to a fixed number of *segments* in stretches of 128. A block owns one segment of
// one KV head, and 16 queries for each of its consumer warps. `merge_segments` then joins the segments in order. All of
// that follows from the position alone, so a row's bits depend neither on the other rows nor on where a pass begins.
// Each text of a pass has blocks of its own.
//
//     positions   0 ............................ start ... start + depth
//     tiles       [ shared ][ shared ][ shared ][ gathered ][ gathered ]
//
// Tiles that lie wholly in the committed text serve all rows at once. Those that reach into a tree are gathered for each
// row, by `attend_tail`.
#include "attention/fetch.cuh"
#include "attention/producer.cuh"
#include "attention/shared.cuh"
#include "attention/tail.cuh"
#include "common/registers.cuh"

// Which keys a row sees, and how they are shared out.
struct Reach {
  int window, causal;
  Partition partition;

  // These take a member's own row.
  INLINE int first_seen(const Member* member, int row) const { return member->position(row) + 1 - window; }
  INLINE int last_seen(const Member* member, int row) const { return causal ? member->position(row) : member->start + member->rows - 1; }
};
MIRRORED(Reach);

// How the queries of one KV head are dealt to blocks, and how a block divides its shared memory.
struct AttentionBlock {
  int places;  // the queries of a block, by row and then by head
  int query_bytes;
  int stages;     // of the ring, which follows the queries
  int is_uneven;  // whether the last block has fewer places. The grid then has the blocks along z, and the segments along x.

  // A short block is bound by memory and a full one is not. So half of the heads begin with the short one.
  INLINE int index() const { return !is_uneven ? blockIdx.x : blockIdx.y < gridDim.y / 2 ? gridDim.z - 1 - blockIdx.z : blockIdx.z; }
  INLINE int count() const { return is_uneven ? gridDim.z : gridDim.x; }
  INLINE int segment() const { return is_uneven ? blockIdx.x : blockIdx.z; }
};
MIRRORED(AttentionBlock);

// A block's queries and positions. It is worked out anew for each stage, since the sums leave no registers to keep it in.
struct Scope {
  const Member* member;
  int kv_head, group, first_place, places;
  int end;  // of the positions that the rows share

  INLINE Scope(const Pass* pass, const Cache& cache, const Reach& reach, int heads, const AttentionBlock& block) {
    // Of consecutive rows the last see most, so their blocks start first.
    int index = opaque(block.index());
    int kv_heads = opaque(cache.kv_heads);
    member = pass->member(blockIdx.y / kv_heads), kv_head = blockIdx.y % kv_heads, group = heads / kv_heads;
    first_place = (member->is_tree() ? index : block.count() - 1 - index) * block.places;
    places = min(member->rows * group - first_place, block.places);
    end = member->is_tree() ? member->start / TILE * TILE : member->start + (reach.causal ? (first_place + places - 1) / group + 1 : member->rows);
  }

  // These take the index of a query in its warp. Places beyond the last repeat it, and have no result.
  INLINE int place(int index) const { return opaque(threadIdx.x) / 32 * 16 + index; }
  INLINE int own_row(int index) const { return (first_place + min(place(index), places - 1)) / group; }
  INLINE int row(int index) const { return member->first_row + own_row(index); }
  INLINE int head(int index) const { return kv_head * group + (first_place + place(index)) % group; }
};

// A block owns some places of one KV head of one member (y), and one segment.
KERNEL(CONSUMER_THREADS + PRODUCER_THREADS, 1)
attend(Frame pass, const uint4* queries, Cache cache, Reach reach, Partials partials, AttentionBlock block) {
  DYNAMIC_SHARED(memory);
  __shared__ TileBarriers barriers;
  __shared__ Producer producer;
  let_next_kernel_start();
  int segment = block.segment();
  auto find_scope = [&] { return Scope(pass, cache, reach, partials.heads, block); };
  Scope scope = find_scope();
  bool is_tree = scope.member->is_tree();
  if (scope.places <= 0 || reach.partition.first_stretch(segment) * STRETCH >= scope.end) {
    // The next kernel waits only for this one, which therefore must not end before those ahead of it.
    if (blockIdx.x + blockIdx.y + blockIdx.z == 0) pass.wait_for_inputs();
    return;
  }
  Tiles tiles = Tiles::of_segment(segment, reach.partition, max(reach.first_seen(scope.member, scope.first_place / scope.group), 0), scope.end);
  barriers.init(), producer.init();
  __syncthreads();
  TileRing ring{barriers, memory + block.query_bytes, block.stages};

  int warp = uniform_warp();
  if (warp >= QUERY_WARPS) {
    if constexpr (MMA_KIND == MMA_WARPGROUP) give_up_registers<PRODUCER_REGISTERS>();
    // A tree's shared tiles were committed before the pass began.
    if (!is_tree) wait_for_earlier_kernels();
    producer.run(ring, cache.head(scope.member, scope.kv_head), tiles);
    return;
  }
  if constexpr (MMA_KIND == MMA_WARPGROUP) take_registers<(504 - PRODUCER_REGISTERS) / 2>();

  Softmax<PANELS> softmax;
#pragma unroll
  for (int half = 0; half < 2; half++) {
    int row = scope.own_row(8 * half + lane_index() / 4);
    softmax.first_seen[half] = reach.first_seen(scope.member, row), softmax.last_seen[half] = reach.last_seen(scope.member, row);
  }
  // A warpgroup multiplies as one.
  bool has_queries = 16 * (MMA_KIND == MMA_WARPGROUP ? warp & ~3 : warp) < scope.places;
  const uint4* own_queries[4];
#pragma unroll
  for (int i = 0, index = lane_index() / 8; i < 4; i++, index += 4) own_queries[i] = queries + (scope.row(index) * partials.heads + scope.head(index)) * (WIDTH / 8);
  pass.wait_for_inputs();
  if (has_queries) fetch_queries(memory + 2 * warp * OCTET_BYTES, own_queries);
  finish_fetching();
  if (tiles.any() && has_queries) absorb_tiles(softmax, memory, ring, tiles);
  else pass_over_tiles(ring, tiles);

  scope = find_scope();
#pragma unroll
  for (int half = 0; half < 2; half++) {
    int index = 8 * half + lane_index() / 4;
    bool has_result = scope.place(index) < scope.places && softmax.last_seen[half] >= reach.partition.first_stretch(segment) * STRETCH;
    softmax.store(half, partials, has_result ? partials.index(segment, scope.row(index), scope.head(index)) : -1, 0);
  }
}

// Takes in the tiles that reach into the tree. A block owns one KV head (x), one row (y) and 16 queries of its group (z).
KERNEL(TAIL_THREADS, QUADPAIRS ? 1 : 2) attend_tail(Frame pass, const uint4* queries, Cache cache, Reach reach, Partials partials) {
  DYNAMIC_SHARED(memory);
  let_next_kernel_start();
  int row = blockIdx.y, group = partials.heads / cache.kv_heads;
  if (row >= pass->rows) return;
  const Member* member = pass->owner(row);
  Tail tail{row, row - member->first_row, member->position(row - member->first_row)};
  int tile = member->start / TILE * TILE, cells[Gathered::ROUNDS];
  CachedHead cached = cache.head(member, blockIdx.x);
  tail.find_cells(member, cached, tile, cells);
  pass.wait_for_inputs();
  while (true) {
    tail.absorb(tile, cells, cached, queries, blockIdx.x * group + 16 * blockIdx.z, min(group - 16 * (int)blockIdx.z, 16), partials, reach.partition, memory);
    if ((tile += TILE) > tail.position) return;
    __syncthreads();
    tail.find_cells(member, cached, tile, cells);
  }
}

// operand = each head's result, times the sigmoid of its gate if the product is `gated`. A warp owns a chunk of a row.
template <int BATCH>
INLINE void merge(Frame pass, Reach reach, Partials partials, int head_size, Product product, int gated, Operand operand) {
  let_next_kernel_start();
  int row = blockIdx.y, column = (blockIdx.x * 256 + threadIdx.x) * 4, head = column / head_size, at = column % head_size;
  if (row >= pass->rows || column / CHUNK >= operand.chunks) return;
  const Member* member = pass->owner(row);
  int segments = reach.partition.reached(reach.last_seen(member, row - member->first_row) / STRETCH);
  pass.wait_for_inputs();

  float4 result = zero4(), gate = make_float4(1, 1, 1, 1);
  if (column < operand.width) {
    if (gated) gate = sigmoid4(product.at4<BATCH>(row, (2 * head + 1) * head_size + at));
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
    result = result * (1 / weight);
  }
  if constexpr (IS_ROTATED) {
    float values[4] = {result.x, result.y, result.z, result.w};
    rotate(values, head_size);
    result = make_float4(values[0], values[1], values[2], values[3]);
  }
  operand.store(row, column / CHUNK, result * gate);
}

// Limited by latency, so it loads many segments at once.
KERNEL(256, 3) merge_segments(Frame pass, Reach reach, Partials partials, int head_size, Product product, int gated, Operand operand) {
  merge<8>(pass, reach, partials, head_size, product, gated, operand);
}

// A prompt has two segments and many rows. Limited by memory bandwidth, so it keeps to few registers.
KERNEL(256, 5) merge_prompt(Frame pass, Reach reach, Partials partials, int head_size, Product product, int gated, Operand operand) {
  merge<2>(pass, reach, partials, head_size, product, gated, operand);
}
