// What a node of a tree needs before its parent's state. Both ways through delta_tree.cu take it from here, and so round alike.
#include "common/registers.cuh"
#include "delta/share.cuh"

enum Part { QUERY, KEY, VALUE, GATE };

struct DeltaWeights {
  const float *convolution, *decay_rate, *decay_bias, *norm;
  float epsilon;
};
MIRRORED(DeltaWeights);

// A layer's product is [q | k | v | z | beta | alpha].
INLINE int column_of(const DeltaLayer& layer, int part, int head) {
  return (part < VALUE ? part * layer.key_heads + head : 2 * layer.key_heads + (part - VALUE) * layer.value_heads + head) * HEAD;
}

// The weights of the convolution for one head, with a float4 for each lane.
struct Taps {
  float4 of[HISTORY + 1][32];

  INLINE void set(int channel, float4 taps) {
#pragma unroll
    for (int tap = 0; tap <= HISTORY; tap++) ((float*)of[tap])[channel] = one_of(taps, tap);
  }

  // The causal convolution and its SiLU. `earlier(tap)` gives the inputs of the node's ancestors, oldest first.
  template <class Earlier>
  INLINE float4 convolve(int lane, float4 input, Earlier earlier) const {
    float4 sum = of[HISTORY][lane] * input;
#pragma unroll
    for (int tap = 0; tap < HISTORY; tap++) sum = fma4(of[tap][lane], earlier(tap), sum);
    return silu4(sum);
  }
};

// By a warp: brings a key and a query to unit length, and returns their dot product.
INLINE float normalise(float4& key, float4& query, float epsilon) {
  float key_scale = across_lanes(dot4(key, key), Sum()), query_scale = across_lanes(dot4(query, query), Sum());
  float overlap = across_lanes(dot4(key, query), Sum());
  key_scale = rsqrtf(key_scale + epsilon), query_scale = rsqrtf(query_scale + epsilon);
  key = key * key_scale, query = query * query_scale;
  return overlap * key_scale * query_scale;
}

INLINE SpreadKey& logged_key(const DeltaLayer& layer, int node, int key_head) { return *(SpreadKey*)(layer.input(node) + layer.key_offset(key_head)); }
INLINE uint2 as_halves(float4 v) { return make_uint2(pack_halves(v.x, v.y), pack_halves(v.z, v.w)); }

// One head's beta or decay on its way from the product. Its first loads share a round trip with whatever is loaded next.
struct Gate {
  static constexpr int SLICES = 2;
  float sum, slices[SLICES];

  static INLINE int column(const DeltaLayer& layer, int head, int is_decay) { return layer.channels() + layer.value_heads * (HEAD + is_decay) + head; }

  INLINE Gate(const DeltaLayer& layer, const Product& product, int row, int head, int is_decay) {
    sum = product.bias ? product.bias[column(layer, head, is_decay)] : 0;
#pragma unroll
    for (int i = 0; i < SLICES; i++) slices[i] = i < product.slices ? product.row_at(row)[column(layer, head, is_decay) + i * product.slice_stride] : 0;
  }

  // It is given its place again, as there are no registers to keep that.
  INLINE float value(const DeltaLayer& layer, const DeltaWeights& weights, const Product& product, int row, int head, int is_decay) {
#pragma unroll
    for (int i = 0; i < SLICES; i++) sum += slices[i];
#pragma unroll 1
    for (int i = SLICES; i < product.slices; i++) sum += product.row_at(opaque(row))[column(layer, head, is_decay) + i * product.slice_stride];
    float alpha = sum + weights.decay_bias[head], softplus = alpha > 20 ? alpha : log1pf(expf(alpha));
    return is_decay ? expf(weights.decay_rate[head] * softplus) : sigmoid(sum);
  }
};
