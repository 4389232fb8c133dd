// Which experts each row goes to. All of it is f32, since rounding here would change the choice. Limited by latency.
//
//     route_logits ─► choose (a warp for each row) ─► group the terms by expert
#include "common/routing.cuh"

// `weights` are [output][width], times the norm's. With one more output than experts, the last gates the shared expert.
// `logits` are [row][outputs + 1], before the division by the row's RMS, and end with the row's sum of squares.
struct Router {
  const float *weights, *stream;
  float* logits;
  int width, experts, outputs, used, has_shared;
  float epsilon;

  INLINE const float* input(int row) const { return stream + (u64)row * width; }
  INLINE float* logits_of(int row) const { return logits + row * (outputs + 1); }
};
MIRRORED(Router);

// A warp takes EACH outputs (x) of TILE rows (y), and the last block of x their squares. Every sum has the same order.
template <int EACH, int TILE, int UNROLLED>
INLINE void find_logits(Frame pass, const Router& router) {
  let_next_kernel_start();
  int lane = lane_index(), warp = warp_index(), first = (blockIdx.x * 8 + warp) * EACH;
  int first_row = blockIdx.y * TILE, rows = min(pass->rows - first_row, TILE);
  if (rows <= 0) return;
  auto weights_of = [&](int each) { return router.weights + min(first + each, router.outputs - 1) * router.width; };
  for (int at = lane * 32; at < router.width && blockIdx.y == 0; at += 32 * 32) prefetch_line(weights_of(0) + at);
  pass.wait_for_inputs();

  if (blockIdx.x == gridDim.x - 1) {
    if (warp >= rows) return;
    float squares = 0;
#pragma unroll 8
    for (int column = lane * 4; column < router.width; column += 128) {
      float4 x = load4(router.input(first_row + warp) + column);
      squares = dot4(x, x, squares);
    }
    squares = across_lanes(squares, Sum());
    if (lane == 0) router.logits_of(first_row + warp)[router.outputs] = squares;
    return;
  }
  float sums[EACH][TILE] = {};
#pragma unroll UNROLLED
  for (int column = lane * 4; column < router.width; column += 128) {
    float4 weights[EACH];
#pragma unroll
    for (int each = 0; each < EACH; each++) weights[each] = load4(weights_of(each) + column);
#pragma unroll
    for (int row = 0; row < TILE; row++) {
      float4 x = load4(router.input(first_row + min(row, rows - 1)) + column);
#pragma unroll
      for (int each = 0; each < EACH; each++) sums[each][row] = dot4(weights[each], x, sums[each][row]);
    }
  }
#pragma unroll
  for (int i = 0; i < EACH * TILE; i++) {
    float sum = across_lanes(sums[i / TILE][i % TILE], Sum());
    if (lane == i && i % TILE < rows && first + i / TILE < router.outputs) router.logits_of(first_row + i % TILE)[first + i / TILE] = sum;
  }
}

KERNEL(256, 1) route_logits(Frame pass, Router router) { find_logits<1, 2, 8>(pass, router); }
KERNEL(256, 2) route_prompt_logits(Frame pass, Router router) { find_logits<4, 8, 1>(pass, router); }

// Floats as integers of the same order, above zero.
INLINE u32 ordered(float value) {
  u32 bits = __float_as_uint(value + 0.0f);
  return max(bits >> 31 ? ~bits : bits | 1u << 31, 1u);
}

// By a warp, whose lane l holds the logits of experts l, l + 32 and so on, and ends with the expert of rank l.
template <int EACH>
INLINE void choose_among(const Router& router, const Routes& routes, int row) {
  int lane = lane_index(), own = 0;
  const float* logits = router.logits_of(row);
  float squares = logits[router.outputs], gate = logits[router.experts];
  u32 keys[EACH], own_key = 0;
#pragma unroll
  for (int i = 0; i < EACH; i++) keys[i] = 32 * i + lane < router.experts ? ordered(logits[32 * i + lane]) : 0;
#pragma unroll 1
  for (int rank = 0; rank < router.used; rank++) {
    u32 best = 0, place = 0;
#pragma unroll
    for (int i = 0; i < EACH; i++)
      if (keys[i] > best) best = keys[i], place = 32 * i + lane;
    u32 highest = warp_max(best), expert = ~warp_max(best == highest ? ~place : 0);
#pragma unroll
    for (int i = 0; i < EACH; i++) keys[i] = 32 * i + lane == expert ? 0 : keys[i];
    if (lane == rank) own = expert, own_key = highest;
  }
  float inverse_norm = rsqrtf(squares / router.width + router.epsilon);
  float logit = __int_as_float(own_key >> 31 ? own_key << 1 >> 1 : ~own_key) * inverse_norm;
  float first = __shfl_sync(ALL_LANES, logit, 0), weight = lane < router.used ? expf(logit - first) : 0;
  weight /= across_lanes(weight, Sum());
  if (lane < router.used) routes.experts[routes.index({row, lane})] = own, routes.weights[routes.index({row, lane})] = weight;
  if (lane > 0) return;
  routes.inverse_norms[row] = inverse_norm;
  if (router.has_shared) routes.weights[routes.index({row, router.used})] = router.outputs > router.experts ? sigmoid(gate * inverse_norm) : 1;
}

INLINE void choose(const Router& router, const Routes& routes, int row) {
  if (router.experts <= MAX_EXPERTS / 2) choose_among<MAX_EXPERTS / 64>(router, routes, row);
  else choose_among<MAX_EXPERTS / 32>(router, routes, row);
}

// A prompt has too many rows for the one block that groups them.
KERNEL(256, 4) choose_experts(Frame pass, Router router, Routes routes) {
  let_next_kernel_start();
  int row = blockIdx.x * 8 + warp_index();
  if (row >= pass->rows) return;
  pass.wait_for_inputs();
  choose(router, routes, row);
}

// By a block: calls `take` with each routed term and its expert.
template <class Take>
INLINE void each_term(const Routes& routes, int rows, int used, Take take) {
#pragma unroll 4
  for (int at = threadIdx.x; at < rows * used; at += MAX_EXPERTS) {
    Term term{at % rows, at / rows};
    take(term, routes.experts[routes.index(term)]);
  }
}

// One block, with a thread for each expert. The order of the groups, and of the terms in them, changes no result.
KERNEL(MAX_EXPERTS, 1) group_terms(Frame pass, Router router, Routes routes, int are_chosen) {
  __shared__ u32 loads[MAX_EXPERTS], next_places[MAX_EXPERTS], groups;
  let_next_kernel_start();
  int rows = pass->rows, expert = threadIdx.x, size = routes.group_rows, shared_groups = router.has_shared ? (rows + size - 1) / size : 0;
  loads[expert] = 0;
  if (expert == 0) groups = shared_groups;
  pass.wait_for_inputs();
  for (int row = warp_index(); row < rows && !are_chosen; row += MAX_EXPERTS / 32) choose(router, routes, row);
  __syncthreads();

  auto put = [&](int place, Term term) { routes.group(place / size)[GROUP_HEADING + place % size] = term.packed(); };
  each_term(routes, rows, router.used, [&](Term, int own) { atomicAdd(&loads[own], 1); });
  __syncthreads();
  int load = loads[expert], first = load ? atomicAdd(&groups, (load + size - 1) / size) : 0;
  next_places[expert] = first * size;
  routes.is_needed[expert] = load > 0;
  for (int at = 0; at * size < load; at++) routes.group(first + at)[0] = expert, routes.group(first + at)[1] = min(load - at * size, size);
  __syncthreads();
  each_term(routes, rows, router.used, [&](Term term, int own) { put(atomicAdd(&next_places[own], 1), term); });
  for (int row = threadIdx.x; row < rows && router.has_shared; row += MAX_EXPERTS) {
    put(row, {row, router.used});
    if (row % size == 0) routes.group(row / size)[1] = min(rows - row, size);
  }
  if (expert == 0) *routes.group_count = groups;
}
