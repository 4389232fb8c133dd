// The gated delta rule over a prompt, in its chunked (WY) form: chunks of 32 tokens, as matrix products.
//
// With S the state before a chunk, and γ the product of the decays from the chunk's start up to each token,
//
//     Δ = T (V − γ K S)          T = (I + L)⁻¹ β,   L[i][j] = β[i] (γ[i] / γ[j]) k[i]·k[j] for j < i
//     O = γ Q S + M Δ            M[i][j] = (γ[i] / γ[j]) q[i]·k[j] for j ≤ i
//     S' = γ[last] S + Kᵀ (γ[last] / γ) Δ
//
// `prepare_chunks` makes all that does not depend on S, for every chunk at once. `scan_chunks` then takes the state
// through the chunks in order. The state is f32 between chunks, whether in registers or in memory, so a prompt may be cut
// into passes at any multiple of 32 tokens without changing a bit.
#include "common/delta.cuh"
#include "common/panel.cuh"
#include "common/registers.cuh"

constexpr int TOKENS = 32, CHUNK_PANEL_BYTES = TOKENS * PANEL_ROW_BYTES;
constexpr int CHUNK_THREADS = 128;

// For one chunk of one key head: panels (common/panel.cuh) with a row for each token.
struct __align__(16) KeyChunk {
  u8 queries[2][CHUNK_PANEL_BYTES], keys[2][CHUNK_PANEL_BYTES];
};

// For one chunk of one value head.
struct __align__(16) Mixing {
  u8 matrices[CHUNK_PANEL_BYTES];  // a panel of T | M
  float from_start[TOKENS];        // γ
  float to_end[TOKENS];            // γ[last] / γ
};

// The values of half a head: [eight tokens][column], as halves.
typedef uint4 HalfValues[TOKENS / 8][HEAD / 2];

struct ValueChunk {
  Mixing mixing;
  HalfValues values[2];
};

// By [chunk][head]. Their sizes are mirrored in src/backend/cuda/translate/prompt.rs.
struct Chunks {
  KeyChunk* keys;
  ValueChunk* values;
};
MIRRORED(Chunks);
static_assert(sizeof(KeyChunk) == 16384 && sizeof(ValueChunk) == 12544);

// The convolution and its SiLU, for four channels of eight rows. Rows beyond the pass give zeros.
INLINE void convolve_eight(float4 (&results)[8], const DeltaLayer& layer, const Product& product, const float* convolution,
                           int first_row, int rows, int channel) {
  float4 inputs[HISTORY + 8], taps[4], bias = product.bias ? load4(product.bias + channel) : zero4();
  auto slice_at = [&](int i, int slice) {
    return load4(product.row_at(max(min(first_row + i - HISTORY, rows - 1), 0)) + slice * product.slice_stride + channel);
  };
#pragma unroll
  for (int i = 0; i < HISTORY + 8; i++) inputs[i] = bias + slice_at(i, 0);
#pragma unroll
  for (int i = 0; i < 4; i++) taps[i] = load4(convolution + (channel + i) * 4);
#pragma unroll 1
  for (int slice = 1; slice < product.slices; slice++)
#pragma unroll
    for (int i = 0; i < HISTORY + 8; i++) inputs[i] = inputs[i] + slice_at(i, slice);
#pragma unroll
  for (int i = 0; i < HISTORY; i++)
    if (first_row == 0) inputs[i] = load4(layer.history() + i * layer.channels() + channel);
#pragma unroll
  for (int i = 0; i < 8; i++) {
    auto sum = [&](int c) {
      return dot4(taps[c], make_float4(one_of(inputs[i], c), one_of(inputs[i + 1], c), one_of(inputs[i + 2], c), one_of(inputs[i + 3], c)));
    };
    results[i] = first_row + i < rows ? silu4(make_float4(sum(0), sum(1), sum(2), sum(3))) : zero4();
  }
}

// The dot products of a chunk's tokens, [i][j]. Rows are padded so that a warp can read a column.
typedef float Gram[TOKENS][TOKENS + 1];

// By a warp, whose lanes are first the tokens and then the columns of T and M. `lower` is its own room for L.
INLINE void solve_chunk(Mixing& mixing, float (&lower)[TOKENS][TOKENS], const Gram& queries, const Gram& keys, float beta, float log_decay) {
  int lane = lane_index();
#pragma unroll
  for (int distance = 1; distance < TOKENS; distance *= 2) {
    float earlier = __shfl_sync(ALL_LANES, log_decay, lane - distance);
    if (lane >= distance) log_decay += earlier;
  }
  mixing.from_start[lane] = quick_exp2(log_decay);
  mixing.to_end[lane] = quick_exp2(__shfl_sync(ALL_LANES, log_decay, TOKENS - 1) - log_decay);
  auto put = [&](int row, int column, float value) {
    *(u16*)(mixing.matrices + (row_offset(row) ^ column / 8 * 16) + column % 8 * 2) = pack_halves(value, 0);
  };
  __syncwarp();
#pragma unroll 8
  for (int i = 0; i < TOKENS; i++) {
    float ratio = quick_exp2(__shfl_sync(ALL_LANES, log_decay, i) - log_decay), own_beta = __shfl_sync(ALL_LANES, beta, i);
    lower[i][lane] = lane < i ? own_beta * ratio * keys[i][lane] : 0;
    put(i, TOKENS + lane, lane <= i ? ratio * queries[i][lane] : 0);
  }
  __syncwarp();
  // Forward substitution, for the lane's column.
  float column[TOKENS] = {};
#pragma unroll
  for (int i = 0; i < TOKENS; i++) {
    float sums[2] = {};
#pragma unroll
    for (int j = 0; j < i; j += 4)
      sums[j / 4 % 2] = dot4(load4(&lower[i][j]), make_float4(column[j], column[j + 1], column[j + 2], column[j + 3]), sums[j / 4 % 2]);
    column[i] = (lane == i ? beta : 0) - (sums[0] + sums[1]);
    put(i, lane, column[i]);
  }
}

// A block owns one chunk (y) of one member (z), and either one key head (x) with the mixing of the value heads that use it, or else
// the values of those. A warp convolves eight tokens of each head. The product is [q | k | v | z | beta | alpha]. Limited by memory
// bandwidth, and in a short pass by latency.
// Blackwell's assembler needs more registers for it than four blocks would leave.
KERNEL(CHUNK_THREADS, EARLY_LAUNCH && MMA_KIND != MMA_WARPGROUP ? 3 : 4)
prepare_chunks(Frame pass, DeltaLayer layer, Product product, const float* convolution, const float* decay_rate, const float* decay_bias,
               float epsilon, Chunks chunks) {
  // The panels are done with before the solving begins.
  __shared__ union __align__(128) {
    KeyChunk panels;
    float lower[CHUNK_THREADS / 32][TOKENS][TOKENS];
  } room;
  __shared__ Gram grams[2];
  let_next_kernel_start();
  int lane = lane_index(), warp = warp_index(), first_row = blockIdx.y * TOKENS, rows = pass->member(blockIdx.z)->rows;
  if (first_row >= rows) return;
  // These are read again at each use, as there are no registers to keep them.
  auto own = [&] { return pass->member(opaque(blockIdx.z)); };
  auto own_product = [&] {
    Product part = product;
    return part.data = product.row_at(own()->first_row), part;
  };
  auto chunk = [&] { return own()->first_chunk + blockIdx.y; };
  auto value_chunk = [&](int head) -> ValueChunk& { return chunks.values[chunk() * layer.value_heads + head]; };
  pass.wait_for_inputs();

  bool has_values = blockIdx.x >= layer.key_heads;
  float4 eight[8];
#pragma unroll 1
  for (int head = blockIdx.x + has_values * layer.key_heads; head < 2 * layer.key_heads + has_values * layer.value_heads; head += layer.key_heads) {
    int lane = opaque(threadIdx.x) % 32, warp = opaque(threadIdx.x) / 32;
    DeltaLayer own_layer = layer;
    own_layer.turn_to(own());
    convolve_eight(eight, own_layer, own_product(), convolution, first_row + 8 * warp, rows, head * HEAD + 4 * lane);
    if (head < 2 * layer.key_heads) {
      u8* panel = (head < layer.key_heads ? room.panels.queries : room.panels.keys)[lane / 16];
#pragma unroll
      for (int i = 0; i < 8; i++) {
        float4 unit = eight[i] * rsqrtf(across_lanes(dot4(eight[i], eight[i]), Sum()) + epsilon);
        *(uint2*)(panel + (row_offset(8 * warp + i) ^ lane % 16 * 8)) = make_uint2(pack_halves(unit.x, unit.y), pack_halves(unit.z, unit.w));
      }
    } else {
      uint4* values = value_chunk(head - 2 * layer.key_heads).values[lane / 16][warp] + lane % 16 * 4;
#pragma unroll
      for (int c = 0; c < 4; c++) {
        auto pair = [&](int i) { return pack_halves(one_of(eight[i], c), one_of(eight[i + 1], c)); };
        values[c] = make_uint4(pair(0), pair(2), pair(4), pair(6));
      }
    }
  }
  if (has_values) return;
  __syncthreads();

  KeyChunk& own_keys = chunks.keys[chunk() * layer.key_heads + blockIdx.x];
#pragma unroll
  for (int i = 0; i < sizeof(KeyChunk) / 16; i += CHUNK_THREADS)
    ((uint4*)&own_keys)[i + threadIdx.x] = ((const uint4*)&room.panels)[i + threadIdx.x];
  // Each warp multiplies 16 queries or keys with all the keys.
  float dots[TOKENS / 8][4] = {};
  Right<false> right([](int token) { return row_offset(token); });
#pragma unroll 1
  for (int step = 0; step < 2 * PANEL_STEPS; step++) {
    const u8* own = (warp < 2 ? room.panels.queries : room.panels.keys)[step / PANEL_STEPS] + warp % 2 * 16 * PANEL_ROW_BYTES;
    Left left = Left::load(own, 8 * PANEL_ROW_BYTES, step % PANEL_STEPS);
#pragma unroll
    for (int half = 0; half < 2; half++)
      right.multiply(dots[2 * half], dots[2 * half + 1], left, room.panels.keys[step / PANEL_STEPS] + half * 16 * PANEL_ROW_BYTES, step % PANEL_STEPS);
  }
#pragma unroll
  for (int i = 0; i < 16; i++) grams[warp / 2][warp % 2 * 16 + i / 2 % 2 * 8 + lane / 4][i / 4 * 8 + lane % 4 * 2 + i % 2] = dots[i / 4][i % 4];
  __syncthreads();

#pragma unroll 1
  for (int head = blockIdx.x + warp * layer.key_heads; head < layer.value_heads; head += CHUNK_THREADS / 32 * layer.key_heads) {
    int row = own()->first_row + min(first_row + lane, rows - 1), beta_at = layer.channels() + layer.value_heads * HEAD + head;
    int alpha_at = beta_at + layer.value_heads;
    float4 fours[2];
    product.at4<2>(row, {beta_at & ~3, alpha_at & ~3}, fours);
    float beta = sigmoid(one_of(fours[0], beta_at % 4)), alpha = one_of(fours[1], alpha_at % 4) + decay_bias[head];
    // A decay below 2^-64 forgets as much as zero does, and a larger logarithm would take the precision of the later tokens'.
    float log_decay = LOG2_E * decay_rate[head] * (alpha > 20 ? alpha : log1pf(expf(alpha)));
    log_decay = log_decay < -64 ? -64 : log_decay;
    // A token beyond the pass leaves the state as it is.
    bool is_live = first_row + lane < rows;
    solve_chunk(value_chunk(head).mixing, room.lower[warp], grams[0], grams[1], is_live ? beta : 0, is_live ? log_decay : 0);
  }
}

// What a block of the scan needs for one chunk.
struct ScanStage {
  KeyChunk head;
  Mixing mixing;
  HalfValues values;
};

// By the whole block.
template <class Part>
INLINE void copy_part(Part& to, const Part& from) {
  constexpr int PIECES = sizeof(Part) / 16, ROUNDS = (PIECES + CHUNK_THREADS - 1) / CHUNK_THREADS;
  uint4 held[ROUNDS];
#pragma unroll
  for (int i = 0; i < ROUNDS; i++) {
    int at = i * CHUNK_THREADS + opaque(threadIdx.x);
    if constexpr (COPY_KIND == COPY_PLAIN) held[i] = ((const uint4*)&from)[min(at, PIECES - 1)];
    else if (at < PIECES) cp_async_16((uint4*)&to + at, (const uint4*)&from + at);
  }
#pragma unroll
  for (int i = 0; i < ROUNDS && COPY_KIND == COPY_PLAIN; i++) ((uint4*)&to)[min(i * CHUNK_THREADS + (int)opaque(threadIdx.x), PIECES - 1)] = held[i];
}

// Two neighbouring fragments of sums, as the left operand of a further product.
INLINE Left as_left(const float (&first)[4], const float (&second)[4]) {
  return Left::of_fragment({pack_halves(first[0], first[1]), pack_halves(first[2], first[3]), pack_halves(second[0], second[1]),
                            pack_halves(second[2], second[3])});
}

// A fragment's columns are tokens: these are the lane's two of fragment n.
INLINE float by_token(const float (&factors)[TOKENS], int n, int i) { return factors[8 * n + lane_index() % 4 * 2 + i % 2]; }

// One warp takes 16 columns of a state through one chunk. Everything is transposed, so that those columns are the rows
// of each left operand, and the warp needs nothing from any other.
INLINE void scan_chunk(float (&state)[HEAD / 8][4], float (&outputs)[TOKENS / 8][4], const ScanStage& stage) {
  constexpr int HALF_BYTES = 16 * PANEL_ROW_BYTES;
  auto offset_of = [](int token) { return row_offset(token); };
  Right<false> right(offset_of);
  const Mixing& mixing = stage.mixing;
  float recalled[TOKENS / 8][4] = {}, delta[TOKENS / 8][4] = {};
#pragma unroll
  for (int step = 0; step < HEAD / 16; step++) {
    if (MMA_KIND < MMA_K8) scheduling_fence();
    Left left = as_left(state[2 * step], state[2 * step + 1]);
#pragma unroll
    for (int half = 0; half < 2; half++) {
      Right<false> right(offset_of);
      right.multiply(recalled[2 * half], recalled[2 * half + 1], left, stage.head.keys[step / 4] + half * HALF_BYTES, step % 4);
      right.multiply(outputs[2 * half], outputs[2 * half + 1], left, stage.head.queries[step / 4] + half * HALF_BYTES, step % 4);
    }
  }
#pragma unroll
  for (int i = 0; i < TOKENS / 2; i++) {
    int n = i / 4, column = warp_index() * 16 + i / 2 % 2 * 8 + lane_index() / 4;
    float2 values = unpack_halves(((const u32*)&stage.values[n][column])[lane_index() % 4]);
    recalled[n][i % 4] = fmaf(-by_token(mixing.from_start, n, i), recalled[n][i % 4], i % 2 ? values.y : values.x);
    outputs[n][i % 4] *= by_token(mixing.from_start, n, i);
  }
  // T and M are lower triangular, so the early tokens take nothing from the late ones.
  auto mix = [&](float (&sums)[TOKENS / 8][4], const float (&inputs)[TOKENS / 8][4], int first_step) {
    Left early = as_left(inputs[0], inputs[1]), late = as_left(inputs[2], inputs[3]);
    right.multiply(sums[2], sums[3], early, mixing.matrices + HALF_BYTES, first_step);
    right.multiply(sums[0], sums[1], early, mixing.matrices, first_step);
    right.multiply(sums[2], sums[3], late, mixing.matrices + HALF_BYTES, first_step + 1);
  };
  mix(delta, recalled, 0);
  mix(outputs, delta, 2);

#pragma unroll
  for (int i = 0; i < TOKENS / 2; i++) delta[i / 4][i % 4] *= by_token(mixing.to_end, i / 4, i);
#pragma unroll
  for (int i = 0; i < HEAD / 2; i++) state[i / 4][i % 4] *= mixing.from_start[TOKENS - 1];
#pragma unroll
  for (int half = 0; half < 2; half++) {
    Left left = as_left(delta[2 * half], delta[2 * half + 1]);
#pragma unroll
    for (int step = 0; step < HEAD / 16; step++) {
      if (MMA_KIND < MMA_K8) scheduling_fence();
      Right<true>(offset_of).multiply(state[2 * step], state[2 * step + 1], left, stage.head.keys[step / 4] + half * HALF_BYTES, step % 4);
    }
  }
}

// A block owns half of the columns (x) of one value head (y) of one member (z). It also leaves the pass's last inputs as the convolution's
// history. Limited by the latency of one chunk after another. The host defines STAGES, the chunks in shared memory.
KERNEL(CHUNK_THREADS, 1) scan_chunks(Frame pass, DeltaLayer layer, Product product, Chunks chunks, float* outputs) {
  DYNAMIC_SHARED(memory);
  ScanStage* stages = (ScanStage*)memory;
  let_next_kernel_start();
  const Member* member = pass->member(blockIdx.z);
  int head = blockIdx.y, rows = member->rows, count = (rows + TOKENS - 1) / TOKENS, first_chunk = member->first_chunk;
  if (rows == 0) return;
  layer.turn_to(member), outputs += (u64)member->first_row * layer.value_heads * HEAD;
  int column = blockIdx.x * (HEAD / 2) + warp_index() * 16 + lane_index() / 4, pitch = layer.value_heads * HEAD;
  auto cells = [&] { return (float4*)(layer.state + head * HEAD * HEAD) + first_fragment(blockIdx.x * CHUNK_THREADS + opaque(threadIdx.x)); };
  float state[HEAD / 8][4];
#pragma unroll
  for (int n = 0; n < HEAD / 8; n++) {
    float4 four = cells()[32 * n];
    state[n][0] = four.x, state[n][1] = four.y, state[n][2] = four.z, state[n][3] = four.w;
  }
  pass.wait_for_inputs();

  auto fetch = [&](int chunk) {
    if (chunk < count) {
      ScanStage& stage = stages[chunk % STAGES];
      const ValueChunk& own = chunks.values[(first_chunk + chunk) * layer.value_heads + head];
      copy_part(stage.head, chunks.keys[(first_chunk + chunk) * layer.key_heads + head % layer.key_heads]);
      copy_part(stage.mixing, own.mixing);
      copy_part(stage.values, own.values[blockIdx.x]);
    }
    if constexpr (COPY_KIND != COPY_PLAIN) cp_async_commit();
  };
#pragma unroll 1
  for (int chunk = 0; chunk < STAGES - 1; chunk++) fetch(chunk);
#pragma unroll 1
  for (int chunk = 0; chunk < count; chunk++) {
    if constexpr (COPY_KIND != COPY_PLAIN) cp_async_wait<STAGES - 2>();
    __syncthreads();
    fetch(chunk + STAGES - 1);
    float results[TOKENS / 8][4] = {};
    scan_chunk(state, results, stages[chunk % STAGES]);
    int first_row = chunk * TOKENS + opaque(threadIdx.x) % 4 * 2;
    float* corner = outputs + (u64)first_row * pitch + head * HEAD + column;
#pragma unroll
    for (int i = 0; i < TOKENS / 2; i++)
      if (first_row + i / 4 * 8 + i % 2 < rows) corner[(i / 4 * 8 + i % 2) * pitch + i / 2 % 2 * 8] = results[i / 4][i % 4];
  }

#pragma unroll
  for (int n = 0; n < HEAD / 8; n++) cells()[32 * n] = make_float4(state[n][0], state[n][1], state[n][2], state[n][3]);
  int channel = 4 * ((blockIdx.y * gridDim.x + blockIdx.x) * CHUNK_THREADS + threadIdx.x), channels = layer.channels();
  if (channel >= channels) return;
  // Going from the oldest on overwrites nothing that a short pass still has to move.
#pragma unroll 1
  for (int i = 0; i < HISTORY; i++) {
    int row = rows - HISTORY + i;
    float* history = layer.history() + channel;
    store4(history + i * channels, row >= 0 ? product.at4<1>(pass->member(blockIdx.z)->first_row + row, channel) : load4(history + (i + rows) * channels));
  }
}

// operand = rms(output / √128) ⊙ silu(z), where z starts at `gate_column` of the product. A warp owns a head of a row.
KERNEL(256, 4) gate_outputs(Frame pass, const float* outputs, Product product, int gate_column, const float* weight,
                            float epsilon, Operand operand) {
  let_next_kernel_start();
  int row = blockIdx.y, column = (blockIdx.x * 256 + threadIdx.x) * 4;
  if (row >= pass->rows || column >= operand.width) return;
  float4 own_weight = load4(weight + column % HEAD);
  pass.wait_for_inputs();
  float4 output = load4(outputs + (u64)row * operand.width + column), z = product.at4<2>(row, gate_column + column);
  operand.store(row, column / CHUNK, gated_output(output, own_weight, z, epsilon));
}
