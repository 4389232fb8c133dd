// The gated delta rule over a tree, from the product to the next operand, and the commit of a path.
//
// With M the parent's state, a node has  δ = β (v − decay Mᵀk),  output = decay Mᵀq + (k·q) δ,  and the state
// decay M + k δᵀ. Verifying never writes the committed state. It logs k, δ and the decay, which a commit applies.
//
// The host cuts the tree into routes that run side by side, each from the committed state, so a route replays the
// ancestors that it shares with another. The work has four steps:
//
//     gather the product's rows ─► convolve ─► walk, one parent after another ─► norm, gate and log
//
// In a narrow pass, one kernel does them all, in batches of visits. A wider pass takes those of delta/wide.cuh.
// A node meets the same arithmetic either way, and on whichever route it lies. Limited by latency.
#include "delta/batch.cuh"
#include "delta/wide.cuh"

// A block takes one value head (x) along one route (y) of one member (z).
template <bool HAS_SPARE>
INLINE void verify(Frame pass, DeltaLayer& layer, const DeltaWeights& weights, const Product& product, const Operand& operand, int batch_visits) {
  DYNAMIC_SHARED(memory);
  let_next_kernel_start();
  const Member* member = pass->member(blockIdx.z);
  if (member->rows == 0) return;
  layer.turn_to(member);
  Batches batches;
  batches.read(member, blockIdx.y, batch_visits);
  Head head{layer, weights, product, *(Batch*)memory, (int)blockIdx.x, (int)blockIdx.x % layer.key_heads, member->first_node, member->first_row};
  if (blockIdx.y > 0 && batches.heading == 0) return;
  float* committed = layer.state + head.index * HEAD * HEAD;
  Share state, spare = {};
  Head::Constants constants = head.load_constants();
  state.load(committed);
  // With registers to spare, the first batch is gathered before anything waits for those loads.
  if (!HAS_SPARE) head.keep(constants);

  for (bool first = true;; first = false) {
    int count = batches.count(), next = batches.next();
    if (threadIdx.x < count) head.batch.places[threadIdx.x].visit.bits = batches.visit;
    __syncthreads();
    if (first) pass.wait_for_inputs();
    // Without a spare state there are no registers to read ahead into, and seldom a second batch.
    if (HAS_SPARE && next) batches.read(pass->member(blockIdx.z), next, batch_visits);
    head.gather<HAS_SPARE ? 5 : 1>(count);
    if (HAS_SPARE && first) head.keep(constants);
    __syncthreads();
    head.convolve<!HAS_SPARE>(count);
    __syncthreads();
    walk<HAS_SPARE>(head.batch.places, count, state, spare, committed, [](Batch::Place& place, int column, float delta, float answer) {
      ((float*)place.inputs[VALUE])[column] = delta, ((float*)place.inputs[QUERY])[column] = answer;
    });
    __syncthreads();
    head.finish(count, operand);
    if (!next) return;
    if (!HAS_SPARE) batches.read(pass->member(opaque(blockIdx.z)), next, batch_visits);
    __syncthreads();
  }
}

KERNEL(HEAD_THREADS, 1) delta_verify(Frame pass, DeltaLayer layer, DeltaWeights weights, Product product, Operand operand, int batch_visits) {
  verify<true>(pass, layer, weights, product, operand, batch_visits);
}

// With half the registers, and Hopper's shared memory, it fits beside a matmul's block and loads its state while that runs.
KERNEL(HEAD_THREADS, MMA_KIND == MMA_WARPGROUP ? 2 : 1) delta_verify_few(Frame pass, DeltaLayer layer, DeltaWeights weights, Product product,
                                                                         Operand operand, int batch_visits) {
  verify<false>(pass, layer, weights, product, operand, batch_visits);
}

// After a path is committed, the history is the last three inputs along it.
INLINE void commit_history(const DeltaLayer& layer, const u8* path, int length) {
  int channels = layer.channels();
#pragma unroll 2
  for (int channel = 4 * threadIdx.x; channel < channels; channel += 4 * HEAD_THREADS) {
    float4 kept[HISTORY];
    float* history = layer.history() + channel;
#pragma unroll
    for (int i = 0; i < HISTORY; i++) {
      int depth = length - HISTORY + i;
      kept[i] = load4(depth >= 0 ? layer.input(path[depth]) + channel : history + (i + length) * channels);
    }
#pragma unroll
    for (int i = 0; i < HISTORY; i++) store4(history + i * channels, kept[i]);
  }
}

// A block owns one value head (x) of one layer (y) of one member (z), and each warp fetches one node's entry. One more block has
// the layer's history, whose round trip would otherwise keep every block from making room for the next. Limited by memory bandwidth.
KERNEL(HEAD_THREADS, 2) delta_commit(Frame pass, DeltaLayer layer) {
  __shared__ SpreadKey keys[HEAD_WARPS];
  __shared__ float4 deltas[HEAD_WARPS][32];
  __shared__ float decays[HEAD_WARPS];
  let_next_kernel_start();
  const Member* member = pass->member(blockIdx.z);
  layer.skip(blockIdx.y), layer.turn_to(member);
  int head = (int)blockIdx.x - 1, length = member->step_count, lane = lane_index(), warp = warp_index();
  if (head < 0) return pass.wait_for_inputs(), commit_history(layer, member->path(), length);
  Share state;
  state.load(layer.state + head * HEAD * HEAD);
  pass.wait_for_inputs();
  for (int first = 0; first < length; first += HEAD_WARPS) {
    if (first > 0) __syncthreads();
    if (first + warp < length) {
      int node = member->path()[first + warp];
      keys[warp].fours[lane] = logged_key(layer, node, head % layer.key_heads).fours[lane];
      deltas[warp][lane] = load4(layer.delta(node, head) + 4 * lane);
      if (lane == 0) decays[warp] = layer.gates(node)[head].y;
    }
    __syncthreads();
#pragma unroll 1
    for (int at = 0; at < min(length - first, HEAD_WARPS); at++) {
      const float* delta = (const float*)deltas[at] + Share::column();
      state.advance(keys[at], delta[0], delta[8], decays[at]);
    }
  }
  state.store(layer.state + head * HEAD * HEAD);
}
