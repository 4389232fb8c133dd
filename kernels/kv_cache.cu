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

// The cosine and signed sine that turn one value, and the index of its partner.
struct Turn {
  float cosine = 1, sine = 0;
  int partner;

  INLINE void set(const HeadForm& form, int index, int position) {
    partner = index;
    if (index >= 2 * form.pairs) return;
    bool second = form.adjacent_pairs ? index % 2 : index >= form.pairs;
    int pair = form.adjacent_pairs ? index / 2 : index - second * form.pairs;
    partner = form.adjacent_pairs ? index ^ 1 : pair + !second * form.pairs;
    // In f32, the angle at a late position would keep few bits below a whole turn.
    double turns = (double)position * form.frequencies[pair] * 0.15915494309189535;
    sincospif(2 * (float)(turns - rint(turns)), &sine, &cosine);
    cosine *= form.magnitude, sine *= second ? form.magnitude : -form.magnitude;
  }
};

// A warp owns one head of one row of a product [q | k | v], where a query head takes `query_stride` columns.
// Queries come out as f16 [row][head][WIDTH], scaled so that their dot products are exponents of two.
KERNEL(256, 3) store_heads(Frame pass, Product product, HeadForm form, int heads, int query_stride, uint4* queries,
                           Cache cache) {
  __shared__ float exchange[8][256];
  let_next_kernel_start();
  int lane = lane_index(), row = blockIdx.y, head = blockIdx.x * 8 + warp_index(), kv_index = head - heads;
  if (row >= pass->rows || kv_index >= 2 * cache.kv_heads) return;
  const Member* member = pass->owner(row);
  int own_row = row - member->first_row, position = member->position(own_row);
  // A prompt's pass may be longer than a window's ring, which then keeps only its last rows.
  if (kv_index >= 0 && member->rows - own_row > cache.cells) return;
  CachedHead cached = cache.head(member, max(kv_index, 0) % cache.kv_heads);
  u8* vector = cached.vector_at(kv_index >= cache.kv_heads, cached.cell_of(member->start + member->first_node + own_row));
  bool is_query = kv_index < 0, is_value = kv_index >= cache.kv_heads;
  const float* norm = is_query ? form.query_norm : is_value ? nullptr : form.key_norm;
  int column = is_query ? head * query_stride : heads * query_stride + kv_index * form.size;
  float weights[8];
  Turn turns[8];
#pragma unroll
  for (int i = 0; i < 8; i++) {
    weights[i] = norm && lane * 8 + i < form.size ? norm[lane * 8 + i] : 1;
    if (!is_value) turns[i].set(form, lane * 8 + i, position);
  }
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
    for (int i = 0; i < 8; i++) values[i] = fmaf(shared[turns[i].partner], turns[i].sine, values[i] * turns[i].cosine);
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
