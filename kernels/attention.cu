// Attention over the cache, for a tree or for consecutive rows. Limited by latency in short contexts, and by memory
// (or, for many rows, the tensor cores) in long ones. The host defines STAGES, the tiles that shared memory holds.
//
// It is flash decoding. Keys are cut by position into tiles of 32 and segments of whole tiles (split-K), and each segment
// is summed with an online softmax. A block owns one segment, up to 8 query heads that share one KV head (GQA), and
// two rows for each of its warps.
//
//     positions   0 ............................ start ... start + depth
//     tiles       [ shared ][ shared ][ shared ][ gathered ][ gathered ]
//
// Tiles that lie wholly in the committed text serve all rows at once. A tile that reaches into the tree is gathered for
// each row from that row's ancestors, so that every key meets the same instruction in the same lane as in plain decoding.
// `merge_segments` then joins the segments in order.
#include "attention/fetch.cuh"
#include "common/registers.cuh"

constexpr int STAGE_BYTES = 2 * PANELS * TILE_PANEL_BYTES;

// Which keys a row sees, and how they are cut.
struct Reach {
  int window, causal;
  int parts;  // for consecutive rows

  INLINE int last_seen(const Pass* pass, int row) const { return causal ? pass->position(row) : pass->start + pass->rows - 1; }

  // A tree's segments have fixed bounds: 16 of 128 keys, and then 8 each time the position doubles. Consecutive rows are
  // never compared with a tree, so they cut what they can see into equal parts.
  INLINE int origin(const Pass* pass) const { return max(pass->start + 1 - window, 0) / TILE * TILE; }
  INLINE int part_length(const Pass* pass) const {
    return max((pass->start + pass->rows - origin(pass) + parts * TILE - 1) / (parts * TILE) * TILE, 2 * TILE);
  }
  INLINE int segment_start(const Pass* pass, int segment) const {
    if (!pass->is_tree) return origin(pass) + segment * part_length(pass);
    return segment < 16 ? segment * 128 : (8 + segment % 8) << (6 + segment / 8);
  }
  INLINE int segment_of(const Pass* pass, int position) const {
    if (!pass->is_tree) return (position - origin(pass)) / part_length(pass);
    int doublings = 31 - __clz(position) - 11;
    return doublings < 0 ? position / 128 : 8 + 8 * doublings + (position >> (8 + doublings));
  }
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

// Grid: blocks of rows (x), KV heads × blocks of 8 query heads (y), segments from the last and longest to the first (z).
// Shared memory holds the block's queries, and then `room` bytes for keys and values.
KERNEL(256, 1) attend(Frame pass, const uint4* queries, Cache cache, Reach reach, Partials partials, int room) {
  DYNAMIC_SHARED(own_queries);
  let_next_kernel_start();
  int segment = gridDim.z - 1 - blockIdx.z, block_rows = blockDim.x / 16, block_row = blockIdx.x * block_rows;
  int rows = min(pass->rows - block_row, block_rows);
  if (rows <= 0) return;
  int horizon = pass->is_tree ? pass->start + pass->mask_stride : reach.last_seen(pass, block_row + rows - 1) + 1;
  int begin = reach.segment_start(pass, segment), end = min(reach.segment_start(pass, segment + 1), horizon);
  if (begin >= end) return;
  int shared_end = pass->is_tree ? min(end, pass->start / TILE * TILE) : end;

  // The shuffle tells the compiler that a warp takes one branch.
  int warp = __shfl_sync(ALL_LANES, warp_index(), 0), first_row = block_row + 2 * warp;
  int group = partials.heads / cache.kv_heads, kv_head = blockIdx.y % cache.kv_heads;
  int first_member = blockIdx.y / cache.kv_heads * 8, first_head = kv_head * group + first_member;
  Softmax softmax;
  int results[2];  // where the lane's go, if it has any
#pragma unroll
  for (int r = 0; r < 2; r++) {
    bool live = 2 * warp + r < rows;
    softmax.first_seen[r] = live ? pass->position(first_row + r) + 1 - reach.window : 0;
    softmax.last_seen[r] = live ? reach.last_seen(pass, first_row + r) : -1;
    bool has_result = first_member + lane_index() / 4 < group && softmax.last_seen[r] >= begin;
    results[r] = opaque(has_result ? partials.index(segment, first_row + r, first_head + lane_index() / 4) : -1);
  }

  u8* memory = own_queries + block_rows * QUERY_BYTES;
  auto stage = [&](int tile_start) { return memory + tile_start / TILE % STAGES * STAGE_BYTES; };
  auto fetch_tile = [&](int tile_start) {
    if (tile_start < shared_end)
      fetch<2 * PANELS>(stage(tile_start), TILE_PANEL_BYTES, cache.key_at(kv_head, tile_start), 0, 2 * PANELS, TILE, shared_end - tile_start);
    end_batch_of_fetches();
  };
  // A tree's shared tiles were committed before the pass began.
  if (!pass->is_tree) pass.wait_for_inputs();
#pragma unroll 1
  for (int ahead = 0; ahead < STAGES - 1; ahead++) fetch_tile(begin + ahead * TILE);
  pass.wait_for_inputs();
  int row_pitch = partials.heads * (WIDTH / 8);
  fetch_queries(own_queries, queries + block_row * row_pitch + first_head * (WIDTH / 8), row_pitch, rows, group - first_member);
  end_batch_of_fetches();

  bool has_rows = 2 * (MMA_KIND == MMA_WARPGROUP ? warp & ~3 : warp) < rows;
  for (int tile_start = begin; tile_start < shared_end; tile_start += TILE) {
    if (STAGES == 1 || tile_start == begin) finish_fetching<0>();
    else finish_fetching<STAGES < 2 ? 0 : STAGES - 2>();
    fetch_tile(tile_start + (STAGES - 1) * TILE);
    if (STAGES == 1) finish_fetching<0>();
    if (has_rows) softmax.absorb(own_queries, stage(tile_start), tile_start);
  }

  // No row sees a node after its own.
  Tail tail{memory, cache, kv_head * cache.slots + shared_end, pass->start - shared_end + pass->first_node + block_row + rows, room};
  for (int tile_start = max(begin, shared_end); tile_start < end; tile_start += TILE) {
    int slots[2];
#pragma unroll
    for (int r = 0; r < 2; r++) {
      // Keys beyond the row's own position repeat that one, and get no weight.
      int position = min(tile_start + (int)(opaque(threadIdx.x) % 32), softmax.last_seen[r]), depth = position - pass->start;
      slots[r] = (depth < 0 ? position : pass->start + pass->mask_row(first_row + r)[depth]) - shared_end;
    }
    softmax.absorb_gathered(own_queries, [&](int panel) { return tail.panel_at(panel); }, slots, tile_start);
  }

#pragma unroll
  for (int r = 0; r < 2; r++) {
    float weight = across_lanes<1, 4>(softmax.weight[r], Sum());
    if (results[r] < 0) continue;
    if (lane_index() % 4 == 0) partials.scores[results[r]] = make_float2(softmax.highest[r], weight);
    softmax.store_sums(r, partials.sums + (u64)results[r] * WIDTH);
  }
}

// operand = each head's result, times the sigmoid of its gate if the product is `gated`. A warp owns a chunk of a row.
KERNEL(256, 3) merge_segments(Frame pass, Reach reach, Partials partials, int head_size, Product product, int gated,
                              Operand operand) {
  let_next_kernel_start();
  int row = blockIdx.y, column = (blockIdx.x * 256 + threadIdx.x) * 4, head = column / head_size, at = column % head_size;
  if (row >= pass->rows || column / CHUNK >= operand.chunks) return;
  int segments = reach.segment_of(pass, reach.last_seen(pass, row)) + 1;
  pass.wait_for_inputs();

  float4 result = zero4();
  if (column < operand.width) {
    float4 gate = gated ? sigmoid4(product.at4(row, (2 * head + 1) * head_size + at)) : make_float4(1, 1, 1, 1);
    float highest = NO_SCORE, weight = 0;
    constexpr int BATCH = 8;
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
