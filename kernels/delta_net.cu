// The gated delta rule over a tree, in three launches: prepare (parallel), walk (sequential), and gate (parallel).
//
// Verifying never writes the committed state. `prepare` logs what each node needs, `walk` takes the state through the
// tree in registers, and committing is the same walk over the accepted path, with the state written back.
#include "common/registers.cuh"

constexpr int HEAD = 128;
constexpr int HISTORY = 3;

// With several layers, each follows the one before.
//     state   [value head][128 × 128, in the order of the walk's threads], then [HISTORY][channels], oldest first
//     log     [node]: convolution input [channels] | q, k, v [channels] | beta, decay [value head][2]
struct DeltaLayer {
  float *state, *log;
  int key_heads, value_heads, log_nodes, log_pitch;

  INLINE int channels() const { return (2 * key_heads + value_heads) * HEAD; }
  INLINE float* history() const { return state + value_heads * HEAD * HEAD; }
  INLINE float* input(int node) const { return log + (u64)node * log_pitch; }
  INLINE float* convolved(int node) const { return input(node) + channels(); }
  INLINE float2* gates(int node) const { return (float2*)(input(node) + 2 * channels()); }
  INLINE void skip(int layers) {
    state += (u64)layers * (value_heads * HEAD * HEAD + HISTORY * channels());
    log += (u64)layers * log_nodes * log_pitch;
  }
};
MIRRORED(DeltaLayer);

constexpr int PREPARE_WARPS = 16, PREPARE_ROWS = 32;

INLINE void prepare_gates(const DeltaLayer& layer, const Product& product, int row, int node, int head,
                          const float* decay_rate, const float* decay_bias) {
  float rate = decay_rate[head], bias = decay_bias[head];
  wait_for_earlier_kernels();
  let_next_kernel_start();
  int beta_at = layer.channels() + layer.value_heads * HEAD + head, alpha_at = beta_at + layer.value_heads;
  float4 fours[2];
  product.at4<4>(row, {beta_at & ~3, alpha_at & ~3}, fours);
  float beta = one_of(fours[0], beta_at % 4), alpha = one_of(fours[1], alpha_at % 4) + bias;
  float softplus = alpha > 20 ? alpha : log1pf(expf(alpha));
  layer.gates(node)[head] = make_float2(sigmoid(beta), expf(rate * softplus));
}

// A block owns one head of q, k or v for 32 rows, and a warp two of those rows; a few more blocks make the gates. The
// product is [q | k | v | z | beta | alpha]. Each row convolves over its ancestors, and then over the committed history.
KERNEL(PREPARE_WARPS * 32, 2) delta_prepare(Frame pass, DeltaLayer layer, Product product, const float* convolution,
                                            const float* decay_rate, const float* decay_bias, float epsilon) {
  __shared__ float4 inputs[HISTORY + PREPARE_ROWS][32];
  __shared__ u8 parents[MAX_ROWS];
  // A walk that starts early crowds onto the multiprocessors that the matmul leaves first. Only a short one gains by it.
  if (pass->rows <= 4) let_next_kernel_start();
  int lane = lane_index(), warp = warp_index(), channel = blockIdx.x * HEAD + lane * 4;
  int first_row = blockIdx.y * PREPARE_ROWS, rows = min(pass->rows - first_row, PREPARE_ROWS);
  if (rows <= 0) return;
  int first_node = pass->first_node, own_node = first_node + first_row;
  if (channel >= layer.channels()) {
    int index = (blockIdx.x - layer.channels() / HEAD) * PREPARE_WARPS * 32 + threadIdx.x, row = index / layer.value_heads;
    if (row < rows) prepare_gates(layer, product, first_row + row, own_node + row, index % layer.value_heads, decay_rate, decay_bias);
    return;
  }
  float4 taps[4];
#pragma unroll
  for (int i = 0; i < 4; i++) taps[i] = load4(convolution + (channel + i) * 4);
  if (warp < HISTORY) inputs[warp][lane] = load4(layer.history() + warp * layer.channels() + channel);
  if (threadIdx.x < MAX_ROWS) parents[threadIdx.x] = pass->parents[threadIdx.x];
  pass.wait_for_inputs();
  let_next_kernel_start();

  for (int row = warp; row < rows; row += PREPARE_WARPS) inputs[HISTORY + row][lane] = product.at4(first_row + row, channel);
  __syncthreads();

  for (int row = warp; row < rows; row += PREPARE_WARPS) {
    float4 seen[4];
    // Negative nodes count back through the history.
    int node = own_node + row;
#pragma unroll
    for (int tap = 3; tap >= 0; tap--, node = node > 0 ? parents[node] : node - 1)
      seen[tap] = node < 0             ? inputs[HISTORY + node][lane]
                  : node >= own_node   ? inputs[HISTORY + node - own_node][lane]
                  : node >= first_node ? product.at4<2>(node - first_node, channel)
                                       : load4(layer.input(node) + channel);
    float4 y = silu4(make_float4(dot4(taps[0], make_float4(seen[0].x, seen[1].x, seen[2].x, seen[3].x)),
                                 dot4(taps[1], make_float4(seen[0].y, seen[1].y, seen[2].y, seen[3].y)),
                                 dot4(taps[2], make_float4(seen[0].z, seen[1].z, seen[2].z, seen[3].z)),
                                 dot4(taps[3], make_float4(seen[0].w, seen[1].w, seen[2].w, seen[3].w))));
    if (blockIdx.x < 2 * layer.key_heads) y = y * rsqrtf(across_lanes(dot4(y, y), Sum()) + epsilon);
    store4(layer.input(own_node + row) + channel, seen[3]);
    store4(layer.convolved(own_node + row) + channel, y);
  }
}

constexpr int WALK_THREADS = 256, WALK_COLUMNS = 64, WALK_BATCH = 32;

struct __align__(16) Scalars {
  float beta, decay, key_dot_query;
  int step;
};

// What one thread needs for one step.
struct Operands {
  float4 key[4], query[4];
  float2 value;
  Scalars scalars;
};

// What the walk needs for a batch of steps. Loading them together pays L2's latency once.
struct Batch {
  float4 keys[WALK_BATCH][32], queries[WALK_BATCH][32];
  float2 values[WALK_BATCH][32];
  Scalars scalars[WALK_BATCH];

  INLINE Operands operands(int at, int pair, int part) const {
    Operands own;
    own.scalars = scalars[at], own.value = values[at][pair];
#pragma unroll
    for (int i = 0; i < 4; i++) own.key[i] = keys[at][i * 8 + part], own.query[i] = queries[at][i * 8 + part];
    return own;
  }

  template <bool WITH_QUERIES>
  INLINE void load(const DeltaLayer& layer, const u16* steps, int count, int head, int first_column) {
    constexpr int WARPS = WALK_THREADS / 32, EACH = WALK_BATCH / WARPS;
    int lane = lane_index(), key_at = head % layer.key_heads * HEAD + lane * 4, keys_apart = layer.key_heads * HEAD;
    float4 query[EACH], key[EACH];
    float2 value[EACH], gates[EACH];
    int step[EACH];
#pragma unroll
    for (int i = 0; i < EACH; i++) step[i] = steps[min(i * WARPS + warp_index(), count - 1)];
#pragma unroll
    for (int i = 0; i < EACH; i++) {
      const float* convolved = layer.convolved(step[i] & 255);
      query[i] = load4(convolved + key_at), key[i] = load4(convolved + keys_apart + key_at);
      value[i] = ((const float2*)(convolved + 2 * keys_apart + head * HEAD + first_column))[lane];
      gates[i] = layer.gates(step[i] & 255)[head];
    }
#pragma unroll
    for (int i = 0; i < EACH; i++) {
      int at = i * WARPS + warp_index();
      if (at >= count) break;
      keys[at][lane] = key[i], values[at][lane] = value[i];
      if (WITH_QUERIES) queries[at][lane] = query[i];
      float key_dot_query = WITH_QUERIES ? across_lanes(dot4(key[i], query[i]), Sum()) : 0;
      if (lane == 0) scalars[at] = {gates[i].x, gates[i].y, key_dot_query, step[i]};
    }
  }
};

// A thread's share of the state: 16 of the 128 keys, for two value columns.
struct Share {
  float4 cells[2][4];

  // The columns' dot products with a vector of 128, of which this thread holds its 16.
  INLINE float2 dot(const float4 (&vector)[4]) const {
    float sums[2];
#pragma unroll
    for (int c = 0; c < 2; c++) {
      float first = dot4(cells[c][1], vector[1], dot4(cells[c][0], vector[0]));
      sums[c] = across_lanes<4>(first + dot4(cells[c][3], vector[3], dot4(cells[c][2], vector[2])), Sum());
    }
    return make_float2(sums[0], sums[1]);
  }
};

// After a path is committed, the history is the last three inputs along it.
INLINE void commit_history(const DeltaLayer& layer, const u16* steps, int count) {
  int channel = (blockIdx.y * gridDim.x + blockIdx.x) * WALK_THREADS + threadIdx.x, channels = layer.channels();
  if (channel >= channels) return;
  float kept[HISTORY], *history = layer.history() + channel;
#pragma unroll
  for (int i = 0; i < HISTORY; i++) {
    int step = count - HISTORY + i;
    kept[i] = step >= 0 ? layer.input(steps[step] & 255)[channel] : history[(i + count) * channels];
  }
#pragma unroll
  for (int i = 0; i < HISTORY; i++) history[i * channels] = kept[i];
}

// The columns of a state are independent: a block owns half of one head's (x), of one value head (y), of one layer (z).
// With M the parent's state, a node has  δ = β (v − decay Mᵀk),  output = decay Mᵀq + (k·q) δ,  and the state
// decay M + k δᵀ. Limited by the latency of one step after another.
template <bool REPLAY_ONLY>
INLINE void walk(Frame pass, DeltaLayer layer, float* outputs, bool commit) {
  __shared__ Batch batch;
  let_next_kernel_start();
  layer.skip(blockIdx.z);
  int head = blockIdx.y, first_column = blockIdx.x * WALK_COLUMNS, part = lane_index() / 4;
  int pair = warp_index() * 4 + lane_index() % 4, step_count = pass->step_count;
  float4* stored = (float4*)(layer.state + (head * HEAD + first_column) * HEAD) + threadIdx.x;
  u32 output_pitch = layer.value_heads * HEAD / 2;
  float2* own_outputs = (float2*)(outputs + head * HEAD + first_column) + pair - (u32)pass->first_node * output_pitch;
  Share state, spare = {};
#pragma unroll
  for (int i = 0; i < 8; i++) state.cells[i / 4][i % 4] = stored[i * WALK_THREADS];
  pass.wait_for_inputs();

  auto take_step = [&](const Operands& own) {
    const Scalars& scalars = own.scalars;
    // The shuffle tells the compiler that the branches below take whole warps.
    int step = REPLAY_ONLY ? ADVANCE : __shfl_sync(ALL_LANES, scalars.step, 0);
    if (step & RESTORE) state = spare;
    float2 recalled = state.dot(own.key), answer = REPLAY_ONLY ? recalled : state.dot(own.query);
    float delta[2] = {scalars.beta * fmaf(-scalars.decay, recalled.x, own.value.x),
                      scalars.beta * fmaf(-scalars.decay, recalled.y, own.value.y)};
    float2 output = make_float2(fmaf(scalars.key_dot_query, delta[0], scalars.decay * answer.x),
                                fmaf(scalars.key_dot_query, delta[1], scalars.decay * answer.y));
    if (step & OUTPUT && part == 0) own_outputs[(u32)(step & 255) * output_pitch] = output;
    if (step & ADVANCE) {
#pragma unroll
      for (int i = 0; i < 8; i++)
        state.cells[i / 4][i % 4] = fma4(own.key[i % 4], delta[i / 4], state.cells[i / 4][i % 4] * scalars.decay);
    }
    // Synchronising keeps this a branch, which is seldom taken, and not 32 selections in every step.
    if (step & SAVE) {
      __syncthreads();
      spare = state;
    }
  };
  for (int first = 0; first < step_count; first += WALK_BATCH) {
    int count = min(step_count - first, WALK_BATCH);
    if (first > 0) __syncthreads();
    batch.load<!REPLAY_ONLY>(layer, pass->steps() + first, count, head, first_column);
    __syncthreads();
    if (REPLAY_ONLY) {
      for (int at = 0; at < count; at++) take_step(batch.operands(at, pair, part));
      continue;
    }
    // Each step's operands load during the step before, as all warps would otherwise wait for them at once.
    Operands even = batch.operands(0, pair, part);
    for (int at = 0; at < count; at += 2) {
      Operands odd = batch.operands(at + 1, pair, part);
      take_step(even);
      if (at + 1 == count) break;
      even = batch.operands((at + 2) % WALK_BATCH, pair, part);
      take_step(odd);
    }
  }

  if (!commit) return;
#pragma unroll
  for (int i = 0; i < 8; i++) stored[i * WALK_THREADS] = state.cells[i / 4][i % 4];
  commit_history(layer, pass->steps(), step_count);
}

KERNEL(WALK_THREADS, 1) delta_walk(Frame pass, DeltaLayer layer, float* outputs, int commit) {
  walk<false>(pass, layer, outputs, commit);
}

// Limited by memory bandwidth, so it keeps to few registers and has many blocks in flight.
KERNEL(WALK_THREADS, 3) delta_commit(Frame pass, DeltaLayer layer) { walk<true>(pass, layer, nullptr, true); }

// operand = rms(output / √128) ⊙ silu(z), where z starts at `gate_column` of the product. A warp owns a head of a row.
KERNEL(256, 5) delta_gate(Frame pass, const float* outputs, Product product, int gate_column, const float* weight,
                          float epsilon, Operand operand) {
  let_next_kernel_start();
  int row = blockIdx.y, column = (blockIdx.x * 256 + threadIdx.x) * 4;
  if (row >= pass->rows || column >= operand.width) return;
  float4 own_weight = load4(weight + column % HEAD);
  pass.wait_for_inputs();
  float4 output = load4(outputs + (u64)row * operand.width + column) * rsqrtf(HEAD);
  float4 gate = silu4(product.at4(row, gate_column + column));
  float scale = rsqrtf(across_lanes(dot4(output, output), Sum()) / HEAD + epsilon);
  operand.store(row, column / CHUNK, output * scale * own_weight * gate);
}
