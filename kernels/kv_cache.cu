// Writing the cache: new keys and values (and the queries that go with them), and the commit of a path.
#include "common/kv_cache.cuh"
#include "common/registers.cuh"

// The norms may be null.
struct HeadForm {
  const float *query_norm, *key_norm, *frequencies;
  float query_epsilon, key_epsilon, magnitude;
  int pairs, adjacent_pairs, size;
};
MIRRORED(HeadForm);

// The cosine and sine that turn one pair of values.
INLINE float2 turn_of(const HeadForm& form, int pair, int position) {
  // In f32, the angle at a late position would keep few bits below a whole turn.
  double turns = (double)position * form.frequencies[pair] * 0.15915494309189535;
  float sine, cosine;
  sincospif(2 * (float)(turns - rint(turns)), &sine, &cosine);
  return make_float2(cosine * form.magnitude, sine * form.magnitude);
}

// The value at `index` of a head, after RoPE.
INLINE float turned(const HeadForm& form, const float2* turns, const float* head, int index, float value) {
  if (index >= 2 * form.pairs) return value;
  bool second = form.adjacent_pairs ? index % 2 : index >= form.pairs;
  int pair = form.adjacent_pairs ? index / 2 : index - second * form.pairs;
  float2 turn = turns[pair];
  return fmaf(head[form.adjacent_pairs ? index ^ 1 : pair + !second * form.pairs], second ? turn.y : -turn.y, value * turn.x);
}

// A warp owns one head of one row of a product [q | k | v], where a query head takes `query_stride` columns.
// Queries come out as f16 [row][head][WIDTH], scaled so that their dot products are exponents of two.
KERNEL(256, 4) store_heads(Frame pass, Product product, HeadForm form, int heads, int query_stride, uint4* queries,
                           Cache cache) {
  __shared__ float exchange[8][256];
  __shared__ float2 turns[128];
  let_next_kernel_start();
  int lane = lane_index(), row = blockIdx.y, head = blockIdx.x * 8 + warp_index(), kv_index = head - heads;
  if (row >= pass->rows) return;
  const Member* member = pass->owner(row);
  int own_row = row - member->first_row, position = member->position(own_row);
  if (threadIdx.x < form.pairs) turns[threadIdx.x] = turn_of(form, threadIdx.x, position);
  __syncthreads();
  // A prompt's pass may be longer than a window's ring, which then keeps only its last rows.
  if (kv_index >= 2 * cache.kv_heads || kv_index >= 0 && member->rows - own_row > cache.cells) return;
  CachedHead cached = cache.head(member, max(kv_index, 0) % cache.kv_heads);
  u8* vector = cached.vector_at(kv_index >= cache.kv_heads, cached.cell_of(member->start + member->first_node + own_row));
  bool is_query = kv_index < 0, is_value = kv_index >= cache.kv_heads;
  const float* norm = is_query ? form.query_norm : is_value ? nullptr : form.key_norm;
  int column = is_query ? head * query_stride : heads * query_stride + kv_index * form.size;
  float weights[8];
#pragma unroll
  for (int i = 0; i < 8; i++) weights[i] = norm && lane * 8 + i < form.size ? norm[lane * 8 + i] : 1;
  pass.wait_for_inputs();

  float4 fours[2];
  product.at4<4>(row, {column + min(lane * 8, form.size - 4), column + min(lane * 8 + 4, form.size - 4)}, fours);
  float4 low = lane * 8 < form.size ? fours[0] : zero4(), high = lane * 8 + 4 < form.size ? fours[1] : zero4();
  float values[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
  if (!is_value) {
    float scale = is_query ? LOG2_E * rsqrtf(form.size) : 1, *shared = exchange[warp_index()];
    float epsilon = is_query ? form.query_epsilon : form.key_epsilon;
    if (norm) scale *= rsqrtf(across_lanes(dot4(high, high, dot4(low, low)), Sum()) / form.size + epsilon);
#pragma unroll
    for (int i = 0; i < 8; i++) shared[lane * 8 + i] = values[i] *= scale * weights[i];
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 8; i++) values[i] = turned(form, turns, shared, lane * 8 + i, values[i]);
  }
  if constexpr (IS_ROTATED) rotate(values, form.size);
  if (KEY_BITS != VALUE_BITS && is_value) store_vector<VALUE_BITS>(vector, values);
  else if (!is_query) store_vector<KEY_BITS>(vector, values);
  else if (lane * 8 < WIDTH) queries[((u64)row * heads + head) * (WIDTH / 8) + lane] = pack_eight(values);
}

// Moves the bytes of each node on the accepted path to the cell of its depth. A block owns one head (x) of one member (z), and a warp its
// keys or its values; the heads of further layers follow those of the first. A node's index is at least its depth, so
// going down the path never overwrites a cell that is still to be read.
KERNEL(64, 1) commit_cache(Frame pass, Cache cache) {
  let_next_kernel_start();
  pass.wait_for_inputs();
  if (lane_index() * 16 >= (warp_index() == KEYS ? KEY_BYTES : VALUE_BYTES)) return;
  const Member* member = pass->member(blockIdx.z);
  CachedHead head = cache.head(member, blockIdx.x);
  auto own_piece = [&](int node) { return (uint4*)head.vector_at(warp_index(), head.cell_of(member->start + node)) + lane_index(); };
  for (int depth = 1; depth < member->step_count; depth++) {
    int node = member->path()[depth];
    if (node != depth) *own_piece(depth) = *own_piece(node);
  }
}
