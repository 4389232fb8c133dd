// The gated delta rule over a tree, in one launch from the product to the next operand, and the commit of a path.
//
// With M the parent's state, a node has  δ = β (v − decay Mᵀk),  output = decay Mᵀq + (k·q) δ,  and the state
// decay M + k δᵀ. Verifying never writes the committed state. It logs k, δ and the decay, which a commit applies.
//
// The host cuts the tree into routes that run side by side, each from the committed state, so a route replays the
// ancestors that it shares with another. A block takes one value head (x) along one route (y) of one member (z), in batches of visits:
//
//     gather the product's rows ─► convolve ─► walk, one parent after another ─► norm, gate and log
//
// A node meets the same instructions on whichever route it lies. Limited by latency.
#include "delta/batch.cuh"

// A bit for each visit of a batch that has the flag.
INLINE u64 visits_with(const Batch& batch, int count, Visit::Flag flag) {
  auto from = [&](int first) { return __ballot_sync(ALL_LANES, first + lane_index() < count && batch.places[first + lane_index()].visit.has(flag)); };
  return from(0) | (u64)from(32) << 32;
}

// Takes together the neighbouring visits that start from the same state, of which only the last can advance it. Without a
// spare state, a route goes back to the committed one.
template <bool HAS_SPARE>
INLINE void walk(Batch& batch, int count, Share& state, Share& spare, float* committed) {
  u64 restores = visits_with(batch, count, Visit::RESTORE), advances = visits_with(batch, count, Visit::ADVANCE);
  u64 saves = HAS_SPARE ? visits_with(batch, count, Visit::SAVE) : 0, ends = advances | restores >> 1 | 1ull << (count - 1);
  int column = Share::column(), sibling = lane_index() % SIBLINGS;
#pragma unroll 1
  for (int first = 0, last; first < count; first = last + 1) {
    last = first + __ffs((u32)(ends >> first) | 1 << (SIBLINGS - 1)) - 1;
    // Synchronising keeps this branch and the last from becoming 64 selections in every turn.
    if (restores >> first & 1) {
      __syncwarp();
      if constexpr (HAS_SPARE) state = spare;
      else state.load(committed);
    }
    Batch::Place& own = batch.places[min(first + sibling, last)];
    const float* values = (const float*)own.value + column;
    float upper = values[0], lower = values[8], beta = own.beta, decay = own.decay;
    float4 answers = state.answers([&](int node) -> const KeyAndQuery& { return batch.places[min(first + node, last)].halves; });
    upper = beta * fmaf(-decay, answers.x, upper), lower = beta * fmaf(-decay, answers.z, lower);
    if (first + sibling <= last) {
      float *answer = (float*)own.inputs[QUERY] + column, *delta = (float*)own.inputs[VALUE] + column;
      answer[0] = answers.y, answer[8] = answers.w, delta[0] = upper, delta[8] = lower;
    }
    if (advances >> last & 1) {
      auto of_last = [](float value) { return __shfl_sync(ALL_LANES, value, SIBLINGS - 1, SIBLINGS); };
      state.advance(batch.places[last].key, of_last(upper), of_last(lower), batch.places[last].decay);
    }
    if (saves >> last & 1) {
      __syncwarp();
      spare = state;
    }
  }
}

// A batch in the pass is a word with its count and the index of its route's next batch (or zero), and then its visits.
template <bool HAS_SPARE>
INLINE void verify(Frame pass, DeltaLayer& layer, const DeltaWeights& weights, const Product& product,
                   const Operand& operand, int batch_visits) {
  DYNAMIC_SHARED(memory);
  let_next_kernel_start();
  const Member* member = pass->member(blockIdx.z);
  if (member->rows == 0) return;
  layer.turn_to(member);
  const u32* listed = member->routes() + blockIdx.y * (1 + batch_visits);
  u32 heading = listed[0], visit = listed[1 + min(threadIdx.x, batch_visits - 1)];
  Head head{layer, weights, product, *(Batch*)memory, (int)blockIdx.x, (int)blockIdx.x % layer.key_heads, member->first_node, member->first_row};
  if (blockIdx.y > 0 && heading == 0) return;
  float* committed = layer.state + head.index * HEAD * HEAD;
  Share state, spare = {};
  Head::Constants constants = head.load_constants();
  state.load(committed);
  // With registers to spare, the first batch is gathered before anything waits for those loads.
  if (!HAS_SPARE) head.keep(constants);

  for (bool first = true;; first = false) {
    int count = heading & 255, next = heading >> 8;
    if (threadIdx.x < count) head.batch.places[threadIdx.x].visit.bits = visit;
    __syncthreads();
    if (first) pass.wait_for_inputs();
    if (next) {
      listed = pass->member(blockIdx.z)->routes() + next * (1 + batch_visits);
      heading = listed[0], visit = listed[1 + min(threadIdx.x, batch_visits - 1)];
    }
    head.gather<HAS_SPARE ? 5 : 1>(count);
    if (HAS_SPARE && first) head.keep(constants);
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
INLINE void commit_history(const DeltaLayer& layer, const u8* path, int length) {
  int channels = layer.channels();
  for (int channel = blockIdx.x * HEAD_THREADS + threadIdx.x; channel < channels; channel += gridDim.x * HEAD_THREADS) {
    float kept[HISTORY], *history = layer.history() + channel;
#pragma unroll
    for (int i = 0; i < HISTORY; i++) {
      int depth = length - HISTORY + i;
      kept[i] = depth >= 0 ? layer.input(path[depth])[channel] : history[(i + length) * channels];
    }
#pragma unroll
    for (int i = 0; i < HISTORY; i++) history[i * channels] = kept[i];
  }
}

// A block owns one value head (x) of one layer (y) of one member (z), and each warp fetches one node's entry. Limited by memory bandwidth.
KERNEL(HEAD_THREADS, 2) delta_commit(Frame pass, DeltaLayer layer) {
  __shared__ SpreadKey keys[HEAD_WARPS];
  __shared__ float4 deltas[HEAD_WARPS][32];
  __shared__ float decays[HEAD_WARPS];
  let_next_kernel_start();
  const Member* member = pass->member(blockIdx.z);
  layer.skip(blockIdx.y), layer.turn_to(member);
  int head = blockIdx.x, length = member->step_count, lane = lane_index(), warp = warp_index();
  Share state;
  state.load(layer.state + head * HEAD * HEAD);
  pass.wait_for_inputs();
  for (int first = 0; first < length; first += HEAD_WARPS) {
    if (first > 0) __syncthreads();
    if (first + warp < length) {
      int node = member->path()[first + warp];
      keys[warp].set(load4(layer.input(node) + layer.key_offset(head % layer.key_heads) + 4 * lane));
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
  commit_history(layer, member->path(), length);
}
