// A batch of a route's visits in shared memory, and the work on it that all its nodes can do at once.
#include "common/registers.cuh"
#include "delta/share.cuh"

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
    float4 gate[32], value[32];
    SpreadKey key;
    KeyAndQuery halves;
    float beta, decay, key_dot_query;
    Visit visit;
  };

  float4 taps[3][HISTORY + 1][32];
  float4 history[HISTORY][3][32];
  float4 norm[32];
  Place places[1];  // as many as the host has made room for

  INLINE const float4* inputs_at(int place) const { return place < HISTORY ? history[place][0] : places[place - HISTORY].inputs[0]; }
};
static_assert(sizeof(Batch::Place) == 3616 && sizeof(Batch) == 11264 + 3616, "src/backend/cuda/routes.rs counts on these");

// One block's view of a layer, whose product is [q | k | v | z | beta | alpha].
struct Head {
  const DeltaLayer& layer;
  const DeltaWeights& weights;
  const Product& product;
  Batch& batch;
  int index, key_index, first_node, first_row;

  // A node of an earlier pass has no row, and any will do for it.
  INLINE int row_of(int node) const { return max(node + first_row - first_node, 0); }

  // Of the value heads that share a key head, the first logs it.
  INLINE bool logs_key() const { return index == key_index; }
  INLINE int column_of(int part) const {
    return (part < VALUE ? part * layer.key_heads + key_index : 2 * layer.key_heads + (part - VALUE) * layer.value_heads + index) * HEAD;
  }

  // A thread's part of what is the same for every batch, on its way to shared memory.
  struct Constants {
    float4 taps[2];
    float history[2][HISTORY], norm;
  };

  INLINE Constants load_constants() const {
    Constants own;
    // `gather` reads these two.
    prefetch_line(weights.decay_rate + index), prefetch_line(weights.decay_bias + index);
    own.norm = weights.norm[threadIdx.x % HEAD];
#pragma unroll
    for (int i = 0; i < 2; i++) {
      int channel = column_of(i ? VALUE : threadIdx.x / HEAD) + threadIdx.x % HEAD;
      own.taps[i] = load4(weights.convolution + 4 * channel);
#pragma unroll
      for (int tap = 0; tap < HISTORY; tap++) own.history[i][tap] = layer.history()[tap * layer.channels() + channel];
    }
    return own;
  }

  INLINE void keep(const Constants& own) const {
    int at = threadIdx.x % HEAD;
    if (threadIdx.x >= HEAD) ((float*)batch.norm)[at] = own.norm;
#pragma unroll
    for (int i = 0; i < 2; i++) {
      int part = i ? VALUE : threadIdx.x / HEAD;
      if (i && threadIdx.x >= HEAD) break;
#pragma unroll
      for (int tap = 0; tap <= HISTORY; tap++) ((float*)batch.taps[part][tap])[at] = one_of(own.taps[i], tap);
#pragma unroll
      for (int tap = 0; tap < HISTORY; tap++) ((float*)batch.history[tap][part])[at] = own.history[i][tap];
    }
  }

  // Reads the visits' rows of the product, or of the log for the nodes of earlier passes. A warp takes one part of
  // AT_ONCE visits, and two threads take a visit's gates. All those loads share one round trip to L2.
  template <int AT_ONCE>
  INLINE void gather(int count) const {
    constexpr int SLICES = 2;
    int thread = opaque(threadIdx.x), own = min(thread / 2, count - 1), own_node = batch.places[own].visit.node(), is_alpha = thread % 2;
    int gate_column = layer.channels() + layer.value_heads * (HEAD + is_alpha) + index;
    const float* gate_at = product.row_at(row_of(own_node)) + gate_column;
    float gate = product.bias ? product.bias[gate_column] : 0, gate_slices[SLICES];
#pragma unroll
    for (int i = 0; i < SLICES; i++) gate_slices[i] = i < product.slices ? gate_at[i * product.slice_stride] : 0;

    int part = thread / 32 % 4, column = column_of(part) + thread % 32 * 4;
#pragma unroll 1
    for (int first = thread / 128; first < count; first += 2 * AT_ONCE) {
      int rows[AT_ONCE], columns[AT_ONCE];
      float4 sums[AT_ONCE];
#pragma unroll
      for (int i = 0; i < AT_ONCE; i++)
        rows[i] = row_of(batch.places[min(first + 2 * i, count - 1)].visit.node()), columns[i] = column;
      product.at4<SLICES>(rows, columns, sums);
#pragma unroll
      for (int i = 0; i < AT_ONCE; i++) {
        if (first + 2 * i >= count) break;
        Batch::Place& place = batch.places[first + 2 * i];
        if (first_node > 0 && part != GATE && place.visit.node() < first_node) sums[i] = load4(layer.input(place.visit.node()) + column);
        (part == GATE ? place.gate : place.inputs[part])[thread % 32] = sums[i];
      }
    }

    if (thread >= 2 * count) return;
#pragma unroll
    for (int i = 0; i < SLICES; i++) gate += gate_slices[i];
#pragma unroll 1
    for (int i = SLICES; i < product.slices; i++) gate += gate_at[i * product.slice_stride];
    float alpha = gate + weights.decay_bias[index], softplus = alpha > 20 ? alpha : log1pf(expf(alpha));
    gate = is_alpha ? expf(weights.decay_rate[index] * softplus) : sigmoid(gate);
    if (own_node < first_node) gate = ((const float*)(layer.gates(own_node) + index))[is_alpha];
    (is_alpha ? batch.places[own].decay : batch.places[own].beta) = gate;
  }

  // The causal convolution over each node's ancestors, SiLU, and unit length for q and k. A warp takes a visit.
  INLINE void convolve(int count) const {
    int lane = opaque(threadIdx.x) % 32;
#pragma unroll 1
    for (int at = warp_index(); at < count; at += HEAD_WARPS) {
      Batch::Place& place = batch.places[at];
      Visit visit = place.visit;
      if (!visit.has(Visit::OUTPUT | Visit::ADVANCE)) continue;
      float* log = visit.has(Visit::OUTPUT) ? layer.input(visit.node()) + 4 * lane : nullptr;
      float4 results[3];
#pragma unroll
      for (int part = 0; part < 3; part++) {
        float4 input = place.inputs[part][lane], sum = batch.taps[part][HISTORY][lane] * input;
#pragma unroll
        for (int tap = 0; tap < HISTORY; tap++)
          sum = fma4(batch.taps[part][tap][lane], batch.inputs_at(visit.place_of_tap(tap))[part * 32 + lane], sum);
        results[part] = silu4(sum);
        if (log && (part == VALUE || logs_key())) store4(log + column_of(part), input);
      }
      float4 &key = results[KEY], &query = results[QUERY];
      float key_scale = across_lanes(dot4(key, key), Sum()), query_scale = across_lanes(dot4(query, query), Sum());
      float overlap = across_lanes(dot4(key, query), Sum());
      key_scale = rsqrtf(key_scale + weights.epsilon), query_scale = rsqrtf(query_scale + weights.epsilon);
      key = key * key_scale, query = query * query_scale;
      if (log && logs_key()) store4(log + layer.key_offset(key_index), key);
      if (lane == 0) place.key_dot_query = overlap * key_scale * query_scale;
      place.key.set(key), place.value[lane] = results[VALUE];
      place.halves.key[lane] = make_uint2(pack_halves(key.x, key.y), pack_halves(key.z, key.w));
      place.halves.query[lane] = make_uint2(pack_halves(query.x, query.y), pack_halves(query.z, query.w));
    }
  }

  // operand = rms(output / √128) ⊙ silu(z), and the log gets what a commit needs. A warp takes a visit.
  INLINE void finish(int count, const Operand& operand) const {
    int lane = opaque(threadIdx.x) % 32;
#pragma unroll 1
    for (int at = warp_index(); at < count; at += HEAD_WARPS) {
      const Batch::Place& place = batch.places[at];
      if (!place.visit.has(Visit::OUTPUT)) continue;
      int node = place.visit.node();
      float4 delta = place.inputs[VALUE][lane];
      store4(layer.delta(node, index) + 4 * lane, delta);
      if (lane == 0) layer.gates(node)[index] = make_float2(place.beta, place.decay);

      float4 output = fma4(delta, place.key_dot_query, place.inputs[QUERY][lane] * place.decay) * rsqrtf(HEAD);
      float scale = rsqrtf(across_lanes(dot4(output, output), Sum()) / HEAD + weights.epsilon);
      operand.store(row_of(node), index, output * scale * batch.norm[lane] * silu4(place.gate[lane]));
    }
  }
};
