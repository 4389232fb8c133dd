// A batch of a route's visits in shared memory, and the work on it that all its nodes can do at once.
#include "common/delta.cuh"
#include "common/registers.cuh"

constexpr int HEAD_WARPS = 8;
enum Part { QUERY, KEY, VALUE, GATE };

// src/backend/cuda/routes.rs writes these. One with no flags is there only because a later one convolves over its node.
struct Visit {
  enum Flag { RESTORE = 1 << 8, OUTPUT = 1 << 9, ADVANCE = 1 << 10, SAVE = 1 << 11 };
  u32 bits;

  INLINE int node() const { return bits & 255; }
  INLINE bool has(int flags) const { return bits & flags; }
  // The place of the input that a tap of the convolution takes. The committed history has the first places.
  INLINE int place_of_tap(int tap) const { return bits >> (12 + 6 * tap) & 63; }
};

struct DeltaWeights {
  const float *convolution, *decay_rate, *decay_bias, *norm;
  float epsilon;
};
MIRRORED(DeltaWeights);

// All of one head. Vectors have a float4 for each lane.
struct Batch {
  struct Place {
    // The convolution's inputs. Once it has used them, the walk leaves its answer under QUERY, and δ under VALUE.
    float4 inputs[3][32];
    float4 vectors[4][32];
    float beta, decay;
    Visit visit;
  };

  float4 taps[3][HISTORY + 1][32];
  float4 history[HISTORY][3][32];
  float4 norm[32];
  float decay_rate, decay_bias;
  Place places[1];  // as many as the host has made room for

  INLINE const float4* inputs_at(int place) const { return place < HISTORY ? history[place][0] : places[place - HISTORY].inputs[0]; }
};
static_assert(sizeof(Batch::Place) == 3600 && sizeof(Batch) == 11280 + 3600, "src/backend/cuda/routes.rs counts on these");

// One block's view of a layer, whose product is [q | k | v | z | beta | alpha].
struct Head {
  const DeltaLayer& layer;
  const DeltaWeights& weights;
  const Product& product;
  Batch& batch;
  int index, first_node;

  INLINE int column_of(int part) const {
    int head = part < VALUE ? part * layer.key_heads + index % layer.key_heads : 2 * layer.key_heads + (part - VALUE) * layer.value_heads + index;
    return head * HEAD;
  }

  INLINE void load_constants() const {
    if (threadIdx.x >= 224) batch.norm[lane_index()] = load4(weights.norm + 4 * lane_index());
    if (threadIdx.x == 192) batch.decay_rate = weights.decay_rate[index], batch.decay_bias = weights.decay_bias[index];
#pragma unroll
    for (int at = threadIdx.x; at < 3 * HEAD; at += 256) {
      int part = at / HEAD, channel = column_of(part) + at % HEAD;
      float4 taps = load4(weights.convolution + 4 * channel);
      float earlier[HISTORY];
#pragma unroll
      for (int i = 0; i < HISTORY; i++) earlier[i] = layer.history()[i * layer.channels() + channel];
#pragma unroll
      for (int i = 0; i <= HISTORY; i++) ((float*)batch.taps[part][i])[at % HEAD] = one_of(taps, i);
#pragma unroll
      for (int i = 0; i < HISTORY; i++) ((float*)batch.history[i][part])[at % HEAD] = earlier[i];
    }
  }

  // Reads the visits' rows of the product, or of the log for the nodes of earlier passes. A warp takes one part of
  // AT_ONCE visits, and two threads take a visit's gates. All those loads share one round trip to L2.
  template <int AT_ONCE>
  INLINE void gather(int count) const {
    constexpr int SLICES = 3;
    int own = min(threadIdx.x / 2, count - 1), own_node = batch.places[own].visit.node(), is_alpha = threadIdx.x % 2;
    int gate_column = layer.channels() + layer.value_heads * (HEAD + is_alpha) + index;
    const float* gate_at = product.row_at(max(own_node - first_node, 0)) + gate_column;
    float gate = product.bias ? product.bias[gate_column] : 0, gate_slices[SLICES];
#pragma unroll
    for (int i = 0; i < SLICES; i++) gate_slices[i] = i < product.slices ? gate_at[i * product.slice_stride] : 0;

    int part = warp_index() % 4, column = column_of(part) + lane_index() * 4;
#pragma unroll 1
    for (int first = warp_index() / 4; first < count; first += 2 * AT_ONCE) {
      int rows[AT_ONCE], columns[AT_ONCE];
      float4 sums[AT_ONCE];
#pragma unroll
      for (int i = 0; i < AT_ONCE; i++)
        rows[i] = max(batch.places[min(first + 2 * i, count - 1)].visit.node() - first_node, 0), columns[i] = column;
      product.at4<SLICES>(rows, columns, sums);
#pragma unroll
      for (int i = 0; i < AT_ONCE; i++) {
        if (first + 2 * i >= count) break;
        Batch::Place& place = batch.places[first + 2 * i];
        if (first_node > 0 && part != GATE && place.visit.node() < first_node) sums[i] = load4(layer.input(place.visit.node()) + column);
        (part == GATE ? place.vectors : place.inputs)[part][lane_index()] = sums[i];
      }
    }

    if (threadIdx.x >= 2 * count) return;
#pragma unroll
    for (int i = 0; i < SLICES; i++) gate += gate_slices[i];
#pragma unroll 1
    for (int i = SLICES; i < product.slices; i++) gate += gate_at[i * product.slice_stride];
    float alpha = gate + batch.decay_bias, softplus = alpha > 20 ? alpha : log1pf(expf(alpha));
    gate = is_alpha ? expf(batch.decay_rate * softplus) : sigmoid(gate);
    if (own_node < first_node) gate = ((const float*)(layer.gates(own_node) + index))[is_alpha];
    (is_alpha ? batch.places[own].decay : batch.places[own].beta) = gate;
  }

  // The causal convolution over each node's ancestors, SiLU, and unit length for q and k. A warp takes a visit.
  INLINE void convolve(int count) const {
    int lane = lane_index();
#pragma unroll 1
    for (int at = warp_index(); at < count; at += HEAD_WARPS) {
      Batch::Place& place = batch.places[at];
      Visit visit = place.visit;
      if (!visit.has(Visit::OUTPUT | Visit::ADVANCE)) continue;
      float4 results[3];
#pragma unroll
      for (int part = 0; part < 3; part++) {
        float4 input = place.inputs[part][lane], sum = batch.taps[part][HISTORY][lane] * input;
#pragma unroll
        for (int tap = 0; tap < HISTORY; tap++)
          sum = fma4(batch.taps[part][tap][lane], batch.inputs_at(visit.place_of_tap(tap))[part * 32 + lane], sum);
        results[part] = silu4(sum);
        // Of the value heads that share a key head, the first logs it.
        if (visit.has(Visit::OUTPUT) && (part == VALUE || index < layer.key_heads))
          store4(layer.input(visit.node()) + column_of(part) + 4 * lane, input);
      }
#pragma unroll
      for (int part = QUERY; part <= KEY; part++)
        results[part] = results[part] * rsqrtf(across_lanes(dot4(results[part], results[part]), Sum()) + weights.epsilon);
#pragma unroll
      for (int part = 0; part < 3; part++) place.vectors[part][lane] = results[part];
    }
  }

  // operand = rms(output / √128) ⊙ silu(z), and the log gets what a commit needs. A warp takes a visit.
  INLINE void finish(int count, const Operand& operand) const {
    int lane = lane_index();
#pragma unroll 1
    for (int at = warp_index(); at < count; at += HEAD_WARPS) {
      const Batch::Place& place = batch.places[at];
      if (!place.visit.has(Visit::OUTPUT)) continue;
      int node = place.visit.node();
      float4 key = place.vectors[KEY][lane], delta = place.inputs[VALUE][lane];
      if (index < layer.key_heads) store4(layer.key(node, index) + 4 * lane, key);
      store4(layer.delta(node, index) + 4 * lane, delta);
      if (lane == 0) layer.gates(node)[index] = make_float2(place.beta, place.decay);

      float key_dot_query = across_lanes(dot4(key, place.vectors[QUERY][lane]), Sum());
      float4 output = fma4(delta, key_dot_query, place.inputs[QUERY][lane] * place.decay) * rsqrtf(HEAD);
      float scale = rsqrtf(across_lanes(dot4(output, output), Sum()) / HEAD + weights.epsilon);
      operand.store(node - first_node, index, output * scale * batch.norm[lane] * silu4(place.vectors[GATE][lane]));
    }
  }
};
