// The gated delta rule over a tree, in one launch from the product to the next operand, and the commit of a path.
//
// With M the parent's state, a node has  δ = β (v − decay Mᵀk),  output = decay Mᵀq + (k·q) δ,  and the state
// decay M + k δᵀ. Verifying never writes the committed state. It logs k, δ and the decay, which a commit applies.
//
// The host cuts the tree into routes that run side by side, each from the committed state, so a route replays the
// ancestors that it shares with another. A block takes one value head (x) along one route (y), in batches of visits:
//
//     gather the product's rows ─► convolve ─► walk, one visit after another ─► norm, gate and log
//
// A node meets the same instructions on whichever route it lies. Limited by latency, and with many nodes by the FMAs.
#include "delta/batch.cuh"
#include "delta/share.cuh"

// Without a spare state, a route goes back to the committed one.
template <bool HAS_SPARE>
INLINE void walk(Batch& batch, int count, Share& state, Share& spare, float* committed) {
  int column = Share::column(0);
#pragma unroll 1
  for (int at = 0; at < count; at++) {
    Batch::Place& place = batch.places[at];
    // The shuffle tells the compiler that the branches below take whole warps.
    Visit visit{__shfl_sync(ALL_LANES, place.visit.bits, 0)};
    Sixteen key = Sixteen::of(place.vectors[KEY]), query = Sixteen::of(place.vectors[QUERY]);
    float value = ((const float*)place.vectors[VALUE])[column], beta = place.beta, decay = place.decay;
    // Synchronising keeps these seldom-taken branches from becoming 64 selections in every visit.
    if (visit.has(Visit::RESTORE)) {
      __syncthreads();
      if constexpr (HAS_SPARE) state = spare;
      else state.load(committed);
    }
    if (!visit.has(Visit::OUTPUT | Visit::ADVANCE)) continue;
    float recalled = Share::whole_dot(state.partial_dots(key)), answer = Share::whole_dot(state.partial_dots(query));
    float delta = beta * fmaf(-decay, recalled, value);
    ((float*)place.inputs[lane_index() < 16 ? QUERY : VALUE])[column] = lane_index() < 16 ? answer : delta;
    if (visit.has(Visit::ADVANCE)) state.advance(key, delta, decay);
    if (HAS_SPARE && visit.has(Visit::SAVE)) {
      __syncthreads();
      spare = state;
    }
  }
}

// A batch in the pass is a word with its count and the index of its route's next batch (or zero), and then its visits.
template <bool HAS_SPARE>
INLINE void verify(Frame pass, const DeltaLayer& layer, const DeltaWeights& weights, const Product& product,
                   const Operand& operand, int batch_visits) {
  DYNAMIC_SHARED(memory);
  let_next_kernel_start();
  const u32* listed = pass->routes() + blockIdx.y * (1 + batch_visits);
  u32 heading = listed[0], visit = listed[1 + min(threadIdx.x, batch_visits - 1)];
  Head head{layer, weights, product, *(Batch*)memory, (int)blockIdx.x, pass->first_node};
  if (blockIdx.y > 0 && heading == 0) return;
  float* committed = layer.state + head.index * HEAD * HEAD;
  Share state, spare = {};
  state.load(committed);
  head.load_constants();

  for (bool first = true;; first = false) {
    int count = heading & 255, next = heading >> 8;
    if (threadIdx.x < count) head.batch.places[threadIdx.x].visit.bits = visit;
    __syncthreads();
    if (first) pass.wait_for_inputs();
    if (next) {
      listed = pass->routes() + next * (1 + batch_visits);
      heading = listed[0], visit = listed[1 + min(threadIdx.x, batch_visits - 1)];
    }
    head.gather<HAS_SPARE ? 4 : 1>(count);
    __syncthreads();
    head.convolve(count);
    __syncthreads();
    walk<HAS_SPARE>(head.batch, count, state, spare, committed);
    __syncthreads();
    head.finish(count, operand);
    if (!next) return;
    __syncthreads();
  }
}

KERNEL(HEAD_THREADS, 1) delta_verify(Frame pass, DeltaLayer layer, DeltaWeights weights, Product product, Operand operand,
                                     int batch_visits) {
  verify<true>(pass, layer, weights, product, operand, batch_visits);
}

// With half the registers, and Hopper's shared memory, it fits beside a matmul's block and loads its state while that runs.
KERNEL(HEAD_THREADS, MMA_KIND == MMA_WARPGROUP ? 2 : 1) delta_verify_few(Frame pass, DeltaLayer layer, DeltaWeights weights, Product product,
                                         Operand operand, int batch_visits) {
  verify<false>(pass, layer, weights, product, operand, batch_visits);
}

// After a path is committed, the history is the last three inputs along it.
INLINE void commit_history(const DeltaLayer& layer, const u16* path, int length) {
  int channels = layer.channels();
  for (int channel = blockIdx.x * HEAD_THREADS + threadIdx.x; channel < channels; channel += gridDim.x * HEAD_THREADS) {
    float kept[HISTORY], *history = layer.history() + channel;
#pragma unroll
    for (int i = 0; i < HISTORY; i++) {
      int depth = length - HISTORY + i;
      kept[i] = depth >= 0 ? layer.input(path[depth] & 255)[channel] : history[(i + length) * channels];
    }
#pragma unroll
    for (int i = 0; i < HISTORY; i++) history[i * channels] = kept[i];
  }
}

// A block owns one value head (x) of one layer (y), and each warp fetches one node's entry. Limited by memory bandwidth.
KERNEL(HEAD_THREADS, 2) delta_commit(Frame pass, DeltaLayer layer) {
  __shared__ float4 keys[HEAD_WARPS][32], deltas[HEAD_WARPS][32];
  __shared__ float decays[HEAD_WARPS];
  let_next_kernel_start();
  layer.skip(blockIdx.y);
  int head = blockIdx.x, length = pass->step_count, lane = lane_index(), warp = warp_index();
  Share state;
  state.load(layer.state + head * HEAD * HEAD);
  pass.wait_for_inputs();
  for (int first = 0; first < length; first += HEAD_WARPS) {
    if (first > 0) __syncthreads();
    if (first + warp < length) {
      int node = pass->steps()[first + warp] & 255;
      keys[warp][lane] = load4(layer.key(node, head) + 4 * lane), deltas[warp][lane] = load4(layer.delta(node, head) + 4 * lane);
      if (lane == 0) decays[warp] = layer.gates(node)[head].y;
    }
    __syncthreads();
    for (int at = 0; at < min(length - first, HEAD_WARPS); at++)
      state.advance(Sixteen::of(keys[at]), ((const float*)deltas[at])[Share::column(0)], decays[at]);
  }
  state.store(layer.state + head * HEAD * HEAD);
  commit_history(layer, pass->steps(), length);
}
